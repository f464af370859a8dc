"""Hashes a trace for the cache. Where that is sound, the backward pass need not be traced."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.autograd.graph import GradientEdge

from poptorch_like import _torch
from poptorch_like.compiler.capture.tracer.recorder import Recorder
from poptorch_like.compiler.digest import Describer
from poptorch_like.options.errors import SourceLine


class Fingerprint(NamedTuple):
    digest: str
    sources: list[SourceLine]
    """The user's lines in order of first use. Traces of one digest have equally many."""


def _has_hooks(weights: Iterable[Tensor]) -> bool:
    with _torch.real_tensors():
        return any(any(_torch.gradient_hooks(weight)) for weight in weights)


def backward_outline(
    recorder: Recorder, loss: GradientEdge, weights: Iterable[Tensor]
) -> list[Any] | None:
    """The autograd graph, if torch's own formulas are all that its backward pass would run."""
    if _has_hooks(weights):
        return None
    nodes: list[Any] = [loss.node]
    numbers: dict[Any, int | None] = {None: None, loss.node: 0}
    outline: list[Any] = [loss.output_nr]
    for node in nodes:
        if _may_run_python(node):
            return None
        for source, _ in node.next_functions:
            if source not in numbers:
                numbers[source] = len(nodes)
                nodes.append(source)
        leaf = getattr(node, "variable", None)
        edges = tuple((numbers[source], at) for source, at in node.next_functions)
        outline.append((node.name(), edges, None if leaf is None else recorder.node(leaf)))
    return outline


def _may_run_python(node: Any) -> bool:
    # CopySlices hides the node that it wraps.
    hidden = any(word in node.name() for word in ("CopySlices", "Cpp"))
    if hidden or isinstance(node, torch.autograd.function.BackwardCFunction):
        return True
    for name in _torch.saved_tensor_names(node.__class__):
        saved = getattr(node, name)
        if any(item and item.unpack_hook for item in (saved if type(saved) is tuple else [saved])):
            return True
    return False


def fingerprint(graph: fx.Graph, facts: Any) -> Fingerprint:
    """Of the graph with its constants, and of `facts`, which may hold its nodes."""
    labels = {id(node): f"%{i}" for i, node in enumerate(graph.nodes)}
    sources: dict[SourceLine, int] = {}

    def lines() -> Iterator[Any]:
        for node in graph.nodes:
            meta = dict(node.meta)
            if (origin := meta.get("origin")) and origin.source:
                number = sources.setdefault(origin.source, len(sources))
                meta["origin"] = origin._replace(source=number)
            yield str(node.target), node.args, node.kwargs, *meta.items()
        yield facts

    total = hashlib.sha256()
    for line in lines():
        total.update(Describer(labels)(line).encode())
    return Fingerprint(total.hexdigest(), list(sources))
