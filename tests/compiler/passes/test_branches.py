"""On the CPU, a branch of `cond` that is not taken does not run."""

import itertools

import pytest
import torch
from torch import nn

import poptorch_like as poptorch
from poptorch_like import cond
from poptorch_like.compiler.passes import branches
from tests.oracle import Loss, assert_infers_as_eager, assert_trains_as_eager


class Choosing(nn.Module):
    """The first branch has another within it, and a table whose indices are checked."""

    def __init__(self, width):
        super().__init__()
        self.stem, self.a, self.b, self.c = (nn.Linear(width, width) for _ in range(4))
        self.table, self.norm = nn.Embedding(4, width), nn.BatchNorm1d(width)

    def forward(self, choices, x, index):
        def first(y):
            y = self.norm(self.a(y).tanh()) + self.table(8 // index)
            return cond(choices[1], lambda: self.b(y).tanh(), [], torch.sin, [y])

        x = self.stem(x)
        return x + cond(choices[0], first, [x], self.c, [x])[0]


def batches(rows, width):
    for choices in itertools.product([True, False], repeat=2):
        index = torch.full((rows,), 4 * choices[0])
        yield torch.tensor(choices), torch.randn(rows, width), index, torch.randn(rows, width)


def matmuls_outside_branches(graph):
    return [node.op for node in graph.nodes].count("MatMul")


def test_only_the_matmuls_that_every_run_needs_stay_outside():
    trainer = poptorch.trainingModel(Loss(Choosing(128)), poptorch.Options().useDevices(["cpu"]))
    trainer.compile(*next(batches(64, 128)))
    assert "If" in trainer._latest.programs["gradient"].op_counts
    assert "If" not in trainer._latest.programs["update"].op_counts
    lowered = trainer._latest.portable.programs["gradient"]
    assert matmuls_outside_branches(lowered) == 11
    graph = branches.skip_branches(lowered, lambda node: 10**6 * (node.op == "MatMul"))
    assert matmuls_outside_branches(graph) == 2
    assert any(
        "If" in (x.op for x in body.nodes) for n in graph.nodes for body in n.bodies.values()
    )


def test_branches_train_as_eager_and_a_skipped_weight_keeps_still(fusion, monkeypatch):
    monkeypatch.setattr(branches, "_WORTH_SKIPPING", 1)
    steps = [*batches(6, 4)] * 2

    def decaying(parameters):
        return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.1)

    trainer = assert_trains_as_eager(Loss(Choosing(4)), steps, decaying)
    choices, x, index, target = steps[0]
    with pytest.raises(IndexError):
        trainer(choices, x, index // 4, target)


def test_a_loop_may_hold_a_branch_and_a_branch_a_loop(fusion, monkeypatch):
    def halve_or_grow(y):
        return cond(y.sum() > 4, lambda: y / 2, [], lambda: y.exp(), [])

    def model(x):
        return cond(x[0] > 0, lambda: poptorch.for_loop(7, halve_or_grow, [x]), [], torch.neg, [x])

    monkeypatch.setattr(branches, "_WORTH_SKIPPING", 1)
    for sign in (1, -1):
        assert_infers_as_eager(model, sign * torch.rand(3))
