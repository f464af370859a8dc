"""Names the tensors of the forward pass, and finds those that anchors ask for."""

import functools
import operator
from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import Tensor, fx

from poptorch_like.compiler import names
from poptorch_like.compiler.capture.tracer.graph import call_of
from poptorch_like.compiler.capture.tracer.recorder import Recorder
from poptorch_like.ops.aten import loops
from poptorch_like.ops.ir import TensorType
from poptorch_like.ops.registry import aten

_UNNAMED = (aten.detach.default, aten.alias.default, aten.t.default, aten.empty.memory_format)


def named(graph: fx.Graph) -> dict[str, fx.Node]:
    """`<scope>/<Op>:<result>`, and then `/1`, `/2` for repeats. A loop's step has no names."""
    found: dict[str, fx.Node] = {}
    repeats: Counter[str] = Counter()
    depth = 0
    for node in graph.nodes:
        depth += (node.target is loops.OPEN_LOOP) - (node.target is loops.CLOSE_LOOP)
        is_in_step = depth > (node.target in loops.RESULTS)
        is_tensor = node.op == "call_function" and isinstance(node.meta["type"], TensorType)
        if not is_tensor or is_in_step or node.target in _UNNAMED:
            continue
        call, index = node.args if node.target is operator.getitem else (node, 0)
        name = f"{call.meta['origin'].prefix}{_title(call_of(call)[0])}:{index}"
        found[f"{name}/{repeats[name]}" if repeats[name] else name] = node
        repeats[name] += 1
    return found


@functools.cache
def _title(op: Any) -> str:
    words = op.__name__.partition(".")[0].split("_")
    return "".join(word.capitalize() for word in words if word != "native")


def anchor(
    recorder: Recorder,
    activations: dict[str, fx.Node],
    wanted: Iterable[str],
    outputs: dict[str, fx.Node],
) -> None:
    """Put the wanted activations in `outputs`. Their gradients follow when backward runs."""
    for name in (spelling for long_name in wanted for spelling in names.spellings(long_name)):
        node = activations.get(name.removeprefix(names.GRADIENT))
        if node is not None and name in activations:
            outputs[names.activation(name)] = node
        elif node is not None and (tensor := _holder(recorder, node)) is not None:
            tensor.register_hook(
                functools.partial(_keep, recorder, outputs, names.activation(name))
            )


def _holder(recorder: Recorder, node: fx.Node) -> Tensor | None:
    """The tensor that has a gradient and still holds this value."""
    alike = (x for x in list(recorder.tensors) if TensorType.of(x) == node.meta["type"])
    return next((x for x in alike if x.requires_grad and recorder.node(x) is node), None)


def _keep(recorder: Recorder, outputs: dict[str, fx.Node], slot: str, grad: Tensor) -> None:
    outputs[slot] = recorder.node(grad)
