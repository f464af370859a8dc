"""Gradient buffers and moments that another thread clears while the model is compiled."""

import copy
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.compiler.executable import Role, Slot
from poptorch_like.functional.ema import track_ema
from poptorch_like.ops.ir import TensorType
from poptorch_like.runtime.state.zeros import Zeros
from tests.oracle import Loss, assert_trains_as_eager, eager_step, sgd

HOST = torch.device("cpu")
MOMENT = Slot(Role.MOMENT, TensorType(torch.float32, (512, 640)))


@pytest.fixture
def prepared(monkeypatch):
    """The shapes of the large tensors that were asked for."""
    shapes, prepare = [], Zeros.prepare

    def noting(zeros, slots):
        shapes.extend(slot.type.shape for slot in slots.values() if len(slot.type.shape) > 1)
        prepare(zeros, slots)

    monkeypatch.setattr(Zeros, "prepare", noting)
    return shapes


def wide():
    return Loss(nn.Sequential(nn.Linear(512, 640), nn.Tanh(), nn.Linear(640, 512)))


def _drop(_result):
    pass


def batch():
    return torch.randn(2, 512), torch.randn(2, 512)


def test_each_tensor_is_zero_and_has_memory_of_its_own(monkeypatch):
    monkeypatch.setattr(torch, "empty", torch.ones)
    zeros = Zeros()
    zeros.prepare(dict.fromkeys(map(str, range(20)), MOMENT))
    taken = [zeros.take(torch.float32, (1, 640, 512), HOST) for _ in range(22)]
    assert_close(taken, [torch.zeros(1, 640, 512)] * 22)
    assert len({x.data_ptr() for x in taken}) == 22
    assert all(x.is_contiguous() and not x._is_view() for x in taken)


def test_a_slot_that_is_named_again_gets_no_second_tensor(monkeypatch):
    made, empty = [], torch.empty
    monkeypatch.setattr(torch, "empty", lambda *a, **k: made.append(a) or empty(*a, **k))
    zeros = Zeros()
    zeros.prepare({"a": MOMENT})
    zeros.prepare({"a": MOMENT, "b": MOMENT})
    zeros.discard()
    assert len(made) == 2


def test_only_weights_that_get_a_gradient_get_memory(prepared):
    model = wide()
    model.unused, model.detached = nn.Linear(1024, 1024), nn.Linear(512, 1024)
    model.register_forward_pre_hook(lambda module, args: _drop(module.detached(args[0])))
    assert_trains_as_eager(model, [batch(), batch()])
    assert sorted(prepared) == [(512, 640)] * 2 + [(640, 512)] * 2


def test_a_call_that_passes_one_tensor_twice_prepares_memory_too(prepared):
    x, _ = batch()
    assert_trains_as_eager(wide(), [(x, x)])
    assert sorted(prepared) == [(512, 640)] * 2 + [(640, 512)] * 2


def test_moments_that_exist_are_kept(prepared):
    model = wide()
    optimizer = sgd(model.parameters())
    eager_step(model, optimizer, *batch())
    reference, twin = copy.deepcopy((model, optimizer))
    poptorch.trainingModel(model, optimizer=optimizer)(*(last := batch()))
    eager_step(reference, twin, *last)
    assert_close(model.state_dict(), reference.state_dict())
    assert sorted(prepared) == [(512, 640), (640, 512)]


@pytest.mark.parametrize("case", ["channels_last", "complex", "nonzero", "averaged"])
def test_no_memory_is_prepared_that_nothing_takes(case, prepared):
    layer = nn.Conv2d(4, 6, 3, dtype=torch.cfloat if case == "complex" else None)
    if case == "channels_last":
        layer.to(memory_format=torch.channels_last)
    model = Loss(layer, lambda y, _: poptorch.identity_loss(y.abs(), "mean"))
    optimizer = (torch.optim.Rprop if case == "nonzero" else sgd)(model.parameters())
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    if case == "averaged":
        track_ema(trainer)
    trainer(torch.randn(2, 4, 3, 3, dtype=layer.weight.dtype), torch.zeros(2))
    moments = 1 if case in ("nonzero", "averaged") else 0
    assert sum(shape[:4] == layer.weight.shape for shape in prepared) == 1 + moments


def test_a_model_that_is_only_exported_gets_none(prepared, tmp_path):
    poptorch.trainingModel(wide()).compileAndExport(tmp_path / "step", *batch())
    assert prepared == []


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="Linux only")
def test_prepared_memory_may_lie_in_huge_pages():
    zeros = Zeros()
    zeros.prepare({"moment": MOMENT})
    tensor, listing = zeros.take(*MOMENT.type, HOST), Path("/proc/self/smaps").read_text()
    mappings = re.findall(r"(?ms)^(\w+)-(\w+) .*?^VmFlags:(.*?)$", listing)
    flags = next(flags for _, end, flags in mappings if tensor.data_ptr() < int(end, 16))
    assert "hg" in flags.split()
