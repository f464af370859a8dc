"""Replaces with kernels the work that ONNX Runtime would do one memory pass at a time."""

from collections.abc import Sequence

from poptorch_like.compiler.backends.cpu import loop_sums
from poptorch_like.compiler.backends.cpu.c.library import DOMAIN
from poptorch_like.compiler.backends.cpu.plan import Kernel, plan
from poptorch_like.compiler.passes.in_place import memory_of
from poptorch_like.ops.ir import Builder, Graph, Node, TensorType, Value
from poptorch_like.ops.ir.scan import Scan, with_bodies


def fuse(graph: Graph, threads: int, kernels: list[Kernel]) -> Graph:
    """Afterwards all that is fusible lies in `Kernel` nodes, whose plans are added to `kernels`."""
    g = Builder()
    new = {value: g.input(name, value.dtype, value.shape) for name, value in graph.inputs.items()}

    def find(value: Value) -> Value:
        home = memory_of(value)
        if home not in new and (constant := home.made_by("Constant")):
            new[home] = g.copy(constant, [])[0]
        # A value that the plan reads too early stays the old graph's, which the verifier reports.
        return g.reshape(new.get(home, home), value.shape)

    scratch: list[Value] = []
    steps = plan(graph, threads)
    read = _read_values(graph, steps)
    for step in steps:
        g.origin = step.origin
        if isinstance(step, Kernel):
            inputs, old = [*map(find, step.operands), *scratch], step.results
            attrs = {"number": len(kernels), "work": step.op}
            results = g.emit(f"{DOMAIN}::Kernel", inputs, step.result_types, **attrs)
            scratch = scratch or [results[-1]]
            kernels.append(step)
        elif step.op == "Scan" and (sums := loop_sums.sums_of(step, read)):
            scan, old = Scan.of(step, [*map(find, step.inputs)]), list(step.outputs)
            body = fuse(loop_sums.overwriting_body(scan, sums), threads, kernels)
            results = loop_sums.emit_overwriting(g, scan, sums, body)
        else:
            inputs, old = [*map(find, step.inputs)], list(step.outputs)
            bodies = {name: fuse(body, threads, kernels) for name, body in step.bodies.items()}
            results = g.emit(step.op, inputs, map(TensorType.of, old), **{**step.attrs, **bodies})
        new.update(zip(old, results, strict=False))
    return g.finish({port: new[value] for port, value in graph.outputs.items()})


def _read_values(graph: Graph, steps: Sequence[Kernel | Node]) -> set[Value]:
    """What the outputs need of these steps. A loop's kernel leaves out the operands it ignores."""
    read = set(map(memory_of, graph.outputs.values()))
    for step in reversed(steps):
        operands, results = (
            (step.operands, step.results)
            if isinstance(step, Kernel)
            else (step.inputs, step.outputs)
        )
        if not read.isdisjoint(results):
            read.update(map(memory_of, operands))
    return read


def reading_sizes(graph: Graph, sizes: tuple[int, ...]) -> Graph:
    """Afterwards each kernel gets these symbolic sizes as its last input."""

    def rule(g: Builder, node: Node, inputs: list[Value]) -> Sequence[Value]:
        attrs = {**node.attrs, "sizes": sizes} if node.op == f"{DOMAIN}::Kernel" else node.attrs
        return g.emit(node.op, inputs, map(TensorType.of, node.outputs), **attrs)

    return Builder().rebuild(with_bodies(graph, lambda body: reading_sizes(body, sizes)), rule)
