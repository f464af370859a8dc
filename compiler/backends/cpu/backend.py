"""The passes that prepare a graph for the kernel generator, in order."""

from collections.abc import Mapping

import torch

from poptorch_like.compiler.backends.cpu import convolutions, panels, prepack
from poptorch_like.compiler.backends.cpu.stage_layout import CrossStageLayout
from poptorch_like.compiler.codegen.fusibility import fusible
from poptorch_like.compiler.passes import (
    attention,
    in_place,
    layout,
    legalize,
    matmul,
    reductions,
    sums,
)
from poptorch_like.compiler.passes.manager import run_passes
from poptorch_like.ops.ir import Graph, Node


def fusible_forms(programs: Mapping[str, Graph], target: panels.Target) -> dict[str, Graph]:
    """The programs in the forms from which the best kernels come."""
    stage_layout = CrossStageLayout()
    passes = (
        stage_layout.reading,
        matmul.transposed_as_plain,
        attention.forget_scores,
        sums.join_sums,
        matmul.transpose_matmuls,
        reductions.open_softmax,
        lambda graph: convolutions.as_matmuls(graph, target.read_only),
        lambda graph: legalize.expand_composites(graph, fusible),
        layout.keep_layouts,
        stage_layout.writing,
        reductions.reshape_reductions,
        lambda graph: panels.choose_matmuls(graph, target),
        panels.fold_biases,
        matmul.fold_transposes,
        _legalize_the_rest,
    )
    ready = {name: run_passes(graph, *passes) for name, graph in programs.items()}
    ready = prepack.split_off(ready, target.read_only)
    return {name: in_place.own_outputs(graph, copy_state=True) for name, graph in ready.items()}


def _legalize_the_rest(graph: Graph) -> Graph:
    return graph if all(map(_is_ready, graph.nodes)) else legalize.legalize(graph, "cpu", fusible)


def _is_ready(node: Node) -> bool:
    is_plain_matmul = node.op == "Gemm" and node.output.dtype == torch.float32
    return node.op == "Constant" or is_plain_matmul or fusible(node)
