"""What `forward` does to Python's state happens on every call, as it does in eager."""

import collections
import copy
import functools
import itertools
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.oracle import assert_trains_as_eager, eager_step, sgd

pytestmark = pytest.mark.filterwarnings("ignore:The model is traced again")


class Stateful(nn.Module):
    def __init__(self, step, **state):
        super().__init__()
        self.step = step
        for name, value in copy.deepcopy(state).items():
            setattr(self, name, value)

    def forward(self, x):
        return self.step(self, x)


def counts(m, x):
    m.calls += 1
    return x * m.calls


def counts_aside(m, x):
    m.calls += 1
    return x + 1


def counts_in_a_dict(m, x):
    m.state["calls"] += 1
    return x * m.state["calls"]


def counts_in_an_array(m, x):
    m.state += 1
    return x * m.state[0]


def warms_up(m, x):
    m.calls += 1
    return x.tanh() if m.calls > 3 else x + 1


def carries(m, x):
    m.state = x * 1 if m.state is None else (m.state + x).detach()
    return m.state * 2


def carries_a_pair(m, x):
    a, b = m.state
    m.state = [b + x, a]
    return a - b


def carries_in_a_list(m, x):
    m.state[0] = m.state[0] + x
    return m.state[0]


def slides(m, x):
    m.state.append(x * 2)
    return sum(m.state)


def adds_in_place(m, x):
    m.state += x
    return m.state * 1


def keeps(m, x):
    m.state = x.softmax(0)
    return m.state * x


def keeps_by_name(m, x):
    m.state["last"] = (x + 1, {"size": len(x)})
    return x * 2


def logs(m, x):
    m.state.append((x.sum(), "sum"))
    return x * 2


def logs_by_name(m, x):
    m.state["sum"].append(x.sum())
    return x * 2


def caches(m, x):
    if m.state is None:
        m.state = torch.arange(2.0).exp()
    return x * m.state


def registers(m, x):
    if not m.calls:
        m.register_buffer("state", torch.arange(2.0))
        m.calls = 1
    return x * m.state


def makes_a_layer(m, x):
    m.act = nn.Softplus(2)
    return m.act(x)


def draws(m, x):
    return x * m.rng.random()


def draws_a_mask(m, x):
    return x * torch.from_numpy(m.rng.random(2) > 0.5)


def iterates(m, x):
    return x * next(m.numbers)


ZEROS = torch.zeros(2)
# The step, the model's state, and whether calls come to need no trace.
CASES = [
    (counts, {"calls": 0}, True),
    (counts_aside, {"calls": 0}, True),
    (counts_in_a_dict, {"state": {"calls": 0}}, True),
    (counts_in_an_array, {"state": np.zeros(1, "f")}, False),
    (warms_up, {"calls": 0}, True),
    (carries, {"state": None}, True),
    (carries_a_pair, {"state": [ZEROS, ZEROS + 1]}, True),
    (carries_in_a_list, {"state": [ZEROS]}, True),
    (slides, {"state": collections.deque(maxlen=2)}, True),
    (adds_in_place, {"state": ZEROS}, True),
    (keeps, {}, True),
    (keeps_by_name, {"state": {}}, True),
    (logs, {"state": []}, True),
    (logs_by_name, {"state": collections.defaultdict(list)}, True),
    (caches, {"state": None}, True),
    (registers, {"calls": 0}, True),
    (makes_a_layer, {}, True),
    (draws, {"rng": random.Random(0)}, False),
    (draws_a_mask, {"rng": np.random.default_rng(0)}, False),
]


def state_of(model):
    def plain(value):
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple | collections.deque):
            return [plain(item) for item in value if not isinstance(item, str)]
        assert type(value) in (torch.Tensor, np.ndarray, int, types.NoneType)
        return value

    return plain([getattr(model, name, None) for name in ("calls", "state")])


def assert_runs_as_eager(step, state, micro_batches, calls):
    model, eager = Stateful(step, **state), Stateful(step, **state)
    scorer = poptorch.inferenceModel(model, poptorch.Options().deviceIterations(micro_batches))
    for _ in range(calls):
        x = torch.randn(2 * micro_batches)
        assert_close(scorer(x), torch.cat([eager(part) for part in x.split(2)]))
        assert_close(state_of(model), state_of(eager))
    return scorer


@pytest.mark.parametrize(("step", "state", "settles"), CASES, ids=[c[0].__name__ for c in CASES])
def test_each_call_does_what_eager_does(step, state, settles, traces):
    scorer = assert_runs_as_eager(step, state, 1, calls=6)
    before = len(traces)
    scorer(torch.ones(2))
    assert (len(traces) == before) == settles


PER_MICRO_BATCH = (counts, counts_aside, adds_in_place, keeps, logs, caches, draws, draws_a_mask)
SEVERAL = {step.__name__: (step, state) for step, state, _ in CASES if step in PER_MICRO_BATCH}


@pytest.mark.parametrize(("step", "state"), SEVERAL.values(), ids=list(SEVERAL))
def test_each_micro_batch_does_what_eager_does(step, state):
    assert_runs_as_eager(step, state, 3, calls=3)


@pytest.mark.parametrize(
    ("step", "state", "line"),
    [(carries, {"state": None}, "m.state ="), (warms_up, {"calls": 2}, r"m.calls \+= 1")],
)
def test_what_micro_batches_cannot_do_is_refused_and_undone(step, state, line):
    model = Stateful(step, **state)
    scorer = poptorch.inferenceModel(model, poptorch.Options().deviceIterations(2))
    with pytest.raises(poptorch.Error, match=f"(?s){line}.*register_buffer"):
        scorer(torch.ones(4))
    assert state_of(model) == state_of(Stateful(step, **state))


def test_a_buffer_may_be_registered_by_the_first_of_several_micro_batches():
    assert_runs_as_eager(registers, {"calls": 0}, 2, calls=2)


class Rotary(nn.Module):
    """Computes a table from a buffer whenever a longer sequence comes."""

    def __init__(self, keep, first_scale=1):
        super().__init__()
        self.layer, self.keep, self.length, self.first_scale = nn.Linear(4, 4), keep, 0, first_scale
        self.register_buffer("frequencies", torch.rand(4))
        keep(self, "table", None)

    def forward(self, x):
        if x.shape[1] > self.length:
            self.length, x = x.shape[1], x if self.first_scale == 1 else x * self.first_scale
            self.keep(self, "table", torch.arange(self.length).outer(self.frequencies).cos())
        return (self.layer(x) * self.table[: x.shape[1]]).pow(2).mean()


@pytest.mark.parametrize("keep", [setattr, nn.Module.register_buffer])
def test_the_first_of_several_micro_batches_may_fill_a_cache(keep):
    model = Rotary(keep)
    eager = copy.deepcopy(model)
    options, optimizer = poptorch.Options(), sgd(eager.parameters())
    options.Training.gradientAccumulation(2)
    trainer = poptorch.trainingModel(model, options, sgd(model.parameters()))
    for length in (3, 3, 5, 2):
        x = torch.randn(4, length, 4)
        trainer(x)
        eager_step(eager, optimizer, x)
        assert_close((model.table, model.layer.weight), (eager.table, eager.layer.weight))


def test_a_cache_is_not_filled_early_if_that_changes_a_result():
    model = Rotary(setattr, first_scale=2)
    scorer = poptorch.inferenceModel(model, poptorch.Options().deviceIterations(2))
    with pytest.raises(poptorch.Error, match="without Python in between"):
        scorer(torch.ones(4, 3, 4))
    assert (model.table, model.length) == (None, 0)


def test_an_iterator_goes_on():
    scorer = poptorch.inferenceModel(Stateful(iterates, numbers=iter(range(9))))
    assert [scorer(torch.ones(1)).item() for _ in range(3)] == [0, 1, 2]


@pytest.mark.parametrize("make", [np.random.default_rng, random.Random])
def test_an_unseeded_generator_draws_on_each_call(make):
    scorer = poptorch.inferenceModel(lambda x: x * make().random())
    assert len({scorer(torch.ones(1)).item() for _ in range(3)}) == 3


def test_a_global_counter_counts():
    calls, numbers = 0, itertools.count(1)

    def function(x):
        nonlocal calls
        calls += 1
        return x * calls

    scorer = poptorch.inferenceModel(function)
    assert all(scorer(torch.ones(1)) == next(numbers) == calls for _ in range(3))


def test_neither_compile_nor_a_failed_call_changes_the_state():
    def step(m, index):
        m.calls += 1
        m.state.append(torch.arange(3)[index])
        return index + 1

    model = Stateful(step, calls=0, state=[])
    scorer = poptorch.inferenceModel(model)
    scorer.compile(torch.tensor([1]))
    with pytest.raises(IndexError):
        scorer(torch.tensor([7]))
    assert (model.calls, model.state) == (0, [])


def test_a_failed_call_leaves_a_full_deque_whole():
    def step(m, index):
        m.state.append(torch.arange(3)[index])
        return index + 1

    model = Stateful(step, state=collections.deque(maxlen=2))
    scorer = poptorch.inferenceModel(model)
    for index in range(3):
        scorer(torch.tensor([index]))
    with pytest.raises(IndexError):
        scorer(torch.tensor([7]))
    assert [x.item() for x in model.state] == [1, 2]


def test_hooks_keep_activations_and_gradients_in_training(traces):
    def run(wrap):
        torch.manual_seed(0)
        model = Stateful(lambda m, x: m.net(x).square().mean(), net=nn.Linear(2, 2))
        kept = {"outputs": [], "gradient": None}

        def hook(_module, _args, y):
            kept["outputs"].append(y.detach())
            y.register_hook(lambda grad: kept.update(gradient=grad))

        model.net.register_forward_hook(hook)
        step = wrap(model)
        for _ in range(5):
            step(torch.randn(3, 2))
        return kept

    def compiled(model):
        return poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), lr=0))

    assert_close(run(compiled), run(lambda model: lambda x: model(x).backward()))


def test_a_cached_function_keeps_no_traced_tensor():
    ramp = functools.cache(lambda size: torch.arange(size))
    poptorch.inferenceModel(lambda x: x + ramp(2))(torch.ones(2))
    assert type(ramp(2)) is torch.Tensor


def test_a_layer_with_parameters_cannot_be_made_in_forward():
    def step(m, x):
        m.layer = nn.Linear(2, 2)
        return m.layer(x)

    model = Stateful(step)
    with pytest.raises(poptorch.Error, match=r"(?s)new layer with parameters.*__init__"):
        poptorch.inferenceModel(model)(torch.ones(2))
    assert not hasattr(model, "layer")


def test_a_layer_made_in_forward_may_take_over_existing_layers():
    def step(m, x):
        if isinstance(m.layer, nn.Linear):
            m.layer = nn.Sequential(m.layer, nn.Tanh())
        return m.layer(x).sum()

    model, x = Stateful(step, layer=nn.Linear(2, 2)), torch.ones(2)
    assert_trains_as_eager(model, [(x,)] * 3)
    assert isinstance(model.layer, nn.Sequential)


def assigns_an_item(x, given):
    given["h"] = given["h"] + x
    return given["h"] * 2


def assigns_an_attribute(x, given):
    given.h = given.h + x
    return given.h * 2


def grows(x, given):
    given.layers[0].append(x * 2)
    return sum(given.layers[0])


def pops(x, given):
    return x + given.pop("h", 1)


@pytest.mark.filterwarnings("ignore:The model keeps recompiling")
@pytest.mark.parametrize(
    ("step", "given"),
    [
        (assigns_an_item, {"h": ZEROS, "other": ZEROS + 1}),
        (assigns_an_attribute, types.SimpleNamespace(h=ZEROS)),
        (grows, types.SimpleNamespace(layers=[[]])),
        (pops, {"h": ZEROS}),
    ],
)
def test_a_container_that_is_given_is_changed(step, given):
    scorer = poptorch.inferenceModel(step)
    for _ in range(2):
        ours, eager = copy.deepcopy(given), copy.deepcopy(given)
        for x in torch.randn(3, 2):
            assert_close(scorer(x, given=ours), step(x, eager))
            assert_close(*(getattr(each, "__dict__", each) for each in (ours, eager)))


def test_a_model_that_stores_a_tensor_can_be_saved(tmp_path):
    model, x = Stateful(keeps), torch.randn(2)
    scorer = poptorch.inferenceModel(model)
    scorer(x)
    scorer.save(tmp_path / "file", export_model=False)
    loaded = poptorch.inferenceModel(model)
    loaded.loadExecutable(tmp_path / "file")
    assert_close(loaded(x), model(x))
