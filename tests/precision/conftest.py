import pytest


@pytest.fixture(params=["never", "always"])
def fusion(request, monkeypatch):
    """Both the standard graph and the generated kernels must round."""
    monkeypatch.setenv("POPTORCH_FUSION", request.param)
