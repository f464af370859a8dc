"""The lines of `summary()` on precision."""

from collections import Counter

from poptorch_like.compiler import names
from poptorch_like.executor.variant import Variant
from poptorch_like.ops.ir.graph import NEXT, POINTWISE, REDUCTIONS
from poptorch_like.ops.registry import HALF_TYPES

_MOVES = {"Cast", "Reshape", "Transpose", "Expand", "Slice", "Concat", "Strided", "Pad", "Gather"}


def lines(variant: Variant) -> list[str]:
    """Nothing for a model without half precision or a loss scale."""
    programs = variant.executable.programs
    report = []
    for name, graph in programs.items():
        if not any(value.dtype in HALF_TYPES for value in graph.values()):
            continue
        users = graph.users()
        counts: dict[str, Counter[str]] = {}
        for node in graph.nodes:
            result = node.output
            if not node.inputs or node.op in _MOVES or not result.dtype.is_floating_point:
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
    if masters := sum(p.startswith(NEXT) and p.endswith(names.MASTER) for p in ports):
        report.append(f"Master weights: {masters} half parameters are updated in float32")
    return report
