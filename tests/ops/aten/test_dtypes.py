"""Type promotion, and the dtypes for which ONNX Runtime has few kernels."""

import itertools

import pytest
import torch

from tests.sweep.compare import Status, compare

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
]
BINARY = {
    "add": torch.add,
    "mul": torch.mul,
    "div": torch.div,
    "less": torch.lt,
    "maximum": lambda a, b: torch.clamp(a, min=b),
    "where": lambda a, b: torch.where(a > 2, a, b),
}
UNARY = {
    "numbers": lambda x: (x + 1, x * 0.5, 3 / x, x > 2.5, x**2, x == 100, x + True),
    "functions": lambda x: (x.sqrt(), x.sigmoid(), x.log2(), x.erf(), x.sign()),
    "reductions": lambda x: (x.sum(), x.prod(), x.amax(), x.any(), x.cumsum(0), *x.min(0)),
    "casts": lambda x: [x.to(dtype) for dtype in DTYPES],
}


def one_of_each(values):
    return [torch.tensor(values).to(dtype) for dtype in DTYPES]


def check(function, *args):
    outcome = compare(function, args)
    assert outcome.status == Status.PASS, outcome.detail


@pytest.mark.parametrize("other", [[3.5, 1, 100], 3.5], ids=["vector", "0-d"])
@pytest.mark.parametrize("name", BINARY)
def test_every_pair_of_dtypes(name, other):
    def on_every_pair(left, right):
        return list(itertools.starmap(BINARY[name], itertools.product(left, right)))

    check(on_every_pair, one_of_each([0, 2.5, 100]), one_of_each(other))


@pytest.mark.parametrize("name", UNARY)
def test_every_dtype(name):
    check(lambda tensors: list(map(UNARY[name], tensors)), one_of_each([1, 2.5, 100, 7]))
