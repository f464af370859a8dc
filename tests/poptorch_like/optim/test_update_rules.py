"""Each optimizer over 20 steps, against torch's own or against its formula."""

import copy
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like import optim
from tests.models import batches, linear, normed
from tests.oracle import assert_trains_as_eager, eager_step

STEPS = 20


def assert_follows(make_ours, make_reference, clip=None):
    """Losses, weights and batch-norm statistics agree, compiled and stepping eagerly."""
    model = normed()
    stepped, reference = copy.deepcopy(model), copy.deepcopy(model)
    trainer = poptorch.trainingModel(model, optimizer=make_ours(model.parameters()))
    own, theirs = make_ours(stepped.parameters()), make_reference(reference.parameters())
    for data in batches(STEPS):
        reference.zero_grad()
        expected = reference(*data)
        expected[1].backward()
        if clip:
            assert torch.nn.utils.clip_grad_norm_(reference.parameters(), clip) > clip / 10
        theirs.step()
        assert_close(trainer(*data), expected)
        assert_close(eager_step(stepped, own, *data), expected)
    assert_close(model.state_dict(), reference.state_dict())
    assert_close(stepped.state_dict(), reference.state_dict())


NAMESAKES = [
    ("SGD", {"lr": 0.05}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("Adam", {"lr": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.1, "amsgrad": True}),
    ("AdamW", {"lr": 0.01, "eps": 1e-3, "maximize": True}),
    ("RMSprop", {}),
    ("RMSprop", {"lr": 0.002, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
]
TORCH_ONLY = [
    ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.5}),
    ("SGD", {"lr": 0.01, "dampening": 0.5, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.01, "weight_decay": 0.5, "decoupled_weight_decay": True}),
    ("AdamW", {"lr": 0.01, "fused": True}),
    ("RMSprop", {"alpha": 0.9, "momentum": 0.5}),
]


@pytest.mark.parametrize(("name", "arguments"), NAMESAKES, ids=str)
def test_ours_follow_their_torch_namesakes(name, arguments):
    assert issubclass(getattr(optim, name), getattr(torch.optim, name))
    assert_follows(
        *(partial(getattr(family, name), **arguments) for family in (optim, torch.optim))
    )


@pytest.mark.parametrize(("name", "arguments"), TORCH_ONLY, ids=str)
def test_torchs_own_are_compiled_as_they_step(name, arguments):
    make = partial(getattr(torch.optim, name), **arguments)
    assert_trains_as_eager(normed(), batches(STEPS), make)


@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_clipping_acts_on_unscaled_gradients_before_the_decay(name):
    shared = {"lr": 0.05, "weight_decay": 0.1}
    ours = partial(getattr(optim, name), **shared, max_grad_norm=0.7, loss_scaling=128.0)
    assert_follows(ours, partial(getattr(torch.optim, name), **shared), clip=0.7)


class Formula:
    """Steps by `rule(weight, grad, memory, t)`, which returns the new weight."""

    def __init__(self, rule, parameters):
        self.rule, self.memory, self.t = rule, {weight: {} for weight in parameters}, 0

    @torch.no_grad()
    def step(self):
        self.t += 1
        for weight, memory in self.memory.items():
            weight.copy_(self.rule(weight, weight.grad, memory, self.t))


def adam_step(w, g, memory, t, corrected):
    m = memory["m"] = 0.9 * memory.get("m", 0) + 0.1 * g
    s = memory["s"] = 0.999 * memory.get("s", 0) + 0.001 * g * g
    if corrected:
        m, s = m / (1 - 0.9**t), s / (1 - 0.999**t)
    return m / (s.sqrt() + 1e-8) + 0.01 * w


def uncorrected_adamw(w, g, memory, t):
    return w - 0.001 * adam_step(w, g, memory, t, corrected=False)


def lamb(w, g, memory, t, corrected=True, limit=65500):
    x = adam_step(w, g, memory, t, corrected)
    ratio = min(w.norm(), limit) / x.norm() if w.norm() and x.norm() and limit else 1
    return w - 0.01 * ratio * x


def tf_rmsprop(w, g, memory, t):
    h = g + 0.1 * w
    s = memory["s"] = 0.9 * memory.get("s", 1) + 0.1 * h * h
    a = memory["a"] = 0.9 * memory.get("a", 0) + 0.1 * h
    memory["p"] = 0.5 * memory.get("p", 0) + 0.01 * h / (s - a * a + 0.01).sqrt()
    return w - memory["p"]


def dampened_sgd(w, g, memory, t, momentum):
    memory["v"] = momentum * memory.get("v", 0) + 0.75 * g
    return w - 0.05 * memory["v"]


TF = {"alpha": 0.9, "eps": 0.01, "weight_decay": 0.1, "momentum": 0.5, "centered": True}
FORMULAS = {
    "lamb": (partial(optim.LAMB, lr=0.01), lamb),
    "lamb-limited": (
        partial(optim.LAMB, lr=0.01, bias_correction=False, max_weight_norm=0.5),
        partial(lamb, corrected=False, limit=0.5),
    ),
    "lamb-no-trust": (partial(optim.LAMB, lr=0.01, max_weight_norm=0), partial(lamb, limit=0)),
    "adamw-uncorrected": (partial(optim.AdamW, bias_correction=False), uncorrected_adamw),
    "rmsprop-tf": (partial(optim.RMSprop, **TF, use_tf_variant=True), tf_rmsprop),
    "sgd-dampened": (
        partial(optim.SGD, lr=0.05, dampening=0.25),
        partial(dampened_sgd, momentum=0),
    ),
    "sgd-combined": (
        partial(
            optim.SGD,
            lr=0.05,
            momentum=0.9,
            dampening=0.25,
            use_combined_accum=True,
            velocity_scaling=64.0,
        ),
        partial(dampened_sgd, momentum=0.9),
    ),
}


@pytest.mark.parametrize(("make", "rule"), FORMULAS.values(), ids=list(FORMULAS))
def test_what_torch_lacks_follows_its_formula(make, rule):
    assert_follows(make, partial(Formula, rule))


def test_a_registered_rule_is_compiled():
    class Sign(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {"lr": 0.1})

        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight -= 0.1 * weight.grad.sign()

    def rule(weight, grad, state, *, lr):
        return weight - lr * grad.sign(), {}

    assert "own step" in assert_trains_as_eager(linear(), batches(1), Sign).summary()
    poptorch.register_update_rule(Sign)(lambda _, group: optim.Recipe(rule, {"lr": group["lr"]}))
    assert "own step" not in assert_trains_as_eager(linear(), batches(3), Sign).summary()
