"""The report that `executor.summary()` returns."""

from collections import Counter

from poptorch_like.compiler.executable import PREPARE, Role
from poptorch_like.executor import precision_report, stage_report
from poptorch_like.executor.variant import Variant
from poptorch_like.options.settings import Settings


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


def summarize(variant: Variant, settings: Settings, count: int) -> Report:
    """`count` is the number of executables that the executor keeps."""
    devices = (
        f"{d.name} ({d.provider.upper()}ExecutionProvider, {d.threads} threads)"
        for d in variant.devices
    )
    memory: Counter[str] = Counter()
    for slot in variant.executable.slots.values():
        memory[slot.role.value] += slot.type.nbytes * slot.rows
    if prepare := variant.programs.get(PREPARE):
        memory[Role.PREPARED.value] = sum(kind.nbytes for kind in prepare.outputs.values())
    lines = [
        f"{'Training' if settings.training else 'Inference'} executable, 1 of {count} kept, "
        f"compiled in {variant.seconds:.2f} s",
        variant.provenance,
        f"Devices: {', '.join(devices)}",
        f"One call: {settings.device_iterations} device iterations x "
        f"{settings.gradient_accumulation} accumulated x {settings.replication_factor} replicas; "
        f"output mode {settings.output_mode.name}",
        f"Memory: {', '.join(f'{role} {size(total)}' for role, total in memory.items())}",
    ]
    for name, program in variant.programs.items():
        counts = program.op_counts
        lines += [
            f"Program {name}: {sum(counts.values())} ops, {counts.get('Kernel', 0)} of them fused "
            f"kernels; activations {size(program.activation_bytes)}",
            "  " + ", ".join(f"{op} {number}" for op, number in counts.items()),
        ]
    lines += variant.runner.notes() if variant.runner else []
    lines += precision_report.lines(variant) + stage_report.lines(variant)
    if settings.hints:
        lines.append(f"Hints that had no effect: {', '.join(settings.hints)}")
    if settings.synthetic_data:
        lines.append("Synthetic data: the inputs are ignored, and the results mean nothing")
    if variant.profile:
        variant.read_profile()
        lines += variant.profile.lines()
    return Report("\n".join(lines))
