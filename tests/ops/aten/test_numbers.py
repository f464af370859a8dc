"""Python numbers beside half tensors, and the sign of zero: the results are eager's to the bit."""

import pytest
import torch
from torch.nn import functional as F

import poptorch_like as poptorch

pytestmark = pytest.mark.usefixtures("fusion")


def with_a_number(x):
    other, single = x.flip(0), torch.tensor(0.3)
    return {
        "add": x + 0.3,
        "add a whole number": x + 257,
        "add a tensor without axes": single + x,
        "add integers": x + torch.arange(250, 250 + len(x)),
        "sub": x - 0.3,
        "rsub": 0.3 - x,
        "mul": x * 0.3,
        "mul by more than the dtype holds": (x - 1) * 1e5,
        "div": x / 0.3,
        "remainder": x % 0.3,
        "remainder of the number": 0.3 % x,
        "fmod": x.fmod(0.3),
        "floor_divide": x // 0.3,
        "floor_divide the number": 0.3 // x,
        "truncated quotient": x.div(other, rounding_mode="trunc"),
        "clamp": x.clamp(-0.3, 0.3),
        "equal": x == 0.3,
        "threshold": F.threshold(x, 0.3, 7.0),
        "softshrink": F.softshrink(x, 0.3),
    }


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_number_is_rounded_to_half_where_eager_rounds_it(dtype):
    x = torch.cat([torch.tensor([0.3, -0.3, 0.6, -0.6, 0.9, 0.1]), torch.randn(250)]).to(dtype)
    found = poptorch.inferenceModel(with_a_number)(x)
    assert [name for name, y in with_a_number(x).items() if not y.equal(found[name])] == []


def with_zeros(x, y):
    return {
        "where": torch.where(y > 0, x, y),
        "where, one condition": torch.where(y[-1] < 0, x, y),
        "where, or a number": torch.where(y > 0, x, 1.0),
        "where a number": torch.where(y > 0, 1.0, x),
        "where -0.0": torch.where(y > 0, -0.0, x),
        "where, or -0.0": torch.where(y > 0, x, -0.0),
        "masked write": x.index_put((y > 0,), torch.tensor(-0.0)),
        "strided write": x.slice_scatter(y[::2], step=2),
        "tril": x.view(7, 7).tril(),
        "trunc": x.trunc(),
        "expm1": x.expm1(),
        "log1p": x.log1p(),
        "floor_divide": x // y,
        "truncated quotient": x.div(y, rounding_mode="trunc"),
        "copysign": x.copysign(y),
        "sum": x.view(7, 7).sum(1),
        "sum of one": x[:, None].sum(1),
        "cumsum": x.cumsum(0),
    }


def test_a_zero_has_eagers_sign():
    values = torch.tensor([-0.0, 0.0, -0.3, 0.3, 1.0, 2.0, -0.5])
    x, y = torch.cartesian_prod(values, values).T.contiguous()
    found = poptorch.inferenceModel(with_zeros)(x, y)
    for name, expected in with_zeros(x, y).items():
        torch.testing.assert_close(1 / found[name], 1 / expected, equal_nan=True, msg=name)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("product", ["linear", "conv1d"])
def test_a_bias_is_added_before_the_sum_is_rounded(product, dtype, request):
    """The sum, 1 + eps / 2, would round to 1, and so would that plus the bias."""
    function, half_ulp = getattr(F, product), torch.finfo(dtype).eps / 2
    shape = (1, 2) if product == "linear" else (1, 2, 1)
    x = torch.tensor([1, half_ulp], dtype=dtype).view(shape)
    inputs = x, torch.ones_like(x), torch.tensor([half_ulp], dtype=dtype)
    scorer = poptorch.inferenceModel(lambda *tensors: function(*tensors))
    result = scorer(*inputs)
    if "Devices: cuda" in scorer.summary():
        request.applymarker(pytest.mark.xfail(reason="cuBLAS and cuDNN return a rounded sum"))
    assert result.item() == function(*inputs).item() == 1 + 2 * half_ulp
