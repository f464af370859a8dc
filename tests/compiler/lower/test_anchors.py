import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like import OutputMode
from tests.twins import Holder


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(3, 4), nn.ReLU())
        self.head = nn.Linear(4, 2)
        self.loss = nn.MSELoss()

    def forward(self, x, y):
        return self.loss(self.head(self.block(x)), y)


NAMES = [
    *("input/1", "head.weight", "block/1/Relu:0", "Gradient___block/1/Relu:0"),
    *("Gradient___head.weight", "UpdatedVar___head.weight", "UpdatedVar___block.0.bias"),
]


def eager_pieces(net, x, y, iterations, per_step, scale):
    """Each name's value in each micro-batch."""
    found = {name: [] for name in NAMES}
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for xs, ys in zip(x.chunk(iterations), y.chunk(iterations), strict=True):
        optimizer.zero_grad()
        for batch, target in zip(xs.chunk(per_step), ys.chunk(per_step), strict=True):
            hidden = net.block(batch)
            loss = net.loss(net.head(hidden), target)
            grads = torch.autograd.grad(loss * scale, [hidden, net.head.weight], retain_graph=True)
            (loss / per_step).backward()
            for name, value in zip(NAMES, (target, net.head.weight, hidden, *grads), strict=False):
                found[name].append(value.detach().clone())
        optimizer.step()
        found[NAMES[-2]] += [net.head.weight.detach().clone()] * per_step
        found[NAMES[-1]] += [net.block[0].bias.detach().clone()] * per_step
    return found


LAYOUTS = {
    OutputMode.All: lambda batches: batches,
    OutputMode.Final: lambda batches: batches[-2:],
    OutputMode.Sum: lambda batches: [sum(batches[0::2]), sum(batches[1::2])],
    OutputMode.EveryN: lambda batches: batches[6:12] + batches[18:],
}


@pytest.mark.parametrize("setup", ["plain", "fused", "pipelined"])
def test_anchors_match_eager_in_every_output_mode(setup, monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", "always" if setup == "fused" else "never")
    net, x, y = Net(), torch.randn(48, 3), torch.randn(48, 2)
    expected = eager_pieces(copy.deepcopy(net), x, y, iterations=4, per_step=6, scale=8)
    options = poptorch.Options().deviceIterations(4).replicationFactor(2)
    options.Training.gradientAccumulation(3)
    if setup == "pipelined":
        poptorch.BeginBlock(net.head, ipu_id=1)
        options.useDevices(["cpu:0", "cpu:1"])
    for name in NAMES:
        for mode in LAYOUTS:
            options.anchorTensor(f"{name} {mode.name}", name, mode, 2)
    optimizer = poptorch.optim.SGD(net.parameters(), lr=0.1, loss_scaling=8.0)
    trainer = poptorch.trainingModel(net, options, optimizer)
    assert trainer(x, y).shape == (2,)
    for name in NAMES:
        for mode, layout in LAYOUTS.items():
            found = trainer.getAnchoredTensor(f"{name} {mode.name}")
            assert_close(found, torch.cat(layout(expected[name])), msg=f"{name} {mode.name}")


def test_every_listed_name_can_be_anchored_and_survives_the_cache_and_a_file(tmp_path):
    net, batch = Net(), (torch.randn(2, 3), torch.randn(2, 2))

    def wrapped(options):
        own = copy.deepcopy(net)
        sgd = poptorch.optim.SGD(own.parameters(), lr=0.5, weight_decay=0.5, loss_scaling=4.0)
        trainer = poptorch.trainingModel(own, options, sgd)
        trainer.compile(*batch)
        return trainer

    names = wrapped(poptorch.Options()).getTensorNames()
    assert {"input", "loss/MseLoss:0", *NAMES[:3], *NAMES[4:]} <= set(names)
    options = poptorch.Options().enableExecutableCaching(str(tmp_path))
    for name in [*names, "Gradient___model.head.bias"]:
        options.anchorTensor(name, name)
    first, cached = wrapped(options), wrapped(options)
    assert "Cache: hit" in cached.summary()
    first.save(tmp_path / "saved")
    for trainer in (first, cached, poptorch.load(tmp_path / "saved")):
        loss, read = trainer(*batch), trainer.getAnchoredTensor
        assert trainer.getTensorNames() == names
        assert_close(read("loss/MseLoss:0"), loss)
        assert_close(read("Gradient___model.head.bias"), read("Gradient___head.bias"))
        assert read("finalLossScale") == 4
        assert read("scaledLearningRate0___specific___head.bias") == 0.125
        assert read("weightDecayScaleFactor0___specific___head.bias") == 0.75


@pytest.mark.parametrize(
    ("name", "words"),
    [("head.wieght", "Did you mean 'head.weight'"), ("Gradient___input", "trained parameter")],
)
def test_an_unknown_name_is_explained(name, words):
    trainer = poptorch.trainingModel(Net(), poptorch.Options().anchorTensor("a", name))
    with pytest.raises(poptorch.Error, match=words):
        trainer(torch.randn(2, 3), torch.randn(2, 2))


def test_asking_too_early_or_for_another_anchor_fails():
    model = poptorch.inferenceModel(nn.ReLU(), poptorch.Options().anchorTensor("a", "input"))
    with pytest.raises(AssertionError, match="compiled"):
        model.getTensorNames()
    model.compile(torch.ones(1))
    with pytest.raises(AssertionError, match="not run"):
        model.getAnchoredTensor("a")
    with pytest.raises(AssertionError, match=r"\['a'\]"):
        model.getAnchoredTensor("b")


def test_complex_tensors_stay_complex():
    model = Holder(lambda m, x: (x * m.w).abs().sum(), w=nn.Parameter(torch.randn(3) + 1j))
    twin, x = copy.deepcopy(model), torch.randn(2, 3) + 2j
    found = {"input": [], "w": [], "Mul:0": [], "Gradient___w": [], "UpdatedVar___w": []}
    for row in x.split(1):
        (grad,), old = torch.autograd.grad(twin(row), twin.w), twin.w.detach().clone()
        twin.w.data = old - 0.1 * grad
        values = (row, old, row * old, grad, twin.w.data)
        for pieces, value in zip(found.values(), values, strict=True):
            pieces.append(value)
    options = poptorch.Options().deviceIterations(2)
    for name in found:
        options.anchorTensor(name, name, OutputMode.All)
    trainer = poptorch.trainingModel(model, options, torch.optim.SGD(model.parameters(), lr=0.1))
    trainer(x)
    for name, pieces in found.items():
        assert_close(trainer.getAnchoredTensor(name), torch.cat(pieces))


class Scoped(nn.Module):
    def __init__(self):
        super().__init__()
        self.act = nn.Tanh()

    def forward(self, x):
        with poptorch.NameScope("inner"):
            x = self.act(self.act(x))
        return x.exp()


@pytest.mark.parametrize(
    ("modules", "expected"),
    [
        (True, ["outer/0/inner/act/Tanh:0", "outer/0/inner/act/Tanh:0/1", "outer/0/Exp:0"]),
        (False, ["outer/inner/Tanh:0", "outer/inner/Tanh:0/1", "outer/Exp:0"]),
    ],
)
def test_scopes_and_modules_nest_in_names(modules, expected):
    class Outer(nn.Sequential):
        def forward(self, x):
            with poptorch.NameScope("outer"):
                return super().forward(x)

    options = poptorch.Options() if modules else poptorch.Options().disableModuleNamescope()
    model, x = poptorch.inferenceModel(Outer(Scoped()), options), torch.randn(2)
    assert_close(model(x), model.model(x))
    assert model.getTensorNames() == ["input", *expected]
    with pytest.raises(AssertionError, match="string"):
        poptorch.NameScope(3)
