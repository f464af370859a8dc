"""What Dynamo has noted on the nodes of its graph, and how some of them are refused."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from poptorch_like import _torch
from poptorch_like.ops.ir.symints import SYMBOLIC
from poptorch_like.options.errors import SourceLine


class Uncompilable(Exception):
    """Some nodes of a region must be left to torch."""

    def __init__(self, reasons: Mapping[fx.Node, str]) -> None:
        self.reasons = reasons
        """For the log. A node that computes nothing has an empty one."""


def examples_of(node: fx.Node) -> list[Any]:
    """The fake tensors and the numbers that Dynamo has found the node to return."""
    return _torch.tree_leaves(node.meta.get(_torch.EXAMPLE, ()))


def is_mode_switch(node: fx.Node) -> bool:
    """Whether it is a call that acts on torch's state alone, such as the start of `no_grad`."""
    returns = any(isinstance(x, (Tensor, int, float, *SYMBOLIC)) for x in examples_of(node))
    operands = (x for operand in node.all_input_nodes for x in examples_of(operand))
    return node.op == "call_function" and not (returns or any(map(torch.is_tensor, operands)))


def name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def line_of(node: fx.Node) -> SourceLine:
    """The innermost line of the node's stack that lies outside torch."""
    found = re.findall(r'File "(.+)", line (\d+), in (.+)', node.stack_trace or "")
    outside = [frame for frame in found if not frame[0].startswith(f"{torch.__path__[0]}/")]
    file, line, function = (outside or found or [("<graph>", 0, node.name)])[-1]
    return SourceLine(file, int(line), function)


def first_line(graph: fx.Graph) -> SourceLine:
    """Where the graph starts in the user's code."""
    calls = (node for node in graph.nodes if node.op.startswith("call") and node.stack_trace)
    return line_of(next(calls, graph.output_node()))
