"""`-p tests.cuda.everywhere` runs any test with generated kernels on the stubs that compute.

With `--standard-ops`, the CPU runs the graphs that a GPU would get without generated kernels.
"""

import pytest

from tests.cuda import checks, machine


def pytest_addoption(parser):
    parser.addoption("--standard-ops", action="store_true", help="CUDA without generated kernels")


@pytest.fixture(autouse=True)
def _as_on_a_gpu(request, monkeypatch):
    monkeypatch.setenv("POPTORCH_FORCE_SHADOWS", "1")
    standard_ops = request.config.getoption("--standard-ops")
    with checks.lowered_for_cuda(monkeypatch) if standard_ops else machine.on_stubs():
        yield
