"""Torch's operations in the forms that OpInfo does not sample, and those of other packages."""

import operator

import pytest
import torch
from torch import distributions

import poptorch_like as poptorch
from tests.sweep.compare import Status, compare


@pytest.fixture(autouse=True)
def _unfused(monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", "never")


def assert_matches_eager(function, *args):
    outcome = compare(function, args, backward=True)
    assert outcome.status == Status.PASS, outcome.detail


UNARY = (
    "abs acos asin atan ceil cos cosh exp expm1 floor frac log log10 log1p log2 neg "
    "reciprocal round rsqrt sigmoid sign sin sinh sqrt square tan tanh trunc t squeeze zero"
)
BINARY = "add sub mul div true_divide fmod remainder pow clamp_min clamp_max copy eq ge gt le lt ne"
INTEGER_OPERATORS = "add sub mul floordiv mod pow and or xor lshift rshift"


def test_in_place_methods_and_their_gradients():
    def model(x, y, index):
        calls = [(name,) for name in UNARY.split()] + [(name, y) for name in BINARY.split()]
        calls += [("addcdiv", x, y), ("addmm", x, y), ("clamp", 0.3, 0.6), ("cumsum", 1)]
        calls += [("cumprod", 0), ("fill", 2), ("masked_fill", y > 0.5, 2), ("unsqueeze", 1)]
        calls += [("index_fill", 1, index[0, :1], 2), ("index_put", (index[0],), y)]
        calls += [("scatter", 1, index, y), ("scatter_add", 1, index, y), ("transpose", 0, 1)]
        results = [x.clone() for _ in calls]
        for result, (name, *args) in zip(results, calls, strict=True):
            getattr(result, f"{name}_")(*args)
        fixed = x.detach() + 1  # torch has no gradient for the remaining ones.
        others = fixed.clone().acosh_(), (fixed - 1).atanh_(), fixed.clone().asinh_()
        return results, others, fixed.floor_divide_(y.detach())

    x, y = ((0.1 + 0.8 * torch.rand(3, 3)).requires_grad_() for _ in range(2))
    assert_matches_eager(model, x, y, torch.rand(3, 3).argsort())


def test_operators_and_their_in_place_forms():
    def model(a, b):
        names = INTEGER_OPERATORS.split()
        plain = [getattr(operator, f"__{name}__") for name in names]
        written = [getattr(operator, f"i{name}")(a.clone(), b) for name in names]
        logical = (a > 0).logical_and_(b > 1), (a > 0).logical_or_(b > 1), a.clone().bitwise_not_()
        return [(op(a, b), op(a, 3), op(3, b)) for op in plain], written, logical, ~a, a / b

    assert_matches_eager(model, torch.tensor([-7, 0, 5]), torch.tensor([2, 1, 3]))


def test_no_grad_acts_as_a_context_and_as_a_decorator():
    def model(x):
        with torch.no_grad():
            fixed = x.sin()
        return x * fixed * torch.no_grad()(torch.exp)(x)

    assert_matches_eager(model, torch.randn(3, requires_grad=True))


def test_bernoulli_and_uniform_distributions():
    def model(x):
        return distributions.Bernoulli(x).sample(), distributions.Uniform(-x, x).rsample()

    assert_matches_eager(model, torch.linspace(0.1, 0.9, 50).requires_grad_())


def scatter_softmax(src, index, size=None):
    """In the manner of `torch_scatter`, whose composite functions are plain torch calls."""
    size = int(index.max()) + 1 if size is None else size
    index, blank = index[:, None].expand(src.size()), src.new_zeros(size, src.size(1))
    largest = blank.scatter_reduce(0, index, src.detach(), "amax", include_self=False)
    powers = (src - largest.gather(0, index)).exp_()
    return powers / blank.clone().scatter_add_(0, index, powers).gather(0, index)


def test_another_packages_function_compiles_if_it_is_torch_calls_of_fixed_sizes():
    src, index = torch.randn(5, 2, requires_grad=True), torch.tensor([2, 0, 2, 2, 0])
    assert_matches_eager(lambda *given: scatter_softmax(*given, 3), src, index)
    with pytest.raises(poptorch.Error, match=r"(?s)reads a tensor's value.*index\.max"):
        poptorch.inferenceModel(scatter_softmax)(src, index)
