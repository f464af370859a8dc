"""Hands the three convolutions to cuDNN, with maps and filters channels-last for tensor cores."""

import torch

from poptorch_like.compiler.backends.cuda.cudnn.calls import Call, Planner, Switches
from poptorch_like.compiler.codegen.strides import InMemory
from poptorch_like.compiler.executable import StridedView
from poptorch_like.compiler.passes.manager import rewritten
from poptorch_like.ops.ir import Builder, Graph, Node, Shape, TensorType, Value
from poptorch_like.ops.ir.graph import contiguous_strides
from poptorch_like.ops.ir.windows import channels_first, channels_last
from poptorch_like.ops.registry import HALF_TYPES

_PORTS = {
    "Conv": ("x", "w", "y"),
    "ConvTranspose": ("dy", "w", "dx"),
    "ConvWeightGrad": ("x", "dy", "dw"),
}
"""cuDNN's names for the two operands and the result of each op."""


def call_convolutions(graph: Graph, planner: Planner) -> Graph:
    """Afterwards each convolution for which cuDNN has a plan is a call, between transposes.

    Those cancel from one layer to the next once the layouts are propagated.
    """
    switches = Switches.current()

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Value | None:
        out, rank, pads = node.output, node.output.rank - 2, node.attrs["pads"]
        if out.dtype not in (*HALF_TYPES, torch.float32) or rank > 3 or len(inputs) != 2:
            return None
        if pads[:rank] != pads[rank:]:
            return None
        *read, written = _PORTS[node.op]
        reads = {
            name: InMemory(channels_last(g, x), 0, *_channels_last_view(x.shape))
            for name, x in zip(read, inputs, strict=True)
        }
        call = Call(
            node.op,
            reads,
            [TensorType(out.dtype, (out.shape[0], *out.shape[2:], out.shape[1]))],
            {written: StridedView(0, 0, *_channels_last_view(out.shape))},
            strides=_two_or_more(node.attrs["strides"], 1),
            dilations=_two_or_more(node.attrs["dilations"], 1),
            padding=_two_or_more(pads[:rank], 0),
            # The switch for TF32 says nothing about half precision.
            tensor_cores=out.dtype in HALF_TYPES or switches.tf32,
            benchmark=switches.benchmark,
        )
        results = call.add(g, planner)
        return channels_first(g, results[0]) if results else None

    return rewritten(graph, _PORTS, rewrite)


def _two_or_more(spatial: Shape, fill: int) -> Shape:
    """cuDNN has no convolution over one axis, so such a map gets a height of one."""
    return (fill,) * (2 - len(spatial)) + tuple(spatial)


def _channels_last_view(shape: Shape) -> tuple[Shape, Shape]:
    """cuDNN's sizes, which list the channels second, and their strides if they lie last."""
    count, channels, spatial = shape[0], shape[1], _two_or_more(shape[2:], 1)
    first, *middle, _ = contiguous_strides((count, *spatial, channels))
    return (count, channels, *spatial), (first, 1, *middle)
