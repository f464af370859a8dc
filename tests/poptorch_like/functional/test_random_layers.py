"""Stochastic depth and gyro dropout. They draw, so they follow eager in distribution."""

import copy
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like import functional as cf
from tests.oracle import Loss, eager_step, sgd


class Bottleneck(nn.Module):
    """Has the parts of torchvision's block."""

    def __init__(self, downsample=False):
        super().__init__()
        for i in "123":
            self.add_module(f"conv{i}", nn.Conv2d(3, 3, 1, bias=False))
            self.add_module(f"bn{i}", nn.BatchNorm2d(3))
        self.relu = nn.ReLU(inplace=True)
        self.downsample = nn.Conv2d(3, 3, 1) if downsample else None

    def branch(self, x):
        x = self.bn1(self.conv1(x)).relu()
        return self.bn3(self.conv3(self.bn2(self.conv2(x)).relu()))

    def shortcut(self, x):
        return self.downsample(x) if self.downsample else x

    def forward(self, x):
        return (self.branch(x) + self.shortcut(x)).relu()


@pytest.fixture(autouse=True)
def _torchvision(monkeypatch):
    stand_in = SimpleNamespace(Bottleneck=Bottleneck)
    monkeypatch.setitem(sys.modules, "torchvision.models.resnet", stand_in)


def deepened(*blocks, **settings):
    return cf.apply_stochastic_depth(nn.Sequential(*blocks), "ResNetBottleneck", **settings)


def test_losing_a_subclasses_forward_is_logged(caplog):
    class Doubling(Bottleneck):
        def forward(self, x):
            return 2 * super().forward(x)

    deepened(Bottleneck(), Doubling())
    assert caplog.messages == ["Doubling is replaced, and its own forward is lost."]


@pytest.fixture(params=["eager", "compiled"])
def wrap(request):
    return poptorch.inferenceModel if request.param == "compiled" else lambda model: model


@pytest.mark.parametrize(("spread", "rates"), [("linear", [0.2, 0.4, 0.6]), ("uniform", [0.6] * 3)])
def test_drop_rates_scale_the_branch_in_eval(spread, rates):
    blocks = [Bottleneck(downsample=i == 0) for i in range(3)]
    model = deepened(*blocks, drop_rate=0.6, drop_distribution=spread).eval()
    x = y = torch.randn(2, 3, 4, 4)
    for block, rate in zip(blocks, rates, strict=True):
        y = ((1 - rate) * block.branch(y) + block.shortcut(y)).relu()
    assert_close(model(x), y)
    with pytest.warns(cf.NoEffectWarning):
        deepened(*blocks, drop_rate=0.6, drop_distribution=spread)


@pytest.mark.parametrize("downsample", [False, True])
def test_a_block_is_dropped_at_its_rate_and_then_keeps_its_statistics(downsample, wrap):
    block, x = Bottleneck(downsample), torch.randn(4, 3, 2, 2)
    whole, skipped = copy.deepcopy(block)(x), block.downsample(x).relu() if downsample else x
    model, kept = wrap(deepened(block, drop_rate=0.3)), 0
    for _ in range(200):
        before, y = block.bn2.running_mean.clone(), model(x)
        dropped = torch.allclose(y, skipped, atol=1e-5)
        assert dropped or torch.allclose(y, whole, atol=1e-4)
        assert not dropped or torch.equal(before, block.bn2.running_mean)
        kept += not dropped
    assert block.bn1.num_batches_tracked == kept
    assert kept == pytest.approx(140, abs=26)  # Four standard deviations, as below.


def test_samples_are_dropped_at_their_rate(wrap):
    block, x = Bottleneck(), torch.rand(400, 3, 2, 2)
    whole = copy.deepcopy(block)(x)
    y = wrap(deepened(block, stochastic_method="sample", drop_rate=0.3))(x)
    dropped = (y == x).flatten(1).all(1)
    assert_close(y[~dropped], whole[~dropped], atol=1e-4, rtol=0)
    assert int(dropped.sum()) == pytest.approx(120, abs=37)


def test_training_follows_eager_when_that_is_given_the_same_draws():
    model = Loss(deepened(Bottleneck(downsample=True), drop_rate=0.5))
    reference, draws = copy.deepcopy(model), set()
    trainer = poptorch.trainingModel(model, optimizer=sgd(model.parameters()))
    optimizer, count = sgd(reference.parameters()), model.net[0].bn1.num_batches_tracked
    for _ in range(12):
        batch, before = (torch.randn(8, 3, 4, 4), torch.randn(8, 3, 4, 4)), int(count)
        result = trainer(*batch)
        draws.add(dropped := int(count) == before)
        reference.net[0].drop_rate.fill_(dropped)
        assert_close(result, eager_step(reference, optimizer, *batch))
    assert_close(model.state_dict(), reference.state_dict())
    assert draws == {False, True}


@pytest.mark.parametrize(
    "bad",
    [
        {"target_layer_name": "Linear"},
        {"stochastic_method": "layer"},
        {"drop_distribution": "normal"},
        {"drop_rate": 1.1},
    ],
    ids=str,
)
def test_bad_settings_of_stochastic_depth(bad):
    model = nn.Sequential(Bottleneck())
    with pytest.raises(ValueError, match=next(iter(bad))):
        cf.apply_stochastic_depth(model, **{"target_layer_name": "ResNetBottleneck"} | bad)
    assert not hasattr(model[0], "drop_rate")


def gyro(*layers, **settings):
    model = nn.Sequential(*layers, nn.Dropout())
    usual = {"iters_per_epoch": 3, "max_epoch": 3, "p": 0.25, "sigma": 4, "tau": 2}
    cf.apply_gyro_dropout(model, **usual | settings)
    return model


def test_gyro_dropout_cycles_through_a_bank_of_masks(wrap):
    model, x = gyro(), torch.full((6, 2000), 0.75)
    run = wrap(model)
    outputs = torch.stack([run(x) for _ in range(80)])
    assert model[0].calls == 80
    # A period of int(9 / 4) * 2 calls, and a mask for each 6 / 2 rows.
    periods = outputs.view(20, 4, 2, 3, 2000)
    assert (periods == periods[:, :1, :, :1]).all()
    assert (periods[:, 0, 0] != periods[:, 0, 1]).any()
    masks = outputs.flatten(0, 1).unique(dim=0)
    assert len(masks) == 4
    assert masks.unique().tolist() == [0, 1]
    assert_close(masks.mean(1), torch.full((4,), 0.75), atol=0.04, rtol=0)
    pairs = torch.cat([masks, masks.roll(1, 1)]).corrcoef().triu(1)
    assert pairs.abs().max() < 0.1
    assert model.eval()(x) is x


def test_gyro_dropout_trains_as_eager_with_the_same_selection():
    model = Loss(gyro(nn.Linear(5, 40), iters_per_epoch=100))
    reference = copy.deepcopy(model)
    trainer = poptorch.trainingModel(model, optimizer=sgd(model.parameters()))
    batches = [(torch.randn(4, 5), torch.randn(4, 40)) for _ in range(3)]
    trainer.compile(*batches[0])
    assert model.net[1].calls == 0
    results = [trainer(*batch) for batch in batches]
    reference.net[1].load_state_dict(model.net[1].state_dict())
    optimizer = sgd(reference.parameters())
    assert_close(results, [eager_step(reference, optimizer, *batch) for batch in batches])
    assert_close(model.net[0].weight, reference.net[0].weight)


def test_each_micro_batch_of_each_replica_draws_and_counts():
    options = poptorch.Options().replicationFactor(2).outputMode(poptorch.OutputMode.All)
    options.Training.gradientAccumulation(3)
    model = Loss(gyro(nn.Linear(1, 50), iters_per_epoch=500, max_epoch=1, sigma=500, tau=1))
    outputs, _ = poptorch.trainingModel(model, options)(torch.ones(6, 1), torch.ones(6, 50))
    assert len((outputs == 0).unique(dim=0)) == 6
    assert model.net[1].calls == 3


def test_bad_use_of_gyro_dropout():
    for settings, cause in [({"sigma": 10}, "zero"), ({"p": 1}, "p must"), ({"tau": 0}, "tau")]:
        with pytest.raises(ValueError, match=cause):
            gyro(**settings)
    model = gyro()
    for shape in [(3, 4), (4, 4, 4)]:
        with pytest.raises(ValueError, match="tau=2"):
            model(torch.ones(shape))
    assert model[0].calls == 0
    with pytest.warns(cf.NoEffectWarning):
        cf.apply_gyro_dropout(model, 3, 3, 0.25, 4, 2)
