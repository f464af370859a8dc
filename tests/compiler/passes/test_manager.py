"""The pass manager verifies the graph after each pass, and names the one that broke it."""

import pytest
import torch

from poptorch_like.compiler.passes.in_place import own_outputs
from poptorch_like.compiler.passes.manager import PassManager, named, rewritten
from poptorch_like.ops.ir import Builder, Graph
from poptorch_like.ops.ir.verify import InvalidGraphError
from tests.compiler.graphs import graph_of, ops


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


def test_a_graph_stays_whole_although_a_later_one_shares_its_nodes():
    graph = graph_of(lambda g, x: {"a": -x, "b": -x}, x=(3,))
    manager, before = PassManager(), str(graph)
    passes = {"owning": own_outputs, "copying": lambda each: Builder().rebuild(each)}
    with manager.freeing_graphs():
        assert ops(manager.run("program", graph, passes)) == {"Neg": 1, "Identity": 1}
    assert str(graph) == before


def test_what_reads_a_rewritten_value_is_simplified_again():
    def rule(g, node, inputs):
        return g.scalar(1, torch.float32)

    graph = graph_of(lambda g, x, y: -(x * g.apply("Exp", y)), x=(3,), y=())
    assert ops(rewritten(graph, {"Exp"}, rule)) == {"Neg": 1}
