import pytest
import torch

from tests.cuda import checks, machine


@pytest.fixture
def stubs(monkeypatch):
    """Runs a test on the stubs that compute, which count from zero."""
    with machine.on_stubs(monkeypatch) as loaded:
        yield loaded


@pytest.fixture
def gpu(request, monkeypatch):
    """Runs a test on a real GPU if there is one, and else on the stubs, which it then returns."""
    if torch.cuda.is_available():
        monkeypatch.setenv("POPTORCH_DEVICES", "cuda")
        return None
    return request.getfixturevalue("stubs")


@pytest.fixture
def cuda_programs(monkeypatch):
    """Runs a test on the CPU with CUDA's standard ops, then checks each program on the stubs."""
    if not machine.HAS_PROVIDER:
        pytest.skip("the CUDA provider's registry needs Linux and onnxruntime-gpu")
    with checks.lowered_for_cuda(monkeypatch) as programs:
        yield programs
