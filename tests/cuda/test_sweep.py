"""The operator sweep on generated CUDA kernels: on a GPU if there is one, and else on the stubs."""

import pytest

from tests.sweep.compare import Status
from tests.sweep.entries import DTYPES, run_entry
from tests.sweep.selection import seeded_part, slow_whole

SEEDED = {"float32": 20, "float64": 4, "int64": 4, "bool": 4}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [case for dtype, count in SEEDED.items() for case in seeded_part(dtype, count, seed="kernels")],
)
def test_a_seeded_entry_follows_eager(gpu, name, dtype):
    outcome = run_entry(name, dtype, limit=1)
    assert outcome.status <= Status.PASS, outcome.detail


@pytest.mark.parametrize(("name", "dtype"), slow_whole(*DTYPES))
def test_every_entry_follows_eager(gpu, name, dtype):
    outcome = run_entry(name, dtype, limit=2)
    assert outcome.status <= Status.PASS, outcome.detail
