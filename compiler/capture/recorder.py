"""Records the ATen calls under autograd, forward and backward, as one functional torch.fx graph.

`make_fx` would need two passes for that, since functionalization cannot wrap a custom autograd
function. Here a write becomes a new version of its storage as it is recorded, and a view made
before the write is read again from that version, by its strides.
"""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from poptorch_like.compiler.capture import internals, schemas
from poptorch_like.compiler.capture.origins import Origins
from poptorch_like.ops.ir import Origin, TensorType
from poptorch_like.ops.ir.graph import contiguous_strides
from poptorch_like.ops.registry import DECOMPOSITIONS, RULES, aten
from poptorch_like.options.errors import Error, MissingOp, UnsupportedOpError

# Writes its running statistics although its schema does not say so.
_UNDECLARED_WRITERS = {aten.native_batch_norm.default}


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "_Layout":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def covers(self, size: int) -> bool:
        dims = sorted(((s, n) for n, s in zip(self.shape, self.strides, strict=True) if n != 1))
        dense = contiguous_strides([size] + [n for _, n in reversed(dims)])
        return dense[0] == size and [s for s, _ in reversed(dims)] == list(dense[1:])


@dataclass
class _Storage:
    """The latest content of a storage: `node`, laid out as `layout` says."""

    node: fx.Node
    layout: _Layout
    size: int
    version: int = 0


def map_tensors(function: Callable[[Any], Any], value: Any, kind: type = Tensor) -> Any:
    """Apply `function` to each `kind` in an operator's arguments or results."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(function, item, kind) for key, item in value.items()}
    if type(value) in (list, tuple) or isinstance(value, fx.immutable_collections.immutable_list):
        items = [map_tensors(function, item, kind) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    return value


def ancestors(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """`nodes` and all that they are computed from."""
    found = set(nodes)
    pending = list(found)
    while pending:
        fresh = [node for node in pending.pop().all_input_nodes if node not in found]
        found.update(fresh)
        pending += fresh
    return found


class Recorder(internals.DispatchMode):
    """A call node has every argument by position. Its `meta` holds:

    - `type`: a `TensorType`, or a list of them (and None) for several results;
    - `origin`: the user's line and module;
    - `varies`: False if only constants lead to it;
    - `draw`, for a random op: a number that no other draw has.
    """

    def __init__(self, origins: Origins | None = None) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.fakes = internals.fake_mode()
        self._origins = origins
        self._origin = Origin()
        # Each entry holds its tensor, so that no id is used twice.
        self._nodes: dict[int, tuple[Tensor, fx.Node, int]] = {}
        self._storages: dict[int, _Storage] = {}
        self._twins: dict[int, tuple[Tensor, Tensor]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def placeholder(self, name: str, kind: TensorType, real: Tensor | None = None) -> Tensor:
        """A graph input. If the model reaches `real` by some other way, it gets this too."""
        fake = internals.fake_like(self.fakes, *kind)
        node = self.graph.create_node("placeholder", name, name="input")
        node.meta.update(type=kind, varies=True)
        self._track(fake, node)
        if real is not None:
            self._twins[id(real)] = (real, fake)
        return fake

    def twin(self, tensor: Tensor) -> Tensor:
        """The traced tensor that stands for `tensor`. Any real one is a constant."""
        if isinstance(tensor, internals.FakeTensor):
            if tensor.fake_mode is not self.fakes:
                raise Error(
                    "The model kept a tensor from an earlier trace, outside its own attributes.",
                    self.origin().source,
                    "Keep state that lasts between calls in a registered buffer.",
                )
            return tensor
        if id(tensor) not in self._twins:
            with internals.real_tensors():
                value = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            fake = internals.fake_like(self.fakes, value.dtype, value.shape)
            node = self.graph.create_node("get_attr", "constant")
            node.meta.update(type=TensorType.of(value), varies=False, value=value)
            self._track(fake, node)
            self._twins[id(tensor)] = (tensor, fake)
        return self._twins[id(tensor)][1]

    def node(self, tensor: Tensor) -> fx.Node:
        """The node of the tensor's present value."""
        with internals.no_function_modes():
            return self._read(self.twin(tensor))

    def was_written(self, tensor: Tensor) -> bool:
        with internals.no_function_modes():
            return self._storages[internals.storage_id(tensor)].version > 0

    def origin(self) -> Origin:
        return self._origins.here() if self._origins else Origin()

    def constant_value(self, node: fx.Node) -> Any:
        """Compute a node that only constants lead to."""
        needed = ancestors([node])
        values: dict[fx.Node, Any] = {}
        with internals.real_tensors():
            for step in (n for n in self.graph.nodes if n in needed):
                args = map_tensors(values.__getitem__, step.args, fx.Node)
                if step.op == "get_attr":
                    result = step.meta["value"]
                elif step.target is operator.getitem:
                    result = args[0][args[1]]
                else:
                    call = schemas.as_call(step.target, schemas.by_name(step.target, args, {}))
                    result = step.target(*call[0], **call[1])
                values[step] = map_tensors(_compact, result)
        return values[node]

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.prim.device.default:
            return args[0].fake_device
        with internals.no_function_modes():
            args, kwargs = map_tensors(self.twin, (args, kwargs))
            if op is aten.lift_fresh.default:
                return args[0]
            if op.namespace in ("prim", "profiler"):
                return op(*args, **kwargs)
            writes = schemas.written(op) or op in _UNDECLARED_WRITERS
            if writes and op in DECOMPOSITIONS:
                with self:
                    return DECOMPOSITIONS[op](*args, **kwargs)
            if op not in RULES and op not in DECOMPOSITIONS and internals.is_composite(op):
                with self:
                    return op.decompose(*args, **kwargs)
            self._origin = self.origin()
            named = schemas.by_name(op, args, kwargs)
            if torch.Tag.inplace_view in op.tags:
                return self._reshape_in_place(op, named)
            return self._write_through(op, named) if writes else self._call(op, named)

    def _call(self, op: Any, named: dict[str, Any]) -> Any:
        args, kwargs = schemas.as_call(op, named)
        try:
            result = op(*args, **kwargs)
        except internals.NeedsValues:
            return self._call_on_values(op, named)
        except internals.NoShapeRule:
            raise self._unsupported(
                op, "torch has no rule for its shapes (register_fake)"
            ) from None
        if op is aten.as_strided.default:
            inputs = [self._flat(self._storage(args[0])), *map(list, _Layout.of(result)[:2])]
            inputs.append(result.storage_offset())
        else:
            inputs = map_tensors(self._read, list(schemas.by_name(op, args, kwargs).values()))
        if isinstance(result, Tensor):
            self._track(result, self._add(op, inputs, TensorType.of(result)))
        elif isinstance(result, list | tuple) or result is None:
            kinds = [TensorType.of(r) if isinstance(r, Tensor) else None for r in result or ()]
            node = self._add(op, inputs, kinds)
            for i, kind in enumerate(kinds):
                if kind is not None:
                    self._track(result[i], self._add(operator.getitem, [node, i], kind))
        return result

    def _call_on_values(self, op: Any, named: dict[str, Any]) -> Any:
        """An op whose shape or Python result depends on values works only on constants."""
        node = self._add(op, map_tensors(self._read, list(named.values())), [])
        if not node.meta["varies"]:
            result = self.constant_value(node)
            self.graph.erase_node(node)
            return map_tensors(self.twin, result)
        if torch.Tag.data_dependent_output not in op.tags:
            raise self._unsupported(op, "its output shape depends on the data") from None
        raise Error(
            "Python reads a tensor's value here, in a branch or through .item(), so the compiled "
            "graph would be right for one input only.",
            self._origin.source,
            "Try torch.where or poptorch.cond for a branch, and keep numbers as tensors.",
        ) from None

    def _write_through(self, op: Any, named: dict[str, Any]) -> Any:
        twin = schemas.functional_twin(op)
        if twin is None:
            raise self._unsupported(op, "it writes to its arguments and has no decomposition")
        results = self._call(twin, schemas.for_twin(op, named))
        results = list(results) if isinstance(results, tuple | list) else [results]
        # The writer itself checks the dtypes, resizes an `out`, and returns what callers expect.
        args, kwargs = schemas.as_call(op, named)
        returned = op(*args, **kwargs)
        targets: list[Tensor] = []
        map_tensors(targets.append, [named[name] for name in schemas.written(op)])
        own, written = (
            results[: len(results) - len(targets)],
            results[len(results) - len(targets) :],
        )
        for target, value in zip(targets, written, strict=True):
            self._write(target, self._read(value))
        return returned if not own else own[0] if len(own) == 1 else tuple(own)

    def _reshape_in_place(self, op: Any, named: dict[str, Any]) -> Any:
        """`t_`, `unsqueeze_` and their like: from now on the tensor is read by its new strides."""
        args, kwargs = schemas.as_call(op, named)
        result = op(*args, **kwargs)
        self._nodes[id(args[0])] = (args[0], self._nodes[id(args[0])][1], -1)
        return result

    def _read(self, tensor: Tensor) -> fx.Node:
        storage = self._storage(tensor)
        _, node, version = self._nodes.get(id(tensor), (tensor, storage.node, -1))
        if version != storage.version:
            layout, kind = _Layout.of(tensor), TensorType.of(tensor)
            node = storage.node
            if layout != storage.layout:
                node = self._add(aten.as_strided.default, [self._flat(storage), *layout], kind)
            self._nodes[id(tensor)] = (tensor, node, storage.version)
        return node

    def _write(self, tensor: Tensor, value: fx.Node) -> None:
        storage, layout, kind = self._storage(tensor), _Layout.of(tensor), TensorType.of(tensor)
        if 0 in kind.shape:
            return
        if value.meta["type"] != kind:
            value = self._add(aten.copy.default, [value, value, False], kind)
        if layout.covers(storage.size):
            storage.node, storage.layout = value, layout
        else:
            self._set_flat(storage, self._flat(storage), value, layout)
        storage.version += 1
        self._nodes[id(tensor)] = (tensor, value, storage.version)

    def _flat(self, storage: _Storage) -> fx.Node:
        """The storage's elements in the order of memory."""
        if storage.layout != ((storage.size,), (1,), 0):
            kind = TensorType(storage.node.meta["type"].dtype, (storage.size,))
            blank = self._add(
                aten.zeros.default, [[storage.size], kind.dtype, None, None, None], kind
            )
            self._set_flat(storage, blank, storage.node, storage.layout)
        return storage.node

    def _set_flat(self, storage: _Storage, base: fx.Node, part: fx.Node, layout: _Layout) -> None:
        inputs = [base, part, *layout]
        storage.node = self._add(aten.as_strided_scatter.default, inputs, base.meta["type"])
        storage.layout = _Layout((storage.size,), (1,), 0)

    def _storage(self, tensor: Tensor) -> _Storage:
        storage = self._storages.get(internals.storage_id(tensor))
        if storage is None:
            raise Error(
                "A tensor was made in a way that tracing cannot follow.",
                self._origin.source,
                "Make it with ordinary torch functions, or before wrapping the model.",
            )
        size = tensor.untyped_storage().nbytes() // storage.node.meta["type"].dtype.itemsize
        if size > storage.size:  # It was resized.
            storage.size = size
        return storage

    def _track(self, tensor: Tensor, node: fx.Node) -> None:
        if tensor.is_complex() or tensor.layout != torch.strided or tensor.is_quantized:
            raise self._unsupported(
                node.target, "complex, sparse and quantized tensors are left out"
            )
        key = internals.storage_id(tensor)
        if key not in self._storages:
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            self._storages[key] = _Storage(node, _Layout.of(tensor), size)
        self._nodes[id(tensor)] = (tensor, node, self._storages[key].version)

    def _add(self, op: Any, inputs: Sequence[Any], kind: Any) -> fx.Node:
        node = self.graph.create_node("call_function", op, tuple(inputs), name="call")
        varies = any(source.meta["varies"] for source in node.all_input_nodes)
        node.meta.update(type=kind, origin=self._origin, varies=varies)
        if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()):
            # Taken from torch's generator, which a checkpoint rewinds to draw the same again.
            with internals.real_tensors():
                node.meta.update(draw=int(torch.randint(2**32, ())), varies=True)
        return node

    def _unsupported(self, op: Any, reason: str) -> UnsupportedOpError:
        name = str(getattr(op, "overloadpacket", op))
        return UnsupportedOpError([MissingOp(name, reason, self._origin.source)])


def _compact(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
