import pytest
import torch


@pytest.fixture(autouse=True)
def _fusion_on(monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", "always")


@pytest.fixture(params=[1, 2, 5])
def _threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)
