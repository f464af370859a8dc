import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.apex.optimizers import FusedAdam
from poptorch_like.compiler.digest import Describer
from poptorch_like.ops.optim.clipping import clip
from poptorch_like.optim import SGD, AdamW, LossScaler
from tests.oracle import Loss, sgd

EXACT = {"rtol": 0, "atol": 0}


def automatic(options=None):
    options = options or poptorch.Options()
    options.Training.setAutomaticLossScaling(True)
    return options


def net():
    return Loss(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2)))


def stream(count, overflows=()):
    """An infinite target makes the gradients overflow, and leaves the activations finite."""
    batches = [(torch.randn(8, 4), torch.randn(8, 2)) for _ in range(count)]
    for i in overflows:
        batches[i][1][0, 0] = torch.inf
    return batches


@pytest.mark.parametrize("scale", [1.0, 2.0**20, "automatic"])
def test_gradients_that_underflow_need_a_scale(scale, fusion):
    def faint(scores, target):
        return poptorch.identity_loss((scores.float() - target).square() * 1e-8, "mean")

    model = Loss(nn.Linear(4, 1), faint)
    model.autocast()
    x = torch.randn(32, 4)
    target = x @ torch.tensor([[1.0], [-2.0], [0.5], [1.0]])
    given = None if scale == "automatic" else scale
    optimizer = SGD(model.parameters(), lr=2e7, loss_scaling=given)
    trainer = poptorch.trainingModel(model, automatic() if given is None else None, optimizer)
    losses = [trainer(x, target)[1] for _ in range(40)]
    assert losses[-1] == losses[0] if scale == 1 else losses[-1] < losses[0] / 1000


def test_scale_and_skips_equal_grad_scalers(fusion):
    model, overflows = net(), (1, 2, 7)
    reference, scaler = copy.deepcopy(model), LossScaler(interval=3)
    optimizer = AdamW(model.parameters(), eps=1e-3, loss_scaling=scaler)
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    eager = torch.optim.AdamW(reference.parameters(), eps=1e-3)
    oracle = torch.amp.GradScaler("cpu", growth_interval=3)
    for i, batch in enumerate(stream(12, overflows)):
        before = copy.deepcopy(([*model.parameters()], [*optimizer.state.values()]))
        loss = reference(*batch)[1]
        eager.zero_grad()
        oracle.scale(loss).backward()
        oracle.step(eager)
        oracle.update()
        assert_close(trainer(*batch)[1], loss)
        assert scaler.scale == oracle.get_scale()
        if i in overflows:
            assert_close(([*model.parameters()], [*optimizer.state.values()]), before, **EXACT)
    assert_close(model.state_dict(), reference.state_dict())
    assert scaler.state["skipped_steps"] == 3


def test_an_overflow_skips_one_update_among_device_iterations():
    model, batches = net(), stream(8, overflows=[3])
    reference = copy.deepcopy(model)
    options = automatic(poptorch.Options().deviceIterations(4))
    options.Training.gradientAccumulation(2)
    optimizer, eager = sgd(model.parameters()), sgd(reference.parameters())
    poptorch.trainingModel(model, options, optimizer)(*map(torch.cat, zip(*batches, strict=True)))
    for step in range(4):
        eager.zero_grad()
        for batch in batches[2 * step : 2 * step + 2]:
            (reference(*batch)[1] / 2).backward()
        if step != 1:
            eager.step()
    assert_close(model.state_dict(), reference.state_dict())
    assert optimizer.state["loss_scaler"]["scale"] == 2**15


def test_a_fixed_scale_never_skips():
    model = net()
    trainer = poptorch.trainingModel(model, optimizer=SGD(model.parameters(), 0.1, loss_scaling=8))
    trainer(*stream(1, overflows=[0])[0])
    assert not model.net[0].weight.isfinite().any()


@pytest.mark.parametrize("kind", [SGD, torch.optim.SGD])
@pytest.mark.parametrize("carrier", ["state_dict", "pickle"])
def test_a_resumed_run_equals_an_unbroken_one(kind, carrier):
    def start():
        model = net().half()
        return model, kind(model.parameters(), lr=0.05, momentum=0.9)

    def run(model, optimizer, batches):
        trainer = poptorch.trainingModel(model, automatic(), optimizer)
        return [trainer(x.half(), y.half())[1] for x, y in batches]

    batches, first = stream(8, overflows=[2]), start()
    run(*first, batches[:5])
    if carrier == "pickle":
        second = pickle.loads(pickle.dumps(first))
    else:
        second = start()
        for new, old in zip(second, first, strict=True):
            new.load_state_dict(copy.deepcopy(old.state_dict()))
    assert_close(run(*second, batches[5:]), run(*first, batches[5:]), **EXACT)
    assert_close(second[0].state_dict(), first[0].state_dict(), **EXACT)
    assert_close(second[1].state_dict()["state"], first[1].state_dict()["state"], **EXACT)
    assert 0 < second[1].state["loss_scaler"]["skipped_steps"] < 4


def test_automatic_scaling_starts_at_loss_scaling_and_warns_below_one():
    model = net()
    optimizer = SGD(model.parameters(), lr=0.1, loss_scaling=2)
    trainer = poptorch.trainingModel(model, automatic(), optimizer)
    (batch,) = stream(1, overflows=[0])
    trainer(*batch)
    assert optimizer.state_dict()["ipu_state"]["lossScaleUpdateFactor"] == 0.5
    with pytest.warns(UserWarning, match="forward pass"):
        trainer(*batch)
    assert "Loss scale: dynamic" in trainer.summary()


class Drift(nn.Module):
    """Every weight has the gradient `x`."""

    def __init__(self, start, dtype):
        super().__init__()
        self.weight = nn.Parameter(torch.full((4096,), start, dtype=dtype))

    def forward(self, x):
        return poptorch.identity_loss(self.weight.float() * x, "sum")


@pytest.mark.parametrize(
    ("dtype", "start", "gap"),
    [(torch.float16, 1.0, 2**-11), (torch.bfloat16, -3.0, 2**-6), (torch.float16, 0.0, 2**-24)],
)
def test_stochastic_rounding_adds_small_updates_up(dtype, start, gap, fusion):
    def moved(stochastic):
        model, options = Drift(start, dtype), poptorch.Options().deviceIterations(50)
        options.Precision.enableStochasticRounding(stochastic)
        optimizer = SGD(model.parameters(), lr=gap / 5)
        poptorch.trainingModel(model, options, optimizer)(torch.ones(50))
        return (start - model.weight.double()) / gap

    assert not moved(stochastic=False).any()
    # Each weight moves by Binomial(50, 0.2) gaps; the mean of 4096 has a deviation of 0.044.
    gaps = moved(stochastic=True)
    assert gaps.mean().item() == pytest.approx(10, abs=0.2)
    assert gaps.var().item() == pytest.approx(8, abs=1)


def test_stochastic_rounding_spares_an_optimizers_own_masters():
    model, options = Drift(1.0, torch.float16), poptorch.Options().deviceIterations(50)
    options.Precision.enableStochasticRounding(True)
    optimizer = FusedAdam(model.parameters(), 2**-11 / 5, capturable=True, master_weights=True)
    poptorch.trainingModel(model, options, optimizer)(torch.ones(50))
    assert (model.weight == 1 - 10 * 2**-11).all()


def test_a_half_accumulator_rounds_and_keeps_a_running_mean():
    model, options = Drift(0.0, torch.float32), poptorch.Options()
    options.Training.gradientAccumulation(3)
    optimizer = SGD(model.parameters(), lr=1, accum_type=torch.float16)
    poptorch.trainingModel(model, options, optimizer)(torch.full((3,), 40001.0))
    assert (model.weight == -40000).all()


def clipped_by_hand(kind, model, threshold):
    if kind != "adaptive":
        getattr(nn.utils, f"clip_grad_{kind}_")(model.parameters(), threshold)
        return
    for p in model.parameters():
        for unit, grad in zip(p.data, p.grad, strict=True) if p.dim() > 1 else [(p.data, p.grad)]:
            grad *= min(1, threshold * unit.norm() / grad.norm())


@pytest.mark.parametrize("kind", ["norm", "value", "adaptive"])
def test_clipping_acts_on_unscaled_gradients(kind):
    model = net()
    reference = copy.deepcopy(model)
    trainer = poptorch.trainingModel(model, automatic(), sgd(model.parameters()))
    eager = sgd(reference.parameters())
    for threshold, batch in zip((0.05, 0.2, 100), stream(3), strict=True):
        trainer._state.optimizer.clip_with(kind, threshold)
        trainer(*batch)
        eager.zero_grad()
        reference(*batch)[1].backward()
        weights = [*reference.parameters()]
        pure = clip(kind, [p.grad for p in weights], weights, threshold)
        clipped_by_hand(kind, reference, threshold)
        assert_close(pure, [p.grad for p in weights])
        eager.step()
    assert_close(model.state_dict(), reference.state_dict())
    assert "1 of 1 kept" in trainer.summary()


def test_the_average_follows_each_committed_step():
    model = net()
    trainer = poptorch.trainingModel(model, automatic(), sgd(model.parameters()))
    trainer._state.optimizer.average_weights(0.75)
    expected = {name: w.float().clone() for name, w in model.state_dict().items()}
    for i, batch in enumerate(stream(4, overflows=[2])):
        trainer(*batch)
        for name, weight in model.state_dict().items() if i != 2 else ():
            expected[name].lerp_(weight.float(), 0.25)
    assert_close(trainer._state.optimizer.averages(), expected)


def test_a_plan_reads_the_same_in_every_process():
    model = net()
    optimizer = AdamW(model.parameters(), loss_scaling=LossScaler())
    plan = poptorch.trainingModel(model, optimizer=optimizer)._state.snapshot().plan
    precision = poptorch.Options()._resolved(True)._settings(True).precision
    for frozen in (plan, precision):
        assert pickle.loads(pickle.dumps(frozen)) == frozen
        assert " at 0x" not in Describer()(frozen)  # What the cache key is a digest of.


def test_the_trainer_keeps_statistics_eager_and_compiled():
    eager, compiled = poptorch.MixedPrecisionTrainer(), poptorch.MixedPrecisionTrainer()
    model, options = net(), poptorch.Options()
    model.autocast()
    options.Precision.autocastPolicy(compiled.policy)
    optimizer = SGD(model.parameters(), lr=0.1, loss_scaling=compiled.scaler)
    trainer = poptorch.trainingModel(model, options, optimizer)
    for i, batch in enumerate(stream(3, overflows=[1])):
        eager.update_loss_scale(i == 1)
        trainer(*batch)
    expected = poptorch.MixedPrecisionStats(32768, 3, 1, (65536 * 2 + 32768) / 3, 3)
    assert eager.get_statistics() == compiled.get_statistics() == expected
    with pytest.raises(poptorch.Error, match="Remove the call"):
        compiled.update_loss_scale(False)


@pytest.mark.parametrize(
    ("capability", "selects", "expected"),
    [
        ((0, 0), True, "TF32 FP16 FP16"),
        ((7, 5), True, "FP16 FP16 FP16"),
        ((8, 6), True, "BF16 TF32 BF16"),
        ((9, 0), True, "BF16 TF32 FP8"),
        ((9, 0), False, "FP16 FP16 FP16"),
    ],
)
def test_the_trainer_selects_precisions(capability, selects, expected):
    config = poptorch.TensorCoreConfig(auto_layout_optimization=selects)
    trainer = poptorch.MixedPrecisionTrainer(poptorch.TensorCoreInfo(capability), config)
    chosen = map(trainer.select_optimal_precision, poptorch.TensorCoreOperationType)
    assert [precision.name for precision in chosen] == expected.split()


def test_the_trainers_policy_has_a_dtype_for_each_kind_of_work():
    trainer = poptorch.MixedPrecisionTrainer(poptorch.TensorCoreInfo((9, 0)))
    x = torch.randn(1, 3, 3)
    with pytest.warns(UserWarning, match="BF16"), poptorch.autocast(policy=trainer.policy):
        results = (
            x @ x,
            torch.conv1d(x.half(), x),
            nn.functional.scaled_dot_product_attention(x, x, x),
        )
    assert [y.dtype for y in results] == [torch.bfloat16, torch.float32, torch.bfloat16]
