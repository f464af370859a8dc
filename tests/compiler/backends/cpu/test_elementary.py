"""The vectorised elementary functions and half conversions, over the whole float range."""

import pytest
import torch

import poptorch_like as poptorch

SPECIAL = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, 88.72, 88.73, -103.9, 1e-45])


def _floats():
    spread = torch.arange(-(2**31), 2**31, 4099).int().view(torch.float32)
    return torch.cat([spread, torch.linspace(-12, 12, 400_001), SPECIAL])


@pytest.mark.parametrize("function", [torch.exp, torch.log, torch.tanh, torch.erf])
def test_within_four_units_in_the_last_place(function):
    x = _floats()
    got, exact = poptorch.inferenceModel(lambda x: function(x))(x), function(x.double())
    rounded = exact.float()
    finite = rounded.isfinite()
    unit = torch.nextafter(rounded.abs(), torch.tensor(torch.inf)) - rounded.abs()
    assert ((got - exact).abs() / unit)[finite].max() <= 4
    torch.testing.assert_close(got[~finite], rounded[~finite], equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_round_as_torch_does(dtype):
    x, every = _floats(), torch.arange(-(2**15), 2**15).short().view(dtype)
    ties = (every[:-1].float() + every[1:].float()) / 2
    convert = poptorch.inferenceModel(
        lambda x, ties, every: (x.to(dtype), ties.to(dtype), every.float())
    )
    expected = x.to(dtype), ties.to(dtype), every.float()
    torch.testing.assert_close(convert(x, ties, every), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_rounded_value_keeps_its_sign_and_its_bits_inside_a_kernel(dtype):
    def function(x, every):
        return x.to(dtype).float() * 2, -every, torch.where(every > 0, 1e-7, every)

    edges = torch.tensor([0.0, 2.0**-25, 2.0**-25 * 1.01, 2.0**-14 * 0.9999, 65519.0, 65520.0])
    inputs = (
        torch.cat([_floats(), edges, -edges]),
        torch.arange(-(2**15), 2**15).short().view(dtype),
    )
    found, expected = poptorch.inferenceModel(function)(*inputs), function(*inputs)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.signbit() == theirs.signbit())[~theirs.isnan()].all()
