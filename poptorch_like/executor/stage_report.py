"""What each stage holds and how its time was spent: for `summary()`, and as a Chrome trace."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from poptorch_like.compiler.executable import Executable, PlacedStage, Role
from poptorch_like.compiler.partition.stages import ACTIVATION
from poptorch_like.executor.variant import Variant
from poptorch_like.ops.ir.graph import NEXT
from poptorch_like.options.errors import Error
from poptorch_like.runtime.crew import Span


def lines(variant: Variant) -> list[str]:
    """A line for each stage. Times are those of the latest call."""
    found = [_line(variant, stage) for stage in variant.executable.stages]
    if processes := variant.executable.processes:
        found.append(f"Processes: {processes.size}, waited for up to {processes.timeout:g} s")
    return found


def _line(variant: Variant, stage: PlacedStage) -> str:
    from poptorch_like.executor.summary import size  # It imports this module.

    executable = variant.executable
    devices = sorted(
        {task.device for task in executable.schedule if task.program in stage.programs}
    )
    ports = {port for name in stage.programs for port in executable.programs[name].inputs}
    slots = (executable.slots[port] for port in ports & executable.slots.keys())
    weights = sum(slot.type.nbytes for slot in slots if slot.role == Role.WEIGHT)
    peak = max((variant.programs[name].activation_bytes for name in stage.programs), default=0)
    line = (
        f"Stage {stage.name.removeprefix('stage')}: blocks {list(stage.blocks)}, "
        f"IPU {'+'.join(map(str, stage.ipus))} on "
        f"{', '.join(variant.devices[i].name for i in devices)}; weights {size(weights)}, "
        f"activations {size(peak + _waiting_bytes(executable, stage))}"
    )
    if (spans := _timeline(variant)) and devices:
        total = max(span.end for span in spans) - min(span.start for span in spans)
        own = (span for span in spans if span.task.program in stage.programs)
        busy = sum(span.end - span.start for span in own) / len(devices)
        line += f"; busy {busy / 1e6:.2f} ms, idle {1 - busy / total:.0%}"
    return line


def _waiting_bytes(executable: Executable, stage: PlacedStage) -> int:
    """Of the values that the stage hands on, to its own backward pass too."""
    ports = (p.removeprefix(NEXT) for n in stage.programs for p in executable.programs[n].outputs)
    slots = (executable.slots[port] for port in ports if port.startswith(ACTIVATION))
    return sum(slot.rows * slot.type.nbytes for slot in slots)


def _timeline(variant: Variant) -> Sequence[Span]:
    return variant.runner.timeline if variant.runner else ()


def write_timeline(variant: Variant, path: str | os.PathLike[str]) -> None:
    spans = _timeline(variant)
    if not spans:
        raise Error(
            "There is no timeline: it is recorded by a call that runs several stages or devices.",
            fix="Call the model first, with blocks or replicas and Options.useDevices.",
        )
    zero = min(span.start for span in spans)
    rows = [
        {"ph": "M", "name": "thread_name", "pid": 0, "tid": i, "args": {"name": device.name}}
        for i, device in enumerate(variant.devices)
    ]
    events = [
        {"ph": "X", "name": task.program, "pid": 0, "tid": task.device}
        | {"ts": (start - zero) / 1e3, "dur": (end - start) / 1e3}
        for task, start, end in spans
    ]
    Path(path).write_text(json.dumps({"traceEvents": [*rows, *events]}), "utf-8")
