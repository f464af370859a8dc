"""Operators and optimizers of the user's own."""

import pytest
import torch
from torch import Tensor, nn
from torch.testing import assert_close

import poptorch_like as poptorch
import poptorch_like.compiler.capture.model  # Fills the tables before they are saved.
from poptorch_like.ops.registry import DECOMPOSITIONS, RULES
from poptorch_like.optim import Moment, Recipe
from tests.oracle import Loss, assert_infers_as_eager, assert_trains_as_eager

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def _own_tables():
    saved = [(table, dict(table)) for table in (RULES, DECOMPOSITIONS)]
    yield
    for table, content in saved:
        table.clear()
        table.update(content)


@torch.library.custom_op("extension::cube", mutates_args=())
def cube(x: Tensor, shift: float = 1.0) -> Tensor:
    return torch.from_numpy(x.detach().numpy() ** 3 + shift)


cube.register_fake(lambda x, shift=1.0: torch.empty_like(x))
cube.register_autograd(
    lambda ctx, grad: (3 * ctx.saved_tensors[0] ** 2 * grad, None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
)


@torch.library.custom_op("extension::tally", mutates_args=["total"])
def tally(x: Tensor, total: Tensor) -> Tensor:
    total.add_(x)
    return x * total


tally.register_fake(lambda x, total: torch.empty_like(x))


@torch.library.custom_op("extension::shapeless", mutates_args=())
def shapeless(x: Tensor) -> Tensor:
    return x.repeat(2)


@torch.library.custom_op("extension::double_", mutates_args=["x"])
def double_(x: Tensor) -> None:
    x.mul_(2)


def decomposed_tally(x, total):
    return x * total.add_(x)


TEACHERS = {
    "lowering": {
        cube: lambda g, x, shift: x * x * x + shift,
        tally: lambda g, x, total: (x * (total + x), total + x),
        double_: lambda g, x: x * 2,
    },
    "decomposition": {
        cube: lambda x, shift=1.0: x**3 + shift,
        tally: decomposed_tally,
        double_: lambda x: x.mul_(2),
    },
}


@pytest.fixture(params=TEACHERS)
def _taught(request):
    for op, function in TEACHERS[request.param].items():
        getattr(poptorch, f"register_{request.param}")(op)(function)


@pytest.mark.usefixtures("_taught")
def test_an_own_operator_trains():
    class Model(nn.Linear):
        def forward(self, x):
            return cube(super().forward(x)) - cube(x, shift=2.0)

    assert_trains_as_eager(Loss(Model(3, 3)), [tuple(torch.rand(2, 4, 3)) for _ in range(2)])


@pytest.mark.usefixtures("_taught")
def test_an_own_operator_writes():
    def model(x):
        totals = x.repeat(2, 1)
        assert double_(totals[0]) is None
        return tally(x, totals[1]), tally(x, totals[1]), totals

    assert_infers_as_eager(model, torch.randn(3))


def test_a_decomposition_needs_no_rule_for_shapes():
    poptorch.register_decomposition(torch.ops.extension.shapeless)(lambda x: torch.cat([x, x]))
    assert_infers_as_eager(lambda x: shapeless(x), torch.randn(3))


@pytest.mark.parametrize("op", ["tanh", "silu", "hardswish"])
def test_the_latest_registration_beats_ours(op):
    def model(x):
        return getattr(aten, op)(x), getattr(aten, f"{op}_")(x.clone())

    x = torch.randn(3)
    poptorch.register_decomposition(getattr(aten, op))(lambda x: x + 1)
    assert_close(poptorch.inferenceModel(model)(x), (x + 1, x + 1))
    poptorch.register_lowering(getattr(aten, op))(lambda g, x: g.apply("Neg", x))
    assert_close(poptorch.inferenceModel(model)(x), (-x, -x))


def test_a_registration_that_cannot_act_says_so():
    with pytest.raises(poptorch.Error, match="is not an operator"):
        poptorch.register_lowering(torch.tanh)
    with pytest.warns(UserWarning, match="has no effect"):
        poptorch.register_decomposition(aten.flatten.using_ints)


def test_all_missing_operators_are_listed_at_once():
    def model(x):
        y = cube(x) + x.diag().det()
        double_(y)
        return shapeless(y), torch.special.airy_ai(x)

    with pytest.raises(poptorch.UnsupportedOpError) as refusal:
        poptorch.inferenceModel(model)(torch.ones(3))
    first = model.__code__.co_firstlineno
    assert {op.name: op.source.line - first for op in refusal.value.ops} == {
        "extension.cube": 1,
        "aten._linalg_det": 1,
        "extension.double_": 2,
        "extension.shapeless": 3,
        "aten.special_airy_ai": 3,
    }


class SignMomentum(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "beta": 0.8})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                trend = self.state[weight].setdefault("trend", torch.zeros_like(weight))
                trend.mul_(group["beta"]).add_(weight.grad)
                weight -= group["lr"] * trend.sign()


def sign_momentum(weight, grad, state, *, lr, beta):
    trend = beta * state["trend"] + grad
    return weight - lr * trend.sign(), {"trend": trend}


def test_an_own_optimizer_gets_a_rule(tmp_path):
    model, data = Loss(nn.Linear(3, 3)), [tuple(torch.randn(2, 4, 3)) for _ in range(4)]
    with pytest.raises(poptorch.Error, match="register_update_rule"):
        assert_trains_as_eager(model, data, SignMomentum).exportStep(tmp_path)

    @poptorch.register_update_rule(SignMomentum)
    def read(optimizer, group):
        return Recipe(
            sign_momentum, {key: group[key] for key in ("lr", "beta")}, {"trend": Moment()}
        )

    assert_trains_as_eager(model, data, SignMomentum).exportStep(tmp_path)


def test_another_packages_native_operator_is_named_until_it_has_a_decomposition():
    """`torch_spline_conv` registers its operators like this: a kernel, and no rule for shapes."""
    library = torch.library.Library("splines", "DEF")
    library.define("weighting(Tensor x, Tensor basis) -> Tensor")
    library.impl("weighting", torch.outer, "CPU")
    weighting, inputs = torch.ops.splines.weighting, torch.randn(2, 3)
    with pytest.raises(poptorch.UnsupportedOpError, match=r"splines\.weighting"):
        poptorch.inferenceModel(lambda x, basis: weighting(x, basis))(*inputs)
    poptorch.register_decomposition(weighting)(lambda x, basis: x[:, None] * basis)
    assert_infers_as_eager(lambda x, basis: weighting(x, basis), *inputs)
