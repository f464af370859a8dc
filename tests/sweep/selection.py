"""Parts of the sweep, as pytest parameters `(name, dtype)`."""

import random

import pytest

from tests.sweep import scope
from tests.sweep.entries import ENTRIES, applies

GAPS = {
    "hash_tensor": "ONNX cannot read the bits of a float",
}


def _in_scope(dtype):
    return [name for name in ENTRIES if applies(name, dtype) and not scope.left_out(name)]


def seeded_part(dtype, count, seed=""):
    for name in sorted(random.Random(seed + dtype).sample(_in_scope(dtype), count)):
        marks = [pytest.mark.xfail(reason=GAPS[name])] if name in GAPS else []
        yield pytest.param(name, dtype, marks=marks)


def slow_whole(*dtypes):
    """Every entry but the known gaps."""
    cases = ((name, dtype) for dtype in dtypes for name in _in_scope(dtype) if name not in GAPS)
    return [pytest.param(*case, marks=pytest.mark.slow) for case in cases]
