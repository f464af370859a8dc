"""The report that `executor.summary()` returns, and the timeline of a call's stages."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from poptorch_like.compiler import names
from poptorch_like.compiler.executable import PREPACK, Executable, PlacedStage, Role, SlotKind
from poptorch_like.executor.compiled import CompiledEntry
from poptorch_like.ops.ir.graph import NEXT
from poptorch_like.ops.ir.opset import MOVES_DATA, POINTWISE, REDUCTIONS
from poptorch_like.ops.ir.size import hint
from poptorch_like.ops.registry import HALF_TYPES
from poptorch_like.options.errors import Error
from poptorch_like.options.settings import Settings
from poptorch_like.runtime.workers import Span


class Report(str):
    """Text that also shows as text at a prompt."""

    def __repr__(self) -> str:
        return str(self)


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} GiB"


def summarize(
    entry: CompiledEntry, settings: Settings, count: int, own_step: str | None, sizes: Sequence[str]
) -> Report:
    """`count` is the number of executables kept, and `own_step` why the update is not compiled."""
    devices = (
        f"{d.name} ({d.provider.upper()}ExecutionProvider, {d.threads} threads)"
        for d in entry.devices
    )
    memory: Counter[str] = Counter()
    for slot in entry.executable.slots.values():
        memory[slot.role.value] += hint(slot.type.nbytes) * slot.rows
    if prepack := entry.programs.get(PREPACK):
        memory[Role.PREPACKED.value] = sum(each.nbytes for each in prepack.outputs.values())
    lines = [
        f"{'Training' if settings.training else 'Inference'} executable, 1 of {count} kept, "
        f"compiled in {entry.seconds:.2f} s",
        entry.provenance,
        f"Devices: {', '.join(devices)}",
        f"One call: {settings.device_iterations} device iterations x "
        f"{settings.gradient_accumulation} accumulated x {settings.replication_factor} replicas; "
        f"output mode {settings.output_mode.name}",
        f"Memory: {', '.join(f'{role} {size(total)}' for role, total in memory.items())}",
        *sizes,
    ]
    for name, program in entry.programs.items():
        counts = program.op_counts
        lines += [
            f"Program {name}: {sum(counts.values())} ops, {counts.get('Kernel', 0)} of them fused "
            f"kernels; activations {size(hint(program.activation_bytes))}",
            "  " + ", ".join(f"{op} {number}" for op, number in counts.items()),
        ]
    if own_step:
        lines.append(f"Update: the optimizer's own step() runs in Python, since {own_step}")
    lines += entry.runner.notes() if entry.runner else []
    lines += _precision_lines(entry) + _stage_lines(entry)
    if settings.hints:
        lines.append(f"Hints that had no effect: {', '.join(settings.hints)}")
    if settings.synthetic_data:
        lines.append("Synthetic data: the inputs are ignored, and the results mean nothing")
    if entry.profile:
        entry.read_profile()
        lines += entry.profile.lines()
    return Report("\n".join(lines))


def _precision_lines(entry: CompiledEntry) -> list[str]:
    """The dtypes of the results, and the loss scale. Empty for a model that has only float32."""
    programs = entry.executable.programs
    report = []
    for name, graph in programs.items():
        if not any(value.dtype in HALF_TYPES for value in graph.values()):
            continue
        users = graph.users()
        counts: dict[str, Counter[str]] = {}
        for node in graph.nodes:
            result = node.output
            computes = node.inputs and node.op not in MOVES_DATA and node.op != "Cast"
            if not (computes and result.dtype.is_floating_point):
                continue
            # Half arithmetic is lowered as float32 arithmetic whose result is rounded.
            stored = {user.output.dtype if user.op == "Cast" else None for user in users[result]}
            dtype = stored.pop() if len(stored) == 1 and stored <= {*HALF_TYPES} else result.dtype
            kind = "pointwise" if node.op in POINTWISE else node.op.rpartition("::")[2]
            kind = "reductions" if node.op in REDUCTIONS else kind
            counts.setdefault(str(dtype).removeprefix("torch."), Counter())[kind] += 1
        report.append(f"Precision of the results in program {name}:")
        for label, ops in sorted(counts.items()):
            report.append(f"  {label}: " + ", ".join(f"{op} {n}" for op, n in ops.most_common()))
    ports = {port for graph in programs.values() for port in (*graph.inputs, *graph.outputs)}
    if NEXT + names.scaler("scale") in ports:
        report.append("Loss scale: dynamic; an update that overflows is skipped")
    elif ports & {names.scaler("scale"), names.LOSS_SCALE}:
        report.append("Loss scale: fixed")
    if masters := sum(NEXT + slot in ports for slot in entry.executable.slots_of(SlotKind.MASTER)):
        report.append(f"Master weights: {masters} half parameters are updated in float32")
    return report


def _stage_lines(entry: CompiledEntry) -> list[str]:
    """A line for each stage. Times are those of the latest call."""
    found = [_line(entry, stage) for stage in entry.executable.stages]
    if processes := entry.executable.processes:
        found.append(f"Processes: {processes.size}, waited for up to {processes.timeout:g} s")
    return found


def _line(entry: CompiledEntry, stage: PlacedStage) -> str:
    executable = entry.executable
    devices = sorted(
        {task.device for task in executable.schedule if task.program in stage.programs}
    )
    ports = {port for name in stage.programs for port in executable.programs[name].inputs}
    slots = (executable.slots[port] for port in ports & executable.slots.keys())
    weights = sum(slot.type.nbytes for slot in slots if slot.role == Role.WEIGHT)
    peak = max((hint(entry.programs[name].activation_bytes) for name in stage.programs), default=0)
    line = (
        f"Stage {stage.name.removeprefix('stage')}: blocks {list(stage.blocks)}, "
        f"IPU {'+'.join(map(str, stage.ipus))} on "
        f"{', '.join(entry.devices[i].name for i in devices)}; weights {size(weights)}, "
        f"activations {size(peak + _waiting_bytes(executable, stage))}"
    )
    if (spans := _timeline(entry)) and devices:
        total = max(span.end for span in spans) - min(span.start for span in spans)
        own = (span for span in spans if span.task.program in stage.programs)
        busy = sum(span.end - span.start for span in own) / len(devices)
        line += f"; busy {busy / 1e6:.2f} ms, idle {1 - busy / total:.0%}"
    return line


def _waiting_bytes(executable: Executable, stage: PlacedStage) -> int:
    """The bytes of the values that the stage keeps for later stages and for its backward pass."""
    ports = (p.removeprefix(NEXT) for n in stage.programs for p in executable.programs[n].outputs)
    slots = (
        executable.slots[k] for k in executable.slots_of(SlotKind.ACTIVATION).intersection(ports)
    )
    return sum(slot.rows * hint(slot.type.nbytes) for slot in slots)


def _timeline(entry: CompiledEntry) -> Sequence[Span]:
    return entry.runner.timeline if entry.runner else ()


def write_timeline(entry: CompiledEntry, path: Path) -> None:
    spans = _timeline(entry)
    if not spans:
        raise Error(
            "There is no timeline: it is recorded by a call that runs several stages or devices.",
            fix="Call the model first, with blocks or replicas and Options.useDevices.",
        )
    zero = min(span.start for span in spans)
    rows = [
        {"ph": "M", "name": "thread_name", "pid": 0, "tid": i, "args": {"name": device.name}}
        for i, device in enumerate(entry.devices)
    ]
    events = [
        {"ph": "X", "name": task.program, "pid": 0, "tid": task.device}
        | {"ts": (start - zero) / 1e3, "dur": (end - start) / 1e3}
        for task, start, end in spans
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"traceEvents": [*rows, *events]}), "utf-8")
