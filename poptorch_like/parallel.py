"""Blocks, stages and phases: the names with which a model is spread over devices."""

import os
from pathlib import Path

from torch import nn

from poptorch_like.compiler.partition.balance import suggest_split
from poptorch_like.executor.executor import PoplarExecutor
from poptorch_like.files.export import writing
from poptorch_like.ops.poptorch.blocks import (
    BeginBlock,
    Block,
    BlockFunction,
    recomputationCheckpoint,
    removeBlocks,
)
from poptorch_like.options.errors import Error
from poptorch_like.options.group import checked, positive
from poptorch_like.options.strategies import (
    ParallelPhasedExecution,
    Phase,
    PipelinedExecution,
    SerialPhasedExecution,
    ShardedExecution,
    Stage,
)
from poptorch_like.reports import summary

__all__ = [
    "BeginBlock",
    "Block",
    "BlockFunction",
    "ParallelPhasedExecution",
    "Phase",
    "PipelinedExecution",
    "SerialPhasedExecution",
    "ShardedExecution",
    "Stage",
    "recomputationCheckpoint",
    "removeBlocks",
    "saveTimeline",
    "suggestSplit",
]

# Models often loop over these and never call them, and then a mark on them would not act.
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def suggestSplit(executor: PoplarExecutor, stages: int) -> list[str]:
    """The names of the submodules to mark with `BeginBlock` for this many balanced stages.

    The executor must be compiled. The costs are estimated from its operations, not timed.
    """
    checked("suggestSplit's executor", executor, PoplarExecutor)
    positive("suggestSplit's stages", stages)
    graphs = executor._compiled().portable.programs.values()
    named = executor._model.root.named_modules()
    modules = {name for name, module in named if name and not isinstance(module, _CONTAINERS)}
    names = suggest_split(graphs, modules, stages)
    if len(names) < stages - 1:
        raise Error(
            f"The model's submodules allow at most {len(names) + 1} stages, not {stages}.",
            fix="Ask for fewer, or split inside forward with poptorch.Block.",
        )
    return names


def saveTimeline(executor: PoplarExecutor, path: str | os.PathLike[str]) -> None:
    """Write the latest call's tasks as a Chrome trace, for Perfetto or chrome://tracing."""
    checked("saveTimeline's executor", executor, PoplarExecutor)
    with writing(Path(path)):
        summary.write_timeline(executor._compiled(), Path(path))
