import os
import shutil
import tempfile

import pytest
import torch


def pytest_configure(config):
    """Give the run a cache of its own, which its xdist workers inherit and share."""
    if hasattr(config, "workerinput"):
        return
    cache = os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(prefix="poptorch-like-tests-")
    config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
