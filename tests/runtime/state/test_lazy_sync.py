"""With device copies, as on a GPU, the host model is refreshed when it is read, and only then."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.runtime.state import store
from tests.models import batch, normed
from tests.oracle import eager_step
from tests.versions import fails_on_oldest_torch


class Run:
    """A trainer and its eager twin, and a count of the copies between host and device."""

    def __init__(self, monkeypatch):
        self.copies, self._uploaded = [], weakref.WeakSet()
        for name in ("download", "upload"):
            monkeypatch.setattr(
                store.DeviceBuffer, name, self._counted(getattr(store.DeviceBuffer, name))
            )
        self.model = normed()
        self.twin = copy.deepcopy(self.model)
        self.weight, self.twin_weight = self.model.net[0].weight, self.twin.net[0].weight
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.1)
        self.twin_optimizer = torch.optim.Adam(self.twin.parameters(), lr=0.1)
        self.trainer = poptorch.trainingModel(self.model, optimizer=self.optimizer)

    def _counted(self, method):
        copies, uploaded = self.copies, self._uploaded

        def counted(device_buffer):
            if method.__name__ == "upload":
                uploaded.add(device_buffer)
            if device_buffer in uploaded:  # An earlier test's executor may be collected now.
                copies.append(method.__name__)
            method(device_buffer)

        return counted

    def step(self, rows=6):
        data = batch(rows)
        assert_close(self.trainer(*data), eager_step(self.twin, self.twin_optimizer, *data))


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setenv("POPTORCH_FORCE_SHADOWS", "1")
    run = Run(monkeypatch)
    run.step()
    assert "download" not in run.copies
    run.copies.clear()
    return run


def test_steps_copy_nothing_and_a_read_fetches_one_tensor_once(run):
    scheduler = torch.optim.lr_scheduler.StepLR(run.optimizer, 100)
    for _ in range(2):
        run.step()
        scheduler.step()
        run.model.train().zero_grad()
    assert sum(x.numel() for x in run.model.parameters()) == 48
    assert isinstance(run.weight, nn.Parameter) and run.copies == []
    assert_close([run.weight * 1, run.weight * 1], [run.twin_weight] * 2)
    run.step()
    assert run.copies == ["download"]


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    assert b"poptorch" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def assigned(weight):
    other = nn.Parameter(torch.zeros(1))
    other.data = weight
    return other


READS = {
    "torch.tensor": lambda model, optimizer, weight: torch.tensor(weight),
    "as_tensor": lambda model, optimizer, weight: torch.as_tensor(weight, dtype=torch.float64),
    "new_tensor": lambda model, optimizer, weight: torch.ones(1).new_tensor(weight),
    "torch.Tensor": lambda model, optimizer, weight: torch.Tensor(weight),
    "assigned as data": lambda model, optimizer, weight: assigned(weight),
    "old reference": lambda model, optimizer, weight: weight + 0,
    "in a list": lambda model, optimizer, weight: torch.cat([weight, weight]),
    "by keyword": lambda model, optimizer, weight: torch.add(torch.ones(1), other=weight),
    "data": lambda model, optimizer, weight: weight.data.numpy(),
    "tolist": lambda model, optimizer, weight: weight.tolist(),
    "copied into": lambda model, optimizer, weight: torch.empty(5, 4).copy_(weight),
    "state_dict": lambda model, optimizer, weight: model.state_dict(),
    "eager call": lambda model, optimizer, weight: model.eval().net(torch.ones(2, 4)),
    "deepcopy": lambda model, optimizer, weight: copy.deepcopy(model).state_dict(),
    "pickle": lambda model, optimizer, weight: pickle.loads(pickle.dumps(weight)),
    "torch.save": lambda model, optimizer, weight: saved(model).state_dict(),
    "safetensors": lambda model, optimizer, weight: safetensors.torch.load(
        safetensors.torch.save(dict(model.named_parameters()))
    ),
    "a moment": lambda model, optimizer, weight: optimizer.state[weight]["exp_avg"] + 0,
    "saved moments": lambda model, optimizer, weight: saved(optimizer.state_dict())["state"],
    "copied moments": lambda model, optimizer, weight: copy.deepcopy(optimizer.state[weight]),
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("name", READS)
def test_every_read_sees_the_trained_values(run, name):
    ours = READS[name](run.model, run.optimizer, run.weight)
    assert_close(ours, READS[name](run.twin, run.twin_optimizer, run.twin_weight))


def test_a_constructor_passes_its_gradient_to_the_weight(run):
    torch.as_tensor(run.weight, dtype=torch.float64).sum().backward()
    assert run.weight.is_leaf
    assert_close(run.weight.grad, torch.ones(5, 4))


def test_a_tensor_that_took_the_weight_as_its_data_follows_training(run):
    other = assigned(run.weight)
    for _ in range(2):
        run.step()
        assert_close(other, run.twin_weight)


def test_an_array_that_a_weight_was_made_from_follows_training(run):
    array = run.weight.detach().numpy().copy()
    run.weight.data = torch.from_numpy(array)
    run.step()
    assert_close(torch.tensor(array), run.twin_weight)


@pytest.mark.parametrize("mapped", ["safetensors", "torch.save"])
@fails_on_oldest_torch("torch 2.11 cannot move a storage out of its file")
def test_weights_in_a_mapped_checkpoint_stay_on_the_device_too(run, mapped, tmp_path):
    state = copy.deepcopy(run.model.state_dict())
    if mapped == "safetensors":
        safetensors.torch.save_file(state, tmp_path / "file")
        run.weight.data = safetensors.torch.load_file(tmp_path / "file")["net.0.weight"]
    else:
        torch.save(state, tmp_path / "file")
        run.weight.data = torch.load(tmp_path / "file", mmap=True)["net.0.weight"]
    for _ in range(3):
        run.copies.clear()
        run.step()
    assert run.copies == []
    assert_close(run.weight, run.twin_weight)


@pytest.mark.parametrize("view", [lambda w: w.data, lambda w: w.detach().numpy()])
def test_a_write_that_no_version_counts_reaches_the_next_step(run, view):
    for value in (0.5, -0.5):
        view(run.weight)[1, 2] = view(run.twin_weight)[1, 2] = value
        run.step()


def test_memory_that_other_processes_can_read_is_never_stale(run):
    run.model.share_memory()
    run.step()
    assert type(run.weight) is nn.Parameter


def test_a_copy_of_the_model_has_plain_tensors(run):
    twin = copy.deepcopy(run.model)
    assert {type(x) for x in twin.parameters()} == {nn.Parameter}
    assert {type(x) for x in twin.buffers()} == {torch.Tensor}


def test_a_view_that_is_kept_follows_training_until_it_is_dropped(run):
    view = run.weight.detach()[0]
    run.step()
    assert_close(view, run.twin_weight[0])
    del view
    run.copies.clear()
    run.step()
    assert run.copies == []


def test_a_write_to_a_part_keeps_the_training_of_the_rest(run):
    with torch.no_grad():
        run.weight[0] = run.twin_weight[0] = 1
    run.step()
    assert run.copies == ["download", "upload"]


def test_a_scorer_on_the_same_device_needs_no_copy_and_one_on_the_host_gets_it(run, monkeypatch):
    x, near = batch()[0], poptorch.inferenceModel(run.model.net[0])
    near(x)
    run.copies.clear()
    run.step()
    assert_close(near(x), run.twin.net[0](x))
    assert run.copies == []
    monkeypatch.setenv("POPTORCH_FORCE_SHADOWS", "0")
    far = poptorch.inferenceModel(run.model.net[0])
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(store, "device_buffer", store.DeviceBuffer)
        far(x)
    run.step()
    assert_close(far(x), run.twin.net[0](x))


def test_a_recompile_loses_nothing(run):
    for rows in (8, 6, 8):
        run.step(rows)


@pytest.mark.parametrize("end", ["destroy", "detachFromDevice", "collected"])
def test_the_end_of_an_executor_brings_everything_home(run, end):
    if end == "collected":
        run.trainer = None
        gc.collect()
    else:
        getattr(run.trainer, end)()
    moment = run.optimizer.state[run.weight]["exp_avg"]
    assert (type(run.weight), type(moment)) == (nn.Parameter, torch.Tensor)
    assert_close(run.model.state_dict(), run.twin.state_dict())


def test_the_explicit_copy_says_whether_it_was_needed(run):
    assert [run.model.copyWeightsToHostIfNeeded() for _ in range(2)] == [True, False]


def test_on_the_cpu_no_class_is_swapped(monkeypatch):
    monkeypatch.setenv("POPTORCH_FORCE_SHADOWS", "0")
    monkeypatch.setenv("POPTORCH_DEVICES", "cpu")
    run = Run(monkeypatch)
    run.weight.data = run.weight.data.t().contiguous().t()
    run.step()
    assert {type(x) for x in run.model.parameters()} == {nn.Parameter}
