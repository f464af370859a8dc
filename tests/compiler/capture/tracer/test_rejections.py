"""What eager PyTorch rejects in its kernels is rejected when it is compiled, and nothing more."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like import _torch
from tests.oracle import assert_infers_as_eager

FIRST = torch.tensor([0])


def assigned(x, key, value):
    x = x.clone()
    x[key] = value
    return x


WITH_A_NUMBER = {
    "clamp": lambda x, n: x.clamp(-abs(n), abs(n)),
    "clamp_min": lambda x, n: x.clamp_min(n),
    "hardtanh": lambda x, n: F.hardtanh(x, 0, abs(n)),
    "pad": lambda x, n: F.pad(x, (0, 1), value=n),
    "masked_fill": lambda x, n: x.masked_fill(x > 1, n),
    "fill_": lambda x, n: x.clone().fill_(n),
    "full": lambda x, n: torch.full((3,), n, dtype=x.dtype),
    "full_like": lambda x, n: torch.full_like(x, n),
    "index_fill": lambda x, n: x.index_fill(0, FIRST, n),
    "scatter": lambda x, n: x.scatter(0, FIRST, n),
    "where": lambda x, n: torch.where(x > 1, n, x),
    "assign": lambda x, n: assigned(x, x > 1, n),
    "alpha": lambda x, n: x.add(x, alpha=n),
    "add": lambda x, n: x + n,
    "mul": lambda x, n: x * n,
    "less": lambda x, n: x < n,
}
NUMBERS = [(torch.int8, 1000), (torch.uint8, -300), (torch.uint8, -1), (torch.float16, -1e9)]
NUMBERS += [(torch.float32, 1e39), (torch.float16, -math.inf), (torch.int32, 2**40)]


def assert_fails_or_runs_as_eager(function, *inputs):
    """Releases of torch differ in what they reject."""
    try:
        function(*inputs)
    except (RuntimeError, IndexError) as error:
        with pytest.raises(type(error)):
            poptorch.inferenceModel(function)(*inputs)
    else:
        assert_infers_as_eager(function, *inputs, equal_nan=True)


@pytest.mark.parametrize("name", WITH_A_NUMBER)
def test_a_number_outside_the_dtype(name):
    for dtype, number in NUMBERS:
        x = torch.tensor([0, 1, 90], dtype=dtype)
        assert_fails_or_runs_as_eager(lambda x, n=number: WITH_A_NUMBER[name](x, n), x)


def test_the_error_is_eagers():
    with pytest.raises(RuntimeError, match="without overflow"):
        poptorch.inferenceModel(lambda x: x.masked_fill(x > 0, -1e9))(torch.ones(2).half())


class MaskedScores(nn.Module):
    def __init__(self):
        super().__init__()
        self.scores = nn.Linear(4, 4)

    @poptorch.autocast()
    def forward(self, x, mask):
        return self.scores(x).masked_fill(mask, -1e9).float().softmax(-1)


def test_a_fill_stays_finite_where_only_the_casting_policy_made_the_tensor_half():
    model, x, mask = MaskedScores(), torch.randn(4, 4), torch.ones(4, 4).triu().bool()
    # The scores are rounded to float16. The first row is wholly masked.
    assert_close(poptorch.inferenceModel(model)(x, mask), model(x, mask), rtol=0, atol=2e-3)


WITH_A_MASK = {
    "assign": lambda x, mask: assigned(x, mask, 0),
    "assign to columns": lambda x, mask: assigned(x, (slice(None), mask), 0),
    "assign a tensor": lambda x, mask: assigned(x, mask, x[0, 0]),
    "accumulate": lambda x, mask: x.index_put((mask,), x[0, 0], accumulate=True),
    "masked_fill": lambda x, mask: x.masked_fill(mask, 0),
    "masked_fill_": lambda x, mask: x.clone().masked_fill_(mask, 0),
    "masked_scatter": lambda x, mask: x.masked_scatter(mask, x.repeat(2, 1)),
    "masked_scatter_": lambda x, mask: x.clone().masked_scatter_(mask, x.repeat(2, 1)),
    "where": lambda x, mask: torch.where(mask, x, 0),
}


@pytest.mark.parametrize("name", WITH_A_MASK)
def test_a_mask_of_another_shape(name):
    for shape in [(1,), (2,), (3,), (3, 1), (1, 3), (2, 3, 3)]:
        mask = torch.ones(shape, dtype=torch.bool)
        assert_fails_or_runs_as_eager(WITH_A_MASK[name], torch.randn(3, 3), mask)


@pytest.mark.parametrize("write", [torch.Tensor.add_, torch.Tensor.mul_])
def test_a_write_of_the_wrong_shape_raises_and_logs_nothing(write, caplog, monkeypatch):
    monkeypatch.setattr(_torch.FAKE_TENSOR_LOG, "handlers", [caplog.handler])
    with pytest.raises(RuntimeError, match="doesn't match the broadcast shape"):
        poptorch.inferenceModel(lambda x: write(x[:1].clone(), x))(torch.ones(3, 2))
    assert not caplog.records
