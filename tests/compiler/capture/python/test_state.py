"""Python state that a trace freezes never changes in silence."""

import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import poptorch_like as poptorch
from tests.oracle import Loss

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

GAIN = 1.0
loss = None
"""Shares its name with an attribute that `Tuned` reads."""


def gained(x):
    return x * GAIN


class Tuned(nn.Linear):
    shift = 0.0

    def __init__(self):
        super().__init__(2, 2)
        self.drop, self.act, self._heat, self.steps = nn.Dropout(0.0), F.relu, 1.0, 0
        self.config = types.SimpleNamespace(loss={"alpha": 0.5})
        self.mask, self.table, self.terms = torch.ones(2), np.ones(2, np.float32), [1.0, 2.0]

    @property
    def heat(self):
        return self._heat

    def forward(self, x):
        y = self.act(self.drop(super().forward(x))) / self.heat * self.config.loss["alpha"]
        y = self.latest = gained(y) * self.mask * torch.from_numpy(self.table)
        return y * self.terms[1] + self.shift


def trained_once(net):
    trainer = poptorch.trainingModel(Loss(net))
    trainer(*torch.ones(2, 3, 2))
    return lambda: trainer(*torch.ones(2, 3, 2))


def test_each_change_between_calls_is_named_once(monkeypatch):
    net = Tuned()
    step = trained_once(net)
    changes = {
        r"net\.drop\.p": lambda: setattr(net.drop, "p", 0.5),
        r"net\.act": lambda: setattr(net, "act", F.gelu),
        r"net\._heat": lambda: setattr(net, "_heat", 2.0),
        r"net\.config\.loss\['alpha'\]": lambda: net.config.loss.update(alpha=1.0),
        r"net\.mask": lambda: net.mask.zero_(),
        r"net\.table": lambda: net.table.fill(2),
        r"net\.terms": lambda: net.terms.reverse(),
        r"Tuned\.shift": lambda: monkeypatch.setattr(Tuned, "shift", 1.0),
        "GAIN": lambda: monkeypatch.setitem(globals(), "GAIN", 2.0),
    }
    for name, change in changes.items():
        change()
        with pytest.warns(UserWarning, match=f"change of {name}:"):
            step()
        step()


def test_what_forward_does_not_read_may_change(monkeypatch):
    net = Tuned()
    step = trained_once(net)
    net.steps, net._heat = 1, float("1")
    monkeypatch.setitem(globals(), "loss", 0.1)
    net.register_forward_hook(print).remove()
    net.eval()(torch.ones(2))
    nn.init.zeros_(net.weight)
    step()


@pytest.mark.parametrize(
    "change",
    [
        lambda net, _: net.drop.register_forward_pre_hook(print),
        lambda net, _: net.weight.register_hook(torch.neg),
        lambda _, handle: handle.remove(),
    ],
)
def test_a_hook_that_comes_or_goes_warns(change):
    net = Tuned()
    handle = net.register_forward_hook(lambda _, args, y: y + 1)
    step = trained_once(net)
    change(net, handle)
    with pytest.warns(UserWarning, match="change of its hooks"):
        step()


def test_a_variable_of_a_closure_warns():
    beta = 1.0
    runner = poptorch.inferenceModel(lambda x: x * beta)
    runner(torch.ones(1))
    beta = 2.0
    with pytest.warns(UserWarning, match="change of beta"):
        runner(torch.ones(1))


def test_a_change_since_wrapping_warns():
    net = Tuned()
    runner = poptorch.inferenceModel(net)
    net._heat = 2.0
    with pytest.warns(UserWarning, match="change of _heat"):
        runner(torch.ones(2))


class Stateful(nn.GRUCell):
    hidden = None

    def forward(self, x):
        self.hidden = super().forward(x, self.hidden).detach()
        return self.hidden


class Warming(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@pytest.mark.parametrize(("model", "name"), [(Stateful(2, 2), "hidden"), (Warming(), "calls")])
def test_state_that_forward_keeps_in_an_attribute_warns(model, name):
    with pytest.warns(UserWarning, match=f"assigns the attribute {name}.*register_buffer"):
        poptorch.inferenceModel(model)(torch.ones(2))


def test_a_constant_that_forward_keeps_does_not_warn():
    class Cached(nn.Module):
        positions = None

        def forward(self, x):
            if self.positions is None:
                self.positions = torch.arange(2)
            return x + self.positions

    assert poptorch.inferenceModel(Cached())(torch.ones(2)).tolist() == [1, 2]
