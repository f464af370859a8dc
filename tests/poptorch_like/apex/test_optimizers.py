"""The fused optimizers and LARC against their formulas, eagerly and compiled."""

import collections
import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.apex import amp, parallel
from poptorch_like.apex.optimizers import (
    FusedAdagrad,
    FusedAdam,
    FusedLAMB,
    FusedNovoGrad,
    FusedSGD,
)
from poptorch_like.apex.parallel.LARC import LARC
from tests.oracle import Loss, assert_trains_as_eager, eager_step
from tests.poptorch_like.apex import formulas

_ADAM = {"betas": (0.9, 0.999), "eps": 1e-8, "bias_correction": True, "weight_decay": 0}
_MODES = {"adam_w_mode": True, "grad_averaging": True}
_LAMB = {"eps": 1e-6, "weight_decay": 0.01, "max_grad_norm": 1, "use_nvlamb": False}
_NOVOGRAD = {"reg_inside_moment": False, "norm_type": 2, "init_zero": False}
_SGD = dict.fromkeys(["momentum", "dampening", "weight_decay", "nesterov", "wd_after_momentum"], 0)
FORMULAS = {
    FusedAdam: (formulas.adam, _ADAM | _MODES),
    FusedLAMB: (formulas.lamb, _ADAM | _MODES | _LAMB),
    FusedNovoGrad: (formulas.novograd, _ADAM | _MODES | _NOVOGRAD),
    FusedSGD: (formulas.sgd, _SGD),
    FusedAdagrad: (formulas.adagrad, {"eps": 1e-10, "weight_decay": 0, "adagrad_w_mode": False}),
    torch.optim.SGD: (formulas.sgd, _SGD),
}
DECAY = {"weight_decay": 0.1}
CASES = {
    "adam": (FusedAdam, DECAY),
    "adam-l2": (FusedAdam, DECAY | {"adam_w_mode": False, "bias_correction": False}),
    "lamb": (FusedLAMB, {}),
    "lamb-tiny-limit": (FusedLAMB, {"max_grad_norm": 1e-5}),
    "lamb-l2": (FusedLAMB, {"adam_w_mode": False, "grad_averaging": False, "max_grad_norm": 3}),
    "nvlamb": (FusedLAMB, {"use_nvlamb": True, "bias_correction": False}),
    "novograd": (FusedNovoGrad, DECAY),
    "novograd-max": (FusedNovoGrad, DECAY | {"norm_type": 0, "reg_inside_moment": True}),
    "novograd-plain": (
        FusedNovoGrad,
        {"init_zero": True, "grad_averaging": False, "bias_correction": False, "betas": (0.5, 0.5)},
    ),
    "sgd": (FusedSGD, DECAY | {"dampening": 0.5}),
    "sgd-dampened": (FusedSGD, DECAY | {"momentum": 0.9, "dampening": 0.5}),
    "sgd-late": (FusedSGD, DECAY | {"momentum": 0.9, "nesterov": True, "wd_after_momentum": True}),
    "adagrad": (FusedAdagrad, DECAY),
    "adagrad-w": (FusedAdagrad, DECAY | {"adagrad_w_mode": True}),
    "larc": (torch.optim.SGD, DECAY | {"momentum": 0.9, "larc": {}}),
    "larc-lamb": (FusedLAMB, DECAY | {"larc": {"clip": False, "trust_coefficient": 0.5}}),
}


class Planted(nn.Module):
    """Each row of the input is the gradient of one weight. The second weight starts at zero."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        start = torch.randn(3, 4, generator=torch.Generator().manual_seed(0)).to(dtype)
        self.a, self.b, self.c = map(nn.Parameter, (start[0] * 1, start[1] * 0, start[2] * 2))

    def forward(self, grads):
        return poptorch.identity_loss(torch.stack([self.a, self.b, self.c]) * grads, "sum")


def gradients():
    sizes = torch.tensor([1.0, 0.01, 5.0, 0.1, 1.0, 2.0]).view(-1, 1, 1)
    return torch.randn(6, 3, 4, generator=torch.Generator().manual_seed(1)) * sizes


def make(model, cls, arguments):
    own = {key: value for key, value in arguments.items() if key != "larc"}
    groups = [{"params": [model.a, model.b]}, {"params": [model.c], "weight_decay": 0}]
    optimizer = cls(groups, lr=0.1, **own)
    return LARC(optimizer, **arguments["larc"]) if "larc" in arguments else optimizer


def by_formula(cls, arguments):
    """The rate falls after each step, and the first weight has no gradient in the first two."""
    formula, defaults = FORMULAS[cls]
    weights = [weight.detach().double().numpy() for weight in Planted().parameters()]
    states = [collections.defaultdict(float) for _ in weights]
    for t, rows in enumerate(gradients().double().numpy(), start=1):
        common = defaults | arguments | {"lr": 0.1 / t, "t": t}
        hs = [SimpleNamespace(**common | own) for own in ({}, {}, {"weight_decay": 0})]
        grads = {i: row for i, row in enumerate(rows) if i or t > 2}
        for i in grads if "larc" in arguments else ():
            grads[i] = formulas.larc(weights[i], grads[i], hs[i], **arguments["larc"])
            hs[i].weight_decay = 0
        for i, grad in grads.items():
            hs[i].G = np.linalg.norm(list(grads.values()))
            weights[i] = formula(weights[i], grad, states[i], hs[i])
    return torch.tensor(np.array(weights)).float()


def stepper(model, optimizer, compiled):
    if compiled:
        return poptorch.trainingModel(model, optimizer=optimizer)
    return lambda grads: eager_step(model, optimizer, grads)


def weights_of(model):
    return torch.stack(list(model.parameters())).detach()


@pytest.mark.parametrize(("cls", "arguments"), CASES.values(), ids=list(CASES))
@pytest.mark.parametrize("ways", ["eeeeee", "cccccc", "eecccE", "ccEeCc"])
def test_matches_formula(cls, arguments, ways):
    """`e` is an eager step and `c` a compiled one. A capital resumes from a state dict first."""
    model = Planted()
    optimizer, steps = make(model, cls, arguments), {}
    for t, (way, grads) in enumerate(zip(ways, gradients(), strict=True), start=1):
        if way.isupper():
            saved, model = pickle.loads(pickle.dumps(optimizer.state_dict())), copy.deepcopy(model)
            optimizer, steps = make(model, cls, arguments), {}
            optimizer.load_state_dict(saved)
        model.a.requires_grad_(t > 2)
        for group in optimizer.param_groups:
            group["lr"] = 0.1 / t
        if way.lower() not in steps:
            steps[way.lower()] = stepper(model, optimizer, way in "cC")
        steps[way.lower()](grads)
    assert_close(weights_of(model), by_formula(cls, arguments))
    if cls in (FusedAdam, FusedLAMB, FusedNovoGrad):
        assert [group["step"] for group in optimizer.state_dict()["param_groups"]] == [6, 6]


def test_the_count_follows_device_iterations_new_optimizers_and_assignment():
    model, reference = Planted(), Planted()
    options = poptorch.Options().deviceIterations(2)
    eager, batches = FusedAdam(reference.parameters(), 0.1), gradients().view(3, 2, 3, 4)
    trainer = poptorch.trainingModel(model, options, FusedAdam(model.parameters(), 0.1))
    successor = FusedAdam(model.parameters(), 0.1)
    for call, batch in enumerate(batches):
        if call == 1:
            trainer.setOptimizer(successor)
        if call == 2:
            assert successor.param_groups[0]["step"] == 4
            successor.param_groups[0]["step"] = eager.param_groups[0]["step"] = 50
        trainer(batch.flatten(0, 1))
        for grads in batch:
            eager_step(reference, eager, grads)
    assert successor.param_groups[0]["step"] == 52
    assert_close(weights_of(model), weights_of(reference))


def test_the_count_and_the_joint_norm_span_stages():
    net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    model, reference = Loss(net), Loss(copy.deepcopy(net))
    poptorch.BeginBlock(net[2], ipu_id=1)
    options = poptorch.Options().useDevices(["cpu:0", "cpu:1"])
    options.Training.gradientAccumulation(4)
    ours, theirs = (
        LARC(FusedLAMB(m.parameters(), 0.1, max_grad_norm=0.01)) for m in (model, reference)
    )
    trainer = poptorch.trainingModel(model, options, ours)
    for _ in range(3):
        batch = torch.randn(8, 3), torch.randn(8, 2)
        trainer(*batch)
        eager_step(reference, theirs, *batch)
    assert_close(model.state_dict(), reference.state_dict())
    assert ours.param_groups[0]["step"] == 3


def test_an_overflow_leaves_the_count():
    model, options = Planted(), poptorch.Options()
    options.Training.setAutomaticLossScaling(True)
    optimizer = FusedLAMB(model.parameters())
    trainer = poptorch.trainingModel(model, options, optimizer)
    trainer(gradients()[0])
    before = weights_of(model), optimizer.state_dict()["state"][0]
    trainer(torch.full((3, 4), torch.inf))
    assert_close((weights_of(model), optimizer.state_dict()["state"][0]), before, rtol=0, atol=0)
    assert optimizer.param_groups[0]["step"] == 1


def test_fused_adam_resumes_torch_adamw():
    model, reference = Planted(), Planted()
    theirs = torch.optim.AdamW(reference.parameters(), lr=0.1)
    eager_step(reference, theirs, gradients()[0])
    ours = FusedAdam(model.parameters())
    model.load_state_dict(reference.state_dict())
    ours.load_state_dict(theirs.state_dict())
    eager_step(reference, theirs, gradients()[1])
    eager_step(model, ours, gradients()[1])
    assert_close(weights_of(model), weights_of(reference))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("compiled", [False, True])
def test_master_weights_add_up_steps_that_half_would_lose(dtype, compiled):
    model = Planted(dtype)
    optimizer = FusedAdam(model.parameters(), lr=1e-4, capturable=True, master_weights=True)
    step = stepper(model, optimizer, compiled)
    for start in (1.0, 0.75):  # The masters follow a weight that is written from outside.
        nn.init.constant_(model.a, start)
        for _ in range(40):
            step(torch.ones(3, 4, dtype=dtype))
        assert_close(model.a.detach(), torch.full((4,), start - 4e-3, dtype=dtype), rtol=0, atol=0)
    optimizer.load_state_dict(optimizer.state_dict())
    assert {value.dtype for value in optimizer.state[model.a].values()} == {torch.float32}


def test_larc_follows_the_clipping_of_a_poptorch_optimizer():
    def larc(parameters):
        inner = poptorch.optim.SGD(parameters, 0.1, weight_decay=0.1, max_grad_norm=0.5)
        return LARC(inner, trust_coefficient=1.0, clip=False)

    assert_trains_as_eager(Planted(), [(grads,) for grads in gradients()], larc)


def test_larc_comes_and_goes_with_set_optimizer():
    model, reference = Planted(), Planted()
    inner, eager = (torch.optim.SGD(m.parameters(), lr=0.1) for m in (model, reference))
    pair = LARC(inner), LARC(eager)
    trainer = poptorch.trainingModel(model, optimizer=inner)
    for t, grads in enumerate(gradients()):
        ours, theirs = (inner, eager) if t in (0, 5) else pair
        if t == 4:
            ours.trust_coefficient = theirs.trust_coefficient = 0.001
        trainer.setOptimizer(ours)
        trainer(grads)
        eager_step(reference, theirs, grads)
    assert_close(weights_of(model), weights_of(reference))


@pytest.mark.parametrize("larc_first", [False, True])
def test_larc_under_amp_steps_the_masters(larc_first):
    masters = []
    for compiled in (False, True):
        model = Planted()
        inner = FusedLAMB(model.parameters(), lr=0.1)
        larc = LARC(inner)
        amp.initialize(model, larc if larc_first else inner, opt_level="O2", max_loss_scale=8)
        trainer = poptorch.trainingModel(model, optimizer=larc) if compiled else None
        for grads in (*gradients()[:2], torch.full((3, 4), 1e4), gradients()[2]):
            if trainer:
                trainer(grads)
                continue
            larc.zero_grad()
            with amp.scale_loss(model(grads), larc) as scaled:
                scaled.backward()
            larc.step()
        assert larc.param_groups[0]["step"] == 3
        masters.append(list(amp.master_params(larc)))
    assert_close(*masters)


def test_larc_takes_a_scheduler_and_survives_a_copy():
    model = Planted()
    larc = parallel.LARC.LARC(FusedLAMB(model.parameters(), lr=1.0, use_nvlamb=True), clip=False)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(larc, 0.5)
    eager_step(model, larc, gradients()[0])
    scheduler.step()
    twin = copy.deepcopy(larc)
    assert (twin.clip, twin.optim.use_nvlamb, twin.param_groups[0]["lr"]) == (False, True, 0.5)
    assert twin.param_groups[0]["weight_decay"] == 0.01


def test_step_leaves_the_gradients_and_zero_grad_follows_its_flag():
    model = Planted()
    eager_step(model, FusedLAMB(model.parameters()), gradients()[2])
    assert_close(model.a.grad, gradients()[2, 0])
    FusedSGD(model.parameters(), lr=1).zero_grad()
    assert model.a.grad.tolist() == [0] * 4
    FusedAdam(model.parameters()).zero_grad()
    assert model.a.grad is None


@pytest.mark.parametrize(
    ("cls", "arguments", "error", "message"),
    [
        (FusedAdam, {"amsgrad": True}, RuntimeError, "AMSGrad"),
        (FusedAdam, {"master_weights": True}, RuntimeError, "capturable"),
        (FusedAdam, {"betas": (0.9, 1)}, ValueError, "betas"),
        (FusedLAMB, {"max_grad_norm": 0}, ValueError, "math.inf"),
        (FusedNovoGrad, {"norm_type": 1}, RuntimeError, "norm_type"),
        (FusedSGD, {"lr": -1}, ValueError, "Invalid lr"),
        (FusedSGD, {"lr": 1, "nesterov": True}, ValueError, "Nesterov"),
    ],
)
def test_bad_arguments(cls, arguments, error, message):
    with pytest.raises(error, match=message):
        cls(Planted().parameters(), **arguments)


def test_sparse_gradients_and_foreign_state_are_refused():
    table = nn.Embedding(3, 2, sparse=True)
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match="sparse"):
        FusedAdagrad(table.parameters()).step()
    model = Planted()
    adam, novograd = FusedAdam(model.parameters()), FusedNovoGrad(model.parameters())
    eager_step(model, adam, gradients()[0])
    with pytest.raises(RuntimeError, match="exp_avg_sq has shape"):
        novograd.load_state_dict(adam.state_dict())
    assert not novograd.state
