"""The section that times a workload in two stages, split where `suggestSplit` says."""

import functools
import statistics

import torch
from torch.testing import assert_close

import poptorch_like as poptorch
from benchmarks.contestants import Step, adam
from benchmarks.section import Job, Result, Section
from benchmarks.timing import median_ratio, race

MICRO_BATCHES = 16
_TWO = ["cpu:0", "cpu:1"]
"""Each has half of the cores. A model without blocks uses only the first."""
_RATIOS = {
    "Pipelined speed-up over sharded": ("sharded", "pipelined"),
    "Sharded time over no blocks": ("sharded", "no blocks"),
    "One device: blocks over none": ("one device, blocks", "one device, no blocks"),
}


def _measure(job: Job) -> Result:
    batch = [torch.cat([tensor] * MICRO_BATCHES) for tensor in job.workload.batch()]

    def trainer(devices: list[str], split: list[str], sharded: bool = False) -> Step:
        model = job.workload.model()
        for name in split:
            poptorch.BeginBlock(model.get_submodule(name), ipu_id=1)
        options = poptorch.Options().useDevices(devices).randomSeed(0)
        options.Training.gradientAccumulation(MICRO_BATCHES)
        if sharded:
            options.setExecutionStrategy(poptorch.ShardedExecution())
        return functools.partial(poptorch.trainingModel(model, options, adam(model)), *batch)

    probe = poptorch.trainingModel(job.workload.model())
    probe.compile(*job.workload.batch())
    split = poptorch.suggestSplit(probe, 2)
    steps = {
        "no blocks": trainer(_TWO, []),
        "sharded": trainer(_TWO, split, sharded=True),
        "pipelined": trainer(_TWO, split),
        "one device, no blocks": trainer(["cpu"], []),
        "one device, blocks": trainer(["cpu"], split),
    }
    expected, *losses = ([step(), step()] for step in steps.values())
    assert_close(losses, [expected] * len(losses), rtol=1e-3, atol=0)
    times = race(steps, job.rounds)
    ratios = {
        title: median_ratio(times[top], times[bottom]) for title, (top, bottom) in _RATIOS.items()
    }
    return {"split": split, "ratios": ratios, "rounds": times}


def _row(result: Result) -> dict[str, str]:
    cells = {title: f"{ratio:.2f}x" for title, ratio in result["ratios"].items()}
    milliseconds = 1000 * statistics.median(result["rounds"]["pipelined"])
    return {"Second stage from": result["split"][0], "Pipelined": f"{milliseconds:.3g}"} | cells


PIPELINE = Section(f"Two stages, {MICRO_BATCHES} micro-batches, ms per step", _measure, _row)
