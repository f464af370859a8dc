"""The fake tensors that enter and leave a region's trace: their aliases, writes and gradients."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.autograd.graph import GradientEdge, get_gradient_edge

from poptorch_like import _torch
from poptorch_like.compiler import names
from poptorch_like.compiler.capture.region.interface import (
    DTYPES,
    Held,
    Interface,
    TensorSpec,
    View,
    Write,
)
from poptorch_like.compiler.capture.tracer.functionalize import Layout
from poptorch_like.compiler.capture.tracer.recorder import Recorder
from poptorch_like.ops.ir import TensorType
from poptorch_like.ops.ir.symints import from_torch, shape_to_torch, to_torch


class Uncrossable(Exception):
    """A result cannot come out of a program."""

    def __init__(self, index: int, reason: str) -> None:
        self.index, self.reason = index, reason


class _Enter(torch.autograd.Function):
    """Gives an argument a history, since autograd forbids writes to a leaf. Keeps its gradient."""

    @staticmethod
    def forward(context: Any, fake: Tensor, leaf: Tensor) -> Tensor:
        context.mark_dirty(fake)
        context.set_materialize_grads(False)
        context.gradient = None
        return fake

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[None, None]:
        context.gradient = gradient
        return None, None


class _Argument(NamedTuple):
    """A tensor argument as it was when it entered."""

    position: int
    fake: Tensor
    spec: TensorSpec
    history: Any
    version: int
    storage: int


class Boundary:
    """Its methods are called in the order in which they stand, under the modes of the trace."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._arguments: dict[int, _Argument] = {}
        """By the id of the fake tensor."""
        self._specs: dict[str, TensorSpec] = {}
        self._nodes: dict[str, fx.Node] = {}
        """What the programs must compute, by slot."""
        self._outputs: list[Tensor] = []
        self._writes: list[Write] = []
        self._flags: dict[frozenset[int], int] = {}
        self._gradients: dict[int, frozenset[int]] = {}

    def enter(self, arguments: Sequence[TensorSpec | Any]) -> list[Any]:
        """The arguments of the trace."""
        with _torch.no_function_modes():
            leaf = torch.zeros((), requires_grad=True)
            return [
                self._entered(i, each, leaf) if isinstance(each, TensorSpec) else to_torch(each)
                for i, each in enumerate(arguments)
            ]

    def _entered(self, index: int, spec: TensorSpec, leaf: Tensor) -> Tensor:
        fake = self._placeholder(names.input_(index), spec)
        if spec.requires_grad:
            _Enter.apply(fake, leaf)
        state = fake.grad_fn, _torch.version_of(fake), _torch.storage_id(fake)
        self._arguments[id(fake)] = _Argument(index, fake, spec, *state)
        return fake

    def _placeholder(self, slot: str, spec: TensorSpec) -> Tensor:
        self._specs[slot] = spec
        with _torch.real_tensors():
            tensor_type, strides = TensorType(*spec[:2]), shape_to_torch(spec.strides)
            return self._recorder.placeholder(slot, tensor_type, strides=strides)

    def is_altered(self, value: Any) -> bool:
        """Whether it is an argument of which more than the values has changed, as after `t_()`."""
        if (argument := self._arguments.get(id(value))) is None:
            return False
        with _torch.no_function_modes():
            entered = Layout(argument.spec.shape, argument.spec.strides, 0), argument.storage
            if (Layout.of(value), _torch.storage_id(value)) != entered:
                return True
            return bool(value.is_leaf and (value.requires_grad or argument.history))

    def leave(self, results: Sequence[Any]) -> None:
        """Take what the region has returned, and what it has written to its arguments."""
        with _torch.no_function_modes():
            sharing: dict[int, dict[int, Tensor]] = defaultdict(dict)
            for x in filter(torch.is_tensor, results):
                sharing[_torch.storage_id(x)][id(x)] = x
            bases = {
                x.storage: (Held(x.position, is_argument=True), x.fake)
                for x in self._arguments.values()
            }
            self._results = []
            for i, x in enumerate(results):
                if not isinstance(x, Tensor):
                    self._results.append(_number(i, x))
                    continue
                if (storage := _torch.storage_id(x)) not in bases:
                    base = _base_of(list(sharing[storage].values()))
                    if base is None or base.dtype not in DTYPES:
                        raise Uncrossable(i, "a program cannot return such a tensor")
                    bases[storage] = Held(self._add_output(base)), base
                self._results.append(_as_view(i, x, *bases[storage]))
            self._versions = self._memory_versions()
            for argument in self._arguments.values():
                if self._versions[argument.position]:
                    self._add_write(argument)

    def _add_output(self, tensor: Tensor) -> int:
        slot = names.output(len(self._outputs))
        self._specs[slot], self._nodes[slot] = _spec(tensor).dense(), self._recorder.node(tensor)
        self._outputs.append(tensor)
        return len(self._outputs) - 1

    def _add_write(self, argument: _Argument) -> None:
        index, fake, output = argument.position, argument.fake, None
        is_differentiable = fake.grad_fn is not argument.history
        if is_differentiable or argument.spec.dense_order() is None:
            output = self._add_output(fake if is_differentiable else fake.detach())
        else:
            slot = names.written_input(index)
            self._specs[slot], self._nodes[slot] = argument.spec, self._recorder.node(fake)
        counts = _torch.version_of(fake) != argument.version
        self._writes.append(Write(index, output, is_differentiable, counts))

    def _memory_versions(self) -> dict[int, int]:
        return {x.position: self._recorder.memory.version(x.fake) for x in self._arguments.values()}

    def trace_backward(self) -> None:
        """Trace one backward pass, which serves whichever of the outputs get a gradient."""
        with _torch.no_function_modes():
            edges = {
                i: get_gradient_edge(x) for i, x in enumerate(self._outputs) if x.requires_grad
            }
            seeds = [
                self._placeholder(names.output_gradient(i), self._specs[names.output(i)])
                for i in edges
            ]
            sources = _outputs_behind(edges)
            self._gate(sources)
        if edges:
            _torch.run_backward(list(edges.values()), seeds)
        for index, _, spec, history, *_ in self._arguments.values():
            if history and history.gradient is not None:
                slot = names.gradient(names.input_(index))
                self._specs[slot] = spec.dense()
                self._nodes[slot] = self._recorder.node(history.gradient)
                self._gradients[index] = sources[history]

    def _gate(self, sources: dict[Any, frozenset[int]]) -> None:
        """An output without a gradient gets zeros, from which an infinite derivative makes NaN.

        Eager never runs that part of the backward pass. So what it yields is dropped wherever it
        meets the gradients of other outputs.
        """
        joins = {}
        for node, own in sources.items():
            meets = [sources.get(after, own) != own for after, _ in node.next_functions]
            if any(meets):
                joins[node] = self._flags.setdefault(own, len(self._flags)), meets
        if joins:
            spec = TensorSpec(torch.bool, (len(self._flags),), (1,))
            flags = self._placeholder(names.HAS_GRADIENTS, spec)
            for node, (number, meets) in joins.items():
                node.register_hook(functools.partial(_gated, flags, number, meets))

    def written_in_backward(self) -> list[fx.Node]:
        """The new values of the arguments that the backward pass has written to."""
        now = self._memory_versions()
        changed = (
            x for x in self._arguments.values() if now[x.position] != self._versions[x.position]
        )
        return [self._recorder.node(x.fake) for x in changed]

    def finish(self) -> tuple[Interface, dict[str, fx.Node]]:
        """The interface, and the nodes that the programs must compute by slot."""
        parts = len(self._outputs), self._results, self._writes, self._gradients, [*self._flags]
        return Interface(self._specs, *parts), self._nodes


def _spec(tensor: Tensor) -> TensorSpec:
    return TensorSpec(tensor.dtype, *Layout.of(tensor)[:2], tensor.requires_grad)


def _number(index: int, value: Any) -> Any:
    if not (value is None or isinstance(value, int | float | torch.SymInt)):
        raise Uncrossable(index, "")
    return from_torch(value)


def _base_of(tensors: list[Tensor]) -> Tensor | None:
    """A dense tensor of which all these are views, both in memory and for autograd."""
    first = tensors[0]
    if any(x.is_leaf and x.requires_grad for x in tensors) or any(map(_torch.is_wrapper, tensors)):
        return None
    if len(tensors) == 1 and _spec(first).dense_order() is not None:
        return first
    size = first.untyped_storage().nbytes() // first.itemsize
    bases = {id(base): base for x in tensors if x.requires_grad for base in [_torch.base_of(x)]}
    base, *others = bases.values() or [first.detach().as_strided([size], [1], 0)]
    is_whole = base.numel() == size and _spec(base).dense_order() is not None
    return base if is_whole and not others else None


def _as_view(index: int, tensor: Tensor, held: Held, base: Tensor) -> Held | View:
    if tensor is base:
        return held
    has_own_history = tensor.requires_grad and _torch.base_of(tensor) is not base
    is_expanded = tensor.requires_grad and Layout.of(base).may_overlap()
    if has_own_history or is_expanded or tensor.dtype != base.dtype or tensor.is_neg():
        raise Uncrossable(index, "")
    return View(held, Layout.of(tensor), is_detached=not tensor.requires_grad)


def _outputs_behind(edges: dict[int, GradientEdge]) -> dict[Any, frozenset[int]]:
    """For each autograd node, the outputs whose gradients reach it."""
    found: dict[Any, set[int]] = defaultdict(set)
    for output, edge in edges.items():
        pending: list[Any] = [edge.node]
        while pending:
            if (node := pending.pop()) is not None and output not in found[node]:
                found[node].add(output)
                if not hasattr(node, "gradient"):  # Beyond an argument lies only its leaf.
                    pending += [after for after, _ in node.next_functions]
    return {node: frozenset(outputs) for node, outputs in found.items()}


def _gated(
    flags: Tensor, number: int, meets: list[bool], gradients: Sequence[Tensor | None], _: Any
) -> tuple[Tensor | None, ...]:
    pairs = zip(gradients, meets, strict=True)
    return tuple(x.where(flags[number], 0) if gate and x is not None else x for x, gate in pairs)
