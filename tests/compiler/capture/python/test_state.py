"""A change of anything that `forward` has read reaches the next call, as it does in eager."""

import collections
import contextvars
import ctypes
import dataclasses
import datetime
import functools
import io
import multiprocessing
import operator
import os
import queue
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.modules.module import register_module_forward_hook
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.compiler.capture.python import state
from tests.models import Reads

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

GAIN = 1.0
loss = None
"""Shares its name with an attribute that `Layer` reads."""
config = types.ModuleType("config")
config.k = 1.0


class Settings:
    k = 1.0

    @property
    def doubled(self):
        return 2 * self.k

    def __getitem__(self, _):
        return self.k


@dataclasses.dataclass(slots=True)
class Slotted:
    k: float = 1.0


class Packed(ctypes.Structure):
    _fields_ = (("flag", ctypes.c_bool), ("k", ctypes.c_double))


def imported(_):
    import settings_of_a_test

    return settings_of_a_test.k


def with_default(_, k=1.0):
    return k


def closure():
    k = 1.0

    def change(_):
        nonlocal k
        k = 2.0

    return Reads(lambda _: k), change


def held(value, read, change):
    """`read` and `change` get the value, which is an attribute of the model."""
    return Reads(lambda m: read(m.value), value=value), lambda m: change(m.value)


def set_k(holder):
    holder.k = 2.0


def local():
    value = threading.local()
    value.k = 1.0
    return value


def space():
    return types.SimpleNamespace(k=1.0)


def viewed():
    shares = {"a": 1.0}
    return Reads(lambda m: sum(m.view), view=shares.values()), lambda _: shares.update(a=2.0)


def proxied():
    settings = Settings()
    return Reads(lambda m: m.proxy.k, proxy=weakref.proxy(settings)), lambda _: set_k(settings)


def noted_tensor():
    tensor = torch.ones(1)
    tensor.k = 1.0
    return tensor


def weakly_held():
    settings = Settings()
    table = weakref.WeakValueDictionary(a=settings)
    return Reads(lambda m: m.table["a"].k, table=table), lambda _: set_k(settings)


@dataclasses.dataclass
class Matched:
    only_matched: float = 1.0


def match_by_keyword(value):
    match value:
        case Matched(only_matched=k):
            return k


def match_by_position(value):
    match value:
        case Matched(k):
            return k


def set_matched(value):
    value.only_matched = 2.0


def put(key, value):
    return lambda items: operator.setitem(items, key, value)


CHANGES = {
    "weak proxy": proxied,
    "attribute": lambda: (Reads(lambda m: m.k, k=1.0), set_k),
    "int to float": lambda: (Reads(lambda m: 1 + isinstance(m.k, float), k=2), set_k),
    "added attribute": lambda: (Reads(lambda m: getattr(m, "k", 1.0)), set_k),
    "deleted attribute": lambda: (
        Reads(lambda m: 1 + hasattr(m, "k"), k=0),
        lambda m: delattr(m, "k"),
    ),
    "computed name": lambda: (
        Reads(lambda m: getattr(m, f"k{1}"), k1=1.0),
        lambda m: setattr(m, "k1", 2),
    ),
    "name in a local": lambda: held(space(), lambda v, name="k": getattr(v, name), set_k),
    "computed name of an item": lambda: held(
        [space()], lambda v: getattr(v[0], "K".lower()), lambda v: set_k(v[0])
    ),
    "vars": lambda: held(space(), lambda v: sum(vars(v).values()), set_k),
    "attrgetter": lambda: held(space(), lambda v: operator.attrgetter("k")(v), set_k),
    "kept attrgetter": lambda: held(
        (operator.attrgetter("k"), space()), lambda v: v[0](v[1]), lambda v: set_k(v[1])
    ),
    "view of a dict": viewed,
    "array of objects": lambda: held(np.array([space()]), lambda v: v[0].k, lambda v: set_k(v[0])),
    "shared value": lambda: held(
        multiprocessing.RawValue("d", 1.0), lambda v: v.value, lambda v: setattr(v, "value", 2.0)
    ),
    "shared unsigned value": lambda: held(
        multiprocessing.RawValue("I", 1), lambda v: v.value, lambda v: setattr(v, "value", 2)
    ),
    "shared array": lambda: held(multiprocessing.RawArray("f", [1]), lambda v: v[0], put(0, 2)),
    "structure": lambda: held(Packed(k=1), lambda v: v.k, set_k),
    "row of a structured array": lambda: held(
        np.ones(1, [("k", "f8")])[0], lambda v: float(v["k"]), put("k", 2)
    ),
    "mask of an array": lambda: held(
        np.ma.array([1.0, 2.0], mask=[False, False]), lambda v: float(v.sum()), put(0, np.ma.masked)
    ),
    "shared event": lambda: held(
        multiprocessing.Event(), lambda v: 1 + v.is_set(), lambda v: v.set()
    ),
    "lock": lambda: held(threading.Lock(), lambda v: 1 + v.locked(), lambda v: v.acquire()),
    "text in memory": lambda: held(
        io.StringIO("1"), lambda v: int(v.getvalue()), lambda v: v.write("2")
    ),
    "format string": lambda: held(
        ("{0.k}", space()), lambda v: float(v[0].format(v[1])), lambda v: set_k(v[1])
    ),
    "requires_grad turned on": lambda: held(
        torch.ones(1), lambda v: 1 + v.requires_grad, lambda v: v.requires_grad_()
    ),
    "requires_grad turned off": lambda: held(
        torch.ones(1, requires_grad=True),
        lambda v: 1 + v.requires_grad,
        lambda v: v.requires_grad_(False),
    ),
    "key of a dict": lambda: held({Settings(): 0}, lambda v: min(v).k, lambda v: set_k(min(v))),
    "tensor as a key": lambda: held({torch.ones(2): 0}, min, lambda v: min(v).mul_(2)),
    "weak dict": weakly_held,
    "keyword pattern": lambda: held(Matched(), match_by_keyword, set_matched),
    "positional pattern": lambda: held(Matched(), match_by_position, set_matched),
    "attribute of a tensor": lambda: held(noted_tensor(), lambda v: v.k, set_k),
    "shadowed class attribute": lambda: held(Settings(), lambda v: v.k, set_k),
    "property": lambda: held(Settings(), lambda v: v.doubled, set_k),
    "special method": lambda: held(Settings(), lambda v: v[0], set_k),
    "slot": lambda: held(Slotted(), lambda v: v.k, set_k),
    "thread local": lambda: held(local(), lambda v: v.k, set_k),
    "closure": closure,
    "partial": lambda: held(
        functools.partial(with_default, k=1.0), lambda v: v(0), lambda v: v.keywords.update(k=2)
    ),
    "iterated dict": lambda: held({"a": 1.0}, lambda v: sum(v.values()), put("b", 5.0)),
    "order of a dict": lambda: held(
        collections.OrderedDict(a=1, b=2),
        lambda v: next(iter(v.values())),
        lambda v: v.move_to_end("a"),
    ),
    "UserDict": lambda: held(collections.UserDict(a=1), lambda v: v["a"], put("a", 2)),
    "empty list": lambda: held([], lambda v: 1 + len(v), lambda v: v.append(1)),
    "long list": lambda: held([1.0] * 50_000, lambda v: v[-2], put(-2, 2.0)),
    "nested": lambda: held(
        ({"a": [space()]},), lambda v: v[0]["a"][0].k, lambda v: set_k(v[0]["a"][0])
    ),
    "set": lambda: held({1}, lambda v: 1 + (2 in v), lambda v: v.add(2)),
    "deque": lambda: held(collections.deque([1, 2]), lambda v: v[0], lambda v: v.rotate()),
    "long array": lambda: held(np.ones(9999, "f"), lambda v: torch.from_numpy(v).max(), put(77, 2)),
    "context variable": lambda: held(
        contextvars.ContextVar("k", default=1), lambda v: v.get(), lambda v: v.set(2)
    ),
    "tensor in place": lambda: held(torch.ones(2), lambda v: v, lambda v: v.mul_(2)),
    "tensor through data": lambda: held(torch.ones(2), lambda v: v, lambda v: v.data.mul_(2)),
    "tensor read by Python": lambda: held(
        torch.ones(()), lambda v: v.item(), lambda v: v.numpy().fill(2)
    ),
    "replaced tensor": lambda: (
        Reads(lambda m: m.k, k=torch.ones(2)),
        lambda m: setattr(m, "k", torch.zeros(1)),
    ),
    "attribute of a parameter": lambda: (
        Reads(lambda m: getattr(m.w, "k", 1), w=nn.Parameter(torch.ones(1))),
        lambda m: set_k(m.w),
    ),
    "replaced forward": lambda: (
        nn.Sequential(nn.ReLU()),
        lambda m: setattr(m[0], "forward", torch.neg),
    ),
    "replaced class": lambda: (
        nn.Sequential(nn.ReLU()),
        lambda m: setattr(m[0], "__class__", nn.Tanh),
    ),
    "repeated layer": lambda: (nn.Sequential(nn.Tanh()), lambda m: m.append(m[0])),
    "forward hook": lambda: (nn.Tanh(), lambda m: m.register_forward_hook(lambda *a: 2 * a[2])),
    "attribute of torch's layer": lambda: (nn.Softplus(), lambda m: setattr(m, "beta", 3)),
}


def assert_follows(model, change):
    scorer, x = poptorch.inferenceModel(model), torch.tensor([1.0, 2.0])
    before = [scorer(x) for _ in range(3)][-1]  # The third call takes the fast path.
    change()
    expected = model(x)
    assert not torch.equal(before, expected)
    assert_close([scorer(x), scorer(x)], [expected, expected])


@pytest.mark.parametrize("make", CHANGES.values(), ids=list(CHANGES))
def test_a_change_of_the_model_is_followed(make):
    model, change = make()
    assert_follows(model, lambda: change(model))


GLOBAL_CHANGES = {
    "global": (lambda _: GAIN, lambda patch: patch.setitem(globals(), "GAIN", 2.0)),
    "class": (lambda _: Settings.k, lambda patch: patch.setattr(Settings, "k", 2.0)),
    "module": (lambda _: config.k, lambda patch: patch.setattr(config, "k", 2.0)),
    "imported module": (imported, lambda patch: patch.setattr(config, "k", 2.0)),
    "default": (with_default, lambda patch: patch.setattr(with_default, "__defaults__", (2.0,))),
    "method": (lambda m: m.twice(), lambda patch: patch.setattr(Reads, "twice", lambda _: 3)),
    "torch's function": (
        lambda _: F.selu(torch.ones(1)),
        lambda patch: patch.setattr(F, "selu", torch.neg),
    ),
    "environment": (lambda _: int(os.getenv("GAIN", "1")), lambda patch: patch.setenv("GAIN", "2")),
}


@pytest.mark.parametrize(("read", "change"), GLOBAL_CHANGES.values(), ids=list(GLOBAL_CHANGES))
def test_a_change_outside_the_model_is_followed(read, change, monkeypatch):
    monkeypatch.setitem(sys.modules, "settings_of_a_test", config)
    monkeypatch.setattr(Reads, "twice", lambda _: 2, raising=False)
    assert_follows(Reads(read), lambda: change(monkeypatch))


def test_a_hook_for_all_modules_comes_and_goes():
    layer, x = nn.Tanh(), torch.ones(2)
    scorer = poptorch.inferenceModel(layer)
    scorer(x)
    with register_module_forward_hook(lambda _module, _args, y: 2 * y):
        assert_close(scorer(x), 2 * x.tanh())
    assert_close(scorer(x), x.tanh())


def test_autocast_around_the_call_is_followed():
    layer, x = nn.Linear(3, 2), torch.randn(4, 3)
    scorer = poptorch.inferenceModel(layer)
    for dtype in (None, torch.bfloat16, torch.float16, None):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            assert_close(scorer(x), layer(x))


def test_the_default_dtype_is_followed():
    scorer = poptorch.inferenceModel(lambda x: x + torch.ones(2))
    assert scorer(torch.ones(2)).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert scorer(torch.ones(2, dtype=torch.float32)).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_model_that_asks_for_the_grad_mode_gets_the_callers():
    scorer = poptorch.inferenceModel(lambda x: x + torch.is_grad_enabled())
    for enabled in (False, True, False):
        with torch.set_grad_enabled(enabled):
            assert scorer(torch.zeros(1)) == enabled


class Reverse(torch.autograd.Function):
    factor = 1.0
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, grad: -Reverse.factor * grad)


def test_what_the_backward_pass_reads_is_followed(monkeypatch):
    model = Reads(lambda m: Reverse.apply(m.w).sum(), w=nn.Parameter(torch.zeros(1)))
    trainer = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), lr=1))

    def step():
        before = model.w.item()
        trainer(torch.ones(()))
        return model.w.item() - before

    assert step() == 1
    monkeypatch.setattr(Reverse, "factor", 0.5)
    assert step() == 0.5
    with model.w.register_hook(lambda grad: 4 * grad):
        assert step() == 2
    assert step() == 0.5


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.loss, self.steps, self.history = {"alpha": 0.5}, 0, []

    def forward(self, x):
        return super().forward(x) * self.loss["alpha"] * GAIN


def test_what_forward_does_not_read_may_change(monkeypatch, traces):
    layer, x = Layer(), torch.ones(2)
    scorer = poptorch.inferenceModel(layer)
    scorer(x)
    layer.steps, layer.loss["alpha"] = 1, float("0.5")
    layer.history.append(1)
    monkeypatch.setitem(globals(), "loss", 0.1)
    layer.register_forward_hook(print).remove()
    nn.init.zeros_(layer.weight)
    with torch.no_grad():
        assert_close(scorer(x), layer(x))
    assert len(traces) == 1


def test_a_model_beyond_the_size_limit_is_traced_on_each_call(monkeypatch, traces):
    monkeypatch.setattr(state, "MAX_OBJECTS", 200)
    model = Reads(lambda m: m.rows[-1][0], rows=[[1.0] for _ in range(500)])
    assert_follows(model, lambda: model.rows[-1].insert(0, 2.0))
    assert len(traces) == 5


def test_a_refusal_cannot_be_caught_by_the_model():
    def function(x):
        try:
            return x / float(x.max())
        except Exception:
            return x

    with pytest.raises(poptorch.Error, match=r"(?s)reads a tensor's value.*x\.max"):
        poptorch.inferenceModel(function)(torch.ones(2))


def test_a_profiler_goes_on_after_a_trace():
    def profiler(*_):
        pass

    sys.setprofile(profiler)
    try:
        poptorch.inferenceModel(torch.neg).compile(torch.ones(1))
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize(
    "read",
    [
        lambda: time.perf_counter_ns(),
        lambda: time.clock_gettime_ns(time.CLOCK_MONOTONIC),
        lambda: datetime.datetime.now().timestamp() * 1e6,
    ],
    ids=["time", "clock_gettime", "datetime"],
)
def test_each_call_reads_the_clock(read):
    scorer = poptorch.inferenceModel(lambda x: x + read())
    for _ in range(3):
        assert read() <= scorer(torch.zeros((), dtype=torch.float64)).item() <= read()


@pytest.mark.parametrize(
    "read", [lambda path: float(path.read_text()), lambda path: np.loadtxt(path).item()]
)
def test_each_call_reads_a_file(read, tmp_path):
    scorer = poptorch.inferenceModel(lambda x: x * read(tmp_path / "gain"))
    for gain in range(3):
        (tmp_path / "gain").write_text(str(gain))
        assert scorer(torch.ones(1)).item() == gain


def test_each_call_reads_on_in_a_stream_and_a_queue():
    lines, numbers = io.StringIO("1\n2\n3\n"), queue.SimpleQueue()
    for number in (10, 20, 30):
        numbers.put(number)
    for read, unit in ((lambda: int(lines.readline()), 1), (lambda: numbers.get(), 10)):
        scorer = poptorch.inferenceModel(lambda x, read=read: x * read())
        assert [scorer(torch.ones(1)).item() for _ in range(3)] == [unit, 2 * unit, 3 * unit]


def test_type_gives_the_class_that_a_tensor_has_in_eager():
    class Mask(torch.Tensor):
        pass

    def classes(x, mask):
        found = [type(each) for each in (x, x + 1, layer.weight, mask, 1)]
        return x + (found == [torch.Tensor, torch.Tensor, nn.Parameter, Mask, int])

    layer, x = nn.Linear(1, 1), torch.zeros(1)
    assert poptorch.inferenceModel(classes)(x, x.clone().as_subclass(Mask)).item() == 1
    assert "type" not in globals()


def test_forward_can_tell_that_a_tensor_is_passed_twice():
    def kernel(a, b):
        return a * b + (a is b)

    scorer, x, y = poptorch.inferenceModel(kernel), torch.randn(2), torch.randn(2)
    for pair in [(x, y)] * 3 + [(x, x)] * 3 + [(x, x.detach()), (y, y), (y, x)]:
        assert_close(scorer(*pair), kernel(*pair))
