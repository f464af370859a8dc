"""The order of the tuning passes, with generated kernels and without."""

import functools
import math
import os
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

from poptorch_like.compiler import kernels
from poptorch_like.compiler.executable import Executable, Tuned
from poptorch_like.compiler.kernels.c import toolchain
from poptorch_like.compiler.serialize import to_onnx
from poptorch_like.compiler.tuning import cuda, legalize, preparation, products, sums, writes
from poptorch_like.compiler.tuning.fusible import fusible_forms
from poptorch_like.compiler.tuning.panels import Target
from poptorch_like.ops.ir import Graph, Node, TensorType, Value
from poptorch_like.options.errors import Error
from poptorch_like.options.log import warn

_WORTH_FUSING, _NODE = 50_000, 250
"""Arithmetic operations in a step, below which no compiler is started; and a node's own."""


def tune_executable(
    executable: Executable, training: bool, provider: str, threads: int
) -> dict[str, Tuned]:
    """Training prepares no weights, not even frozen ones: it has no memory to spare."""
    still = () if training else preparation.still_weights(executable)
    return tune(executable.programs, provider, threads, still)


def tune(
    programs: Mapping[str, Graph], provider: str, threads: int, still: Collection[str] = ()
) -> dict[str, Tuned]:
    """Make the programs ready to run. `provider` is `"cpu"` or `"cuda"`.

    Work on the `still` weights alone may move to a further program, `PREPARE`.
    """
    if provider == "cuda":
        return {name: _tuned(name, cuda.launchable_form(g), None) for name, g in programs.items()}
    if wants_kernels(programs):
        try:
            target = Target(toolchain.find().lanes, still)
            with toolchain.building_ahead(_routines(programs)):
                fused, library = kernels.fuse(fusible_forms(programs, target), threads)
            return {name: _tuned(name, graph, library) for name, graph in fused.items()}
        except toolchain.CompilerError as error:
            _warn_once(str(error))
    return {name: _tuned(name, standard_form(g, provider), None) for name, g in programs.items()}


def _routines(programs: Mapping[str, Graph]) -> list[str]:
    """The hand-written C files that these programs will most likely need."""
    ops = {node.op for graph in programs.values() for node in graph.nodes}
    return ["multiply.c", "transpose.c", "driver.c"] if ops & {"MatMul", "Conv"} else []


def standard_form(graph: Graph, provider: str) -> Graph:
    """The graph in standard ONNX ops that the provider has, safe to run on state in place."""
    if provider == "cuda":
        return writes.own_outputs(cuda.legal_form(graph))
    graph = products.turn_products(sums.join_sums(products.transposed_as_plain(graph)))
    graph = products.fold_transposes(legalize.expand_composites(graph))
    return writes.own_outputs(legalize.legalize(graph, provider))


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


def _tuned(name: str, graph: Graph, library: Path | None) -> Tuned:
    ops = (node.op.rpartition("::")[2] for node in graph.nodes if node.op != "Constant")
    return Tuned(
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
            needed = {*map(writes.memory_of, node.inputs), *node.outputs} - live - ports
            live |= needed
            held += sum(value.nbytes for value in needed)
            peak = max(peak, held)
            held -= sum(value.nbytes for value in node.outputs if value in live)
            live.difference_update(node.outputs)
    return peak
