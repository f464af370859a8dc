"""The form of a traced torch.fx graph: how calls are written as nodes, and how they are read.

The graph is functional, and can be run unless it has loops (`ops/aten/loops.py`). Each node's
`meta` holds:

- `type`: a `TensorType`, or a list of them (and None) for several results;
- `varies`: False if only constants lead to it;
- `symbols`, if it varies with symbolic sizes alone: their numbers;
- `slot`, for a placeholder: the name of the slot that it reads;
- `value`, for a constant: its tensor;
- `origin`, for a call: the user's line and module;
- `autograd`, for a call: how many autograd nodes came before it, which shows a `no_grad` block;
- `rng_stream`, for a random op: a number that no other random op has;
- `kept`, if it feeds a missing op: it is lowered all the same, in case it is missing too.
"""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, fx

from poptorch_like import _torch
from poptorch_like.compiler.capture.tracer import schemas


def add_call(graph: fx.Graph, op: Any, inputs: Sequence[Any]) -> fx.Node:
    """Append a call of `op`. `inputs` has every argument, in the order of its schema."""
    if op is operator.getitem:
        return graph.call_function(op, tuple(inputs))
    if schemas.written(op):
        return graph.call_function(call_on_copies, (op, *inputs))
    # `create_node` would search the arguments for symbols, which takes longer than all the rest.
    node = graph.create_node("call_function", op, name=op.overloadpacket.__name__)
    _torch.set_arguments(node, *schemas.as_call(op, tuple(inputs)))
    return node


def call_of(node: fx.Node) -> tuple[Any, list[Any]]:
    """The operator and the inputs that `add_call` was given for `node`."""
    if node.target is call_on_copies:
        return node.args[0], list(node.args[1:])
    return node.target, [*node.args, *node.kwargs.values()]


def call_on_copies(op: Any, *inputs: Any) -> list[Any]:
    """Call an operator that writes to its arguments and has no functional variant.

    Returns its own results, and then the new values of the arguments, which stay as they were.
    """
    named = schemas.by_name(op, inputs, {})
    copies = {k: _cloned(named[k]) for k in schemas.written(op)}
    written = [x for copy in copies.values() for x in listed(copy)]
    results = listed(schemas.call(op, named | copies))
    return [result for result in results if not any(result is x for x in written)] + written


def _cloned(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value and [x.clone() for x in value]


def listed(results: Any) -> list[Any]:
    """An operator's results, of which there may be none, one or several."""
    return list(results) if isinstance(results, tuple | list) else [results] * (results is not None)


def ancestors(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """`nodes` and all that they are computed from."""
    found = set(nodes)
    pending = list(found)
    while pending:
        fresh = [node for node in pending.pop().all_input_nodes if node not in found]
        found.update(fresh)
        pending += fresh
    return found


def as_module(graph: fx.Graph, outputs: Any) -> fx.GraphModule:
    """Finish `graph`. The calls stay that lead to `outputs`, and those that only check or print."""
    roots = [node for node in graph.nodes if node.meta["type"] == [] or "kept" in node.meta]
    live = ancestors([*roots, graph.output(outputs)])
    for node in reversed(graph.nodes):
        if node not in live and node.op != "placeholder":
            graph.erase_node(node)
    constants = {str(n.target): n.meta["value"] for n in graph.nodes if n.op == "get_attr"}
    return _torch.LazyGraphModule(constants, graph)


def outputs_of(module: fx.GraphModule) -> Any:
    """The nodes that the module returns, in the lists, tuples and dicts that hold them."""
    return module.graph.output_node().args[0]
