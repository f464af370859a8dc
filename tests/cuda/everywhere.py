"""Gives any test graphs lowered for CUDA, and device copies: `-p tests.cuda.everywhere`."""

import pytest

from tests.cuda import checks


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    monkeypatch.setenv("POPTORCH_FORCE_SHADOWS", "1")
    with checks.lowered_for_cuda(monkeypatch):
        yield
