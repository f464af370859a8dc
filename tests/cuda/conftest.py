import pytest

from tests.cuda import checks, mock


@pytest.fixture
def stubs():
    """The mock CUDA libraries, counting from zero."""
    if not checks.CAN_MOCK:
        pytest.skip("the mock needs Linux, onnxruntime-gpu, and a torch that has not loaded CUDA")
    mock.load().reset()
    return mock.load()


@pytest.fixture
def cuda_programs(monkeypatch):
    """Runs a test on graphs lowered for CUDA, and afterwards checks each of them on the mock."""
    if not checks.HAS_PROVIDER:
        pytest.skip("the CUDA provider's registry needs Linux and onnxruntime-gpu")
    with checks.lowered_for_cuda(monkeypatch) as programs:
        yield programs
