"""Fusion keeps all work that results need. A fault in its planning costs users only speed."""

import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.compiler.backends import base
from poptorch_like.compiler.backends.cpu import plan
from poptorch_like.ops.ir.verify import InvalidGraphError


def test_a_loop_adds_to_its_large_sum_although_a_later_loop_ignores_its_other_result():
    def function(x, y):
        total, other = poptorch.for_loop(
            3, lambda a, b: [a + x * b.cumsum(0), b + 1], [torch.zeros_like(x), y]
        )
        return total, poptorch.for_loop(3, lambda _, b: [b * 2, b + 1], [other, y])[0]

    inputs = torch.randint(4, (512, 512)).float(), torch.ones(512)
    assert_close(poptorch.inferenceModel(function)(*inputs), function(*inputs))


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_large_sum_is_read_in_order_beside_an_op_that_onnx_runtime_expands(is_inside):
    def swish(x):
        return poptorch.custom_op([x], "HardSwish", "ai.onnx", 21, [x])[0]

    def body(a, b):
        return [a + x, b + swish(a)] if is_inside else [a + b.cumsum(0), b + 1]

    def function(y):
        start = [torch.zeros_like(y), y if is_inside else swish(y)]
        total, other = poptorch.for_loop(3, body, start)
        return total.cumsum(1), other

    x, y = torch.randint(3, 6, (2, 512, 512)).float()
    assert_close(poptorch.inferenceModel(function)(y), function(y), rtol=1e-4, atol=0)


def reshaping(x):
    return (x + 1).reshape(5, 3).sin() @ x


@pytest.fixture
def faulty_plan(monkeypatch):
    """Gives each Reshape memory, although its readers look for that of its input."""
    materialized = plan.materialized_values

    def with_reshapes(graph):
        return materialized(graph) | {node.output for node in graph.nodes if node.op == "Reshape"}

    def one_group_each(members, threads):
        return [found for member in members for found in group([member], threads)]

    group = plan.fuse_nodes
    monkeypatch.setattr(plan, "materialized_values", with_reshapes)
    monkeypatch.setattr(plan, "fuse_nodes", one_group_each)


@pytest.mark.usefixtures("faulty_plan")
def test_the_verifier_names_the_pass_whose_kernel_reads_what_none_has_written():
    with pytest.raises(InvalidGraphError, match=r"pass fuse broke .*before anything has computed"):
        poptorch.inferenceModel(reshaping)(torch.randn(3, 5))


@pytest.mark.usefixtures("faulty_plan")
def test_without_the_verifier_the_standard_graph_runs_after_one_warning(monkeypatch):
    monkeypatch.delenv("POPTORCH_VERIFY")
    base._warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for x in torch.randn(2, 3, 5):
            assert_close(poptorch.inferenceModel(reshaping)(x), reshaping(x))
    assert ["without fused kernels" in str(warning.message) for warning in caught] == [True]


def test_the_scales_of_batch_norms_do_not_end_kernels():
    def kernels(count):
        convolutions = (nn.Conv2d(96, 96, 3, padding=1, groups=96) for _ in range(count))
        layers = (nn.Sequential(each, nn.BatchNorm2d(96), nn.ReLU()) for each in convolutions)
        model, x = nn.Sequential(*layers).eval(), torch.randn(8, 96, 32, 32)
        scorer = poptorch.inferenceModel(model)
        assert_close(scorer(x), model(x))
        return scorer._latest.programs["forward"].op_counts["Kernel"]

    assert kernels(8) == kernels(2)
