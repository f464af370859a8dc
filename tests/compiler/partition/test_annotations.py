"""How blocks get their ids, and what the strategies make of them."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like import (
    AutoStage,
    Phase,
    PipelinedExecution,
    SerialPhasedExecution,
    ShardedExecution,
    Stage,
)
from tests.oracle import Loss, assert_trains_as_eager


def on_ipus(*ipus):
    layers = (poptorch.BeginBlock(nn.Linear(3, 3), str(i), ipu) for i, ipu in enumerate(ipus))
    return nn.Sequential(*layers)


def blocks_of(model):
    executor = poptorch.inferenceModel(model, poptorch.Options().useDevices(["cpu:0", "cpu:1"]))
    assert_close(executor(x := torch.randn(3)), model(x))
    return [list(stage.blocks) for stage in executor._latest.executable.stages]


def test_anonymous_blocks_are_counted_afresh_in_each_trace_and_by_use_auto_id():
    def model(x):
        for ipu in (0, 1):
            with poptorch.Block(ipu_id=ipu):
                x = x.sin()
        poptorch.Block.useAutoId()
        with poptorch.Block(ipu_id=1):
            return x.exp()

    assert blocks_of(model) == blocks_of(model) == [["0"], ["1", "0"]]


def test_an_anonymous_mark_keeps_the_id_of_its_first_trace():
    first, second = (poptorch.BeginBlock(nn.Tanh(), ipu_id=ipu) for ipu in (0, 1))
    assert blocks_of(nn.Sequential(first, second)) == [["0"], ["1"]]
    assert blocks_of(nn.Sequential(nn.Tanh(), second)) == [[], ["1"]]


def test_a_mark_can_be_copied_pickled_bypassed_and_made_again():
    def after_sin(layer):
        return blocks_of(lambda x: layer(x.sin()))

    layer = poptorch.BeginBlock(nn.Tanh(), "a", 1)
    assert after_sin(copy.copy(layer)) == [[], ["a"]]
    assert after_sin(layer.forward) == []
    poptorch.removeBlocks(layer)
    assert after_sin(poptorch.BeginBlock(layer, "b", 1)) == [[], ["b"]]
    wrapper = pickle.dumps(poptorch.BeginBlock(torch.cos, "c", 1))
    assert after_sin(pickle.loads(wrapper)) == [[], ["c"]]


def test_a_closed_block_does_not_restore_the_outer_one_and_an_unused_one_is_dropped(caplog):
    def model(x):
        with poptorch.Block("outer", 0):
            x = x.sin()
            with poptorch.Block("unused", 1):
                x.cos()
            with poptorch.Block("inner", 1):
                x = x.exp()
            return x.tanh()

    assert blocks_of(model) == [["outer"], ["inner"]]
    assert "follows the end of block 'inner'" in caplog.text


def test_strategies_hand_out_their_stages_and_phases():
    stage = Stage("a", "b")
    assert (stage.blocks, stage.ipu(1)) == (["a", "b"], stage)
    pipeline = ShardedExecution(stage, ["c", "d"], "e")
    assert isinstance(pipeline, PipelinedExecution)
    assert pipeline.stage("b") is stage
    assert [pipeline.stage(block).blocks for block in "ce"] == [["c", "d"], ["e"]]
    phased = SerialPhasedExecution(Phase("a", "b"), [Stage("c"), Stage("d")], ["e", "f"], "g")
    found = [[each.blocks for each in phased.phase(i).stages] for i in range(4)]
    assert found == [[["a", "b"]], [["c"], ["d"]], [["e", "f"]], [["g"]]]
    assert phased.phase(1).stage(1) is phased.stage("d")
    assert phased.phase(1).ipus(0, 1) is None


@pytest.mark.parametrize(("ipus", "least"), [((0, 1), 3), ((0, 1, 1), 3), ((0, 1, 0), 5)])
def test_a_strict_pipeline_needs_enough_accumulation(ipus, least):
    def compile_with(accumulation):
        options = poptorch.Options().strictMode()
        options.setExecutionStrategy(PipelinedExecution(AutoStage.AutoIncrement))
        options.Training.gradientAccumulation(accumulation)
        trainer = poptorch.trainingModel(Loss(on_ipus(*ipus)), options)
        trainer.compile(*torch.randn(2, accumulation, 3))

    compile_with(least)
    with pytest.raises(poptorch.Error, match=f"gradientAccumulation of at least {least}"):
        compile_with(least - 1)


@pytest.mark.parametrize(
    ("ipus", "strategy"),
    [
        ((0, 0), PipelinedExecution()),
        ((0, 70), ShardedExecution()),
        ((0, 2), SerialPhasedExecution("0", "1")),
    ],
)
def test_elsewhere_neither_sizes_nor_the_ipu_count_are_limited(ipus, strategy):
    options = poptorch.Options().strictMode().setExecutionStrategy(strategy)
    assert_trains_as_eager(Loss(on_ipus(*ipus)), [torch.randn(2, 2, 3)], options=options)


def test_a_pipeline_returns_every_nth_output():
    options = poptorch.Options().useDevices(["cpu:0", "cpu:1"]).deviceIterations(4)
    model, x = on_ipus(0, 1), torch.randn(4, 3)
    executor = poptorch.inferenceModel(model, options.outputMode(poptorch.OutputMode.EveryN, 2))
    assert_close(executor(x), model(x)[1::2])


def test_repr_shows_a_mark_among_layers_that_print_alike():
    layers = nn.ModuleList(nn.Tanh() for _ in range(4))
    poptorch.BeginBlock(layers[2], "a", 1)
    assert poptorch.module_repr(layers).splitlines()[1:4] == [
        "  (0-1): 2 x Tanh()",
        "  (2): BeginBlock(user_id=a, ipu_id=1)Tanh()",
        "  (3): Tanh()",
    ]


def test_a_mark_that_could_never_act_is_pointed_out():
    with pytest.warns(UserWarning, match="ModuleList has no forward"):
        poptorch.BeginBlock(nn.ModuleList([nn.Tanh()]), ipu_id=1)
    with pytest.raises(poptorch.Error, match="needs parentheses"):
        poptorch.BlockFunction(torch.tanh)
