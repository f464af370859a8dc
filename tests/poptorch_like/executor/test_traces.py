"""A failed guard costs a trace, and a compilation only if the graph has another structure."""

import copy
import math
import random
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.compiler.pipeline import Pipeline
from tests.models import Reads
from tests.oracle import eager_step

pytestmark = pytest.mark.filterwarnings("ignore:The model is traced again")


@pytest.fixture
def compilations(monkeypatch):
    """A list that grows by one with each compilation."""
    seen, compile_ = [], Pipeline.compile
    monkeypatch.setattr(Pipeline, "compile", lambda *args: seen.append(None) or compile_(*args))
    return seen


def test_an_equal_graph_keeps_its_programs(traces, compilations):
    model = Reads(lambda m: 2 if m.name else 3, name="a")
    scorer = poptorch.inferenceModel(model)
    scorer(torch.ones(1))
    model.name = "b"
    assert scorer(torch.ones(1)) == 2
    assert (len(traces), len(compilations)) == (2, 1)


def test_a_layer_that_is_replaced_by_its_like_keeps_the_programs(compilations):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), torch.ones(2)
    scorer = poptorch.inferenceModel(model)
    for model[0], model[1] in ((nn.Linear(2, 2), nn.Tanh()) for _ in range(3)):
        assert_close(scorer(x), model(x))
    assert len(compilations) == 1


def test_a_weight_that_is_tied_to_another_is_followed():
    model, x = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3))), torch.ones(2)
    scorer = poptorch.inferenceModel(model)
    for index in (0, 1):
        model[2].weight = model[index].weight
        assert_close(scorer(x), model(x))


def test_a_switch_that_goes_back_and_forth_is_traced_twice(traces):
    model = Reads(lambda m: torch.ones(1).cumsum(0) if m.on else 3, on=True)
    scorer = poptorch.inferenceModel(model)
    for model.on in (True, False) * 3:
        assert scorer(torch.ones(1)) == (1 if model.on else 3)
    assert len(traces) == 2


USES = {
    "divisor": lambda y, k: (y / k).softmax(1),
    "mix": lambda y, k: k * y + (1 - k) * y.tanh(),
    "power": lambda y, k: y.abs() ** k,
    "bounds": lambda y, k: y.clamp(-k, k),
    "threshold": lambda y, k: y.masked_fill(y > k, k),
    "constant": lambda y, k: y * torch.tensor([k, 1.0]).exp(),
    "where": lambda y, k: torch.where(y > 0, y, k),
    "alpha": lambda y, k: torch.add(y, y.tanh(), alpha=k),
    "filled": lambda y, k: y * torch.full_like(y, k),
    "lerp": lambda y, k: torch.lerp(y, y.tanh(), k),
}


class Annealed(nn.Linear):
    def __init__(self, use):
        super().__init__(2, 2)
        self.use, self.k = use, 0.9

    def forward(self, x):
        return self.use(super().forward(x), self.k).square().mean()


def assert_anneals_as_eager(use, numbers):
    model, x = Annealed(use), torch.randn(8, 2)
    eager = copy.deepcopy(model)
    trainer = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1))
    optimizer = torch.optim.SGD(eager.parameters(), lr=0.1)
    for k in numbers:
        model.k = eager.k = k
        assert_close(trainer(x), eager_step(eager, optimizer, x))
    assert_close(model.state_dict(), eager.state_dict())
    assert type(model.k) is float


@pytest.mark.parametrize("use", USES.values(), ids=list(USES))
def test_a_number_that_keeps_changing_costs_no_compilation(use, compilations):
    assert_anneals_as_eager(use, (0.9, 0.8, 0.7, 0.6, 0.4))
    assert len(compilations) == 2


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -ctx.factor * grad, None


ARITHMETIC = {
    "divisor": USES["divisor"],
    "mix": USES["mix"],
    "power": USES["power"],
    "dividend": lambda y, k: k**2 / y.exp(),
    "comparison": lambda y, k: y * (y > k) * max(k, 0.1),
    "class": lambda y, k: y.sum() * k if isinstance(k, float) else y,
    "backward": Reverse.apply,
}


@pytest.mark.parametrize("use", ARITHMETIC.values(), ids=list(ARITHMETIC))
def test_a_number_that_only_meets_arithmetic_costs_no_trace(use, traces):
    assert_anneals_as_eager(use, (0.9, 0.8, 0.7, 0.6))
    assert len(traces) == 2


PYTHON_USES = {
    "branch": lambda y, k: y * k if k > 0.65 else y.tanh(),
    "math": lambda y, k: y * math.cos(k),
    "type": lambda y, k: y * k if type(k) is float else y,
    "int": lambda y, k: y[: int(8 * k)],
    "zero": lambda y, k: y * k if k - 0.6 else y,
    "text": lambda y, k: y * float(f"{k:.0e}"),
    "half": lambda y, k: (y.detach().half() * k + k).float() * y,
    "numpy": lambda y, k: y * np.exp(k),
}


@pytest.mark.parametrize("use", PYTHON_USES.values(), ids=list(PYTHON_USES))
def test_a_number_whose_value_python_needs_is_followed(use):
    assert_anneals_as_eager(use, (0.9, 0.8, 0.7, 0.6, 0.8))


def test_a_number_that_is_returned_or_logged_stays_a_number():
    def function(x):
        log.append(shares["k"])
        return x * shares["k"], shares["k"] + 1

    shares, log, scorer = {}, [], poptorch.inferenceModel(function)
    for shares["k"] in (1.0, 2.0, 3.0):
        assert scorer(torch.ones(1)) == (shares["k"], shares["k"] + 1)
    assert log == [1, 2, 3]
    assert {type(x) for x in (*log, shares["k"])} == {float}


def test_a_number_that_makes_python_fail_raises_as_in_eager():
    model = Reads(lambda m: 1 / m.k, k=1)
    scorer = poptorch.inferenceModel(model)
    for model.k in (1, 2, 4):
        assert scorer(torch.ones(1)) == 1 / model.k
    model.k = 0
    with pytest.raises(ZeroDivisionError):
        scorer(torch.ones(1))


def test_a_rate_of_dropout_that_keeps_changing_costs_no_compilation(compilations):
    layer = nn.Dropout()
    scorer = poptorch.inferenceModel(layer)
    for layer.p in (0.1, 0.3, 0.5, 0.7):
        y = scorer(torch.ones(4000))
        assert y.max() == pytest.approx(1 / (1 - layer.p))
        assert (y == 0).float().mean() == pytest.approx(layer.p, abs=0.04)
    assert len(compilations) == 2


def test_a_number_that_is_an_argument_costs_no_compilation(compilations):
    scorer = poptorch.inferenceModel(lambda x, offset: x + offset)
    assert [scorer(torch.arange(1), 2**60 + n).item() - 2**60 for n in range(5)] == [*range(5)]
    assert len(compilations) == 2


def test_a_plain_tensor_that_keeps_changing_costs_no_trace(traces):
    model = Reads(lambda m: m.mask, mask=torch.ones(2))
    scorer = poptorch.inferenceModel(model, poptorch.Options().deviceIterations(2))
    for i in range(6):
        model.mask = torch.randn(2) if i % 2 else model.mask.neg_()
        assert_close(scorer(torch.ones(4)), model.mask.repeat(2))
    assert len(traces) == 2


def test_one_warning_names_what_causes_a_trace_on_every_call():
    model = Reads(lambda m: len(m.name), name="")
    scorer = poptorch.inferenceModel(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(15):
            model.name += "a"
            assert scorer(torch.ones(1)) == len(model.name)
    (warning,) = caught
    assert "What keeps changing: name." in str(warning.message)
    assert warning.filename == __file__


def test_a_loaded_executable_follows_a_change(tmp_path):
    poptorch.inferenceModel(nn.Softplus()).compileAndExport(tmp_path / "file", torch.ones(2))
    scorer = poptorch.load(tmp_path / "file")
    scorer.beta = 3
    assert_close(scorer(torch.ones(2)), F.softplus(torch.ones(2), 3))


class Edited(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh())
        self.heat, self.shares, self.skipped = 1.0, {"a": 1.0}, set()
        self.mask, self.calls, self.log = torch.ones(3), 0, []

    def forward(self, x):
        self.calls += 1
        for i, layer in enumerate(self.layers):
            x = x if i in self.skipped else layer(x)
        self.latest = x * self.mask / self.heat
        self.log.append(self.latest.detach().sum())
        return (self.latest - 1).square().mean() * sum(self.shares.values())


def toggle_hook(model, _):
    if hook := vars(model).pop("hook", None):
        hook.remove()
    else:
        model.hook = model.layers[0].register_forward_hook(lambda _, __, y: y.sin())


EDITS = [
    lambda model, k: setattr(model, "heat", k),
    lambda model, k: model.shares.update(a=k),
    lambda model, k: model.shares.update(b=k),
    lambda model, _: model.skipped.symmetric_difference_update({2}),
    lambda model, k: model.mask.data.fill_(k),
    lambda model, k: setattr(model, "mask", torch.full((3,), k)),
    lambda model, _: model.layers[1].train(not model.layers[1].training),
    lambda model, k: model.layers[0].weight.data.mul_(k),
    lambda model, _: model.log.clear(),
    toggle_hook,
]


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_random_edits_between_calls_match_an_eager_twin(seed, memory, monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", "never")
    choices, model = random.Random(seed), Edited()
    eager = copy.deepcopy(model)
    trainer = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), lr=0.05))
    optimizer = torch.optim.SGD(eager.parameters(), lr=0.05)
    for _ in range(40):
        for edit in choices.sample(EDITS, choices.randrange(3)):
            k = choices.uniform(0.8, 1.2)
            edit(model, k)
            edit(eager, k)
        x = torch.randn(16, 3)
        assert_close(trainer(x), eager_step(eager, optimizer, x))
        assert_close((model.calls, model.latest), (eager.calls, eager.latest))
        assert_close(model.log, eager.log)
    assert_close(model.state_dict(), eager.state_dict())


class Compares(nn.Module):
    def forward(self, a, b):
        return a * 2 if a is b else a - b


class Writes(nn.Module):
    def forward(self, a, b):
        return a.add_(1) * b


@pytest.mark.parametrize("cls", [Compares, Writes])
def test_a_file_does_not_assume_that_two_arguments_stay_one_tensor(cls, tmp_path):
    scorer, (x, a, b) = poptorch.inferenceModel(cls()), (torch.randn(3) for _ in range(3))
    scorer(x, x)
    scorer.save(tmp_path / "file")
    assert_close(poptorch.load(tmp_path / "file", trusted=True)(a.clone(), b), cls()(a, b))


def test_repeated_calls_get_a_default_that_follows_variadic_arguments():
    def function(*terms, scale=torch.tensor(3.0)):  # noqa: B008
        return sum(terms) * scale

    scorer = poptorch.inferenceModel(function)
    for a, b in torch.randn(4, 2, 3):
        assert_close(scorer(a, b), function(a, b))


def test_the_arrays_of_old_calls_are_not_all_kept(monkeypatch):
    monkeypatch.setattr("poptorch_like.executor.traces.MAX_ENTRIES", 2)
    scorer = poptorch.inferenceModel(lambda x, array: x * torch.from_numpy(array))
    for i in range(5):
        assert scorer(torch.ones(1), np.full(1, i, np.float32)) == i
    assert len(scorer._traces._families) == 2
