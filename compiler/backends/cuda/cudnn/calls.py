"""Nodes that call cuDNN, and the planner that says whether it can run them."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from poptorch_like.compiler.codegen.strides import InMemory
from poptorch_like.compiler.executable import LibraryCall, StridedView
from poptorch_like.ops.ir import Builder, Node, TensorType, Value
from poptorch_like.ops.ir.size import hint, map_sizes

DOMAIN = "cudnn::"


class Planner(Protocol):
    """cuDNN on the GPU that a program is compiled for."""

    def identity(self) -> Hashable:
        """For the cache key: all that the answers below depend on."""

    def supports(self, call: LibraryCall) -> bool:
        """Whether some engine takes the call. This is quick, since it builds no plan."""

    def workspace_bytes(self, call: LibraryCall) -> int | None:
        """What the call's plan needs, or None if no plan can be built."""


class OfflinePlanner:
    """For a target without a GPU, whose programs never run: it accepts every call."""

    def identity(self) -> Hashable:
        return "offline"

    def supports(self, call: LibraryCall) -> bool:
        return True

    def workspace_bytes(self, call: LibraryCall) -> int | None:
        return 0


class Switches(NamedTuple):
    """torch's global settings that concern cuDNN."""

    enabled: bool
    tf32: bool
    benchmark: bool
    deterministic: bool

    @classmethod
    def current(cls) -> "Switches":
        cudnn: Any = torch.backends.cudnn
        deterministic = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
        return cls(
            cudnn.enabled, cudnn.conv.fp32_precision == "tf32", cudnn.benchmark, deterministic
        )


class Call:
    """A call of cuDNN that is not yet in a graph."""

    def __init__(
        self,
        op: str,
        reads: Mapping[str, InMemory],
        results: Sequence[TensorType],
        writes: Mapping[str, StridedView],
        **attrs: Any,
    ) -> None:
        """The `buffer` of each of `writes` counts through `results`."""
        self._inputs = inputs = list(dict.fromkeys(each.base for each in reads.values()))
        views = {name: StridedView(inputs.index(x.base), *x[1:]) for name, x in reads.items()}
        views |= {name: x._replace(buffer=len(inputs) + x.buffer) for name, x in writes.items()}
        types = tuple(map(TensorType.of, inputs))
        self._general = LibraryCall(DOMAIN + op, types, (*results, _workspace(0)), attrs, views)
        self.record: LibraryCall = map_sizes(hint, self._general)
        """At the sizes that are being compiled. Other sizes get their plans when they first run."""

    def add(self, g: Builder, planner: Planner) -> Sequence[Value] | None:
        """The results of a new node for this call, or None if cuDNN has no plan for it."""
        op, _, outputs, attrs, views = self._general
        if (size := planner.workspace_bytes(self.record)) is None:
            return None
        types = [*outputs[:-1], _workspace(size)]
        return g.emit(op, self._inputs, types, **attrs, views=tuple(views.items()))[:-1]


def library_call(node: Node) -> LibraryCall:
    """What the runtime gets for a node that `Call.add` made."""
    inputs, outputs = (tuple(map(TensorType.of, each)) for each in (node.inputs, node.outputs))
    attrs = dict(node.attrs)
    views = dict(attrs.pop("views"))
    return LibraryCall(node.op, inputs, outputs, attrs, views)


def _workspace(size: int) -> TensorType:
    """It is never empty, since an empty tensor has no address."""
    return TensorType(torch.uint8, (max(size, 1),))
