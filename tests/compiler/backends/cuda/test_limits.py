"""The standard ops on CUDA stay within what ONNX Runtime's kernels get right, or are refused."""

import math

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.compiler.backends.cuda import scan
from poptorch_like.compiler.backends.cuda.ordered_scatter import order_scatters
from poptorch_like.compiler.passes import legalize
from poptorch_like.ops.aten.foreign import results_of
from poptorch_like.ops.ir import Builder
from poptorch_like.ops.ir.onnx import to_onnx
from tests.cuda.conftest import cuda_programs
from tests.oracle import Loss
from tests.sweep.compare import Status, compare

__all__ = ["cuda_programs"]


@pytest.fixture(autouse=True)
def _standard_ops(monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", "never")


def offline():
    return poptorch.Options().useOfflineIpuTarget().useDevices(["cuda"])


def result_shapes(programs):
    """Each node's op and the shape of its result."""
    for program in programs:
        graph = onnx.shape_inference.infer_shapes(program.model).graph
        types = {x.name: x.type.tensor_type for x in (*graph.value_info, *graph.output)}
        for node in graph.node:
            yield node.op_type, [dim.dim_value for dim in types[node.output[0]].shape.dim]


NINE_AXES = {
    "broadcast": lambda x: x * x[:1, :, :, :, :, :, :, :1, :1],
    "expand": lambda x: x[..., :1].expand_as(x).contiguous(),
    "pad": lambda x: functional.pad(x, (1, 2, 0, 0, 0, 1)),
    "permute": lambda x: x.permute(8, 1, 6, 3, 4, 0, 2, 7, 5).contiguous(),
    "sum": lambda x: x.sum((1, 2, 8), keepdim=True),
}


@pytest.mark.parametrize("function", NINE_AXES.values(), ids=list(NINE_AXES))
def test_nine_axes_are_merged_into_eight_or_fewer(cuda_programs, function):
    x = torch.randn(2, 3, 2, 2, 2, 2, 2, 2, 3, requires_grad=True)
    outcome = compare(function, (x,), backward=True)
    assert outcome.status == Status.PASS, outcome.detail
    nodes = result_shapes(cuda_programs)
    assert all(
        len(shape) <= 8 for op, shape in nodes if op not in ("Reshape", "Concat", "Identity")
    )


def test_nine_axes_that_cannot_merge_are_refused():
    a, b = torch.ones([2] * 9), torch.ones([2, 1] * 4 + [2])
    with pytest.raises(poptorch.Error, match="over 8 axes"):
        poptorch.inferenceModel(lambda a, b: a + b, offline()).compile(a, b)


ODD = 2**24 + 1
TAILS = {
    "Gather": lambda x: x.flatten()[:7][x.flatten().long() % 7],
    "Pad": lambda x: functional.pad(x.flatten()[1:].half(), (0, 1), value=7),
    "Transpose": lambda x: x.permute(2, 1, 0).contiguous(),
}


@pytest.mark.parametrize("op", TAILS)
def test_no_grid_is_sized_from_a_count_that_float32_rounds_down(cuda_programs, op):
    x = torch.randint(100, (97, 257, 673), dtype=torch.uint8)
    assert x.numel() == ODD
    assert torch.equal(poptorch.inferenceModel(TAILS[op])(x), TAILS[op](x))
    assert all(
        math.prod(shape) != ODD for each, shape in result_shapes(cuda_programs) if each == op
    )


def masked_outer_product(a, b):
    return torch.where(a[:, None] > b, a[:, None], b).amax(1)


def test_standard_ops_refuse_two_billion_elements():
    with pytest.raises(poptorch.Error, match=r"2\^31 elements(.|\n)*test_limits.py"):
        poptorch.inferenceModel(masked_outer_product, offline()).compile(
            torch.ones(2**16), torch.ones(2**15)
        )


def test_a_long_running_sum_is_cut_into_short_ones():
    g = Builder()
    x = g.input("x", torch.float64, (2, 50_257))
    graph = g.finish({"y": g.op("CumSum", [x, g.scalar(1, torch.int64)], x.shape)})
    lengths = [n.output.shape[1] for n in scan.shorten_scans(graph).nodes if n.op == "CumSum"]
    assert lengths == [64, 64, 13]


@pytest.mark.parametrize(("reduction", "neutral"), [("add", 0), ("mul", 1)])
@pytest.mark.parametrize("columns", [1, 3], ids=["shared indices", "own indices"])
def test_a_scatter_gets_one_term_for_each_element(reduction, neutral, columns):
    index, source = torch.randint(4, (21, columns)), 2 + torch.rand(21, 3)
    g = Builder()
    operands = [
        g.full((5, 3), neutral, torch.float32),
        g.expand(g.constant(index), source.shape),
        g.constant(source),
    ]
    scattered = g.op("ScatterElements", operands, (5, 3), axis=0, reduction=reduction)
    graph = order_scatters(g.finish({"y": scattered}))
    y = graph.outputs["y"]
    graph = y.g.finish({"y": y, "indices": y.node.inputs[1], "terms": y.node.inputs[2]})
    model = to_onnx(legalize.legalize(graph, legalize.CPU)).SerializeToString()
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    y, indices, terms = results_of(session, {})
    base, name = torch.full((5, 3), float(neutral)), {"add": "sum", "mul": "prod"}[reduction]
    assert_close(y, base.scatter_reduce(0, index.expand(21, 3), source, name))
    assert torch.zeros(5, 3).scatter_add(0, indices, (terms != neutral).float()).max() == 1


def test_a_bfloat16_step_exported_for_cuda_loads_on_the_cpu(tmp_path):
    model, x = Loss(nn.Linear(4, 4)).bfloat16(), torch.randn(2, 4).bfloat16()
    trainer = poptorch.trainingModel(model, offline())
    trainer.compile(x, x)
    trainer.exportStep(tmp_path / "step")
    path = str(tmp_path / "step" / "step.onnx")
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    assert "tensor(bfloat16)" in {each.type for each in session.get_inputs()}
