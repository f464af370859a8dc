import importlib
import os
import sys

import pytest

from poptorch_like import compat


@pytest.fixture
def aliased(monkeypatch):
    """`import_module`, as a program under the runner sees it."""
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    compat.install()
    yield importlib.import_module
    for name in [name for name in sys.modules if name.partition(".")[0] in compat._ALIASES]:
        del sys.modules[name]
