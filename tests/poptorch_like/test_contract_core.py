"""Details of PopTorch's core API that the tests of each topic leave out."""

import copy
import dataclasses
import enum
import importlib
import logging
import pickle
import sys

import pytest
import torch
from torch import nn
from torch.nn.functional import l1_loss, mse_loss
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like import Options, optim
from tests.models import Custom, batch, batches, linear, normed
from tests.oracle import assert_trains_as_eager, eager_step

ONE = torch.ones(2)


# Wrapping and the executor


def test_a_model_wrapped_in_eval_mode_trains_in_it():
    model = normed().eval()
    assert_trains_as_eager(model, batches(2))
    assert not model.training
    assert model.net[1].num_batches_tracked == 0


def test_a_scorer_follows_an_eval_between_wrap_and_compile():
    net = nn.Sequential(nn.Dropout())
    scorer = poptorch.inferenceModel(net)
    net.eval()
    assert_close(scorer(ONE), ONE)


def test_the_constructor_takes_poptorchs_arguments():
    model, data = linear(), batch()
    executor = poptorch.PoplarExecutor(model, Options(), False, poptorch.__version__, None, model)
    assert_close(executor(*data), model(*data))


def test_compile_leaves_an_input_that_the_model_writes_and_destroy_ends_the_executable():
    scorer, x = poptorch.inferenceModel(lambda x: x.add_(1)), torch.zeros(2)
    scorer.compile(x)
    assert x.tolist() == [0, 0]
    scorer.destroy()
    with pytest.raises(poptorch.Error, match="not been compiled or has been destroyed"):
        scorer.copyWeightsToHost()


def test_a_loaded_executor_is_linked_to_no_other(tmp_path):
    model, data = linear(), batch()
    trainer, before = poptorch.trainingModel(model), copy.deepcopy(model.state_dict())
    trainer.compileAndExport(tmp_path, *data)
    assert (tmp_path / "model.poptorch").is_file()
    loaded = poptorch.load(tmp_path, edit_opts_fn=lambda options: options.logCycleCount(True))
    loaded(*data)
    assert loaded.cycleCount() > 0
    assert not torch.equal(loaded.model.net.bias, model.net.bias)
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_each_micro_batch_replica_and_call_draws_afresh_and_a_seed_repeats_them():
    def masks(seed):
        options = Options().deviceIterations(2).replicationFactor(2).randomSeed(seed)
        scorer = poptorch.inferenceModel(nn.Dropout(), options)
        return torch.cat([scorer(torch.ones(4, 64)) for _ in range(2)])

    first = masks(1)
    assert torch.equal(first, masks(1))
    assert len(torch.cat([first, masks(2)]).unique(dim=0)) == 16


# Arguments


@dataclasses.dataclass
class Box:
    content: torch.Tensor
    gain: int = 1
    label: str = ""


class BoxParser(poptorch.ICustomArgParser):
    """Passes the gain on, and leaves the label out."""

    def yieldTensors(self, struct):
        yield struct.content

    def reconstruct(self, original_structure, tensor_iterator):
        return Box(next(tensor_iterator), original_structure.gain)


@pytest.fixture
def boxes():
    poptorch.registerCustomArgParser(Box, BoxParser())
    yield
    poptorch.registerCustomArgParser(Box, None)


def unbox(box):
    return box.content * box.gain


@pytest.mark.usefixtures("boxes")
def test_a_constant_that_a_parser_passes_on_is_followed(traces):
    scorer = poptorch.inferenceModel(unbox)
    for box in (Box(ONE, 2, "a"), Box(-ONE, 2, "b"), Box(ONE, 3), Box(ONE, 2)):
        assert_close(scorer(box), unbox(box))
    assert len(traces) == 2
    strict = poptorch.inferenceModel(unbox, Options().strictMode())
    strict(Box(ONE, 2))
    with pytest.raises(poptorch.Error, match=r"box.*gain.*expected 2 but got 3"):
        strict(Box(ONE, 3))


@pytest.mark.usefixtures("boxes")
def test_a_registered_type_is_loaded_ahead_and_rebatched():
    source = [Box(rows, 2) for rows in torch.arange(6).view(3, 2)]
    accessor = poptorch.AsynchronousDataAccessor(source, rebatched_size=3)
    assert [unbox(box).tolist() for box in accessor] == [[0, 2, 4], [6, 8, 10]]


def test_an_unused_input_passes_and_a_single_tuple_stays_one():
    result = poptorch.inferenceModel(lambda x, unused: (-x,))(ONE, [ONE.long()])
    assert type(result) is tuple
    assert_close(result, (-ONE,))


def test_strict_mode_refuses_another_count_of_arguments():
    scorer = poptorch.inferenceModel(lambda x, y=None: -x, Options().strictMode())
    scorer(ONE)
    with pytest.raises(poptorch.Error, match=r"Unexpected arguments.*y"):
        scorer(ONE, ONE)


# The loss and hooks


def test_a_loss_that_is_only_a_metric_is_refused():
    model = Custom(lambda self, x, t: (l1_loss(self.fc(x), t).detach(), mse_loss(self.fc(x), t)))
    with pytest.raises(poptorch.Error, match="Multiple independent losses"):
        poptorch.trainingModel(model)(*batch())


def test_identity_loss_outranks_a_value_named_loss():
    def body(self, x, t):
        y = self.fc(x)
        return {"loss": y.sum(), "marked": poptorch.identity_loss((y - t).abs(), "mean")}

    model, (x, t) = Custom(body), batch()
    reference = copy.deepcopy(model)
    poptorch.trainingModel(model)(x, t)
    l1_loss(reference.fc(x), t).backward()
    torch.optim.SGD(reference.parameters(), lr=0.01).step()
    assert_close(model.state_dict(), reference.state_dict())


def test_no_grad_stops_the_gradient():
    def body(self, x, t):
        with torch.no_grad():
            gate = self.fc(x)
        return mse_loss(self.fc(x) * gate, t)

    assert_trains_as_eager(Custom(body), batches(2))


def test_a_removed_compile_hook_no_longer_runs():
    calls = []
    handle = poptorch.registerPostCompileHook(lambda: calls.append(None))
    poptorch.inferenceModel(torch.neg)(ONE)
    handle.remove()
    poptorch.inferenceModel(torch.neg)(ONE)
    assert len(calls) == 1


# Options


def test_the_defaults():
    options = Options()
    expected = {
        "device_iterations": 1,
        "replication_factor": 1,
        "output_mode": poptorch.OutputMode.Default,
        "output_return_period": 1,
        "anchored_tensors": {},
        "auto_round_num_ipus": False,
        "connection_type": poptorch.ConnectionType.Always,
        "sync_pattern": poptorch.SyncPattern.Full,
        "log_dir": ".",
        "gradient_accumulation": 1,
        "accumulation_and_replication_reduction_type": poptorch.ReductionType.Mean,
        "meanAccumulationAndReplicationReductionStrategy": poptorch.MeanReductionStrategy.Post,
    }
    assert {name: options.toDict()[name] for name in expected} == expected
    assert not any(map(options.exists, ("random_seed", "use_model", "ipu_id")))
    assert poptorch.trainingModel(linear()).options.model_name == "training"


@pytest.mark.parametrize(
    ("name", "value"),
    [("random_seed", 7), ("use_model", True), ("ipu_id", 99), ("model_name", "net")],
)
def test_an_option_without_a_default_is_writable_as_an_attribute(name, value):
    options = Options()
    with pytest.raises(AssertionError, match="needs a value of type"):
        setattr(options, name, 1.5)
    setattr(options, name, value)
    resolved = poptorch.inferenceModel(torch.neg, options).options
    assert resolved.toDict()[name] == getattr(resolved, name) == value


def test_exists_and_set_know_the_old_names():
    options = Options().set(anchor_mode=poptorch.AnchorMode.Sum)
    assert options.exists("anchor_return_period")
    assert options.output_mode == poptorch.OutputMode.Sum


def test_changes_after_use_warn_once_across_the_groups():
    options = Options()
    poptorch.DataLoader(options, range(4))
    with pytest.warns(UserWarning, match="after the options were used") as caught:
        options.deviceIterations(2).Training.gradientAccumulation(2)
        options.Precision.enableStochasticRounding(True)
    assert len(caught) == 1


class Doubled(Options):
    def __init__(self):
        super().__init__()
        self.deviceIterations(2).note = "mine"


def test_options_can_be_subclassed():
    scorer = poptorch.inferenceModel(torch.sum, pickle.loads(pickle.dumps(Doubled())))
    assert scorer(torch.ones(4)).tolist() == [2, 2]
    assert (type(scorer.options), scorer.options.note) == (Doubled, "mine")


def test_hints_are_checked_recorded_and_change_no_result(monkeypatch):
    for name in ("POPTORCH_IPU_MODEL_VERSION", "POPTORCH_WAIT_FOR_IPU", "POPART_LOG_LEVEL"):
        monkeypatch.setenv(name, "1")
    options, place = Options(), poptorch.TensorLocationSettings()
    locations = options.TensorLocations
    for setter, value in (
        (options.enableStableNorm, True),
        (options.maxRepeatLogs, None),
        (options.Training.setConvolutionDithering, True),
        (place.minElementsForReplicatedTensorSharding, 4),
        (place.useReplicatedTensorSharding, True),
        (place.useIOTilesToLoad, True),
        (place.useIOTilesToStore, False),
        (locations.setActivationLocation, place),
        (locations.setOptimizerLocation, place),
        (locations.setAccumulatorLocation, place),
        (options._Popart.setPatterns, {"InPlace": False}),
        (options._Popart.setEngineOptions, {"target.syncReplicasIndependently": "true"}),
    ):
        with pytest.raises(AssertionError, match="needs a value of type"):
            setter("wrong")
        before = copy.deepcopy(setter.__self__.toDict())
        assert setter(value) is setter.__self__
        assert setter.__self__.toDict() != before
    assert_trains_as_eager(normed(), batches(2), options=options)


@pytest.mark.parametrize(
    "setter",
    ["autocastEnabled", "autocastPolicy", "halfFloatCasting", "runningStatisticsAlwaysFloat"],
)
def test_a_wrong_precision_value_is_a_value_error(setter):
    with pytest.raises(ValueError, match=setter):
        getattr(Options().Precision, setter)("wrong")


@pytest.mark.parametrize(
    "fault",
    [lambda x: x / x, lambda x: 1 / x, lambda x: x * torch.inf, lambda x: (100 - x).exp()],
    ids=["0/0", "x/0", "0*inf", "overflow"],
)
def test_each_kind_of_floating_point_exception(fault):
    options = Options()
    options.Precision.enableFloatingPointExceptions(True)
    with pytest.raises(poptorch.Error, match="Floating point exception"):
        poptorch.inferenceModel(fault, options)(torch.zeros(2))


# Optimizers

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


def test_set_optimizer_before_compile_and_the_numbers_in_ipu_param():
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


# Data


@pytest.mark.parametrize("strategy", poptorch.SharingStrategy)
def test_the_accessors_hints_change_no_batch_and_nothing_has_to_pickle(strategy):
    class Local(list):
        pass

    source = Local([{"x": ONE}, {"x": -ONE}])
    accessor = poptorch.AsynchronousDataAccessor(source, 2, 5, False, False, strategy)
    assert len(accessor) == 2
    assert_close(list(accessor), list(source))


def test_a_rebatched_size_must_exceed_one():
    with pytest.raises(AssertionError, match="greater than 1"):
        poptorch.AsynchronousDataAccessor([ONE], rebatched_size=1)


# Utilities and enums


def test_tracepoints_do_nothing_unless_tracing_is_on(monkeypatch):
    monkeypatch.delenv("PVTI_OPTIONS", raising=False)
    channel, layer = poptorch.profiling.Channel("mine"), nn.Identity()
    with channel.tracepoint("block"):
        assert channel.instrument(layer, "forward") is layer
    assert "forward" not in vars(layer)


def test_every_log_level_by_name_and_by_number():
    logger = logging.getLogger("poptorch::python")
    before = logger.level

    def thresholds(*levels):
        return [poptorch.setLogLevel(level) or logger.level for level in levels]

    try:
        named = thresholds("TRACE", "DEBUG", "INFO", "WARN", "ERR", "OFF")
        assert named == sorted(set(named)) == thresholds(0, 1, 2, 3, 4, 6)
        assert thresholds("TRACE_ALL", "DEBUG_IR") == named[:2]
    finally:
        logger.setLevel(before)


def test_the_submodules_import_and_the_exception_hook_is_not_ours():
    for name in ("optim", "options", "enums", "ops", "profiling", "autocasting", "testing"):
        assert importlib.import_module(f"poptorch_like.{name}") is getattr(poptorch, name)
    assert poptorch.options.ConfigFileError is poptorch.ConfigFileError
    assert not sys.excepthook.__module__.startswith("poptorch")


NUMBERED = {
    "OutputMode": "Final EveryN All Sum Default",
    "ReductionType": "Sum Mean NoReduction",
    "MeanReductionStrategy": "Running Post PostAndLoss",
    "DataLoaderMode": "Sync Async AsyncRebatched",
    "SharingStrategy": "SharedMemory FileSystem Fork ForkServer",
    "ConnectionType": "Always OnDemand Never",
    "SyncPattern": "Full SinglePipeline ReplicaAndLadder",
    "HalfFloatCastingBehavior": "FloatDowncastToHalf HalfUpcastToFloat Default",
    "AutoStage": "SameAsIpu AutoIncrement",
    "Liveness": "AlwaysLive OffChipAfterFwd OffChipAfterFwdNoOverlap OffChipAfterEachPhase",
    "MultiConvPlanType": "Parallel Serial",
    "CommGroupType": "All Consecutive Orthogonal NoGrouping",
    "VariableRetrievalMode": "OnePerGroup AllReplicas",
}


@pytest.mark.parametrize("name", NUMBERED)
def test_enums_are_numbered_in_poptorchs_order(name):
    kind = getattr(poptorch, name)
    assert kind is getattr(poptorch.enums, name)
    assert issubclass(kind, enum.IntEnum)
    assert [(each.value, each.name) for each in kind] == list(enumerate(NUMBERED[name].split()))


def test_the_enums_that_have_strings_for_values():
    assert {each.name: each.value for each in poptorch.enums.MatMulSerializationMode} == {
        "InputChannels": "input_channels",
        "ReducingDim": "reducing_dim",
        "OutputChannels": "output_channels",
        "Disabled": "none",
    }
    assert {each.name: each.value for each in poptorch.enums.OverlapMode} == {
        "NoOverlap": "no_overlap",
        "OverlapAccumulationLoop": "overlap_accumulation_loop",
        "OverlapDeviceIterationLoop": "overlap_device_iteration_loop",
    }
