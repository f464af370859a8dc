"""What the backward pass computes again, and what it keeps."""

from functools import partial

import pytest
import torch
from torch import nn

from poptorch_like.compiler.passes import recomputation
from poptorch_like.ops.ir.opset import source_of
from tests.compiler.graphs import applied, graph_of, ops
from tests.oracle import Loss, assert_trains_as_eager

RECOMPUTE = partial(recomputation.recompute_activations, costly={"Exp", "Tanh"})


@pytest.fixture
def all_are_large(monkeypatch):
    monkeypatch.setattr(recomputation, "_LARGE", 32)


def kept(graph):
    """The operators of the forward results that the backward pass reads."""
    read = {source_of(x) for node in graph.nodes if node.origin.backward for x in node.inputs}
    return sorted(
        x.node.op for x in read if x.node and x.node.inputs and not x.node.origin.backward
    )


def step(saved):
    """A graph whose backward pass reads each of `saved(g, a, b)`, where both are matmuls."""

    def build(g, x, v, w, grad):
        values = saved(g, g.matmul(x, v), g.matmul(x, w))
        forward = g.sum(values[-1], [1])
        g.origin = g.origin._replace(backward=True)
        return {"forward": forward} | {f"backward{i}": y * grad for i, y in enumerate(values)}

    return graph_of(build, x=(8, 2), v=(2, 8), w=(2, 8), grad=(8, 8))


KEPT = {
    "activation": (lambda g, a, b: [a, t := g.apply("Tanh", a), t * a], ["MatMul"]),
    "shared source": (lambda g, a, b: [a * 0.5, g.apply("Tanh", a)], ["MatMul"]),
    "gate": (lambda g, a, b: [a, b, g.apply("Tanh", a) * b], ["MatMul", "MatMul"]),
    "residual sum": (lambda g, a, b: [a, b, a + b], ["Add", "MatMul", "MatMul"]),
    "operand not needed": (lambda g, a, b: [g.apply("Tanh", a)], ["Tanh"]),
}


@pytest.mark.parametrize(("saved", "expected"), KEPT.values(), ids=list(KEPT))
def test_only_what_cannot_be_computed_from_the_rest_is_kept(all_are_large, saved, expected):
    assert kept(applied(RECOMPUTE, step(saved))) == expected


def test_a_sum_that_is_rounded_to_half_is_kept_in_half(all_are_large):
    def saved(g, a, b):
        rounded = g.cast(g.cast(a + 1, torch.bfloat16), torch.float32)
        return [rounded, g.apply("Tanh", rounded)]

    graph = applied(RECOMPUTE, step(saved))
    read = {x for node in graph.nodes if node.origin.backward for x in node.inputs}
    assert [x.dtype for x in read if x.node and x.node.inputs and not x.node.origin.backward] == [
        torch.bfloat16
    ]


def test_small_activations_are_kept():
    graph = step(KEPT["activation"][0])
    assert RECOMPUTE(graph) is graph


def test_long_scores_are_computed_again():
    def build(g, q, k, grad):
        weights = g.op("Softmax", [g.matmul(q, k)], (2, 8, 8), axis=2)
        forward = g.sum(weights, [1])
        g.origin = g.origin._replace(backward=True)
        return {"forward": forward, "backward": weights * grad}

    found = ops(applied(RECOMPUTE, graph_of(build, q=(2, 8, 2), k=(2, 2, 8), grad=(2, 8, 8))))
    assert (found["MatMul"], found["Softmax"]) == (2, 2)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.both, self.down = nn.RMSNorm(8), nn.Linear(8, 32), nn.Linear(16, 8)

    def forward(self, x):
        gate, up = self.both(self.norm(x)).chunk(2, -1)
        return x + self.down(nn.functional.silu(gate) * up)


def convolutions():
    normed = nn.Conv2d(8, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU()
    return nn.Sequential(*normed, nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.GELU("tanh"))


@pytest.mark.parametrize("make", [Gated, convolutions])
def test_training_follows_eager(all_are_large, monkeypatch, make):
    monkeypatch.setenv("POPTORCH_FUSION", "always")
    batches = torch.randn(3, 2, 2, 8, 4, 8)
    assert_trains_as_eager(Loss(nn.Sequential(make(), make())), batches)
