"""A recorded graph, and the tracing of a plain function."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from poptorch_like.compiler.capture.quiet import no_fetching
from poptorch_like.compiler.capture.recorder import TRACE_SEED, Recorder, ancestors, map_tensors
from poptorch_like.ops.ir import TensorType

TRACING = threading.RLock()
"""Held while tracing, which borrows the model's attributes and some of torch's global switches."""


@dataclass(frozen=True)
class Trace:
    """The calls that lead to `outputs`, and those that only check or print, in running order."""

    nodes: list[fx.Node]
    outputs: Any
    """Nodes, in any nest of lists, tuples and dicts."""

    @classmethod
    def of(cls, graph: fx.Graph, outputs: Any) -> "Trace":
        roots = [node for node in graph.nodes if node.meta["type"] == [] or "kept" in node.meta]
        map_tensors(roots.append, outputs, fx.Node)
        live = ancestors(roots)
        return cls([node for node in graph.nodes if node in live], outputs)


@contextlib.contextmanager
def clean_slate() -> Iterator[None]:
    """Trace alike whatever the caller's modes are, and leave torch's generator as it was."""
    with (
        no_fetching(),
        TRACING,
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
    ):
        torch.default_generator.manual_seed(TRACE_SEED)
        yield


def trace_function(
    function: Callable[[dict[str, torch.Tensor]], Any], inputs: Mapping[str, TensorType]
) -> Trace:
    """Trace `function` on a dict of tensors of these types, without gradients."""
    recorder = Recorder()
    with clean_slate(), torch.no_grad():
        fakes = {name: recorder.placeholder(name, kind) for name, kind in inputs.items()}
        with recorder.fakes, recorder:
            result = function(fakes)
        if recorder.missing:
            raise recorder.refusal()
        result = tuple(result) if isinstance(result, tuple) else result
        return Trace.of(recorder.graph, map_tensors(recorder.node, result))
