"""Rewrites Dynamo's graphs: into forms that can be traced, and around the nodes left to torch."""

import itertools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils import checkpoint

from poptorch_like import _torch
from poptorch_like.compiler.capture.region.nodes import is_mode_switch

Compile = Callable[[fx.GraphModule], Callable[..., Any]]
COMPUTED = "computed"
"""True in the `meta` of a placeholder whose value Dynamo's guards have not seen."""
READS_FLOAT = "reads_float"
"""In the `meta` of an `item` call. Dynamo passes a float that may change as a tensor."""
_ENDS = ("placeholder", "output")


def checkpointed(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` under eager's checkpoint, which is shown only the arguments with gradients.

    Dynamo has made buffers arguments too, but a checkpoint's arguments must not be written. It
    needs arguments only to know the devices whose generators it must rewind.
    """
    trained = [x for x in args if isinstance(x, torch.Tensor) and x.requires_grad]
    return checkpoint.checkpoint(lambda *_: function(*args), *trained, use_reentrant=False)


def prepare(module: fx.GraphModule) -> fx.GraphModule:
    """Afterwards floats are read before all other work, and checkpoints are eager's own.

    Dynamo's operator for a checkpoint only marks its nodes for another compiler. When it is run,
    it draws other dropout masks in the backward pass.
    """
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=_torch.checkpoint_operator()):
        prepare(_value(module, node.args[0]))
        node.target, node.kwargs = checkpointed, {}
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for node in graph.find_nodes(op="call_method", target="item"):
        if not _torch.stands_for_float(node.all_input_nodes[0]):
            continue
        node.meta[READS_FLOAT] = True
        if node is first:
            first = node.next
        else:
            first.prepend(node)
    module.recompile()
    return module


def around(module: fx.GraphModule, left: Collection[fx.Node], compile: Compile) -> fx.GraphModule:
    """A module in which torch runs the nodes that are `left`, between calls of compiled ones.

    Torch also runs each switch of a mode, so that both kinds of node come under it.
    """
    outer, new = fx.Graph(), dict[fx.Node, fx.Node]()

    def is_for_torch(node: fx.Node) -> bool:
        is_part = (
            node.target is operator.getitem and node.args[0] in left and _is_tuple(node.args[0])
        )
        return node in left or is_part or is_mode_switch(node) or node.op in _ENDS

    work = (node for node in module.graph.nodes if node.op != "get_attr")
    for node in module.graph.find_nodes(op="get_attr"):
        new[node] = outer.node_copy(node)
    for by_torch, group in itertools.groupby(work, is_for_torch):
        nodes = list(group)
        if not by_torch:
            inner, inputs, outputs = _extracted(module, nodes)
            call = outer.call_function(_named(compile(inner)), tuple(new[x] for x in inputs))
            new |= {
                x: outer.call_function(operator.getitem, (call, i)) for i, x in enumerate(outputs)
            }
            continue
        for node in nodes:
            new[node] = copy = outer.node_copy(node, new.__getitem__)
            if node.target is checkpointed:
                body = compile(_value(module, node.all_input_nodes[0]))
                copy.target, copy.args = _named(checkpointed, body), copy.args[1:]
    return fx.GraphModule(module, outer)


def _is_tuple(node: Any) -> bool:
    return isinstance(node.meta.get(_torch.EXAMPLE), tuple | list)


def _named(function: Callable[..., Any], *first: Any) -> Callable[..., Any]:
    """A graph calls only plain functions."""

    def region(*args: Any) -> Any:
        return function(*first, *args)

    return region


def _extracted(
    module: fx.GraphModule, nodes: Sequence[fx.Node]
) -> tuple[fx.GraphModule, list[fx.Node], list[fx.Node]]:
    """These nodes as a module, with the nodes that it takes and those that it returns."""
    graph, inside, new = fx.Graph(), set(nodes), dict[fx.Node, fx.Node]()
    used = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside)
    bodies = [x for x in used if x.op == "get_attr" and not torch.is_tensor(_value(module, x))]
    inputs = [x for x in used if x not in bodies]
    for node in inputs:
        new[node] = graph.placeholder(node.name)
        new[node].meta = {_torch.EXAMPLE: node.meta.get(_torch.EXAMPLE)}
        new[node].meta[COMPUTED] = node.op != "placeholder" or node.meta.get(COMPUTED)
    for node in (*bodies, *nodes):
        new[node] = graph.node_copy(node, new.__getitem__)
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    graph.output(tuple(new[node] for node in outputs))
    return fx.GraphModule(module, graph), inputs, outputs


def _value(module: fx.GraphModule, node: fx.Node) -> Any:
    return operator.attrgetter(str(node.target))(module)
