"""`-p tests.cuda.everywhere` runs any test with generated kernels on the stubs that compute.

With `--standard-ops`, the CPU runs the graphs that a GPU would get without generated kernels.
"""

import functools

import pytest

from poptorch_like.compiler.backends.cuda.backend import CudaBackend
from poptorch_like.executor import targets
from tests.cuda import checks, machine


def pytest_addoption(parser):
    parser.addoption("--standard-ops", action="store_true", help="CUDA without generated kernels")


@pytest.fixture(autouse=True)
def _as_on_a_gpu(request, monkeypatch):
    monkeypatch.setenv("POPTORCH_FORCE_SHADOWS", "1")
    # Many tests turn fusion off to save a build, but only generated kernels can run on the stubs.
    monkeypatch.setattr(targets, "CudaBackend", functools.partial(CudaBackend, fusion="always"))
    standard_ops = request.config.getoption("--standard-ops")
    with checks.lowered_for_cuda(monkeypatch) if standard_ops else machine.on_stubs(monkeypatch):
        yield
