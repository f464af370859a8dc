import copy
import pickle

import pytest
import torch

import poptorch_like as poptorch
from poptorch_like import Options, OutputMode, ReductionType


def test_setters_chain_and_values_are_attributes():
    options = Options().deviceIterations(4).replicationFactor(2)
    assert options.Training.gradientAccumulation(3) is options.Training
    options.device_iterations = 5
    values = options.set(replication_factor=6).toDict()
    keys = ("device_iterations", "replication_factor", "gradient_accumulation")
    assert [values[key] for key in keys] == [5, 6, 3]
    assert repr(options).startswith("Options(device_iterations=5")
    with pytest.raises(AttributeError, match="iterations"):
        _ = options.iterations


def test_both_spellings_share_one_value():
    assert poptorch.AnchorMode is OutputMode is poptorch.enums.OutputMode
    options = Options().anchorMode(OutputMode.EveryN, 2)
    assert (options.output_mode, options.anchor_return_period) == (OutputMode.EveryN, 2)
    assert not options.defaultAnchorMode()
    options.anchor_mode = OutputMode.Sum
    assert options.output_mode == OutputMode.Sum


@pytest.mark.parametrize(
    ("setter", "value"),
    [
        *(("deviceIterations", value) for value in (0, 2.0, True, "2")),
        ("replicationFactor", -1),
        ("outputMode", 2),
        ("outputMode", OutputMode.EveryN),
        ("randomSeed", 1.5),
        ("randomSeed", 2**64),
        ("updatableNamedBuffers", [1]),
        ("useDevices", []),
        ("useDevices", 0),
    ],
)
def test_a_wrong_value_is_refused_and_changes_nothing(setter, value):
    options = Options()
    with pytest.raises(AssertionError):
        getattr(options, setter)(value)
    assert options.toDict() == Options().toDict()


def test_a_write_to_an_attribute_is_checked_as_its_setter_is():
    options = Options().setExecutionStrategy(poptorch.ShardedExecution())
    options.execution_strategy = poptorch.SerialPhasedExecution("a")
    options.enableExecutableCaching("folder").set(cache_dir=None, max_repeat_logs=None)
    assert options.cache_dir is options.max_repeat_logs is None
    with pytest.raises(AssertionError, match="at least 1"):
        options.device_iterations = 0
    with pytest.raises(ValueError, match="Mean or"):
        options.Training.accumulation_and_replication_reduction_type = ReductionType.NoReduction


def test_assigning_to_a_setter_warns_and_leaves_it_in_place():
    options = Options()
    with pytest.warns(UserWarning, match=r"Call it: gradientAccumulation\(4\)"):
        options.Training.gradientAccumulation = 4
    assert options.Training.gradientAccumulation(2).gradient_accumulation == 2


@pytest.mark.parametrize("setter", ["enableStochasticRounding", "enableFloatingPointExceptions"])
def test_a_precision_switch_needs_a_bool(setter):
    with pytest.raises(AssertionError, match=setter):
        getattr(Options().Precision, setter)(1)


def test_an_ipu_id_names_a_gpu_if_there_is_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    chosen, beyond = (settings_of(Options().useIpuId(number)) for number in (1, 2))
    assert (chosen.devices, chosen.hints) == (("cuda:1",), ())
    assert (beyond.devices, beyond.hints) == (None, ("useIpuId",))
    assert settings_of(Options().useIpuId(1).useIpuModel(True)).devices == ("cpu",)
    assert settings_of(Options().useIpuId(1).useDevices(["cuda:0"])).devices == ("cuda:0",)


def test_gradients_are_summed_or_averaged():
    with pytest.raises(ValueError, match="Mean or"):
        Options().Training.accumulationAndReplicationReductionType(ReductionType.NoReduction)


@pytest.mark.parametrize(
    "twin_of", [Options.clone, copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copies_are_independent(twin_of):
    options = Options().deviceIterations(2)
    twin = twin_of(options)
    twin.Training.gradientAccumulation(3)
    assert (twin.device_iterations, options.Training.gradient_accumulation) == (2, 1)


def test_a_clone_of_frozen_options_can_change():
    frozen = poptorch.inferenceModel(torch.neg).options
    assert frozen.clone().deviceIterations(2).device_iterations == 2


def test_the_seed_reaches_torch_at_once():
    assert not Options().exists("random_seed")
    Options().randomSeed(123)
    assert torch.initial_seed() == 123


def settings_of(options, training=False):
    return options._resolved(training)._settings(training)


def test_hints_are_kept_and_named_and_change_no_program():
    options = Options().setAvailableMemoryProportion({"IPU1": 0.3}).useIpuId(99).logDir("logs")
    options.Jit.traceModel(False)
    location = poptorch.TensorLocationSettings().useOnChipStorage().minElementsForOffChip(2)
    options.TensorLocations.numIOTiles(32).setWeightLocation(location.useOnChipStorage(None))
    options._Popart.set("autoRecomputation", 3)
    assert options.available_memory_proportion == {1: 0.3}
    assert options.TensorLocations.location_weight == {"minElementsForOffChip": 2}
    assert options._Popart.options == {"autoRecomputation": 3}
    settings = settings_of(pickle.loads(pickle.dumps(options)))
    assert settings == settings_of(Options())
    assert set(settings.hints) == {
        *("setAvailableMemoryProportion", "useIpuId", "logDir", "Jit.traceModel"),
        *("TensorLocations.numIOTiles", "TensorLocations.setWeightLocation"),
        "_Popart.autoRecomputation",
    }


def test_hints_are_checked():
    options = Options()
    for misuse in (
        lambda: options.TensorLocations.numIOTiles(33),
        lambda: options.TensorLocations.setWeightLocation(True),
        lambda: options.setAvailableMemoryProportion({"0": 0.3}),
        lambda: options.syncPattern(1),
    ):
        with pytest.raises(AssertionError):
            misuse()
    with pytest.warns(UserWarning, match="has no effect"):
        options._Popart.set("groupNormStridedChannelGrouping", True)


def test_anchors_follow_the_model_unless_given_a_mode():
    options = Options().deviceIterations(4).anchorTensor("a", "x")
    options.anchorTensor("b", "y", anchor_mode=OutputMode.EveryN, anchor_return_period=2)
    assert settings_of(options, training=True).anchors == (
        ("a", "x", OutputMode.Final, 1),
        ("b", "y", OutputMode.EveryN, 2),
    )
    with pytest.raises(poptorch.Error, match="does not divide"):
        settings_of(options.deviceIterations(3))


def test_the_environment_outranks_the_profile_folder(monkeypatch):
    assert settings_of(Options()).profile_dir is None
    options = Options().enableProfiling("mine").modelName("net")
    assert (settings_of(options).profile_dir, settings_of(options).model_name) == ("mine", "net")
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", '{"autoReport.all": "true"}')
    assert settings_of(Options()).profile_dir == "."
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", '{"autoReport.directory": "theirs"}')
    assert settings_of(options).profile_dir == "theirs"


def test_an_offline_target_never_connects():
    assert Options().useOfflineIpuTarget().connection_type == poptorch.ConnectionType.Never
