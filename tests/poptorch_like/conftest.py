import pytest

import poptorch_like as poptorch


@pytest.fixture
def traces():
    """A list that grows by one with each trace."""
    seen = []
    with poptorch.registerPreCompileHook(lambda: seen.append(None)):
        yield seen


@pytest.fixture(params=["shared", "shadows"])
def memory(request, monkeypatch):
    """Runs a test on the host's own tensors, and on copies of them as on a GPU."""
    monkeypatch.setenv("POPTORCH_FORCE_SHADOWS", str(int(request.param == "shadows")))
