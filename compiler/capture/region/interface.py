"""How a region's arguments and results correspond to the slots of its programs.

Each slot is the memory of a tensor as it lies, so that nothing has to be copied.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from poptorch_like.compiler.capture.tracer.functionalize import Layout
from poptorch_like.ops.ir import Shape
from poptorch_like.ops.ir.graph import contiguous_strides, inverse
from poptorch_like.ops.ir.size import by_magnitude, value_of

DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}
"""Those that a tensor may have to enter or leave a program."""


class TensorSpec(NamedTuple):
    """All about a tensor but its values and its address."""

    dtype: torch.dtype
    shape: Shape
    strides: Shape
    requires_grad: bool = False

    @property
    def extent(self) -> int:
        """How many elements of memory it spans."""
        steps = zip(self.shape, self.strides, strict=True)
        return 1 + sum((size - 1) * stride for size, stride in steps)

    def dense_order(self) -> Shape | None:
        """The axes from slowest to fastest, if its elements fill their span once each."""
        shape, strides = self.shape, self.strides
        order = sorted(range(len(shape)), key=lambda i: by_magnitude(strides[i]), reverse=True)
        dense = zip(shape, strides, dense_strides(shape, order), strict=True)
        fills = not math.prod(shape) or all(size == 1 or a == b for size, a, b in dense)
        return tuple(order) if fills else None

    def dense(self) -> "TensorSpec":
        """Itself if it is dense, and else the contiguous spec of its shape."""
        is_dense = self.dense_order() is not None
        return self if is_dense else self._replace(strides=contiguous_strides(self.shape))

    def at(self, values: Sequence[int]) -> "TensorSpec":
        """The spec in a call whose variables have these values."""
        shape, strides = (tuple([value_of(x, values) for x in each]) for each in self[1:3])
        return self._replace(shape=shape, strides=strides)


def dense_strides(shape: Shape, order: Sequence[int]) -> Shape:
    """The strides of a dense tensor whose axes lie in this order, from slowest to fastest."""
    strides = contiguous_strides([shape[axis] for axis in order])
    return tuple(strides[position] for position in inverse(order))


class Held(NamedTuple):
    """A tensor that a call has at hand: an argument, or an output of the forward program."""

    position: int
    is_argument: bool = False


class View(NamedTuple):
    """A result that shares its memory with an argument or with another result."""

    base: Held
    layout: Layout
    """Its offset counts from that of the base."""
    is_detached: bool


class Write(NamedTuple):
    """An argument that the region writes to."""

    argument: int
    output: int | None
    """The output that torch must copy into it. None if the program writes it in place."""
    is_differentiable: bool
    counts: bool
    """Whether it raises the tensor's version, which a write through `.data` does not."""


class Interface(NamedTuple):
    specs: Mapping[str, TensorSpec]
    """By slot, the arguments and the outputs, and the gradients of both."""
    outputs: int
    results: Sequence[Held | View | Any]
    """What the region returns. Anything else is a number or None."""
    writes: Sequence[Write]
    gradients: Mapping[int, frozenset[int]]
    """For each argument that has a gradient, the outputs from which it comes."""
    flags: Sequence[frozenset[int]]
    """For each flag that the backward program reads: it is set if any of these has a gradient."""
