import collections
import copy
import dataclasses
import pickle
import types

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint_sequential

import poptorch_like as poptorch
from poptorch_like.apex import amp, fp16_utils
from tests.oracle import Loss, sgd

HALF, FLOAT, LONG = torch.float16, torch.float32, torch.int64
EXACT = {"rtol": 0, "atol": 0}
LEVELS = ["O0", "O1", "O2", "O3"]
Pair = collections.namedtuple("Pair", "x name")


def net():
    return Loss(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2)))


def initialized(level, model=None, **arguments):
    model = model or net()
    return amp.initialize(model, sgd(model.parameters()), opt_level=level, verbosity=0, **arguments)


def stream(count, overflows=()):
    batches = [(torch.randn(8, 4), torch.randn(8, 2)) for _ in range(count)]
    for i in overflows:
        batches[i][1][0, 0] = torch.inf
    return batches


def backward(model, optimizer, batch, **arguments):
    loss = model(*batch)[1]
    with amp.scale_loss(loss, optimizer, **arguments) as scaled:
        scaled.backward()
    return loss.detach()


def stepper(model, optimizer, compiled):
    def step(*batch):
        optimizer.zero_grad()
        loss = backward(model, optimizer, batch)
        optimizer.step()
        return None, loss

    return poptorch.trainingModel(model, optimizer=optimizer) if compiled else step


class Calls(nn.Module):
    def forward(self, function, *args):
        return function(*args)


def under_o1(function, *args):
    return amp.initialize(Calls(), verbosity=0)(function, *args)


@pytest.mark.parametrize("level", LEVELS)
def test_compiled_matches_eager_and_both_follow_float32(level):
    start, runs = net(), []
    batches = stream(6, overflows=[2] if level in ("O1", "O2") else [])
    for compiled in (False, True):
        model, optimizer = initialized(level, copy.deepcopy(start), max_loss_scale=1024)
        step = stepper(model, optimizer, compiled)
        losses = [step(*batch)[1] for batch in batches]
        runs.append((losses, model.state_dict(), amp.state_dict()))
    assert_close(runs[1], runs[0], rtol=5e-3, atol=2e-3)
    plain = sgd(start.parameters())
    for x, y in batches:
        plain.zero_grad()
        start(x, y)[1].backward()
        if y.isfinite().all():
            plain.step()
    assert_close(runs[0][1], start.state_dict(), rtol=5e-3, atol=2e-3)


@pytest.mark.parametrize(
    ("level", "arguments", "expected"),
    [
        ("O0", {}, (FLOAT, FLOAT, FLOAT, 1)),
        ("O1", {"loss_scale": "128"}, (FLOAT, FLOAT, FLOAT, 128)),
        ("O2", {}, (HALF, FLOAT, FLOAT, 65536)),
        ("O2", {"cast_model_type": torch.bfloat16}, (torch.bfloat16, FLOAT, FLOAT, 65536)),
        ("O3", {}, (HALF, HALF, HALF, 1)),
        ("O3", {"keep_batchnorm_fp32": "True"}, (HALF, FLOAT, HALF, 1)),
    ],
)
def test_levels(level, arguments, expected):
    model, optimizer = initialized(level, **arguments)
    weights = model.net[0].weight, model.net[1].weight, next(amp.master_params(optimizer))
    scale = amp.state_dict()["loss_scaler0"]["loss_scale"]
    assert (*(weight.dtype for weight in weights), scale) == expected
    assert model(*stream(1)[0])[0].dtype == model.state_dict()["net.0.weight"].dtype == FLOAT


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("carrier", ["state_dict", "pickle"])
def test_o2_resumes_bit_for_bit(compiled, carrier):
    batches, first = stream(7, overflows=[2]), initialized("O2")
    step = stepper(*first, compiled)
    for batch in batches[:4]:
        step(*batch)
    saved = copy.deepcopy([part.state_dict() for part in (*first, amp)])
    second = pickle.loads(pickle.dumps(first)) if carrier == "pickle" else initialized("O2")
    for part, state in zip((*second, amp), saved, strict=True) if carrier != "pickle" else ():
        part.load_state_dict(state)
    resumed = stepper(*second, compiled)
    for batch in batches[4:]:
        assert_close(resumed(*batch)[1], step(*batch)[1], **EXACT)
    assert_close(second[0].state_dict(), first[0].state_dict(), **EXACT)
    assert not torch.equal(saved[0]["net.0.weight"], first[0].state_dict()["net.0.weight"])


@pytest.mark.parametrize("delay", [False, True])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_accumulated_gradients_are_true_sized(level, delay):
    plain, batches = net(), stream(2)
    scaler = poptorch.optim.LossScaler(64, interval=1)
    model, optimizer = initialized(level, copy.deepcopy(plain), loss_scale=scaler)
    for i, batch in enumerate(batches):
        backward(model, optimizer, batch, delay_unscale=delay and i == 0)
        plain(*batch)[1].backward()
    grads = [p.grad for p in amp.master_params(optimizer)]
    assert_close(grads, [p.grad for p in plain.parameters()], rtol=1e-2, atol=3e-3)
    assert scaler.scale == (128 if delay else 256)


def test_each_loss_has_its_scaler_and_skips_only_its_optimizers(capsys):
    models = [net(), net()]
    optimizers = [sgd(model.parameters()) for model in models]
    schedule = torch.optim.lr_scheduler.StepLR(optimizers[0], 1)
    result = amp.initialize(models, optimizers, num_losses=2, max_loss_scale=256)
    assert result == (models, optimizers)
    before = [model.net[0].weight.clone() for model in models]
    for i, batch in enumerate(stream(2, overflows=[0])):
        backward(models[i], optimizers[i], batch, loss_id=i)
        optimizers[i].step()
    schedule.step()
    assert [torch.equal(m.net[0].weight, b) for m, b in zip(models, before, strict=True)] == [1, 0]
    assert amp.state_dict() == {
        "loss_scaler0": {"loss_scale": 128, "unskipped": 0},
        "loss_scaler1": {"loss_scale": 256, "unskipped": 1},
    }
    assert "loss scaler 0 is now 128" in capsys.readouterr().out


def test_masters_start_unrounded_and_cover_later_groups():
    model = net()
    first = model.net[0].weight.detach().clone()
    optimizer = sgd(model.net[0].parameters())
    amp.initialize(model, optimizer, opt_level="O2", verbosity=0)
    optimizer.add_param_group({"params": model.net[3].parameters()})
    masters = [*amp.master_params(optimizer)]
    assert torch.equal(masters[0], first)
    assert [p.dtype for p in masters] == [FLOAT] * 4


def test_a_part_of_an_o2_model_saves_and_loads_its_masters():
    (model, optimizer), trained = initialized("O2"), net().net
    model.net.load_state_dict(trained.state_dict())
    optimizer.step()
    assert_close(model.net.state_dict(), trained.state_dict(), **EXACT)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_parameter_that_is_unfrozen_gets_a_master(compiled):
    model = net()
    model.net[0].requires_grad_(False)
    model, optimizer = initialized("O2", model, loss_scale=8)
    step = stepper(model, optimizer, compiled)
    for batch in stream(2):
        step(*batch)
        model.net[0].requires_grad_(True)
    master = next(amp.master_params(optimizer))
    assert torch.equal(master.half(), model.net[0].weight)
    assert not torch.equal(master, model.net[0].weight.float())


@pytest.mark.parametrize("reentrant", [False, True])
def test_an_eager_checkpoint_recomputes_under_o1(reentrant):
    class Chain(nn.Sequential):
        def forward(self, x):
            return checkpoint_sequential(self, self.segments, x, use_reentrant=reentrant)

    layers = [nn.Linear(4, 4), nn.Softplus(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)]
    batch, grads = (torch.randn(8, 4, requires_grad=True), torch.randn(8, 2)), []
    for segments in (1, 2):
        model, optimizer = initialized("O1", Loss(Chain(*copy.deepcopy(layers))), loss_scale=8)
        model.net.segments = segments
        backward(model, optimizer, batch)
        grads.append([p.grad for p in model.parameters()])
    assert_close(*grads, **EXACT)


def test_spectral_norm_runs_under_o1():
    layer, x = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 2)), torch.randn(3, 4)
    assert_close(under_o1(copy.deepcopy(layer), x), layer(x), rtol=5e-3, atol=2e-3)


def test_one_verdict_covers_all_stages_and_replicas():
    start, runs = Loss(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))), []
    batches = stream(3, overflows=[1])
    for staged in (False, True):
        model, options = copy.deepcopy(start), poptorch.Options()
        if staged:
            model.net[2] = poptorch.BeginBlock(model.net[2], ipu_id=1)
            options.replicationFactor(2).useDevices(["cpu:0", "cpu:1"])
        options.Training.gradientAccumulation(4 if staged else 8)
        model, optimizer = initialized("O2", model, max_loss_scale=256)
        trainer = poptorch.trainingModel(model, options, optimizer)
        for batch in batches:
            trainer(*batch)
        runs.append(model.state_dict())
        assert amp.state_dict()["loss_scaler0"] == {"loss_scale": 128, "unskipped": 1}
    assert_close(*runs, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_an_optimizer_that_amp_never_saw_gets_its_scaler_and_masters(level):
    start, batches = net().half().float(), stream(4, overflows=[1])
    expected, optimizer = initialized(level, copy.deepcopy(start), max_loss_scale=256)
    reference = poptorch.trainingModel(expected, optimizer=optimizer)
    model = amp.initialize(start, opt_level=level, max_loss_scale=256, verbosity=0)
    trainer = poptorch.trainingModel(model, optimizer=sgd(model.parameters()))
    for batch in batches:
        assert_close(trainer(*batch), reference(*batch), **EXACT)
        trainer.setOptimizer(sgd(model.parameters()))
    assert_close(model.state_dict(), expected.state_dict(), **EXACT)
    assert amp.state_dict()["loss_scaler0"] == {"loss_scale": 128, "unskipped": 2}


def test_leaving_amps_optimizer_is_not_silent():
    whole, optimizer = initialized("O1", nn.Sequential(net()))
    trainer = poptorch.trainingModel(whole[0], optimizer=optimizer)
    with pytest.warns(UserWarning, match="without amp's loss scale"):
        trainer.setOptimizer(sgd(trainer.parameters()))


@pytest.mark.parametrize("make", [sgd, lambda weights: torch.optim.LBFGS(weights, 0.1, 2)])
def test_a_closure_that_overflows_runs_again(make):
    def train(loss_scale):
        model = copy.deepcopy(start)
        optimizer = make(model.parameters())
        amp.initialize(model, optimizer, loss_scale=loss_scale, verbosity=0)
        for _ in range(2):
            optimizer.step(lambda: optimizer.zero_grad() or backward(model, optimizer, (x, y)))
        return model.state_dict()

    start, x, y = Loss(nn.Linear(4, 2)), torch.randn(8, 4), 10 * torch.randn(8, 2)
    assert_close(train(64), train("dynamic"), **EXACT)
    assert amp.state_dict()["loss_scaler0"]["loss_scale"] < 65536
    y[0, 0] = torch.nan
    with pytest.raises(RuntimeError, match="every loss scale"), pytest.warns(match="below 1"):
        train("dynamic")


@pytest.mark.parametrize("damaged", [{}, {"loss_scale": 0.0, "unskipped": 0}])
def test_a_damaged_state_loads_nothing(damaged):
    initialized("O1", num_losses=2)
    before, good = amp.state_dict(), {"loss_scale": 8.0, "unskipped": 3}
    with pytest.raises(ValueError, match="positive, finite scale"):
        amp.load_state_dict({"loss_scaler0": good, "loss_scaler1": damaged})
    assert amp.state_dict() == before


def test_disabled_changes_nothing():
    model, optimizer = initialized("O2", enabled=False)
    loss = model(*stream(1)[0])[1]
    with amp.scale_loss(loss, optimizer) as scaled:
        assert scaled is loss
    assert model.net[0].weight.dtype == FLOAT


def test_inputs_are_cast_through_any_container():
    class Batch:
        def to(self, dtype):
            return dtype

    x, record = torch.ones(1), dataclasses.make_dataclass("Record", ["x"], frozen=True)
    given = collections.OrderedDict(pair=Pair(x, "a"), rest=[x.long(), Batch()], record=record(x))
    seen = []
    amp.initialize(Calls(), opt_level="O2", verbosity=0)(seen.append, given)
    assert type(seen[0]) is collections.OrderedDict and given["pair"].x is x
    assert (seen[0]["pair"].x.dtype, seen[0]["pair"].name) == (HALF, "a")
    assert (seen[0]["rest"][0].dtype, seen[0]["rest"][1]) == (LONG, HALF)
    assert (seen[0]["record"].x.dtype, given["record"].x.dtype) == (HALF, FLOAT)


@pytest.mark.parametrize("compiled", [False, True])
def test_user_functions(compiled):
    def dtypes(*tensors):
        return [x.dtype for x in tensors]

    mine, seen = types.SimpleNamespace(dtypes=dtypes), []
    amp.register_half_function(mine, "dtypes")
    amp.register_float_function(torch, "mm")
    amp.register_half_function(torch, "exp")

    class Model(nn.Module):
        def forward(self, f):
            h, promoted = f.half(), amp.promote_function(dtypes)
            seen.extend(
                amp.half_function(dtypes)(f) + amp.float_function(dtypes)(h) + mine.dtypes(f)
            )
            seen.extend(promoted(h, f) + promoted(h) + dtypes(h.mm(h), f.exp()))
            seen.extend(amp.half_function(lambda pair: dtypes(*pair))(Pair(f, f.long())))
            with amp.disable_casts():
                seen.extend(mine.dtypes(f) + dtypes(f @ f))
            return f @ f

    model, x = amp.initialize(Model(), verbosity=0), torch.ones(2, 2)
    (poptorch.inferenceModel(model) if compiled else model)(x)
    assert seen == [HALF, FLOAT, HALF, FLOAT, FLOAT, HALF, FLOAT, HALF, HALF, LONG, FLOAT, FLOAT]
    assert dtypes(x @ x) == mine.dtypes(x) == [FLOAT]
    assert under_o1(lambda: x.mm(x).dtype) == HALF


def wrapped(options=None, loss_scaling=None, **arguments):
    model = net()
    optimizer = poptorch.optim.SGD(model.parameters(), lr=0.1, loss_scaling=loss_scaling)
    amp.initialize(model, optimizer, verbosity=0, **arguments)
    return poptorch.trainingModel(model, options, optimizer), optimizer


def with_two_dynamic_scalers():
    options = poptorch.Options()
    options.Training.setAutomaticLossScaling(True)
    wrapped(options)


def scaling_a_compiled_optimizer():
    trainer, optimizer = wrapped()
    backward(trainer.model, optimizer, stream(1)[0])


def initializing_a_trainers_model():
    trainer = poptorch.trainingModel(model := net())
    amp.initialize(model, opt_level="O2", verbosity=0)
    return trainer


HALVES = torch.full((2,), 0.5, dtype=HALF)
MISUSES = {
    "letter O": lambda: initialized("01"),
    "or use O2": lambda: initialized("O1", master_weights=True),
    "Use opt_level='O1'": lambda: initialized("O2", patch_torch_functions=True),
    "Use torch.float16": lambda: initialized("O2", cast_model_type=torch.int8),
    "number or 'dynamic'": lambda: initialized("O2", loss_scale="auto"),
    "Remove the call to half": lambda: initialized("O2", net().half()),
    "initialize first, and wrap": lambda: initialized("O1", nn.DataParallel(net())),
    "before wrapping it": lambda: amp.initialize(poptorch.trainingModel(net())),
    "already wrapped": initializing_a_trainers_model,
    "each optimizer once": lambda: amp.initialize(net(), initialized("O1")[1]),
    "must be a Module": lambda: amp.initialize(len),
    "must be an Optimizer": lambda: amp.initialize(net(), "sgd"),
    "amp.initialize first": lambda: backward(net(), sgd(net().parameters()), stream(1)[0]),
    "num_losses=2": lambda: backward(*initialized("O1"), stream(1)[0], loss_id=1),
    "Use opt_level O1": lambda: initialized("O2")[1].step(lambda: 0),
    "Remove loss_scaling": lambda: wrapped(loss_scaling=8),
    "remove the call to setAutomaticLossScaling": with_two_dynamic_scalers,
    "Leave num_losses at 1": lambda: wrapped(num_losses=2),
    "Pass them to one call": lambda: poptorch.trainingModel(
        nn.Sequential(*(amp.initialize(net(), verbosity=0) for _ in range(2)))
    ),
    "Remove the scale_loss block": scaling_a_compiled_optimizer,
    "what amp.state_dict": lambda: amp.load_state_dict({"weight": 1}),
    "with_logits": lambda: under_o1(functional.binary_cross_entropy, HALVES, HALVES),
    "Use exp": lambda: under_o1(torch.Tensor.exp_, HALVES),
    "its owner and its name": lambda: amp.register_half_function(torch, "nothing"),
}


@pytest.mark.parametrize("fix", MISUSES)
def test_misuse_names_the_fix(fix):
    with pytest.raises((RuntimeError, TypeError, ValueError, poptorch.Error), match=fix):
        MISUSES[fix]()
    assert (torch.ones(1, 1) @ torch.ones(1, 1)).dtype == FLOAT


def test_the_old_handle_casts_everywhere_until_deactivated():
    model, (bad, good) = net(), stream(2, overflows=[0])
    before = model.net[0].weight.clone()
    with pytest.warns(DeprecationWarning, match="O1"):
        handle = amp.init(allow_banned=True)
    try:
        assert model(*good)[0].dtype == HALF
        assert functional.binary_cross_entropy(HALVES, HALVES).dtype == FLOAT
        optimizer = handle.wrap_optimizer(sgd(model.parameters()), num_loss=2)
        for batches, is_skipped in (((bad, good), True), ((good, good), False)):
            optimizer.zero_grad()
            for batch in batches:
                with optimizer.scale_loss(model(*batch)[1] / 100) as scaled:
                    scaled.backward()
            with pytest.raises(RuntimeError, match="num_loss=3"), optimizer.scale_loss(before):
                pass
            optimizer.step()
            assert torch.equal(model.net[0].weight, before) == is_skipped
        several = [sgd(layer.parameters()) for layer in (model.net[0], model.net[3])]
        with handle.scale_loss(torch.ones(()), several, delay_unscale=True) as scaled:
            assert scaled == 65536
    finally:
        handle._deactivate()
    assert not handle.is_active() and model(*good)[0].dtype == FLOAT


@pytest.mark.filterwarnings("ignore:FP16_Optimizer is deprecated")
def test_fp16_optimizer_equals_o2_across_a_checkpoint():
    def halved(model):
        model = fp16_utils.FP16Model(model)
        return model, fp16_utils.FP16_Optimizer(
            sgd(model.parameters()), 1, True, {"init_scale": 64}
        )

    start = net().half().float()
    reference, plain = initialized("O2", copy.deepcopy(start), max_loss_scale=64)
    model, optimizer = halved(start)
    for i, batch in enumerate(stream(5, overflows=[1])):
        stepper(reference, plain, compiled=False)(*batch)
        optimizer.zero_grad()
        optimizer.backward(model(*batch)[1])
        assert (optimizer.clip_master_grads(1e9) == -1) == optimizer.overflow == (i == 1)
        optimizer.step()
        saved = model.state_dict(), optimizer.state_dict()
        model, optimizer = halved(net())
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
    assert_close([*amp.master_params(optimizer)], [*amp.master_params(plain)], **EXACT)
    assert optimizer.loss_scale == 32


@pytest.mark.filterwarnings("ignore:FP16_Optimizer is deprecated")
def test_fp16_optimizer_accumulates_half_and_float32_gradients_while_the_scale_moves():
    plain = net().half().float()
    model = fp16_utils.FP16Model(copy.deepcopy(plain))
    moving = {"init_scale": 64, "scale_window": 1}
    optimizer = fp16_utils.FP16_Optimizer(sgd(model.parameters()), 1, True, moving)
    for batch in stream(3):
        optimizer.backward(model(*batch)[1])
        plain(*batch)[1].backward()
    expected = [[p.grad for p in plain.parameters()]]
    assert_close(optimizer.inspect_master_grad_data(), expected, rtol=1e-2, atol=3e-3)


@pytest.mark.parametrize("flat", [False, True])
def test_master_weights_by_hand(flat):
    model = fp16_utils.network_to_half(nn.Linear(4, 2))
    weights, masters = fp16_utils.prep_param_lists(model, flat)
    model(torch.randn(3, 4)).sum().backward()
    expected = [(p.float() - 0.5 * p.grad.float()).half() for p in weights]
    fp16_utils.model_grads_to_master_grads(weights, masters, flat)
    torch.optim.SGD(masters, lr=0.5).step()
    fp16_utils.master_params_to_model_params(weights, masters, flat)
    assert_close(weights, expected, **EXACT)


def test_the_dynamic_scaler_of_fp16_utils_has_a_floor_and_no_ceiling():
    scaler = fp16_utils.DynamicLossScaler(scale_factor=2.0**20, scale_window=1)
    scales = []
    for overflow in (False, True, True, True):
        scaler.update_scale(overflow)
        scales.append(scaler.loss_scale)
    assert scales == [2**52, 2**32, 2**12, 1]
