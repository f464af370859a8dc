"""The arguments of the `poptorch.optim` classes, and where their values show."""

import copy

import pytest
import torch
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like import Options, optim
from tests.models import batch, linear
from tests.oracle import eager_step

HALF = torch.float16
TYPES = {
    "accum_type": torch.float32,
    "first_order_momentum_accum_type": HALF,
    "second_order_momentum_accum_type": torch.float32,
}
ADAM = {"lr": 0.5, "betas": (0.1, 0.2), "eps": 0.3, "weight_decay": 0.4}
ARGUMENTS = {
    "SGD": {"lr": 0.5, "momentum": 0.1, "dampening": 0.2, "weight_decay": 0.3, "nesterov": False}
    | {"loss_scaling": 2.0, "velocity_scaling": 4.0, "use_combined_accum": True}
    | {"accum_type": torch.float32, "velocity_accum_type": HALF, "max_grad_norm": 3.0},
    "Adam": {**ADAM, "amsgrad": False, "loss_scaling": 2.0, **TYPES, "max_grad_norm": 3.0},
    "AdamW": {**ADAM, "amsgrad": True, "loss_scaling": 2.0, "bias_correction": False, **TYPES},
    "RMSprop": {"lr": 0.5, "alpha": 0.1, "eps": 0.2, "weight_decay": 0.3, "momentum": 0.4}
    | {"centered": False, "loss_scaling": 2.0, **TYPES, "use_tf_variant": True},
    "LAMB": {**ADAM, "bias_correction": False, "loss_scaling": 2.0, "max_weight_norm": 3, **TYPES},
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_optimizer_arguments_come_in_poptorchs_order(name):
    optimizer = getattr(optim, name)(linear().parameters(), *ARGUMENTS[name].values())
    assert isinstance(optimizer, optim.Optimizer)
    found = vars(optimizer) | optimizer.param_groups[0]
    assert {key: found[key] for key in ARGUMENTS[name]} == ARGUMENTS[name]


@pytest.mark.parametrize("name", ["Adam", "AdamW", "RMSprop"])
def test_torchs_newer_keywords_are_accepted(name):
    model = linear()
    twin, data = copy.deepcopy(model), batch()
    keywords = {"foreach": True, "differentiable": False, "maximize": True}
    ours = getattr(optim, name)(model.parameters(), **keywords)
    poptorch.trainingModel(model, optimizer=ours)(*data)
    eager_step(twin, getattr(torch.optim, name)(twin.parameters(), maximize=True), *data)
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(("order", "key"), [("first", "exp_avg"), ("second", "exp_avg_sq")])
def test_a_moments_type_is_its_storage_dtype(order, key):
    model = linear()
    optimizer = optim.Adam(model.parameters(), **{f"{order}_order_momentum_accum_type": HALF})
    poptorch.trainingModel(model, optimizer=optimizer)(*batch())
    state = optimizer.state[model.net.bias]
    assert [name for name, value in state.items() if value.dtype == HALF] == [key]


def test_max_weight_norm_is_per_group_and_bias_correction_is_not():
    model, data = linear(), batch()
    twin = copy.deepcopy(model)
    groups = [
        {"params": model.net.weight, "max_weight_norm": 0.01, "bias_correction": False},
        {"params": model.net.bias},
    ]
    poptorch.trainingModel(model, optimizer=optim.LAMB(groups, 0.1, eps=0.1))(*data)
    twin(*data)[1].backward()
    optim.LAMB([twin.net.weight], 0.1, eps=0.1, max_weight_norm=0.01).step()
    optim.LAMB([twin.net.bias], 0.1, eps=0.1).step()
    assert_close(model.state_dict(), twin.state_dict())


def test_set_optimizer_before_compile_and_the_hyperparameters_in_ipu_param():
    model, data = linear(), batch()
    twin, trainer = copy.deepcopy(model), poptorch.trainingModel(model)
    optimizer = optim.SGD(model.parameters(), lr=0.5, weight_decay=0.25, loss_scaling=4.0)
    trainer.setOptimizer(optimizer)
    trainer(*data)
    eager_step(twin, torch.optim.SGD(twin.parameters(), lr=0.5, weight_decay=0.25), *data)
    assert_close(model.state_dict(), twin.state_dict())
    numbers = optimizer.state_dict()["ipu_param"]
    keys = ("weightDecay", "scaledLearningRate0", "weightDecayScaleFactor0")
    assert [numbers[f"{key}___specific___net.bias"] for key in keys] == [0.25, 0.125, 0.875]
    assert numbers["lossScaling_FLOAT"] == 4


def test_an_offline_compile_gives_the_optimizer_no_device_state():
    model = linear()
    optimizer = optim.Adam(model.parameters())
    poptorch.trainingModel(model, Options().useOfflineIpuTarget(), optimizer).compile(*batch())
    assert optimizer.state_dict()["ipu_state"] is optimizer.state_dict()["ipu_param"] is None


@pytest.mark.parametrize(
    ("dtype", "combined", "strategy"),
    [(torch.float32, False, "Post"), (HALF, False, "Running"), (HALF, True, "Post")],
)
def test_the_executors_options_show_the_mean_strategy_in_force(dtype, combined, strategy):
    model, options = linear(), Options()
    optimizer = optim.SGD(model.parameters(), 0.1, accum_type=dtype, use_combined_accum=combined)
    trainer = poptorch.trainingModel(model, options, optimizer)
    trainer.compile(*batch())
    groups = trainer.options.Training, options.Training
    found = [group.meanAccumulationAndReplicationReductionStrategy.name for group in groups]
    assert found == [strategy, "Post"]
