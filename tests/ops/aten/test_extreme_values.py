"""Pointwise ops and reductions on the values that OpInfo's samples avoid."""

import math

import pytest
import torch
from torch import special
from torch.nn import functional as F
from torch.testing import assert_close

import poptorch_like as poptorch

SIZES = [
    0,
    1e-30,
    1e-6,
    0.01,
    0.3,
    0.5,
    0.999,
    1,
    1.5,
    2,
    2.5,
    7.3,
    8,
    19.1,
    50,
    1000,
    1e20,
    math.inf,
]
FLOATS = [sign * float(size) for size in SIZES for sign in (1, -1)] + [math.nan]
INTEGERS = [
    0,
    1,
    -1,
    2,
    -3,
    7,
    63,
    64,
    -64,
    2**31,
    2**32 + 5,
    -(2**33) - 1,
    2**62 + 1,
    -(2**62) - 3,
]


def named(namespace, names):
    return {name: getattr(namespace, name) for name in names.split()}


# Judged relative to the result, however small.
UNARY = named(
    torch,
    "abs acos acosh angle asin asinh atan atanh ceil cos cosh erf erfc erfinv exp exp2 expm1 floor "
    "frac frexp i0 isfinite isneginf lgamma digamma log log10 log1p log2 logit nan_to_num "
    "reciprocal relu round rsqrt sigmoid sign signbit sin sinh sqrt tan tanh trunc",
) | named(special, "entr erfcx i0e i1 i1e log_ndtr ndtri")
ACTIVATIONS = named(
    F,
    "celu elu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu6 selu "
    "silu softplus softshrink softsign tanhshrink",
)
BINARY = named(
    torch,
    "atan2 copysign div floor_divide fmax fmin heaviside hypot isclose logaddexp "
    "maximum minimum nextafter pow xlogy",
)
WHOLE_BINARY = named(
    torch, "add bitwise_left_shift bitwise_right_shift gcd lt maximum minimum mul pow"
) | {
    name: lambda a, b, name=name: getattr(torch, name)(a, torch.where(b == 0, 5, b))
    for name in ("floor_divide", "fmod", "remainder")
}
ALONG_AN_AXIS = named(
    torch, "all amax amin any argmax argmin cummax cummin cumprod cumsum max min nansum prod sum"
)
FLOATS_ALONG_AN_AXIS = named(torch, "log_softmax logcumsumexp logsumexp mean softmax var") | {
    f"norm-{p}": lambda x, dim, p=p: torch.linalg.vector_norm(x, p, dim)
    for p in (0, 1, 2, math.inf, -math.inf)
}


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        results = self.function(*inputs)
        return tuple(results) if isinstance(results, tuple) else results


def check(function, *inputs, atol=1e-37):
    model, rtol = Function(function), {torch.float32: 2e-5, torch.float64: 1e-10}
    tolerances = {"rtol": rtol[inputs[0].dtype], "atol": atol} if inputs[0].dtype in rtol else {}
    actual = poptorch.inferenceModel(model)(*inputs)
    assert_close(actual, model(*inputs), equal_nan=True, **tolerances)


def pairs(values, dtype):
    return torch.cartesian_prod(*[torch.tensor(values, dtype=dtype)] * 2)


each_float_type = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


@each_float_type
@pytest.mark.parametrize("name", UNARY)
def test_unary(name, dtype):
    check(UNARY[name], torch.tensor(FLOATS, dtype=dtype))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation(name):
    check(ACTIVATIONS[name], torch.tensor(FLOATS), atol=1e-6)


@each_float_type
@pytest.mark.parametrize("name", BINARY)
def test_binary(name, dtype):
    check(BINARY[name], *pairs(FLOATS, dtype).T.contiguous())


@each_float_type
def test_logaddexp2(dtype):
    # At (-1, -1) the result is 0, and eager is a rounding away from it.
    check(torch.logaddexp2, *pairs(FLOATS, dtype).T.contiguous(), atol=torch.finfo(dtype).eps)


@each_float_type
@pytest.mark.parametrize("function", [torch.fmod, torch.remainder])
def test_remainders(function, dtype):
    # Eager's vectorised float32 kernel gives NaN where the quotient overflows, so ask its float64.
    a, b = pairs(FLOATS, dtype).T.contiguous()
    expected = function(a.double(), b.double()).to(dtype)
    assert_close(poptorch.inferenceModel(Function(function))(a, b), expected, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8, torch.uint8], ids=str)
@pytest.mark.parametrize("name", WHOLE_BINARY)
def test_integer_binary(name, dtype):
    check(WHOLE_BINARY[name], *pairs(INTEGERS, torch.int64).to(dtype).T.contiguous())


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("name", ALONG_AN_AXIS | FLOATS_ALONG_AN_AXIS)
def test_floats_along_an_axis(name, dim):
    x = torch.cartesian_prod(*[torch.tensor([-math.inf, -2, 0, 3, math.inf, math.nan])] * 3)
    function = (ALONG_AN_AXIS | FLOATS_ALONG_AN_AXIS)[name]
    check(lambda x: function(x, dim), x if dim else x.T.contiguous(), atol=1e-6)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("name", ALONG_AN_AXIS)
def test_large_integers_along_an_axis(name, dim):
    x = pairs(INTEGERS, torch.int64).repeat_interleave(9, 1)
    check(lambda x: ALONG_AN_AXIS[name](x, dim), x if dim else x.T.contiguous())


@pytest.mark.parametrize("order", [1, 2, 5])
def test_polygamma(order):
    check(lambda x: torch.polygamma(order, x), torch.tensor([-30.3, -2.2, 1e-3, 0.5, 3, 400]))


@each_float_type
def test_logarithms_of_powers_are_whole(dtype):
    steps = torch.arange(11, dtype=dtype)
    logarithms = poptorch.inferenceModel(Function(lambda a, b: (a.log2(), b.log10())))
    assert_close(logarithms(2**steps, 10**steps), (steps, steps), rtol=0, atol=0)


def test_a_long_running_sum_does_not_drift():
    check(lambda x: x.cumsum(0), torch.full((1_000_000,), 0.1))


@pytest.mark.parametrize("fusion", ["never", "always"])
def test_a_long_sum_does_not_drift(fusion, monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", fusion)
    check(lambda x: (x.sum(), x.sum(0), x.view(2, -1).sum(1)), torch.full((1_000_003, 2), 0.1))


def test_integer_products_are_exact():
    check(lambda x: x @ x.T, pairs(INTEGERS, torch.int64))


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (torch.addmv, [(), (40, 40), (40,)]),
        (torch.addmm, [(40,), (40, 40), (40, 40)]),
        (torch.addbmm, [(40, 40), (2, 40, 40), (2, 40, 40)]),
        (torch.baddbmm, [(40, 1), (2, 40, 40), (2, 40, 40)]),
    ],
)
def test_a_term_of_a_matmul_whose_factor_is_0_is_ignored(function, shapes):
    def both(bias, a, b):
        return [
            function(bias * math.nan, a, b, beta=0, alpha=2),
            function(bias, a * math.nan, b * math.inf, beta=2, alpha=0),
            function(bias * math.nan, a * math.nan, b, beta=0, alpha=0),
        ]

    operands = [torch.randint(5, shape).float() for shape in shapes]
    results = poptorch.inferenceModel(both)(*operands)
    assert all(result.isfinite().all() for result in results)
    assert_close(results[0], function(*operands, beta=0, alpha=2))
    assert_close(results[1:], [2 * operands[0].expand_as(results[0]), 0 * results[0]])
