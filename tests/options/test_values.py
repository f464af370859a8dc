"""The options' defaults and attributes, and the checks of what is written to them."""

import copy
import pickle

import pytest
import torch

import poptorch_like as poptorch
from poptorch_like import Options
from tests.models import batches, linear, normed
from tests.oracle import assert_trains_as_eager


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


def test_location_excludes_can_be_extended():
    options = Options().sourceLocationExcludes(["a"]).appendToLocationExcludes("b", "c")
    assert options._resolved(False)._settings(False).source_excludes == ("a", "b", "c")
