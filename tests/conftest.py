import os
import shutil
import signal
import tempfile

import pytest
import torch

import poptorch_like  # noqa: F401  # First, so that ONNX Runtime loads as it does for users.


def pytest_configure(config):
    # A run started in the background inherits an ignored SIGINT, and some tests send one.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The run gets a cache of its own, which its xdist workers inherit and share.
    if hasattr(config, "workerinput"):
        return
    cache = os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(prefix="poptorch-like-tests-")
    config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
