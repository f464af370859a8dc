"""The order of the tuning passes, with generated kernels and without."""

import functools
import math
import os
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

from poptorch_like.compiler.backends.cpu import emit, prepack
from poptorch_like.compiler.backends.cpu.backend import fusible_forms
from poptorch_like.compiler.backends.cpu.c import toolchain
from poptorch_like.compiler.backends.cpu.panels import Target
from poptorch_like.compiler.backends.cuda import standard
from poptorch_like.compiler.executable import Executable, OptimizedProgram
from poptorch_like.compiler.passes import in_place, legalize, matmul, sums
from poptorch_like.ops.ir import Graph, Node, TensorType, Value
from poptorch_like.ops.ir.onnx import to_onnx
from poptorch_like.options.errors import Error
from poptorch_like.options.log import warn

_WORTH_FUSING, _NODE = 50_000, 250
"""Arithmetic operations in a step, below which no compiler is started; and a node's own."""


def optimize_executable(
    executable: Executable, training: bool, provider: str, threads: int
) -> dict[str, OptimizedProgram]:
    """Training prepares no weights, not even frozen ones: it has no memory to spare."""
    read_only = () if training else prepack.read_only_weights(executable)
    return optimize(executable.programs, provider, threads, read_only)


def optimize(
    programs: Mapping[str, Graph], provider: str, threads: int, read_only: Collection[str] = ()
) -> dict[str, OptimizedProgram]:
    """Make the programs ready to run. `provider` is `"cpu"` or `"cuda"`.

    Work on the `read_only` weights alone may move to a further program, `PREPACK`.
    """
    if provider == "cuda":
        return {
            name: _optimized(name, standard.launchable_form(g), None)
            for name, g in programs.items()
        }
    if wants_kernels(programs):
        try:
            target = Target(toolchain.find().lanes, read_only)
            with toolchain.building_ahead(_routines(programs)):
                fused, library = emit.fuse(fusible_forms(programs, target), threads)
            return {name: _optimized(name, graph, library) for name, graph in fused.items()}
        except toolchain.CompilerError as error:
            _warn_once(str(error))
    return {
        name: _optimized(name, standard_form(g, provider), None) for name, g in programs.items()
    }


def _routines(programs: Mapping[str, Graph]) -> list[str]:
    """The hand-written C files that these programs will most likely need."""
    ops = {node.op for graph in programs.values() for node in graph.nodes}
    return ["multiply.c", "transpose.c", "driver.c"] if ops & {"MatMul", "Conv"} else []


def standard_form(graph: Graph, provider: str) -> Graph:
    """The graph in standard ONNX ops that the provider has, safe to run on state in place."""
    if provider == "cuda":
        return in_place.own_outputs(standard.legal_form(graph))
    graph = matmul.transpose_matmuls(sums.join_sums(matmul.transposed_as_plain(graph)))
    graph = matmul.fold_transposes(legalize.expand_composites(graph))
    return in_place.own_outputs(legalize.legalize(graph, provider))


def wants_kernels(programs: Mapping[str, Graph]) -> bool:
    choice = os.environ.get("POPTORCH_FUSION") or "auto"
    if choice not in ("auto", "always", "never"):
        raise Error(f"POPTORCH_FUSION is {choice!r}.", fix="Set it to auto, always or never.")
    nodes = (node for graph in programs.values() for node in graph.nodes if node.inputs)
    work = sum(_NODE + node.output.numel * _steps_per_element(node) for node in nodes)
    return choice == "always" or (choice == "auto" and work >= _WORTH_FUSING)


def _steps_per_element(node: Node) -> int:
    if node.op == "Conv":
        return 2 * math.prod(node.inputs[1].shape[1:])
    return 2 * node.inputs[0].shape[-1] if node.op == "MatMul" else 1


@functools.cache
def _warn_once(problem: str) -> None:
    warn(
        f"Running without fused kernels, which is slower, because the C compiler {problem}\n"
        "Install gcc or clang, or name one in CC. POPTORCH_FUSION=never silences this."
    )


def _optimized(name: str, graph: Graph, library: Path | None) -> OptimizedProgram:
    ops = (node.op.rpartition("::")[2] for node in graph.nodes if node.op != "Constant")
    return OptimizedProgram(
        model=to_onnx(graph, name).SerializeToString(),
        inputs={port: TensorType.of(value) for port, value in graph.inputs.items()},
        outputs={port: TensorType.of(value) for port, value in graph.outputs.items()},
        op_counts=dict(Counter(ops).most_common()),
        activation_bytes=_peak_bytes(graph),
        library=library,
    )


def _peak_bytes(graph: Graph) -> int:
    """The most memory that the graph's own tensors hold at once."""
    live: set[Value] = set()
    ports = {*graph.inputs.values(), *graph.outputs.values()}
    held = peak = 0
    for node in reversed(graph.nodes):
        if node.op != "Reshape":
            needed = {*map(in_place.memory_of, node.inputs), *node.outputs} - live - ports
            live |= needed
            held += sum(value.nbytes for value in needed)
            peak = max(peak, held)
            held -= sum(value.nbytes for value in node.outputs if value in live)
            live.difference_update(node.outputs)
    return peak
