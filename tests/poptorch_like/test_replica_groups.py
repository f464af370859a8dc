"""Weights that differ between replica groups. Eagerly, each replica indexes its row."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like import CommGroupType

ONE = poptorch.VariableRetrievalMode.OnePerGroup
GROUPINGS = {
    "consecutive": (CommGroupType.Consecutive, 2, [0, 0, 1, 1, 2, 2]),
    "orthogonal": (CommGroupType.Orthogonal, 2, [0, 1, 2, 0, 1, 2]),
    "each-alone": (CommGroupType.NoGrouping, 0, [0, 1, 2, 3, 4, 5]),
    "one-group": (CommGroupType.Consecutive, 6, [0] * 6),
}


class Net(nn.Module):
    def __init__(self, groups):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(groups, 4, 3))
        self.shared = nn.Linear(3, 2)

    def forward(self, x):
        y = self.shared(x @ self.weight)
        return y, poptorch.identity_loss(y.square(), "mean")


def eagerly(model, x, rows):
    """The outputs of all micro-batches, and their mean loss."""
    pieces = zip(x.chunk(len(rows)), rows, strict=True)
    y = torch.cat([model.shared(piece @ model.weight[row]) for piece, row in pieces])
    return y, y.square().mean()


def replicated(count):
    return poptorch.Options().replicationFactor(count).outputMode(poptorch.OutputMode.All)


@pytest.mark.parametrize("devices", [["cpu"], ["cpu:0", "cpu:1"]], ids=["in-turn", "at-once"])
@pytest.mark.parametrize(("kind", "size", "rows"), GROUPINGS.values(), ids=list(GROUPINGS))
def test_each_group_trains_its_own_row(kind, size, rows, devices):
    model, options = Net(max(rows) + 1), replicated(6).useDevices(devices)
    options.Training.gradientAccumulation(2)
    twin = copy.deepcopy(model)
    ours, theirs = (torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.9) for m in (model, twin))
    trainer = poptorch.trainingModel(model, options, ours)
    trainer.weight.replicaGrouping(kind, size, ONE)
    for x in torch.randn(3, 24, 4):
        expected, loss = eagerly(twin, x, rows * 2)
        theirs.zero_grad()
        loss.backward()
        theirs.step()
        assert_close(trainer(x)[0], expected)
    assert_close(model.state_dict(), twin.state_dict())


def test_tensor_shards_of_one_input_train_as_the_whole_matrix():
    class Shard(nn.Module):
        def __init__(self, weight):
            super().__init__()
            self.weight = nn.Parameter(weight)

        def forward(self, x):
            return poptorch.identity_loss((x @ self.weight) ** 2, "mean")

    whole, x = torch.randn(5, 8, requires_grad=True), torch.randn(6, 5)
    model = Shard(torch.stack(whole.detach().chunk(4, 1)))
    options = replicated(8).inputReplicaGrouping(4, CommGroupType.Consecutive)
    trainer = poptorch.trainingModel(model, options)
    trainer.weight.replicaGrouping(CommGroupType.Orthogonal, 2, ONE)
    trainer(x)
    (x @ whole).square().mean().backward()
    assert_close(torch.cat([*model.weight], 1), whole - 0.01 * whole.grad)


def test_a_grouping_belongs_to_its_executor_and_is_saved_with_it(tmp_path):
    model, options, x = Net(2), replicated(4).deviceIterations(2), torch.randn(8, 4)
    first, second, plain = (poptorch.inferenceModel(model, options) for _ in range(3))
    first.weight.replicaGrouping(CommGroupType.Consecutive, 2, ONE)
    second.weight.replicaGrouping(CommGroupType.Orthogonal, 2, ONE)
    plain.weight.replicaGrouping(CommGroupType.All, 0, ONE)
    assert_close(first(x)[0], eagerly(model, x, [0, 0, 1, 1] * 2)[0])
    assert_close(second(x)[0], eagerly(model, x, [0, 1] * 4)[0])
    assert plain(x)[0].shape == (16, 1, 2)
    first.save(tmp_path / "first")
    loaded = poptorch.load(tmp_path / "first")
    for batch in (x, torch.randn(16, 4)):
        assert_close(loaded(batch)[0], eagerly(model, batch, [0, 0, 1, 1] * 2)[0])
    with pytest.raises(poptorch.Error, match="replica_groups"):
        second.loadExecutable(tmp_path / "first")


def test_a_layers_weight_is_grouped_through_the_executor_too():
    model, x = nn.Sequential(nn.Identity(), nn.Linear(4, 3)), torch.randn(2, 4)
    model[1].bias = nn.Parameter(torch.randn(2, 3))
    poptorch.BeginBlock(model[1], ipu_id=1)
    executor = poptorch.inferenceModel(model, replicated(2).useDevices(["cpu:0", "cpu:1"]))
    executor.model[1].bias.replicaGrouping(CommGroupType.NoGrouping, 1, ONE)
    assert_close(executor(x), x @ model[1].weight.T + model[1].bias)


@pytest.mark.parametrize(
    ("groups", "size", "message"),
    [(3, 2, "a row for each of its 2"), (2, 3, "groups of 3, but there are 4")],
)
def test_a_grouping_that_does_not_fit_is_refused(groups, size, message):
    trainer = poptorch.trainingModel(Net(groups), replicated(4))
    trainer.weight.replicaGrouping(CommGroupType.Consecutive, size, ONE)
    with pytest.raises(poptorch.Error, match=message):
        trainer(torch.randn(4, 4))


def test_misuse_is_refused():
    model = Net(2)
    model.scale = nn.Parameter(torch.tensor(1.0))
    with pytest.raises(poptorch.Error, match="did not come from one"):
        model.weight.replicaGrouping(CommGroupType.NoGrouping, 1, ONE)
    trainer = poptorch.trainingModel(model, replicated(2))
    with pytest.raises(poptorch.Error, match="Scalars cannot"):
        trainer.scale.replicaGrouping(CommGroupType.NoGrouping, 1, ONE)
    trainer.weight.replicaGrouping(CommGroupType.NoGrouping, 1, ONE)
    trainer(torch.randn(4, 4))
    with pytest.raises(AssertionError, match="must be a multiple"):
        trainer(torch.randn(3, 4))
    with pytest.raises(poptorch.Error, match="is compiled"):
        trainer.weight.replicaGrouping(CommGroupType.All, 1, ONE)
    model.register_forward_pre_hook(lambda net, _: net.weight.data.clamp_(-1, 1) is None or None)
    with pytest.raises(poptorch.Error, match="forward writes to weight"):
        trainer(torch.randn(4, 4))
