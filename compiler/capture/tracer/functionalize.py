"""Turns writes in place into pure operations, by tracking which node holds each tensor's value.

A write makes a new version of its storage. A view from before the write is read again from that
version, by its strides.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from poptorch_like import _torch
from poptorch_like.ops.ir import TensorType
from poptorch_like.ops.ir.size import hint
from poptorch_like.ops.ir.symints import from_torch, shape_from_torch, strides_from_torch
from poptorch_like.ops.registry import aten
from poptorch_like.options.errors import Error, SourceLine


class Layout(NamedTuple):
    """Where a tensor's elements lie in its storage."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        shape, strides = shape_from_torch(tensor.shape), strides_from_torch(tensor.stride())
        return cls(shape, strides, from_torch(tensor.storage_offset()))

    def may_overlap(self) -> bool:
        extent = 0
        for stride, size in sorted(
            zip(self.strides, self.shape, strict=True), key=lambda d: hint(d[0])
        ):
            if size > 1 and stride <= extent:
                return True
            extent += (size - 1) * stride
        return False


@dataclass
class _Storage:
    """The latest content of a storage: `node`, laid out as `layout` says."""

    node: fx.Node
    layout: Layout
    size: int
    number: int
    """How many storages the trace had before it."""
    version: int = 0
    given: list[Layout] = field(default_factory=list)
    """If it holds inputs, where they lie. The rest of the real storage is not known."""


def _fills(storage: _Storage, layout: Layout) -> bool:
    return math.prod(layout.shape) == storage.size and not layout.may_overlap()


class Memory:
    """The storages of a trace, and the node of each tensor that lies in them."""

    def __init__(
        self,
        add: Callable[[Any, Sequence[Any], TensorType], fx.Node],
        source: Callable[[], SourceLine | None],
    ) -> None:
        self._add, self._source = add, source
        # Each entry holds its tensor and its storage, so that no id is used twice.
        self._nodes: dict[int, tuple[Tensor, fx.Node, int]] = {}
        self._storages: dict[int, _Storage] = {}
        self._kept: list[Any] = []
        self.written: list[int] = []
        """For each write in place, the number of its storage."""

    @property
    def storages(self) -> int:
        return len(self._storages)

    def track(self, tensor: Tensor, node: fx.Node) -> None:
        """`node` is the value of `tensor`, which is new or a view."""
        key = _torch.storage_id(tensor)
        if key not in self._storages:
            self._kept.append(memory := tensor.untyped_storage())
            size = from_torch(memory.nbytes()) // tensor.element_size()
            self._storages[key] = _Storage(node, Layout.of(tensor), size, self.storages)
        self._nodes[id(tensor)] = (tensor, node, self._storages[key].version)

    def track_input(self, tensor: Tensor, node: fx.Node) -> None:
        """The placeholder `node` is the value of `tensor`, whose storage may hold others too.

        Where they overlap, a read of the storage gives the value of the last one.
        """
        self.track(tensor, node)
        storage, layout = self._storage(tensor), Layout.of(tensor)
        if storage.given:
            self._store(storage, node, layout)
        storage.given.append(layout)

    def require_given(self, view: Tensor) -> None:
        """Refuse a view of the gaps between the elements of an input."""
        storage = self._storage(view)
        if not storage.given or any(_fills(storage, layout) for layout in storage.given):
            return
        layout = Layout.of(view)
        with _torch.real_tensors():
            is_given = torch.zeros(storage.size, dtype=torch.bool, device="cpu")
            for each in storage.given:
                is_given.as_strided(*each).fill_(True)
            is_inside = bool(is_given.as_strided(*layout).all())
        if not is_inside:
            raise Error(
                "as_strided reads memory that lies between the elements of an argument or weight.",
                self._source(),
                "Pass the whole tensor that it is a view of.",
            )

    def forget(self, tensor: Tensor) -> None:
        """After `t_`, `resize_`, `set_` and their like, the tensor is read by its new strides."""
        self._nodes.pop(id(tensor), None)
        if storage := self._storages.get(_torch.storage_id(tensor)):
            self.written.append(storage.number)

    def version(self, tensor: Tensor) -> int:
        """How often the tensor's storage has been written."""
        with _torch.no_function_modes():
            return self._storage(tensor).version

    def read(self, tensor: Tensor) -> fx.Node:
        if id(tensor) not in self._nodes and 0 in tensor.shape:
            return self._zeros(TensorType.of(tensor))
        storage = self._storage(tensor)
        _, node, version = self._nodes.get(id(tensor), (tensor, storage.node, -1))
        if version != storage.version:
            self._require_same_dtype(tensor, storage)
            node = storage.node
            if Layout.of(tensor) != storage.layout:
                inputs = self.as_strided_inputs(tensor)
                node = self._add(aten.as_strided.default, inputs, TensorType.of(tensor))
            node = self._with_signs(tensor, node)
            self._nodes[id(tensor)] = (tensor, node, storage.version)
        return node

    def as_strided_inputs(self, view: Tensor) -> list[Any]:
        """The arguments of `as_strided` that give `view` from its whole storage."""
        storage = self._storage(view)
        self._require_same_dtype(view, storage)
        return [self._flat(storage), *Layout.of(view)]

    def write(self, tensor: Tensor, value: fx.Node) -> None:
        storage, layout = self._storage(tensor), Layout.of(tensor)
        tensor_type = TensorType.of(tensor)
        if 0 in tensor_type.shape:
            self.forget(tensor)
            return
        self._require_same_dtype(tensor, storage)
        if value.meta["type"] != tensor_type:
            value = self._add(
                aten.copy.default, [self._zeros(tensor_type), value, False], tensor_type
            )
        if layout.may_overlap():
            raise Error(
                "This writes to a view in which several elements share one memory location, as "
                "after expand() or unfold(), so the order of the writes would matter.",
                self._source(),
                "clone() the view first, or write to the tensor that it was taken from.",
            )
        self._store(storage, self._with_signs(tensor, value), layout)
        storage.version += 1
        self.written.append(storage.number)
        self._nodes[id(tensor)] = (tensor, value, storage.version)

    def _with_signs(self, view: Tensor, node: fx.Node) -> fx.Node:
        """From what a lazy conjugate or negation shows to what its memory holds, or back."""
        for op, is_lazy in ((aten._conj, view.is_conj()), (aten._neg_view, view.is_neg())):
            node = self._add(op.default, [node], node.meta["type"]) if is_lazy else node
        return node

    def _store(self, storage: _Storage, value: fx.Node, layout: Layout) -> None:
        if _fills(storage, layout):
            storage.node, storage.layout = value, layout
        else:
            self._set_flat(storage, self._flat(storage), value, layout)

    def _flat(self, storage: _Storage) -> fx.Node:
        """The storage's elements in the order of memory."""
        if storage.layout != ((storage.size,), (1,), 0):
            blank = self._zeros(TensorType(storage.node.meta["type"].dtype, (storage.size,)))
            self._set_flat(storage, blank, storage.node, storage.layout)
        return storage.node

    def _set_flat(self, storage: _Storage, base: fx.Node, part: fx.Node, layout: Layout) -> None:
        if repeated := [i for i, x in enumerate(layout.strides) if not x and layout.shape[i] > 1]:
            # An input made by `expand` is stored once.
            shape = tuple(1 if i in repeated else size for i, size in enumerate(layout.shape))
            for axis in repeated:
                dtype, sizes = part.meta["type"]
                sliced = TensorType(dtype, (*sizes[:axis], 1, *sizes[axis + 1 :]))
                part = self._add(aten.slice.Tensor, [part, axis, 0, 1, 1], sliced)
            layout = layout._replace(shape=shape)
        scatter, tensor_type = aten.as_strided_scatter.default, base.meta["type"]
        storage.node = (
            base if 0 in layout.shape else self._add(scatter, [base, part, *layout], tensor_type)
        )
        storage.layout = Layout((storage.size,), (1,), 0)

    def _zeros(self, tensor_type: TensorType) -> fx.Node:
        return self._add(
            aten.zeros.default,
            [list(tensor_type.shape), tensor_type.dtype, None, None, None],
            tensor_type,
        )

    def _storage(self, tensor: Tensor) -> _Storage:
        storage = self._storages.get(_torch.storage_id(tensor))
        if storage is None:
            raise Error(
                "A tensor was made in a way that tracing cannot follow.",
                self._source(),
                "Make it with ordinary torch functions, or before wrapping the model.",
            )
        # It may have been resized.
        size = (
            from_torch(tensor.untyped_storage().nbytes())
            // storage.node.meta["type"].dtype.itemsize
        )
        if size != storage.size:
            storage.size = max(size, storage.size)
        return storage

    def _switch_pairs(self, storage: _Storage) -> None:
        """Hold a storage of complex numbers as reals, or one of reals as complex numbers."""
        flat = self._flat(storage)
        dtype, (size,) = whole = flat.meta["type"]
        if dtype.is_complex:
            pairs, size = self._add(aten.view_as_real.default, [flat], whole.as_reals), 2 * size
            node = self._add(
                aten.view.default, [pairs, [size]], TensorType(dtype.to_real(), (size,))
            )
        else:
            whole = TensorType(dtype.to_complex(), (size := size // 2,))
            pairs = self._add(aten.view.default, [flat, [size, 2]], whole.as_reals)
            node = self._add(aten.view_as_complex.default, [pairs], whole)
        storage.node, storage.size, storage.layout = node, size, Layout((size,), (1,), 0)

    def _require_same_dtype(self, tensor: Tensor, storage: _Storage) -> None:
        held = storage.node.meta["type"].dtype
        if tensor.dtype != held and tensor.dtype.to_real() == held.to_real():
            self._switch_pairs(storage)
        elif tensor.dtype != held:
            raise Error(
                "Memory that is written in place is also viewed as another dtype.",
                self._source(),
                "clone() the tensor before view(dtype).",
            )
