import pytest
import torch

from tests.cuda import checks, mock


@pytest.fixture
def stubs():
    """The mock CUDA libraries, counting from zero."""
    if torch.version.cuda or not (mock.LIBRARIES / "libonnxruntime_providers_cuda.so").exists():
        pytest.skip("the mock needs Linux, onnxruntime-gpu, and a torch that has not loaded CUDA")
    mock.load().reset()
    return mock.load()


@pytest.fixture
def cuda_programs(stubs, monkeypatch):
    """Runs a test on graphs lowered for CUDA, and afterwards checks each of them on the mock."""
    programs = checks.lower_for_cuda(monkeypatch)
    yield programs
    for program in programs:
        if program.outputs:
            checks.assert_fit_for_cuda(program)
