"""The CPU as a target: the order of its passes, with generated kernels and without."""

import math
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from poptorch_like.compiler.backends.base import Backend, Programs, ToolchainError
from poptorch_like.compiler.backends.cpu import (
    attention,
    convolutions,
    groups,
    loop_sums,
    pairs,
    panels,
    prepack,
)
from poptorch_like.compiler.backends.cpu.c import toolchain
from poptorch_like.compiler.backends.cpu.c.library import Library, SizeTable
from poptorch_like.compiler.backends.cpu.fuse import fuse, reading_sizes
from poptorch_like.compiler.backends.cpu.fusibility import COSTLY, fusible, materialized_values
from poptorch_like.compiler.executable import JOINT, NEXT, PREPACK, Executable, Role, SlotKind
from poptorch_like.compiler.partition.backward import split_joint
from poptorch_like.compiler.passes import (
    in_place,
    layout,
    legalize,
    loops,
    matmul,
    reductions,
    sums,
)
from poptorch_like.compiler.passes.attention import expand_attention
from poptorch_like.compiler.passes.branches import skip_branches
from poptorch_like.compiler.passes.constants import fold_costly_constants
from poptorch_like.compiler.passes.deferral import Deferral
from poptorch_like.compiler.passes.manager import Passes, PassManager, named
from poptorch_like.compiler.passes.recomputation import recompute_activations
from poptorch_like.ops.ir import Graph, Node
from poptorch_like.ops.ir.attention import ATTENTION, ATTENTION_GRAD, Attention
from poptorch_like.ops.ir.scan import Scan
from poptorch_like.ops.ir.size import hint

_WORTH_FUSING, _NODE = 50_000, 250
"""Arithmetic operations in a step, below which no compiler is started; and a node's own."""
_ROUTINE_FOR = {ATTENTION: "attention", "MatMul": "multiply", "Conv": "multiply"}
"""The routine that an op will most likely call. It is built while the passes still run."""


class CpuBackend(Backend):
    """Kernels are generated as C. ONNX Runtime may keep training's large plain matmuls."""

    provider = legalize.CPU
    large_softmax = 2**20

    def prepare(self, weights: Collection[Tensor]) -> None:
        count = sum(x.numel() for x in weights)
        if count >= _WORTH_FUSING and self.toolchain_identity() is not None:
            toolchain.build_ahead(_files_of({("multiply", max(weights, key=torch.numel).dtype)}))

    def whole_step_passes(self) -> Passes:
        folding = partial(fold_costly_constants, costly=COSTLY)

        def is_fused(node: Node) -> bool:
            return attention.suits_routine(node) and self.toolchain_identity() is not None

        return named(folding, partial(expand_attention, is_fused=is_fused))

    def standard_passes(self) -> Passes:
        return named(
            matmul.keep_sums,
            matmul.transposed_as_plain,
            sums.join_sums,
            matmul.transpose_matmuls,
            legalize.expand_composites,
            matmul.fold_transposes,
            partial(legalize.legalize, provider=self.provider),
            in_place.own_outputs,
        )

    def kernel_passes(self, target: panels.Target, transposes: Deferral) -> Passes:
        """The passes to the forms from which the best kernels come."""
        return named(
            transposes.do_deferred_ops,
            loops.hoist_invariants,
            matmul.keep_sums,
            matmul.transposed_as_plain,
            partial(recompute_activations, costly=COSTLY),
            sums.join_sums,
            sums.scatter_onto_sums,
            matmul.transpose_matmuls,
            reductions.open_softmax,
            partial(convolutions.as_matmuls, multiplies_pairs=target.multiplies_pairs),
            *[pairs.pair_matmuls] * target.multiplies_pairs,
            partial(groups.lay_out_groups, target=target),
            partial(legalize.expand_composites, keep=_has_kernel),
            layout.keep_layouts,
            partial(
                attention.attend_by_strides,
                threads=self.threads,
                multiplies_pairs=target.multiplies_pairs,
            ),
            transposes.defer_last_ops,
            reductions.reshape_reductions,
            partial(panels.choose_matmuls, target=target),
            panels.fold_biases,
            matmul.fold_transposes,
            legalize_unfusible,
        )

    def optimize(self, executable: Executable, training: bool, manager: PassManager) -> Programs:
        """An update chooses its new weights nearly always, so it is spared the branches.

        So is a region, whose flags for the gradients of its outputs would cut it into pieces.
        """
        branching, programs = named(partial(skip_branches, work=_work)), dict(executable.programs)
        weights = {NEXT + name for name, x in executable.slots.items() if x.role == Role.WEIGHT}
        for name, graph in executable.programs.items():
            if name != JOINT and weights.isdisjoint(graph.outputs):
                programs[name] = manager.run(name, graph, branching)
        return super().optimize(replace(executable, programs=programs), training, manager)

    def gains_from_kernels(self, programs: Mapping[str, Graph]) -> bool:
        work = sum(_work(node) for graph in programs.values() for node in graph.nodes)
        # A program for sizes that vary serves many calls, and perhaps far larger ones.
        varying = (node.varies for graph in programs.values() for node in graph.nodes)
        return work >= _WORTH_FUSING or any(varying)

    def emit(self, executable: Executable, training: bool, manager: PassManager) -> Programs:
        sizes = SizeTable(executable.variables)
        library = Library(self.threads, sizes, uses_openmp=JOINT in executable.programs)
        try:
            nodes = (node for graph in executable.programs.values() for node in graph.all_nodes())
            likely = {(_ROUTINE_FOR[x.op], x.output.dtype) for x in nodes if x.op in _ROUTINE_FOR}
            toolchain.build_ahead(_files_of(likely))
            graphs = self._fused(executable, training, manager, library)
            built = library.build(manager.dump) if library.kernels else None
        except toolchain.CompilerError as error:
            problem = f"the C compiler {error}\nInstall gcc or clang, or name one in CC."
            raise ToolchainError(problem) from error
        if sizes.is_needed:
            graphs = {name: reading_sizes(graph, sizes.entries()) for name, graph in graphs.items()}
        return {
            name: self.finished(name, graph, manager, library=built, runs_seldom=name == PREPACK)
            for name, graph in graphs.items()
        }

    def _fused(
        self, executable: Executable, training: bool, manager: PassManager, library: Library
    ) -> dict[str, Graph]:
        """The programs with `Kernel` nodes, each of which is added to `library`."""
        # Training prepacks no weights, not even frozen ones: it has no memory to spare.
        read_only = () if training else prepack.read_only_weights(executable)
        tools, is_region = toolchain.find(), JOINT in executable.programs
        target = panels.Target(
            tools.lanes, read_only, is_region, tools.multiplies_pairs, self.threads
        )
        # A stage hands a value to the next in the order that it already has in memory.
        activations = executable.slots_of(SlotKind.ACTIVATION)
        passes = self.kernel_passes(target, Deferral(activations, lambda n: n.op == "Transpose"))
        graphs = {k: manager.run(k, graph, passes) for k, graph in executable.programs.items()}
        graphs = prepack.split_off(split_joint(graphs, materialized_values), read_only)
        for name, graph in graphs.items():
            manager.record(name, "split_off_prepack", graph)
        owning = named(loop_sums.own_initial_sums, partial(in_place.own_outputs, copy_state=True))
        fusing = partial(fuse, threads=self.threads, kernels=library.kernels)
        for name, graph in graphs.items():
            library.build_ahead()
            graphs[name] = manager.apply(name, "fuse", fusing, manager.run(name, graph, owning))
        return graphs

    def toolchain_identity(self) -> Hashable:
        """The C compiler. Its identity covers the processor's features."""
        try:
            return None if self.fusion == "never" else toolchain.find()
        except toolchain.CompilerError:
            return None


def legalize_unfusible(graph: Graph) -> Graph:
    """Afterwards ONNX Runtime can run each node that no generated kernel takes."""
    if all(map(_is_ready, graph.nodes)):
        return graph
    return legalize.legalize(graph, legalize.CPU, _has_kernel)


def _has_kernel(node: Node) -> bool:
    attends = node.op in (ATTENTION, ATTENTION_GRAD, *attention.ROUTINES)
    return fusible(node) or attends or groups.calls_routine(node)


def _is_ready(node: Node) -> bool:
    return node.op == "Constant" or _has_kernel(node) or legalize.is_legal(node, legalize.CPU)


def _work(node: Node) -> int:
    if node.bodies:
        inside = sum(_work(each) for body in node.bodies.values() for each in body.nodes)
        return inside * (hint(Scan.of(node).steps) if node.op == "Scan" else 1)
    return _NODE + hint(node.output.numel * _steps_per_element(node)) if node.inputs else 0


def _steps_per_element(node: Node) -> int:
    if node.op in (ATTENTION, ATTENTION_GRAD):
        return 4 * Attention.of(node).key.shape[2]
    if node.op == "Conv":
        return 2 * math.prod(node.inputs[1].shape[1:])
    return 2 * node.inputs[0].shape[-1] if node.op in ("MatMul", "GroupedMatMul") else 1


def _files_of(routines: Iterable[tuple[str, torch.dtype]]) -> list[str]:
    """The hand-written C files of these routines in these dtypes, and those that all need."""
    paired = torch.bfloat16 if toolchain.find().multiplies_pairs else None
    own = {name + "_pairs" * (dtype == paired) + ".c" for name, dtype in routines}
    return [*sorted(own), "driver.c", "transpose.c"] if own else []
