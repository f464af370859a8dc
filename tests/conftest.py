import os
import shutil
import signal
import tempfile

import pytest
import torch

import poptorch_like as poptorch  # First, so that ONNX Runtime loads as it does for users.
from poptorch_like.options import garbage


def pytest_configure(config):
    # A run started in the background inherits an ignored SIGINT, and some tests send one.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.setdefault("POPTORCH_VERIFY", "1")
    # Thousands of small compilations would spend minutes in full collections.
    garbage._MOST_SURVIVORS *= 8
    # The run gets a cache of its own, which its xdist workers inherit and share.
    if hasattr(config, "workerinput"):
        return
    cache = os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(prefix="poptorch-like-tests-")
    config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["never", "always"])
def fusion(request, monkeypatch):
    """Both the standard graph and the generated kernels must round."""
    monkeypatch.setenv("POPTORCH_FUSION", request.param)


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
