"""The compiled rules of the optimizers that only `torch.optim` has, and lists of optimizers."""

import copy
import io

import pytest
import torch
from torch import nn, optim
from torch.optim.lr_scheduler import LambdaLR
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.oracle import eager_step

DECAY = {"weight_decay": 0.1, "maximize": True}
CASES = [
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.2, "eps": 1e-3, **DECAY}),
    ("Adadelta", {}),
    ("Adadelta", {"rho": 0.5, "eps": 1e-3, "lr": 0.2, **DECAY}),
    ("Adamax", {}),
    ("Adamax", {"betas": (0.5, 0.8), "eps": 1e-2, **DECAY}),
    ("NAdam", {"weight_decay": 0.5, "decoupled_weight_decay": True}),
    ("NAdam", {"betas": (0.5, 0.8), "momentum_decay": 0.5, "eps": 1e-2, **DECAY}),
    ("RAdam", {"weight_decay": 0.5, "decoupled_weight_decay": True, "lr": 0.05}),
    ("RAdam", {"betas": (0.5, 0.9), "eps": 1e-2, "lr": 0.01, **DECAY}),
    ("ASGD", {}),
    ("ASGD", {"lambd": 0.5, "alpha": 0.5, "t0": 3, **DECAY}),
    ("Rprop", {}),
    ("Rprop", {"etas": (0.3, 1.5), "step_sizes": (1e-3, 0.02), "maximize": True}),
    ("Adafactor", {}),
    ("Adafactor", {"lr": 0.4, "beta2_decay": -0.5, "eps": (0.05, 0.3), "d": 1.2, **DECAY}),
]


class Net(nn.Module):
    """It has parameters of none, one, two and three dimensions."""

    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv1d(2, 3, 2), nn.Linear(9, 2)
        self.gain = nn.Parameter(torch.tensor(0.7))

    def forward(self, x, y):
        return nn.functional.mse_loss(self.head(self.conv(x).tanh().flatten(1)) * self.gain, y)


def batch():
    return torch.randn(8, 2, 4), torch.randn(8, 2)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()))


def train(step, optimizer, batches):
    scheduler = LambdaLR(optimizer, lambda epoch: 0.5 + 0.05 * epoch)
    for data in batches:
        step(*data)
        scheduler.step()


def assert_same(model, optimizer, reference, theirs, **tolerances):
    assert_close(model.state_dict(), reference.state_dict(), **tolerances)
    assert_close(optimizer.state_dict()["state"], theirs.state_dict()["state"], **tolerances)


@pytest.mark.parametrize(("name", "arguments"), CASES, ids=str)
def test_a_rule_follows_torch_with_a_scheduler_and_a_resumed_checkpoint(name, arguments):
    def make(model):
        return getattr(optim, name)(model.parameters(), **arguments)

    model = Net()
    reference, batches = copy.deepcopy(model), [batch() for _ in range(20)]
    ours, theirs = make(model), make(reference)
    trainer = poptorch.trainingModel(model, optimizer=ours)
    trainer.compile(*batches[0])  # The scheduler changes the rate after this.
    for part in (batches[:10], batches[10:20]):
        train(trainer, ours, part)
        train(lambda *data, own=theirs: eager_step(reference, own, *data), theirs, part)
        assert_same(model, ours, reference, theirs, rtol=1e-4, atol=1e-5)
        # Each goes on from the other's checkpoint.
        saved = [through_a_file(each.state_dict()) for each in (ours, theirs)]
        ours, theirs = make(model), make(reference)
        ours.load_state_dict(saved[1])
        theirs.load_state_dict(saved[0])
        trainer.setOptimizer(ours)
    assert "own step" not in trainer.summary()


class Matrices(nn.Module):
    def __init__(self):
        super().__init__()
        self.tall, self.wide = nn.Linear(4, 8), nn.Linear(8, 2)

    def forward(self, x, y):
        return nn.functional.mse_loss(self.wide(self.tall(x).tanh()).mean(1), y)


def muon_and_adamw(model, **arguments):
    matrices = [weight for weight in model.parameters() if weight.ndim == 2]
    others = [weight for weight in model.parameters() if weight.ndim != 2]
    return [optim.Muon(matrices, lr=0.02, **arguments), optim.AdamW(others, lr=0.01)]


def step_all(model, optimizers, *data):
    model.zero_grad()
    model(*data).backward()
    for optimizer in optimizers:
        optimizer.step()


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"nesterov": False, "weight_decay": 0, "adjust_lr_fn": "match_rms_adamw", "momentum": 0.5},
        {"ns_steps": 2, "ns_coefficients": (2.0, -1.5, 0.5), "eps": 1.0},
    ],
    ids=str,
)
def test_muon_with_adamw_is_one_compiled_update(arguments):
    model = Matrices()
    reference = copy.deepcopy(model)
    ours, theirs = (muon_and_adamw(each, **arguments) for each in (model, reference))
    trainer = poptorch.trainingModel(model, optimizer=ours)
    schedulers = [LambdaLR(each, lambda epoch: 0.95**epoch) for each in (*ours, *theirs)]
    for step in range(20):
        data = batch()
        trainer(*data)
        step_all(reference, theirs, *data)
        for scheduler in schedulers:
            scheduler.step()
        if step == 10:
            for own, other in zip(ours, theirs, strict=True):
                own.load_state_dict(through_a_file(other.state_dict()))
    # Muon iterates in bfloat16, where a last bit that rounds the other way is 0.4% of a step.
    for pair in zip(ours, theirs, strict=True):
        assert_same(model, pair[0], reference, pair[1], rtol=0, atol=1e-3)
    assert "own step" not in trainer.summary()


def test_muon_refuses_what_is_no_matrix():
    model = Matrices()
    optimizer = optim.Muon([model.tall.weight])
    optimizer.add_param_group({"params": [model.tall.bias]})
    with pytest.raises(AssertionError, match="Muon takes only matrices"):
        poptorch.trainingModel(model, optimizer=optimizer)


def two_optimizers(model):
    return [optim.Rprop(model.conv.parameters()), optim.Adafactor(model.head.parameters())]


def test_a_list_is_saved_exported_and_replaced(tmp_path):
    model = Net()
    reference = copy.deepcopy(model)
    ours, theirs = two_optimizers(model), two_optimizers(reference)
    trainer = poptorch.trainingModel(model, optimizer=ours)
    first, second = batch(), batch()
    trainer(*first)
    trainer.save(tmp_path / "saved")
    trainer.exportStep(tmp_path / "exported")
    ours[0].param_groups[0]["etas"] = (0.1, 2.0)
    trainer(*batch())
    trainer.importState(tmp_path / "exported")
    assert ours[0].param_groups[0]["etas"] == (0.5, 1.2)
    trainer.setOptimizer(two_optimizers(model)[::-1])
    loaded = poptorch.load(tmp_path / "saved")
    for data in (first, second):
        step_all(reference, theirs, *data)
    for each in (trainer, loaded):
        each(*second)
        assert_close(each.state_dict(), reference.state_dict())


def test_a_new_adagrad_takes_over_the_sums():
    model = Net()
    reference = copy.deepcopy(model)
    theirs = optim.Adagrad(reference.parameters())
    trainer = poptorch.trainingModel(model)
    for data in (batch(), batch()):
        trainer.setOptimizer(optim.Adagrad(model.parameters()))
        trainer(*data)
        eager_step(reference, theirs, *data)
    assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("name", ["Adafactor", "NAdam", "ASGD"])
def test_half_weights_have_float32_state_that_a_checkpoint_keeps(name):
    model = Matrices().bfloat16()
    optimizer = getattr(optim, name)(model.parameters())
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    data = [x.bfloat16() for x in batch()]
    trainer(*data)
    saved = through_a_file([model.state_dict(), optimizer.state_dict()])
    trainer(*data)
    expected = copy.deepcopy(optimizer.state[model.tall.weight])
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    trainer(*data)
    assert_close(optimizer.state[model.tall.weight], expected, rtol=0, atol=0)
    assert {value.dtype for value in expected.values()} == {torch.float32}
