"""Means and variances are as exact as eager's, on constant rows and at extreme scales too."""

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.oracle import assert_infers_as_eager

pytestmark = pytest.mark.usefixtures("fusion")


def norms(x):
    return {
        "layer": F.layer_norm(x, x.shape[-1:]),
        "wide layer": F.layer_norm(x, x.shape[1:]),
        "group": F.group_norm(x, 2),
        "instance": F.instance_norm(x),
        "batch": F.batch_norm(x, None, None, training=True),
        "batch of rows": F.batch_norm(x.flatten(0, -2), None, None, training=True),
        "by hand": x - x.mean((1, 2, 3), keepdim=True),
    }


def statistics(x):
    return {
        "mean": x.mean(),
        "mean of rows": x.mean(-1),
        "mean of columns": x.flatten(0, -2).mean(0),
        "sum of columns": x.flatten(0, -2).sum(0),
        "nanmean": x.flatten(1).nanmean(1),
        "var": x.var((0, 2, 3)),
        "std": x.std(-1),
        "std of columns": torch.std_mean(x.flatten(0, -2), 0)[0],
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_norm_of_a_constant_is_zero(dtype):
    compiled = poptorch.inferenceModel(norms)
    for number in (0.1, 254.7, -98765.43):
        found = compiled(torch.full((2, 4, 30, 77), number, dtype=dtype))
        assert [name for name, y in found.items() if y.any()] == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
def test_the_variance_of_a_constant_is_zero(dtype):
    x = torch.tensor([[0.1], [1234.567]], dtype=dtype).repeat(1, 100)
    assert_infers_as_eager(lambda x: (x.std(1), *torch.var_mean(x, 1)), x, rtol=0, atol=0)


@pytest.mark.parametrize("function", [norms, statistics])
def test_errors_are_no_larger_than_eagers(function):
    compiled = poptorch.inferenceModel(function)
    noise = torch.randn(2, 4, 30, 77)
    # Equal terms are the worst case for a running total, since each is rounded the same way.
    for case, x in enumerate([noise, noise + 1, noise + 1e4, noise.sign() * 1.1 + 3]):
        ours, eager = compiled(x), function(x)
        for name, exact in function(x.double()).items():
            error, allowed = ((found[name] - exact).abs().max() for found in (ours, eager))
            # Eager's own error can be near zero by luck, so two roundings are allowed besides.
            assert error <= 2 * allowed + 2.4e-7 * exact.abs().max(), (name, case)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_deviation_whose_square_does_not_fit_the_dtype(dtype):
    def deviations(x):
        return x.std(1), x.std(), torch.std_mean(x, 0)[0]

    compiled = poptorch.inferenceModel(deviations)
    for scale in (1e-24, 1e19, 1e30):
        x = (torch.randn(9, 100) * scale).to(dtype)
        expected = [y.to(dtype) for y in deviations(x.double())]
        assert_close(compiled(x), expected, rtol=torch.finfo(dtype).eps, atol=0)
