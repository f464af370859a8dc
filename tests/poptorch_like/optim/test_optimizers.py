"""Hyperparameters that change, `setOptimizer`, and optimizer state in and out."""

import collections
import copy
import io
import pickle

import pytest
import torch
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like import optim
from poptorch_like.apex.optimizers import FusedAdam
from poptorch_like.apex.parallel import LARC
from tests.models import batch, batches, linear
from tests.oracle import assert_trains_as_eager, eager_step


class Run:
    def __init__(self, ours, theirs=None, **arguments):
        self.model = linear()
        self.twin = copy.deepcopy(self.model)
        self.ours = ours(self.model.parameters(), **arguments)
        self.theirs = (theirs or ours)(self.twin.parameters(), **copy.deepcopy(arguments))
        self.trainer = poptorch.trainingModel(self.model, optimizer=self.ours)

    def step(self, count=1):
        for data in batches(count):
            assert_close(self.trainer(*data), eager_step(self.twin, self.theirs, *data))
        assert_close(self.model.state_dict(), self.twin.state_dict())

    def set(self, **values):
        for optimizer in (self.ours, self.theirs):
            optimizer.param_groups[0].update(values)


@pytest.mark.filterwarnings("error")
def test_a_scheduler_needs_no_set_optimizer_and_no_recompile(traces):
    run = Run(optim.AdamW, torch.optim.AdamW, lr=0.1)
    schedulers = [torch.optim.lr_scheduler.StepLR(o, 4, 0.5) for o in (run.ours, run.theirs)]
    for _ in range(10):
        run.step()
        for scheduler in schedulers:
            scheduler.step()
    assert len(traces) == 1


def test_hyperparameters_that_change_in_place_are_seen():
    run = Run(torch.optim.Adam, lr=torch.tensor(0.1))
    run.step(3)
    for optimizer in (run.ours, run.theirs):
        optimizer.param_groups[0]["lr"].mul_(0.5)
    run.step()
    run.set(lr=0.1, betas=[0.9, 0.99])
    run.step(3)
    run.ours.param_groups[0]["betas"][0] = 0.5
    run.step()


@pytest.mark.parametrize("cls", [torch.optim.Adamax, FusedAdam])
def test_betas_may_be_any_sequence(cls):
    Run(cls, lr=0.1, betas=collections.UserList([0.5, 0.8])).step(2)


def test_a_parameter_that_moves_to_another_group_takes_its_hyperparameters():
    def grouped(parameters):
        weight, bias = parameters
        return torch.optim.SGD([{"params": [weight, bias]}, {"params": [], "lr": 0.5}], lr=0.1)

    run = Run(grouped)
    run.step(3)
    for optimizer in (run.ours, run.theirs):
        first, second = optimizer.param_groups
        second["params"].append(first["params"].pop())
    run.step()


def test_a_new_structure_recompiles_and_keeps_the_state(traces):
    run = Run(torch.optim.SGD, lr=0.1)
    run.step(3)
    run.set(momentum=0.9)
    run.step(3)
    run.set(weight_decay=0.1)
    run.step()
    assert len(traces) == 3


def test_set_optimizer_keeps_the_state_for_the_same_kind_only(traces):
    run = Run(optim.Adam, torch.optim.Adam, lr=0.1)
    run.step(3)
    run.trainer.setOptimizer(optim.Adam(run.model.parameters(), lr=0.01))
    run.set(lr=0.01)
    run.step(3)
    assert len(traces) == 1
    with pytest.raises(AssertionError, match="Unsupported optimizer type"):
        run.trainer.setOptimizer(run.model.parameters())
    run.step()
    run.trainer.setOptimizer(torch.optim.RMSprop(run.model.parameters()))
    run.theirs = torch.optim.RMSprop(run.twin.parameters())
    run.step(2)
    with pytest.raises(poptorch.Error, match="trainingModel"):
        poptorch.inferenceModel(run.model).setOptimizer(run.ours)


def test_what_is_ignored_is_logged_once(caplog):
    model = linear()
    optimizer = optim.SGD(
        [{"params": model.parameters(), "loss_scaling": 2}], 0.1, velocity_scaling=2
    )
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    optimizer.colour = optimizer.param_groups[0]["size"] = 1
    trainer.setOptimizer(optimizer)
    trainer.setOptimizer(optimizer)
    for text in (
        "velocity_scaling value ignored",
        "unexpected group 0 attribute in SGD: ['loss_scaling']",
        "unexpected group 0 attribute in SGD: ['size']",
        "unexpected optimizer attribute in SGD: ['colour']",
    ):
        assert caplog.text.count(text) == 1
    caplog.clear()
    poptorch.trainingModel(model, poptorch.Options().relaxOptimizerAttributesChecks(), optimizer)
    assert not caplog.text


def test_another_models_optimizer_is_pointed_out():
    trainer = poptorch.trainingModel(linear(), optimizer=torch.optim.Adam(linear().parameters()))
    with pytest.warns(UserWarning, match="none of the optimizer's parameters"):
        trainer(*batch())


def test_bad_settings_are_refused():
    model = linear()
    weight, bias = model.parameters()
    with pytest.raises(AssertionError, match="accum_type"):
        optim.Adam([weight], accum_type=torch.float64)
    mixed = torch.optim.RMSprop([{"params": weight}, {"params": bias, "centered": True}])
    with pytest.raises(AssertionError, match="centered"):
        poptorch.trainingModel(model, optimizer=mixed)
    clipped = optim.Adam([weight], max_grad_norm=float("nan"))
    with pytest.raises(poptorch.Error, match="max_grad_norm"):
        poptorch.trainingModel(model, optimizer=clipped)(*batch())


def test_variable_attributes():
    attributes = optim.SGD(linear().parameters(), lr=0.1, momentum=0.0).variable_attrs
    constant = [attributes.isConstant(name) for name in ("lr", "momentum", "loss_scaling")]
    assert constant == [False, False, True]
    attributes.markAsVariable("loss_scaling")
    attributes.markAsConstant("lr")
    assert (attributes.isConstant("lr"), attributes.isConstant("loss_scaling")) == (True, False)
    with pytest.raises(AssertionError, match="Unknown attribute"):
        attributes.markAsVariable("speed")


STATE_NAMES = [
    ("SGD", {"lr": 0.1, "momentum": 0.9}, {"Accl___": "momentum_buffer"}),
    ("Adam", {}, {"Accl1___": "exp_avg", "Accl2___": "exp_avg_sq", "Step___": "step"}),
    (
        "RMSprop",
        {"momentum": 0.5, "centered": True},
        {"Accl1___": "square_avg", "Accl2___": "grad_avg", "Accl3___": "momentum_buffer"},
    ),
]


@pytest.mark.parametrize(("name", "arguments", "keys"), STATE_NAMES, ids=["SGD", "Adam", "RMSprop"])
def test_state_dict_has_torchs_layout_and_poptorchs(name, arguments, keys):
    run = Run(getattr(optim, name), getattr(torch.optim, name), **arguments)
    assert run.ours.state_dict()["ipu_state"] is run.ours.state_dict()["ipu_param"] is None
    run.step(2)
    saved, expected = run.ours.state_dict(), copy.deepcopy(run.theirs.state_dict()["state"])
    run.step()
    assert_close(saved["state"], expected)
    for prefix, key in keys.items():
        assert_close(saved["ipu_state"][f"{prefix}net.bias"], expected[1][key])
    assert saved["ipu_param"]["learningRate___specific___net.bias"] == run.ours.defaults["lr"]


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.usefixtures("memory")
@pytest.mark.parametrize("dropped", ["state", "ipu_state"])
def test_a_loaded_state_resumes_before_and_after_compiling(dropped):
    run = Run(optim.Adam, torch.optim.Adam, lr=0.1)
    run.ours.loss_scaling = 4.0
    run.step(2)
    saved, theirs = through_a_file(run.ours.state_dict()), through_a_file(run.theirs.state_dict())
    del saved[dropped]
    fresh = optim.Adam(run.model.parameters())
    fresh.load_state_dict(saved)
    assert fresh.loss_scaling == 4
    assert_close(fresh.state_dict()["ipu_param"], saved["ipu_param"])
    run.trainer.setOptimizer(fresh)
    run.step(3)
    fresh.load_state_dict(saved)
    run.theirs.load_state_dict(theirs)
    run.step(2)


@pytest.mark.parametrize("family", [optim, torch.optim], ids=["ours", "torch"])
def test_checkpoints_move_to_and_from_eager_torch(family):
    run = Run(family.AdamW, torch.optim.AdamW, lr=0.1)
    eager_step(run.twin, run.theirs, *batch())
    run.model.load_state_dict(run.twin.state_dict())
    run.ours.load_state_dict(through_a_file(run.theirs.state_dict()))
    run.step(2)
    run.theirs = torch.optim.AdamW(run.twin.parameters())
    run.theirs.load_state_dict(through_a_file(run.ours.state_dict()))
    run.step(2)


def test_a_refused_or_partial_load_loses_nothing(caplog):
    run = Run(optim.Adam, torch.optim.Adam, lr=0.1)
    run.step(2)
    with pytest.raises(RuntimeError, match="not an optimizer's state"):
        run.ours.load_state_dict({})
    foreign = run.ours.state_dict()
    foreign["state"][1]["exp_avg"] = torch.zeros(7)
    with pytest.raises(RuntimeError, match=r"exp_avg has shape \[7\]"):
        run.ours.load_state_dict(foreign)
    run.ours.load_state_dict(run.ours.state_dict() | {"state": {}, "ipu_state": {}})
    assert not caplog.text
    run.step()
    edited = run.ours.state_dict()
    edited["param_groups"][0]["lr"] = run.theirs.param_groups[0]["lr"] = 0.5
    run.ours.load_state_dict(edited)
    assert "param_groups counts" in caplog.text
    run.step()


def test_eager_steps_after_a_load_are_not_undone_by_compiling():
    run = Run(optim.Adam, torch.optim.Adam, lr=0.1)
    run.step()
    fresh, data = optim.Adam(run.model.parameters()), batch()
    fresh.load_state_dict(run.ours.state_dict())
    eager_step(run.model, fresh, *data)
    eager_step(run.twin, run.theirs, *data)
    run.trainer.setOptimizer(fresh)
    run.step()


def test_state_survives_destroy_copying_and_pickling():
    run = Run(optim.LAMB, bias_correction=False)
    run.step()
    saved = run.ours.state_dict()["ipu_state"]
    run.trainer.destroy()
    for twin in (run.ours, copy.copy(run.ours), pickle.loads(pickle.dumps(run.ours))):
        assert_close(twin.state_dict()["ipu_state"], saved)
        assert twin.bias_correction is False


@pytest.mark.parametrize("steps_before", [0, 1])
def test_going_back_to_a_checkpoint_drops_the_moments_that_it_lacks(steps_before):
    run = Run(optim.Adam, torch.optim.Adam, lr=0.1)
    run.model.net.bias.requires_grad = run.twin.net.bias.requires_grad = False
    run.step(steps_before)
    saved = [through_a_file(each.state_dict()) for each in (run.ours, run.theirs)]
    run.model.net.bias.requires_grad = run.twin.net.bias.requires_grad = True
    run.step(3)
    run.ours.load_state_dict(saved[0])
    run.theirs.load_state_dict(saved[1])
    run.step(3)


@pytest.mark.parametrize("wrap", [lambda inner: inner, LARC], ids=["alone", "LARC"])
def test_an_eager_step_clips_half_gradients_whose_norm_overflows(wrap):
    weight = torch.nn.Parameter(torch.zeros(16, dtype=torch.float16))
    weight.grad = torch.full_like(weight, 30000)
    wrap(optim.SGD([weight], lr=1.0, max_grad_norm=1.0)).step()
    assert weight.tolist() == [-0.25] * 16


@pytest.mark.parametrize(
    ("cls", "arguments"), [(optim.RMSprop, {}), (optim.SGD, {"max_grad_norm": 0.5})]
)
def test_an_eager_step_takes_a_sparse_gradient_as_a_dense_one(cls, arguments):
    weights = []
    for sparse in (True, False):
        table = torch.nn.Embedding.from_pretrained(torch.ones(3, 2), freeze=False, sparse=sparse)
        table(torch.tensor([1, 1, 2])).sum().backward()
        cls(table.parameters(), lr=0.1, **arguments).step()
        weights.append(table.weight)
    assert_close(*weights)


@pytest.mark.parametrize("make", [torch.optim.SGD, optim.SGD])
def test_a_max_grad_norm_of_none_is_no_limit(make):
    def unlimited(parameters):
        optimizer = make(parameters, lr=0.1)
        optimizer.max_grad_norm = None
        return optimizer

    assert_trains_as_eager(linear(), [batch()], unlimited)
