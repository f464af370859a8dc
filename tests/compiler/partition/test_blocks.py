import copy
import io
import json

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like import (
    AutoStage,
    ParallelPhasedExecution,
    Phase,
    PipelinedExecution,
    SerialPhasedExecution,
    ShardedExecution,
    Stage,
)
from tests.oracle import Loss, assert_trains_as_eager

DEVICES = ["cpu:0", "cpu:1", "cpu:2"]


class Chain(nn.Module):
    """A layer in each of the given blocks."""

    def __init__(self, *blocks):
        super().__init__()
        self.blocks = [poptorch.Block(*block) for block in blocks]
        self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in blocks)

    def forward(self, x):
        poptorch.Block.useAutoId()
        for block, layer in zip(self.blocks, self.layers, strict=True):
            with block:
                x = layer(x).tanh()
        return x


def options_for(strategy=None):
    options = poptorch.Options().useDevices(DEVICES)
    return options.setExecutionStrategy(strategy or PipelinedExecution())


def stages_of(model, strategy=None):
    executor, x = poptorch.inferenceModel(model, options_for(strategy)), torch.randn(2, 3)
    assert_close(executor(x), model(x))
    return [(s.name[5:], *s.blocks, *s.ipus) for s in executor._latest.executable.stages]


LAYOUTS = {
    "same as ipu": ([(None, 0), ("b", 2)], None, [("0", "0", 0), ("2", "b", 2)]),
    "auto increment": (
        [("a", 0), (None, 1), (7, 0)],
        PipelinedExecution(AutoStage.AutoIncrement),
        [("1", "a", 0), ("2", "0", 1), ("3", "7", 0)],
    ),
    "listed": (
        [("a", 1), ("b", 1), ("c",)],
        PipelinedExecution(Stage("a", "b").ipu(2), "c"),
        [("0", "a", "b", 2), ("1", "c", 1)],
    ),
    "merged on a device": ([("a", 0), ("b", 3)], None, [("0+3", "a", "b", 0, 3)]),
    "sharded return": (
        [("a", 0), ("b", 1), ("a",)],
        ShardedExecution(),
        [("0", "a", 0), ("1", "b", 1), ("0.1", "a", 0)],
    ),
    "phases never merge": (
        [("a", 0), ("b", 0)],
        SerialPhasedExecution(Phase("a"), ["b"]),
        [("0", "a", 0), ("1", "b", 0)],
    ),
}


@pytest.mark.parametrize(("blocks", "strategy", "expected"), LAYOUTS.values(), ids=list(LAYOUTS))
def test_blocks_get_their_stage_and_ipu(blocks, strategy, expected):
    assert stages_of(Chain(*blocks), strategy) == expected
    batches = [torch.randn(2, 4, 3) for _ in range(2)]
    assert_trains_as_eager(Loss(Chain(*blocks)), batches, options=options_for(strategy))


REFUSALS = {
    "no ipu": ([("a",)], None, AssertionError, "no ipu_id"),
    "unlisted": ([("a",), ("b",)], ShardedExecution("a"), AssertionError, "Unknown Block 'b'"),
    "backwards": ([("a", 1), ("b", 0)], None, poptorch.Error, "(?s)'b'.*'a'.*AutoIncrement"),
    "parity": ([("a", 1)], ParallelPhasedExecution("a"), poptorch.Error, "even phases must"),
}


@pytest.mark.parametrize(
    ("blocks", "strategy", "kind", "text"), REFUSALS.values(), ids=list(REFUSALS)
)
def test_a_bad_layout_is_refused(blocks, strategy, kind, text):
    with pytest.raises(kind, match=text):
        stages_of(Chain(*blocks), strategy)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: Stage(1),
        lambda: Stage("a").ipu("0"),
        lambda: Phase("a", Stage("b")),
        lambda: Phase("a").ipus(0, 1),
        lambda: PipelinedExecution("a", ["a", "b"]),
        lambda: PipelinedExecution("a").stage("b"),
        SerialPhasedExecution,
        lambda: SerialPhasedExecution("a").phase(-1),
        lambda: poptorch.Options().setExecutionStrategy("pipelined"),
        lambda: poptorch.Options().Distributed.configureProcessId(2, 2),
    ],
)
def test_misuse_is_an_assertion_error(misuse):
    with pytest.raises(AssertionError):
        misuse()


@pytest.mark.parametrize(
    ("model", "text"),
    [
        (Chain(("a", 0), ("b", 1)), "deviceIterations of at least 2"),
        (nn.Sequential(Chain(("a", 0)), nn.ReLU()), "No active Block"),
    ],
)
def test_what_poptorch_rejects_is_a_note_or_in_strict_mode_an_error(model, text, caplog):
    stages_of(model)
    assert caplog.text.count(text) == 1
    with pytest.raises(poptorch.Error, match=text):
        poptorch.inferenceModel(model, poptorch.Options().strictMode())(torch.ones(3))


def test_begin_block_marks_in_place_and_survives_copies():
    net = nn.Sequential(nn.Linear(3, 3), nn.Sequential(nn.Linear(3, 3)), nn.Tanh())
    keys, layer = list(net.state_dict()), net[1][0]
    assert poptorch.BeginBlock(layer, ipu_id=1) is layer
    assert (type(layer), list(net.state_dict())) == (nn.Linear, keys)
    assert "(0): BeginBlock(user_id=None, ipu_id=1)Linear(" in poptorch.module_repr(net)
    with pytest.raises(poptorch.Error, match="already been assigned to a block"):
        poptorch.BeginBlock(layer)
    with pytest.raises(poptorch.Error, match="got int"):
        poptorch.BeginBlock(3)
    torch.save(net, file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for copied in (net, saved, copy.deepcopy(net)):
        assert stages_of(copied) == [("0", 0), ("1", "0", 1)]
    poptorch.removeBlocks(net)
    assert stages_of(net) == []


def test_the_styles_mix():
    marked = poptorch.BeginBlock(torch.sin, "b", ipu_id=1)
    decorated = poptorch.BlockFunction("c", ipu_id=2)(lambda x: x * 2)

    def model(x):
        poptorch.Block.start("a", ipu_id=0)
        return decorated(marked(x + 1).exp())

    assert stages_of(model) == [("0", "a", 0), ("1", "b", 1), ("2", "c", 2)]


@pytest.mark.parametrize(("count", "expected"), [(1, []), (3, ["net.1", "net.2"])])
def test_the_suggested_split_balances_the_work(count, expected):
    widths = [(256, 512), (512, 256), (256, 256), (256, 64), (64, 256)]
    model = Loss(nn.Sequential(*(nn.Linear(*width) for width in widths)))
    trainer = poptorch.inferenceModel(model)
    trainer.compile(*torch.randn(2, 64, 256))
    assert poptorch.suggestSplit(trainer, count) == expected
    with pytest.raises(poptorch.Error, match="at most 5 stages"):
        poptorch.suggestSplit(trainer, 7)


def test_a_model_is_refused_where_its_executor_is_needed(tmp_path):
    for function, argument in ((poptorch.suggestSplit, 2), (poptorch.saveTimeline, tmp_path / "t")):
        with pytest.raises(AssertionError, match="executor needs a value of type PoplarExecutor"):
            function(nn.Linear(2, 2), argument)


def test_a_split_is_suggested_for_sizes_that_vary():
    model = nn.Sequential(nn.Conv1d(4, 4, 1), nn.Linear(8, 8), nn.Linear(8, 99), nn.Linear(99, 8))
    fixed = poptorch.inferenceModel(model)
    varying = poptorch.inferenceModel(model, poptorch.Options().varyingDimensions(input=0))
    for executor in (fixed, varying):
        executor.compile(torch.randn(6, 4, 8))
    assert poptorch.suggestSplit(varying, 2) == poptorch.suggestSplit(fixed, 2) == ["3"]


def test_the_timeline_has_each_task_and_the_summary_each_stage(tmp_path):
    executor = poptorch.inferenceModel(Chain(("a", 0), ("b", 1)), options_for().deviceIterations(3))
    executor.compile(x := torch.randn(6, 3))
    with pytest.raises(poptorch.Error, match="no timeline"):
        poptorch.saveTimeline(executor, tmp_path / "trace.json")
    executor(x)
    poptorch.saveTimeline(executor, path := tmp_path / "new" / "trace.json")
    events = json.loads(path.read_text())["traceEvents"]
    runs = sorted((event["tid"], event["name"]) for event in events if event["ph"] == "X")
    assert runs == [(0, "stage0/forward")] * 3 + [(1, "stage1/forward")] * 3
    line = next(line for line in executor.summary().splitlines() if line.startswith("Stage 1"))
    assert "blocks ['b'], IPU 1 on cpu:1; weights 48 B" in line
    assert "idle" in line


def test_the_summary_counts_the_weights_that_are_packed(monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", "always")
    first, second = (nn.Linear(128, 128, bias=False) for _ in range(2))
    model = nn.Sequential(first, poptorch.BeginBlock(second, ipu_id=1))
    executor = poptorch.inferenceModel(model, options_for().deviceIterations(2))
    assert_close(executor(x := torch.randn(8, 128)), model(x))
    assert "Program prepack" in executor.summary()
    assert executor.summary().count("; weights 64 KiB") == 2


def test_the_suggested_split_does_not_depend_on_the_present_one():
    class Net(nn.Sequential):
        def forward(self, x):
            return self[2](self[1](self[0](x)[0])[0])

    def suggested(ipu):
        net = Net(nn.LSTM(4, 4), nn.GRU(4, 4), poptorch.BeginBlock(nn.Linear(4, 4), ipu_id=ipu))
        trainer = poptorch.trainingModel(Loss(net), options_for(ShardedExecution()))
        trainer.compile(*torch.randn(2, 2, 1, 4))
        return poptorch.suggestSplit(trainer, 3)

    assert suggested(0) == suggested(1) == ["net.1", "net.2"]
