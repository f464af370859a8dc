"""Finds what must be left to torch, where that shows without a trace, and the reason to log."""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from poptorch_like import _torch
from poptorch_like.compiler.capture.region.interface import DTYPES
from poptorch_like.compiler.capture.region.nodes import examples_of, line_of
from poptorch_like.dynamo.rewriting import READS_FLOAT

_SPARSE_GRADIENTS = (functional.embedding, functional.embedding_bag, torch.embedding, torch.gather)
_UNUSUAL_TENSOR = "it takes a complex, sparse or unusual tensor"


def of_whole(args: Sequence[Any]) -> str | None:
    """Why no part of a region can be compiled for these arguments."""
    if subclass := next((type(x) for x in args if _is_subclass(x)), None):
        return f"it is given a {subclass.__name__}, which is a subclass of Tensor"
    return None


def _is_subclass(value: Any) -> bool:
    """Whether it is a tensor with behaviour of its own, which Dynamo has not put into the graph."""
    if not isinstance(value, Tensor) or (cls := type(value)) is Tensor:
        return False
    is_asked = _torch.has_torch_function(cls) and _torch.subclass_functions_enabled()
    return is_asked or _torch.has_own_dispatch(cls)


def of_nodes(graph: fx.Graph, args: Sequence[Any], changed: Container[int]) -> dict[fx.Node, str]:
    """`changed` has the positions of the floats that differ between calls."""
    reasons, device = dict[fx.Node, str](), device_of(graph)
    for i, (node, value) in enumerate(zip(graph.find_nodes(op="placeholder"), args, strict=True)):
        if i in changed:
            reasons |= dict.fromkeys(node.users, "it takes a float that changes between calls")
        elif isinstance(value, Tensor) and not (_can_cross(value) and _torch.is_plain(value)):
            reasons |= dict.fromkeys(node.users, _UNUSUAL_TENSOR)
        elif not (value is None or isinstance(value, Tensor | int | float)):
            reasons |= dict.fromkeys(node.users, f"it takes a {type(value).__name__}")
    for node in graph.nodes:
        if node.op == "get_attr" and _tensors_of(node):
            reasons[node] = ""  # It is then an argument of the parts.
        elif not node.op.startswith("call"):
            continue
        elif READS_FLOAT in node.meta:
            reasons[node] = ""
        elif node.op == "call_module":
            reasons[node] = "Dynamo has not traced into that module"
        elif _has_sparse_gradient(node):
            reasons[node] = "its gradient is sparse"
        elif others := {x.device for x in _tensors_at(node)} - {device}:
            reasons[node] = f"it uses a tensor on {others.pop()}, and the graph runs on {device}"
    return reasons


def device_of(graph: fx.Graph) -> torch.device:
    """The first GPU that the graph uses, or else the CPU."""
    devices = (x.device for node in graph.nodes for x in _tensors_of(node))
    return next((device for device in devices if device.type == "cuda"), torch.device("cpu"))


def with_followers(graph: fx.Graph, reasons: Mapping[fx.Node, str]) -> dict[fx.Node, str]:
    """Adds the nodes that would be refused next, which spares a trace for each.

    Those are the same call in other layers, and the readers of what no program can take.
    """
    found, calls = dict(reasons), {(x.target, line_of(x)): why for x, why in reasons.items() if why}
    targets = {target for target, _ in calls}
    for node in graph.nodes:
        if node.target in targets and (why := calls.get((node.target, line_of(node)))):
            found.setdefault(node, why)
        if node in found and not all(map(_can_cross, _tensors_of(node))):
            found = dict.fromkeys(node.users, _UNUSUAL_TENSOR) | found
    return {node: why for node, why in found.items() if node.op != "output"}


def _can_cross(tensor: Tensor) -> bool:
    return tensor.dtype in DTYPES and tensor.layout == torch.strided and not tensor.is_nested


def _tensors_of(node: fx.Node) -> list[Tensor]:
    return list(filter(torch.is_tensor, examples_of(node)))


def _tensors_at(node: fx.Node) -> Iterator[Tensor]:
    return (x for each in (node, *node.all_input_nodes) for x in _tensors_of(each))


def _has_sparse_gradient(node: fx.Node) -> bool:
    if node.target not in _SPARSE_GRADIENTS:
        return False
    named = fx.operator_schemas.normalize_function(
        node.target, node.args, node.kwargs, normalize_to_only_use_kwargs=True
    )
    given = named.kwargs if named else node.kwargs
    is_sparse = given.get("sparse") or given.get("sparse_grad")
    return bool(is_sparse) and any(x.requires_grad for x in _tensors_of(node))
