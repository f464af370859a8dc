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
        ("useDevices", []),
    ],
)
def test_a_wrong_value_is_refused_and_changes_nothing(setter, value):
    options = Options()
    with pytest.raises(AssertionError):
        getattr(options, setter)(value)
    assert options.toDict() == Options().toDict()


def test_gradients_are_summed_or_averaged():
    with pytest.raises(ValueError, match="Mean or"):
        Options().Training.accumulationAndReplicationReductionType(ReductionType.NoReduction)


@pytest.mark.parametrize(
    "twin_of", [Options.clone, copy.deepcopy, lambda options: pickle.loads(pickle.dumps(options))]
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
