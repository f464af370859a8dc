"""A program that edits its model at random between calls gets what its eager twin gets."""

import contextlib
import dataclasses
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.modules.module import register_module_forward_hook
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.oracle import eager_step

pytestmark = pytest.mark.filterwarnings("ignore:The model (is traced again|keeps recompiling)")

EXACT = {"rtol": 1e-4, "atol": 1e-5}
BFLOAT16 = {"rtol": 0.05, "atol": 0.05}
"""For the results of one call under autocast. No state carries their rounding into the next."""
OPTIMIZERS = [
    lambda weights: torch.optim.SGD(weights, lr=0.02, momentum=0.9),
    lambda weights: torch.optim.AdamW(weights, lr=0.01, eps=1e-3),
    lambda weights: torch.optim.RMSprop(weights, lr=0.003, eps=1e-3),
]


@dataclasses.dataclass(slots=True)
class Config:
    penalty: float = 0.1
    has_residual: bool = True


def shifted(x):
    return x + SHIFT  # noqa: F821 (Each side runs this with globals of its own.)


class Model(nn.Module):
    gain = 1.0

    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm1d(4), nn.Dropout(1.0)
        self.body, self.act, self.head = nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 4)
        self.extra = nn.ModuleList()
        self.register_buffer("offset", torch.zeros(4))
        self.register_buffer("mean", torch.zeros(4))
        self.config, self.constants = Config(), types.ModuleType("constants")
        self.constants.slope = 1.0
        self.shifted = types.FunctionType(shifted.__code__, {"SHIFT": 0.0})
        self.temperature, self.shares, self.factors = 1.0, {"fit": 1.0}, []
        self.mask, self.table = torch.ones(4), np.ones(4, np.float32)
        self.calls, self.warms_up, self.noise = 0, False, None
        self.memory, self.losses, self.attention = [torch.zeros(4)], [], None

    def forward(self, x, target):
        self.calls += 1
        self.memory[0] = (self.memory[0] + x.mean(0)) / 2
        self.mean = 0.9 * self.mean + 0.1 * target.mean(0)
        x = self.norm(x) * self.mask * torch.from_numpy(self.table) + self.memory[0]
        y = self.head(self.act(self.body(x) / self.temperature)) * self.gain
        for layer in self.extra:
            y = layer(y)
        for factor in self.factors:
            y = y * factor
        if self.config.has_residual:
            y = y + self.drop(x) * self.constants.slope
        if self.warms_up:
            y = y * (self.calls / (self.calls + 2))
        if self.noise:
            y = y + self.noise.random() / 4
        y = self.shifted(y) + self.offset + self.mean
        self.attention = y.softmax(-1).detach()
        fit = (F.mse_loss(y, target, reduction="none") * (target > -1)).mean()
        loss = fit * sum(self.shares.values()) + self.config.penalty * y.abs().mean()
        self.losses.append(loss.detach())
        return y, loss


class Side:
    """A model and its optimizer, with a generator that makes the same edits on both sides."""

    def __init__(self, seed, cleanup):
        torch.manual_seed(seed)
        self.model = type("Model", (Model,), {})()
        self.optimizer = OPTIMIZERS[seed % len(OPTIMIZERS)](self.model.parameters())
        self.rng, self.cleanup = random.Random(seed), cleanup
        self.hooks, self.views = [], [self.model.head.bias.detach().numpy()]
        self.checkpoint = self.saved()
        self.rows, self.autocast = 6, False

    def number(self):
        return self.rng.uniform(0.6, 1.2)

    def tensor(self, *shape):
        generator = torch.Generator().manual_seed(self.rng.getrandbits(32))
        return torch.randn(shape, generator=generator)

    def batch(self):
        return self.tensor(self.rows, 4), self.tensor(self.rows, 4)

    def layer(self):
        return self.rng.choice([self.model.body, self.model.head])

    def weight(self):
        return self.rng.choice([self.layer().weight, self.layer().bias, self.model.norm.weight])

    def saved(self):
        return {name: value.clone() for name, value in self.model.state_dict().items()}

    def keep(self, handle):
        self.hooks.append(self.cleanup.enter_context(handle))


EDITS = []
edit = EDITS.append


@edit
def attribute(side):
    side.model.temperature = side.number()


@edit
def class_constant(side):
    type(side.model).gain = side.number()


@edit
def module_constant(side):
    side.model.constants.slope = side.number()


@edit
def global_variable(side):
    side.model.shifted.__globals__["SHIFT"] = side.number() - 1


@edit
def config_flag(side):
    side.model.config.has_residual ^= True


@edit
def new_config(side):
    side.model.config = dataclasses.replace(side.model.config, penalty=side.number() / 4)


@edit
def dict_item(side):
    side.model.shares[side.rng.choice(["fit", "style"])] = side.number() / 2


@edit
def list_item(side):
    factors = side.model.factors
    factors.pop() if len(factors) > 1 else factors.append(side.number())


@edit
def plain_tensor(side):
    if side.rng.random() < 0.5:
        side.model.mask = 1 + side.tensor(4) / 4
    else:
        side.model.mask.data[1] = side.number()


@edit
def array_element(side):
    side.model.table[side.rng.randrange(4)] = side.number()


@edit
def counter_that_is_read(side):
    side.model.warms_up ^= True


@edit
def counter_reset(side):
    side.model.calls = side.rng.randrange(3)


@edit
def stored_tensors_reset(side):
    side.model.memory[0] = side.tensor(4)
    side.model.losses.clear()


@edit
def python_draw(side):
    side.model.noise = None if side.model.noise else random.Random(side.rng.random())


@edit
def replaced_layer(side):
    side.model.act = side.rng.choice([nn.Tanh, nn.Sigmoid, nn.Softsign])()


@edit
def added_layer(side):
    extra = side.model.extra
    extra.pop(0) if extra else extra.append(nn.Softsign())


@edit
def replaced_method(side):
    if not vars(side.model.act).pop("forward", None):
        side.model.act.forward = side.rng.choice([torch.sin, lambda x: x.tanh() / 2])


@edit
def forward_hook(side):
    factor = side.number()
    side.keep(side.layer().register_forward_hook(lambda _, args, y: y * factor))


@edit
def forward_pre_hook(side):
    side.keep(side.layer().register_forward_pre_hook(lambda _, args: args[0].flip(-1)))


@edit
def global_hook(side):
    layer = side.layer()
    side.keep(register_module_forward_hook(lambda m, _, y: y + 0.1 if m is layer else None))


@edit
def gradient_hook(side):
    if (weight := side.weight()).requires_grad:
        side.keep(weight.register_hook(lambda grad: grad / 2))


@edit
def accumulation_hook(side):
    def clip(weight):
        weight.grad.clamp_(-0.01, 0.01)

    if (weight := side.weight()).requires_grad:
        side.keep(weight.register_post_accumulate_grad_hook(clip))


@edit
def optimizer_hook(side):
    def clip(*_):
        nn.utils.clip_grad_norm_(side.model.parameters(), 0.3)

    side.keep(side.optimizer.register_step_pre_hook(clip))


def removed_hook(side):
    if side.hooks:
        side.hooks.pop(side.rng.randrange(len(side.hooks))).remove()


EDITS += [removed_hook] * 5


@edit
def submodule_mode(side):
    module = side.rng.choice([side.model.norm, side.model.drop])
    module.train(not module.training)


@edit
def autocast(side):
    side.autocast = True


@edit
def batch_size(side):
    side.rows = 11 - side.rows


@edit
def write_through_data(side):
    side.weight().data.mul_(side.number())


@edit
def write_through_numpy(side):
    side.weight().detach().numpy()[-1] = side.number() - 1


@edit
def write_through_an_old_array(side):
    side.views[0][0] = side.number()


@edit
def write_to_one_element(side):
    with torch.no_grad():
        side.layer().weight[2, 3] = side.number()


@edit
def write_to_a_buffer(side):
    side.rng.choice([side.model.offset, side.model.norm.running_mean]).data.add_(0.1)


@edit
def rebound_data(side):
    weight = side.weight()
    weight.data = weight.data * side.number()


@edit
def rebound_buffer(side):
    setattr(side.model, side.rng.choice(["offset", "mean"]), side.tensor(4) / 4)


@edit
def rebound_parameter(side):
    layer = side.layer()
    layer.bias = nn.Parameter(side.tensor(*layer.bias.shape) / 4)
    side.optimizer.add_param_group({"params": [layer.bias]})


@edit
def restored_checkpoint(side):
    earlier, side.checkpoint = side.checkpoint, side.saved()
    side.model.load_state_dict(earlier)


@edit
def frozen_weight(side):
    weight = side.layer().weight
    weight.requires_grad_(not weight.requires_grad)


@edit
def hyperparameter(side):
    group = side.rng.choice(side.optimizer.param_groups)
    group["lr"] *= side.number()
    group["weight_decay"] = side.rng.choice([0, 0.1])


@edit
def write_to_a_moment(side):
    for name, moment in side.optimizer.state.get(side.weight(), {}).items():
        if name != "step":
            moment.data.mul_(1.5)


@edit
def forgotten_moments(side):
    side.optimizer.state.pop(side.weight(), None)


@edit
def reloaded_optimizer(side):
    side.optimizer.load_state_dict(side.optimizer.state_dict())


@edit
def eager_update(side):
    eager_step(side.model, side.optimizer, *side.batch())


def call(side, is_training, run):
    """One call, as a loop with validation makes it."""
    if side.model.training != is_training:
        side.model.train(is_training)
    is_cast, side.autocast = side.autocast and not is_training, side.autocast and is_training
    with torch.autocast("cpu", torch.bfloat16, enabled=is_cast):
        result = run(*side.batch())
    logged = len(side.model.losses), side.model.losses.pop() if is_cast else side.model.losses[-1]
    return (result, side.model.attention, logged), BFLOAT16 if is_cast else EXACT


def state_of(side):
    model, moments = side.model, side.optimizer.state_dict()["state"]
    return model.state_dict(), model.calls, model.memory, model.losses, moments


def assert_twins_agree(seed, passes):
    """Each pass makes every edit once, in a random order."""
    rng, history = random.Random(seed), []
    pending = [each for _ in range(passes) for each in rng.sample(EDITS, len(EDITS))]
    with contextlib.ExitStack() as cleanup:
        ours, twin = Side(seed, cleanup), Side(seed, cleanup)
        trainer = poptorch.trainingModel(ours.model, optimizer=ours.optimizer)
        runs = {
            True: (trainer, lambda *batch: eager_step(twin.model, twin.optimizer, *batch)),
            False: (poptorch.inferenceModel(ours.model), torch.no_grad()(twin.model)),
        }

        def explained(message):
            return f"{message}\nafter: {', '.join(history)}"

        is_training = True
        while pending:
            for _ in range(min(rng.choice([0, 1, 1, 2, 3]), len(pending))):
                change = pending.pop()
                history.append(change.__name__)
                change(ours), change(twin)
            if is_annealing := rng.random() < 0.5:
                ours.model.temperature = twin.model.temperature = twin.model.temperature * 0.99
            is_training ^= rng.random() < 0.35
            history.append(f"{'annealed ' * is_annealing}{'STEP' if is_training else 'SCORE'}")
            got, tolerance = call(ours, is_training, runs[is_training][0])
            expected, _ = call(twin, is_training, runs[is_training][1])
            assert_close(got, expected, **tolerance, msg=explained)
            # A read brings a device copy back, so most edits must meet one that is not read.
            if rng.random() < 0.2 or not pending:
                assert_close(state_of(ours), state_of(twin), **EXACT, msg=explained)


@pytest.mark.parametrize(("seed", "memory"), [(0, "shared"), (1, "shadows")], indirect=["memory"])
def test_random_edits(seed, memory):
    assert_twins_agree(seed, passes=1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2, 8))
def test_long_runs_of_random_edits(seed, memory):
    assert_twins_agree(seed, passes=3)
