"""Builds a cuDNN operation graph: tensors in memory, virtual ones, and the operations between."""

import ctypes
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from poptorch_like.compiler.executable import LibraryCall
from poptorch_like.runtime.devices.cudnn.api import Descriptor

Shape = tuple[int, ...]

_ALIGNMENT, _SCRATCH_ALIGNMENT = 16, 256
_DATA_TYPES = {
    torch.float32: "DATA_FLOAT",
    torch.float16: "DATA_HALF",
    torch.bfloat16: "DATA_BFLOAT16",
    torch.int32: "DATA_INT32",
    torch.int64: "DATA_INT64",
    torch.bool: "DATA_BOOLEAN",
}


class Tensor(NamedTuple):
    descriptor: Descriptor
    dtype: torch.dtype
    shape: Shape
    strides: Shape


class OperationGraph:
    """The operations of one library call. They compute in float32, whatever they read and write.

    The call's last buffer is its workspace. It starts with `scratch_bytes` of the graph's own
    tensors, and the rest is the engine's.
    """

    def __init__(self, call: LibraryCall) -> None:
        self.call = call
        self.operations: list[Descriptor] = []
        self.scratch_bytes = 0
        self._ids = itertools.count(1)
        self._in_buffers: dict[int, tuple[int, int]] = {}
        self._scalars: dict[int, ctypes.c_float] = {}

    def addresses(self, buffers: Sequence[int]) -> dict[int, int]:
        """The address for each tensor's id, given those of the call's inputs and outputs."""
        on_device = {uid: buffers[i] + offset for uid, (i, offset) in self._in_buffers.items()}
        return on_device | {uid: ctypes.addressof(x) for uid, x in self._scalars.items()}

    # Tensors

    def argument(self, name: str, *, transposed: bool = False) -> Tensor:
        """The call's view of this name, if asked with its last two axes swapped."""
        buffer, offset, shape, strides = self.call.views[name]
        dtype, uid = (*self.call.inputs, *self.call.outputs)[buffer].dtype, next(self._ids)
        self._in_buffers[uid] = buffer, offset * dtype.itemsize
        if transposed:
            shape, strides = _swapped(shape), _swapped(strides)
        return _tensor(uid, dtype, shape, strides)

    def scratch(self, shape: Shape) -> Tensor:
        """A float32 tensor in the workspace."""
        uid = next(self._ids)
        self._in_buffers[uid] = -1, self.scratch_bytes
        self.scratch_bytes += -(-4 * math.prod(shape) // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        return _tensor(uid, torch.float32, shape, _contiguous(shape))

    def scalar(self, number: float) -> Tensor:
        """A float32 number that the host passes by value."""
        uid = next(self._ids)
        self._scalars[uid] = ctypes.c_float(number)
        return _tensor(uid, torch.float32, (1,) * 4, (1,) * 4, IS_BY_VALUE=True)

    def virtual(
        self, shape: Shape, dtype: torch.dtype = torch.float32, strides: Shape | None = None
    ) -> Tensor:
        """An intermediate result, which a fused engine never writes to memory."""
        strides = strides or _contiguous(shape)
        return _tensor(next(self._ids), dtype, shape, strides, IS_VIRTUAL=True)

    # Operations. Each returns `out`, which by default is a new virtual float32 tensor.

    def add(self, kind: str, **attributes: Any) -> None:
        given = {k: x.descriptor if isinstance(x, Tensor) else x for k, x in attributes.items()}
        self.operations.append(Descriptor(f"OPERATION_{kind}", **given))

    def pointwise(
        self, mode: str, *operands: Tensor | float, out: Tensor | None = None, **settings: Any
    ) -> Tensor:
        """The other operands broadcast to the first. `settings` go to the pointwise descriptor."""
        tensors = [x if isinstance(x, Tensor) else self.scalar(x) for x in operands]
        out = out or self.virtual(tensors[0].shape)
        settings.setdefault(
            "MATH_PREC", "DATA_BOOLEAN" if out.dtype == torch.bool else "DATA_FLOAT"
        )
        how = Descriptor("POINTWISE", MODE=f"POINTWISE_{mode}", **settings)
        ports = dict(zip(("XDESC", "BDESC", "TDESC"), tensors, strict=False))
        self.add("POINTWISE", PW_DESCRIPTOR=how, YDESC=out, **ports)
        return out

    def reduce(self, mode: str, x: Tensor, out: Tensor | None = None) -> Tensor:
        """Reduce `x` to the shape of `out`, by default along its last axis."""
        out = out or self.virtual((*x.shape[:-1], 1))
        how = Descriptor("REDUCTION", OPERATOR=f"REDUCE_TENSOR_{mode}", COMP_TYPE="DATA_FLOAT")
        self.add("REDUCTION", DESC=how, XDESC=x, YDESC=out)
        return out

    def matmul(
        self, a: Tensor, b: Tensor, out: Tensor | None = None, **lengths: Tensor | None
    ) -> Tensor:
        """If `b` has fewer heads than `a`, each serves a run of those of `a`.

        `lengths` may give each sequence's own `M`, `N` or `K`: its rows, columns or terms.
        """
        out = out or self.virtual((*a.shape[:-1], b.shape[-1]))
        how = Descriptor("MATMUL", COMP_TYPE="DATA_FLOAT")
        given = {f"GEMM_{size}_OVERRIDE_DESC": x for size, x in lengths.items() if x is not None}
        self.add("MATMUL", DESC=how, ADESC=a, BDESC=b, CDESC=out, **given)
        return out

    def transpose(self, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """`x` with its last two axes swapped. cuDNN's reshape changes only sizes and strides."""
        out = self.virtual(_swapped(x.shape), dtype, _swapped(x.strides))
        self.add("RESHAPE", XDESC=x, YDESC=out)
        return out

    def bernoulli(self, shape: Shape, probability: float, seed: Tensor, offset: Tensor) -> Tensor:
        out = self.virtual(shape)
        how = Descriptor(
            "RNG", DISTRIBUTION="RNG_DISTRIBUTION_BERNOULLI", BERNOULLI_DIST_PROBABILITY=probability
        )
        self.add("RNG", DESC=how, YDESC=out, SEED=seed, OFFSET_DESC=offset)
        return out


def _tensor(uid: int, dtype: torch.dtype, shape: Shape, strides: Shape, **flags: bool) -> Tensor:
    descriptor = Descriptor(
        "TENSOR",
        UNIQUE_ID=uid,
        DATA_TYPE=_DATA_TYPES[dtype],
        DIMENSIONS=shape,
        STRIDES=strides,
        BYTE_ALIGNMENT=_ALIGNMENT,
        **flags,
    )
    return Tensor(descriptor, dtype, shape, strides)


def _swapped(sizes: Shape) -> Shape:
    return (*sizes[:-2], sizes[-1], sizes[-2])


def _contiguous(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
