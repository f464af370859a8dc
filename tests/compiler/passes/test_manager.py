"""The pass manager verifies the graph after each pass, and names the one that broke it."""

import pytest
import torch

from poptorch_like.compiler.passes.manager import PassManager, named
from poptorch_like.ops.ir import Builder, Graph
from poptorch_like.ops.ir.verify import InvalidGraphError


def chain():
    g = Builder()
    return g.finish({"y": g.apply("Exp", -g.input("x", torch.float32, (2, 3)))})


def copy(graph):
    return Builder().rebuild(graph)


def reverse(graph):
    return Graph(graph.inputs, graph.nodes[::-1], graph.outputs)


def crash(graph):
    raise KeyError("lost")


def test_the_pass_that_breaks_the_graph_is_named():
    with pytest.raises(InvalidGraphError, match=r"pass reverse broke forward: node 0, Exp.*before"):
        PassManager().run("forward", chain(), named(copy, reverse, crash))


def test_the_pass_that_raises_is_named():
    with pytest.raises(KeyError, match="in the pass crash, on the program forward"):
        PassManager().run("forward", chain(), named(copy, crash))


def test_users_do_not_pay_for_verifying(monkeypatch):
    monkeypatch.delenv("POPTORCH_VERIFY")
    assert PassManager().run("forward", chain(), named(reverse)).nodes[0].op == "Exp"
