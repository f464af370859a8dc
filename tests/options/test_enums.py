import enum

import pytest

import poptorch_like as poptorch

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
    cls = getattr(poptorch, name)
    assert cls is getattr(poptorch.enums, name)
    assert issubclass(cls, enum.IntEnum)
    assert [(each.value, each.name) for each in cls] == list(enumerate(NUMBERED[name].split()))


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
