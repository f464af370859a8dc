"""Methods that switch executables in mid-run, against an eager loop that does the same."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like import functional as cf
from tests.oracle import Loss, eager_step

pytestmark = pytest.mark.filterwarnings("ignore:The model keeps recompiling")


class Twins:
    """A compiled run and an eager one, which must agree after every step."""

    def __init__(self, *layers):
        self.model = Loss(nn.Sequential(*layers), F.cross_entropy)
        self.reference = copy.deepcopy(self.model)
        self.optimizer = poptorch.optim.Adam(self.model.parameters(), 0.01, loss_scaling=64)
        self.eager_optimizer = torch.optim.Adam(self.reference.parameters(), 0.01)
        self.trainer = poptorch.trainingModel(self.model, optimizer=self.optimizer)

    def step(self, *batch):
        assert_close(self.trainer(*batch), eager_step(self.reference, self.eager_optimizer, *batch))
        assert_close(self.model.state_dict(), self.reference.state_dict())
        saved = self.optimizer.state_dict()
        assert_close(saved["state"], self.eager_optimizer.state_dict()["state"], check_dtype=False)
        assert saved["ipu_param"]["lossScaling_FLOAT"] == 64


def test_progressive_resizing_and_colout(traces):
    twins = Twins(nn.Conv2d(2, 3, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    for scale in (0.5, 0.5, 1, 0.5, 1):
        x, y = cf.resize_batch(torch.randn(4, 2, 12, 12), torch.randint(3, (4,)), scale)
        twins.step(cf.colout_batch(x), y)
    assert len(traces) == 2


def test_sequence_length_warm_up(traces):
    class ClassesFirst(nn.Module):
        def forward(self, x):
            return x.mT

    twins = Twins(nn.Embedding(5, 4), nn.Linear(4, 5), ClassesFirst())
    for length in (4, 4, 8, 4, 8):
        batch = {"input_ids": torch.randint(5, (3, 8)), "labels": torch.randint(5, (3, 8))}
        twins.step(*cf.set_batch_sequence_length(batch, length).values())
    assert len(traces) == 2


def test_selective_backprop(traces):
    twins = Twins(nn.Linear(4, 3))
    scorer, sizes = poptorch.inferenceModel(twins.model.net), []
    for step in range(6):
        x, y = torch.randn(8, 4), torch.randint(3, (8,))
        if cf.should_selective_backprop(step / 6, step, start=0.3):
            assert_close(scorer(x), twins.reference.net(x))
            x, y = cf.select_using_loss(x, y, scorer, F.cross_entropy)
        twins.step(x, y)
        sizes.append(len(x))
    assert (sizes, len(traces)) == ([8, 8, 4, 8, 4, 8], 3)
    with pytest.raises(TypeError, match="inferenceModel"):
        cf.select_using_loss(x, y, twins.trainer, F.cross_entropy)


def test_freezing_recompiles_only_for_a_new_depth(traces):
    twins, depths = Twins(*(nn.Linear(3, 3) for _ in range(3))), []
    for duration in (0, 0.6, 0.8, 0.9, 1, 1):
        depths.append(cf.freeze_layers(twins.trainer, twins.optimizer, duration)[0])
        cf.freeze_layers(twins.reference, twins.eager_optimizer, duration)
        assert len(twins.optimizer.state_dict()["param_groups"][0]["params"]) == 6 - 2 * depths[-1]
        twins.step(torch.randn(4, 3), torch.randint(3, (4,)))
    assert (depths, len(traces)) == ([0, 0, 1, 1, 2, 2], 3)


def test_freezing_may_empty_a_group():
    model = Loss(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)))
    optimizer = poptorch.optim.AdamW([{"params": layer.parameters()} for layer in model.net])
    trainer, batch = poptorch.trainingModel(model, optimizer=optimizer), torch.randn(2, 4, 3)
    trainer(*batch)
    cf.freeze_layers(trainer, None, 1)
    before = copy.deepcopy(model.net)
    trainer(*batch)
    assert [len(group["params"]) for group in optimizer.param_groups] == [0, 2]
    same = [torch.equal(a.weight, b.weight) for a, b in zip(before, model.net, strict=True)]
    assert same == [True, False]


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [((0.5,), (0, 0)), ((0.75,), (2, 0.5)), ((1,), (4, 1)), ((0.5, 0, 0.75), (1, 0.375))],
)
def test_the_depth_of_freezing(schedule, expected):
    layers = [nn.Linear(1, 1, bias=False) for _ in range(5)]
    model = nn.Sequential(nn.ReLU(), nn.Sequential(*layers[:2]), *layers[2:])
    optimizers = [torch.optim.Adam(model.parameters()) for _ in range(2)]
    model(torch.ones(1)).backward()
    optimizers[0].step()
    assert cf.freeze_layers(model, optimizers, *schedule) == expected
    cf.freeze_layers(model, optimizers, 0)  # There is no thawing.
    trained = {layer.weight for layer in layers[expected[0] :]}
    assert {p for p in model.parameters() if p.requires_grad} == trained == set(optimizers[0].state)
    assert all(set(each.param_groups[0]["params"]) == trained for each in optimizers)


def test_a_bad_schedule_freezes_nothing():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    with pytest.raises(ValueError, match="current_duration"):
        cf.freeze_layers(model, None, 7)
    with pytest.raises(TypeError, match="optimizers"):
        cf.freeze_layers(model, 0.5, 1)
    assert model[0].weight.requires_grad
