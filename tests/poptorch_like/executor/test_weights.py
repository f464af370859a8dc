import copy
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.models import Custom, batch, linear, normed
from tests.oracle import Loss, eager_step, sgd

pytestmark = pytest.mark.usefixtures("memory")


class Pair:
    """A trainer and an eager twin, which are stepped and changed alike."""

    def __init__(self, model):
        self.model, self.twin = model, copy.deepcopy(model)
        self.optimizer, self.twin_optimizer = sgd(model.parameters()), sgd(self.twin.parameters())
        self.trainer = poptorch.trainingModel(model, optimizer=self.optimizer)

    def step(self):
        data = batch()
        assert_close(self.trainer(*data), eager_step(self.twin, self.twin_optimizer, *data))
        assert_close(self.model.state_dict(), self.twin.state_dict())

    def change(self, edit):
        edit(self.model, self.optimizer)
        edit(self.twin, self.twin_optimizer)


def test_the_host_is_never_stale_even_through_an_old_reference():
    pair = Pair(normed())
    weight, mean = pair.model.net[0].weight, pair.model.net[1].running_mean
    pair.step()
    assert_close((weight, mean), (pair.twin.net[0].weight, pair.twin.net[1].running_mean))
    assert pair.trainer.copyWeightsToHostIfNeeded() is False
    pair.trainer.copyWeightsToHost()
    pair.trainer.copyWeightsToDevice()
    pair.step()


def test_a_scorer_of_a_submodule_follows_the_trainer():
    pair, x = Pair(linear()), batch()[0]
    scorer = poptorch.inferenceModel(pair.model.net)
    for _ in range(3):
        assert_close(scorer(x), pair.twin.net(x))
        pair.step()


def test_two_trainers_share_the_weights_and_the_moments():
    pair = Pair(linear())
    trainers = [pair.trainer, poptorch.trainingModel(pair.model, optimizer=pair.optimizer)]
    for pair.trainer in trainers * 2:
        pair.step()


def test_host_writes_are_seen_without_a_recompile(traces):
    def halved(model, _):
        model.load_state_dict({name: value / 2 for name, value in model.state_dict().items()})

    def new_data(model, _):
        model.net.weight.data = model.net.weight.data * 2

    def transposed_memory(model, _):
        model.net.weight.data = model.net.weight.data.t().contiguous().t()

    def new_moment_data(model, optimizer):
        optimizer.state[model.net.bias]["momentum_buffer"].data = torch.ones(3)

    def new_moment(model, optimizer):
        optimizer.state[model.net.bias]["momentum_buffer"] = -torch.ones(3)

    pair = Pair(linear())
    pair.step()
    for edit in (
        *(halved, new_data, transposed_memory, new_moment_data, new_moment),
        lambda model, _: nn.init.constant_(model.net.bias, 0.5),
        lambda model, _: model.double().float(),
        lambda model, _: model.share_memory(),
        lambda model, optimizer: optimizer.state[model.net.bias]["momentum_buffer"].zero_(),
        lambda _, optimizer: optimizer.state.clear(),
        lambda model, optimizer: eager_step(model, optimizer, torch.ones(1, 4), torch.ones(1, 3)),
    ):
        pair.change(edit)
        pair.step()
    assert len(traces) == 2  # forward can see a weight's strides.


def test_a_write_through_data_is_seen_after_the_explicit_copy():
    pair = Pair(linear())
    pair.step()
    pair.change(lambda model, _: model.net.weight.data.mul_(2))
    pair.trainer.copyWeightsToDevice()
    pair.step()


def test_load_state_dict_reports_keys_and_uploads():
    pair = Pair(linear())
    pair.step()
    state = {"net.bias": torch.ones(3), "other": torch.ones(1)}
    result = pair.trainer.load_state_dict(state, strict=False)
    assert result == pair.twin.load_state_dict(state, strict=False) == (["net.weight"], ["other"])
    pair.step()


def test_replaced_and_added_modules_are_seen():
    net, x = nn.Sequential(nn.Linear(4, 3), nn.Sequential()), batch()[0]
    scorer = poptorch.inferenceModel(net)
    scorer(x)
    net[0].weight = nn.Parameter(torch.ones(3, 4))
    assert_close(scorer(x), net(x))
    net[1].append(nn.Linear(3, 2))
    assert_close(scorer(x), net(x))


def test_state_survives_detach_destroy_and_the_executor_itself():
    pair = Pair(linear())
    pair.step()
    pair.trainer.detachFromDevice()
    pair.step()
    pair.trainer.destroy()
    pair.step()
    pair.trainer = poptorch.trainingModel(pair.model, optimizer=pair.optimizer)
    pair.step()


def test_attaching_uploads_even_what_another_executor_holds():
    net, x = nn.Linear(4, 3), batch()[0]
    first, second = poptorch.inferenceModel(net), poptorch.inferenceModel(net)
    first(x)
    net.weight.data.mul_(2)
    assert_close(second(x), net(x))


def test_a_buffer_written_in_inference_persists():
    model = Custom(lambda self, x: self.total.add_(x.sum()).clone())
    scorer = poptorch.inferenceModel(model, poptorch.Options().deviceIterations(2))
    assert scorer(torch.ones(2)).tolist() == [1, 2]
    assert scorer(torch.ones(2)).tolist() == [3, 4]
    assert model.total == 4


def test_replicas_keep_their_own_buffers_until_the_host_writes_them():
    model = Custom(lambda self, x: self.total.add_(x.sum()).clone())
    options = poptorch.Options().replicationFactor(2).broadcastBuffers(False)
    scorer, x = poptorch.inferenceModel(model, options), torch.tensor([1.0, 10.0])
    scorer(x)
    assert scorer(x).tolist() == [2, 20]
    assert model.total == 2
    model.total.fill_(100)
    assert scorer(x).tolist() == [101, 110]
    model.total.data = torch.tensor(200.0)
    assert scorer(x).tolist() == [201, 210]


def test_named_buffers_are_uploaded():
    model = Custom(lambda self, x: x + self.total)
    scorer = poptorch.inferenceModel(model, poptorch.Options().updatableNamedBuffers(["total"]))
    scorer(torch.zeros(1))
    model.total.data.fill_(3)
    scorer.copyNamedBuffersToDevice()
    assert scorer(torch.zeros(1)) == 3
    with pytest.raises(poptorch.Error, match="totals"):
        poptorch.inferenceModel(model, poptorch.Options().updatableNamedBuffers(["totals"]))(1)


def test_weights_that_are_not_named_are_uploaded_too(monkeypatch):
    monkeypatch.setenv("POPTORCH_FORCE_SHADOWS", "1")
    model = Custom(lambda self: (self.total + 0, self.fc.bias + 0))
    scorer = poptorch.inferenceModel(model, poptorch.Options().updatableNamedBuffers(["total"]))
    scorer()
    model.total.data.fill_(3)
    model.fc.bias.data.fill_(5)
    scorer.copyNamedBuffersToDevice()
    assert_close(scorer(), (torch.tensor(3.0), torch.full((3,), 5.0)))


def test_autograd_refuses_a_graph_saved_before_a_step():
    pair = Pair(linear())
    pair.step()
    loss = pair.model.net.weight.square().sum()
    pair.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("is_poptorch", [False, True])
def test_only_in_a_poptorch_program_does_a_copied_parameter_go_on_training(
    is_poptorch, monkeypatch
):
    """Optimum copies them for each checkpoint. One with fresh values stands still, as in eager."""
    monkeypatch.setitem(sys.modules, "poptorch", poptorch if is_poptorch else None)
    model = Loss(nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)))
    twin, data = copy.deepcopy(model), (torch.randn(5, 3), torch.randn(5, 2))
    trainer = poptorch.trainingModel(model, optimizer=sgd(model.parameters()))
    optimizer = sgd(twin.parameters())
    for _ in range(2):
        assert_close(trainer(*data), eager_step(twin, optimizer, *data))
        model.net[0] = copy.deepcopy(model.net[0])
        twin.net[0] = twin.net[0] if is_poptorch else copy.deepcopy(twin.net[0])
        model.net[1].bias = nn.Parameter(torch.full([2], 3.0))
        twin.net[1].bias = nn.Parameter(torch.full([2], 3.0))
        for each in (model, twin):
            each.net[0].weight.data[-1] = 1
    trainer(*data)
    eager_step(twin, optimizer, *data)
    assert_close(model.state_dict(), twin.state_dict())
