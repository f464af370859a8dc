"""Compares traced graphs, and turns the numbers and constants in which they differ into inputs.

That is always right: the values still come from a trace. It only spares a compilation.
"""

import dataclasses
import functools
import hashlib
import itertools
import operator
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from poptorch_like import _torch
from poptorch_like.compiler import names
from poptorch_like.compiler.capture.model import Capture
from poptorch_like.compiler.capture.tracer.graph import as_module, call_of
from poptorch_like.compiler.capture.tracer.recorder import Recorder, map_tensors
from poptorch_like.ops.ir import TensorType
from poptorch_like.ops.registry import aten, compute_type

_ARITHMETIC = {aten.add, aten.sub, aten.rsub, aten.mul, aten.div}
_ON_FLOATS = {aten.pow, aten.lerp, aten.clamp, aten.clamp_min, aten.clamp_max, aten.hardtanh}
_ON_FLOATS |= {aten.masked_fill, aten.fill, aten.full_like, aten.new_full}
_COMPARISONS = {aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge}
_UNINITIALIZED = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}


class _Leaf(NamedTuple):
    """A number or a constant tensor that could be an input instead."""

    value: float | fx.Node
    tensor_type: TensorType


class Outline:
    """A graph with its leaves set apart. Graphs of equal `structure` differ in those alone."""

    def __init__(self, captured: Capture) -> None:
        graph = captured.module.graph
        constants = _constant_nodes(graph)
        # The constants are copied, so that the rest of the graph can be freed.
        copies: dict[fx.Node, fx.Node] = {}
        self._constants = fx.Graph()
        for node in constants:
            copies[node] = self._constants.node_copy(node, copies.__getitem__)
        self._leaves: list[_Leaf] = []
        labels: dict[fx.Node, _Label] = {}

        def label(leaf: _Leaf) -> TensorType:
            is_node = isinstance(leaf.value, fx.Node)
            self._leaves.append(leaf._replace(value=copies[leaf.value]) if is_node else leaf)  # type: ignore[index]
            return leaf.tensor_type

        lines: list[Any] = [
            (captured.inputs, captured.results, captured.stored, captured.prints, captured.missing),
            [(name, host.step, host.results) for name, host in captured.host_functions.items()],
            captured.variables and captured.variables.definitions(),
        ]
        for node in graph.nodes:
            if node in constants:
                continue
            if node.op == "placeholder":
                labels[node] = _Label(f"{node.meta['slot']}: {node.meta['type']}")
                continue
            labels[node] = _Label(f"%{len(lines)}")
            arguments = _with_leaves(node, constants, label)
            origin = node.meta.get("origin")
            facts = origin and origin._replace(source=None), node.meta.get("rng_stream")
            arguments = map_tensors(labels.__getitem__, arguments, fx.Node)
            lines.append((str(node.target), arguments, node.meta.get("type"), facts))
        self.structure = hashlib.sha256(repr(lines).encode()).hexdigest()

    @functools.cached_property
    def _values(self) -> list[Any]:
        """Computed only once there is another graph to compare with."""
        evaluate = Recorder().constant_value
        return [evaluate(x) if isinstance(x, fx.Node) else x for x, _ in self._leaves]

    @functools.cached_property
    def _keys(self) -> list[str]:
        return [_digest(x) if isinstance(x, Tensor) else repr(x) for x in self._values]

    @property
    def digest(self) -> str:
        """Of the structure and the leaves. It is equal across processes."""
        return hashlib.sha256(repr((self.structure, self._keys)).encode()).hexdigest()

    def differences(self, other: "Outline") -> set[int]:
        """The indices of the leaves that differ in a graph of the same structure."""
        if other is self:
            return set()
        return {i for i, differs in enumerate(map(operator.ne, self._keys, other._keys)) if differs}

    def inputs(self, lifted: Collection[int]) -> list[Tensor]:
        """The values that these leaves have here, in the order of the inputs that they become."""
        with _torch.real_tensors():
            return [
                torch.as_tensor(
                    self._values[i], dtype=self._leaves[i].tensor_type.dtype, device="cpu"
                )
                for i in sorted(lifted)
            ]


class _Label(str):
    """Stands for a node in the text of a graph."""

    __slots__ = ()


def lift(captured: Capture, lifted: Collection[int]) -> Capture:
    """Make these leaves inputs, after the others, in a copy of the graph."""
    graph, inputs = fx.Graph(), list(captured.inputs)
    module = as_module(graph, graph.graph_copy(captured.module.graph, {}))
    constants, first = _constant_nodes(graph), next(iter(graph.nodes))
    indices = itertools.count()

    def replaced(user: fx.Node, leaf: _Leaf) -> Any:
        if next(indices) not in lifted:
            return leaf.value
        slot = names.input_(len(inputs))
        with graph.inserting_before(first):
            node = graph.create_node("placeholder", "", name=slot)
        node.target = node.name
        # A constant result is returned once, however many micro-batches there are.
        node.meta.update(slot=slot, type=leaf.tensor_type, varies=user.op != "output")
        inputs.append(leaf.tensor_type)
        return node

    for node in [n for n in graph.nodes if n not in constants and n.op != "placeholder"]:
        arguments = _with_leaves(node, constants, functools.partial(replaced, node))
        count = len(node.args)
        node.args = tuple(arguments[:count])
        node.kwargs = dict(zip(node.kwargs, arguments[count:], strict=True))
    return dataclasses.replace(captured, module=module, inputs=inputs)


def _digest(tensor: Tensor) -> str:
    flat = tensor.as_strided((tensor.numel(),), (1,))  # `constant_value` gives contiguous tensors.
    return hashlib.sha256(flat.view(torch.uint8).numpy().data).hexdigest()


def _constant_nodes(graph: fx.Graph) -> dict[fx.Node, None]:
    """In order, the nodes whose value follows from constants alone."""
    found: dict[fx.Node, None] = {}
    for node in graph.nodes:
        if node.op in ("placeholder", "output") or node.meta["varies"] or node.meta["type"] == []:
            continue
        op = call_of(node)[0]
        is_plain = node.op == "get_attr" or op is operator.getitem or op.namespace == "aten"
        is_defined = getattr(op, "overloadpacket", None) not in _UNINITIALIZED
        if is_plain and is_defined and all(source in found for source in node.all_input_nodes):
            found[node] = None
    return found


def _with_leaves(node: fx.Node, constants: Collection[fx.Node], replace: Any) -> list[Any]:
    """The arguments and then the keywords of `node`, with `replace(leaf)` for each leaf."""

    def tensor(source: fx.Node) -> Any:
        return replace(_Leaf(source, source.meta["type"])) if source in constants else source

    def arguments() -> Iterator[Any]:
        values: list[Any] = [*node.args, *node.kwargs.values()]
        for value in values:
            is_number = type(value) in (int, float)
            if is_number and (dtype := _number_type(node, value)):
                yield replace(_Leaf(value, TensorType(dtype, ())))
            else:
                yield map_tensors(tensor, value, fx.Node)

    return list(arguments())


def _number_type(node: fx.Node, number: float) -> torch.dtype | None:
    """The dtype that a number among the arguments has as an input, if its rule takes a tensor."""
    packet = getattr(node.target, "overloadpacket", None)
    if packet in _COMPARISONS:
        dtype = node.all_input_nodes[0].meta["type"].dtype
    elif packet in _ARITHMETIC or packet in _ON_FLOATS or node.target is aten.bernoulli.p:
        dtype = node.meta["type"].dtype
    else:
        return None
    if dtype.is_floating_point:
        return compute_type(dtype)
    is_exact = dtype == torch.int64 and type(number) is int and abs(number) < 2**63
    return dtype if is_exact and (packet in _ARITHMETIC or packet in _COMPARISONS) else None
