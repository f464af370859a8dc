"""Sorts and running sums on CUDA, with generated kernels and with standard ops alone."""

import math
import re

import pytest
import torch
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.compiler.backends.cuda import nvrtc, scan, sort
from poptorch_like.ops.ir import Builder, TensorType
from tests.cuda.conftest import cuda_programs

__all__ = ["cuda_programs"]


@pytest.fixture(params=["gpu", "cuda_programs"], ids=["generated", "standard"])
def lowering(request):
    """ONNX Runtime's own TopK is wrong on CUDA, and its CumSum is quadratic."""
    found = request.getfixturevalue(request.param)
    yield
    # On the stubs, any kernel of ONNX Runtime's own fails the test.
    programs = found if request.param == "cuda_programs" else []
    assert not any("TopK" in program.op_counts for program in programs)


def assert_exact(function, *inputs):
    actual = poptorch.inferenceModel(function)(*inputs)
    assert_close(actual, function(*inputs), rtol=0, atol=0, equal_nan=True)


def with_ties(*shape, dtype=torch.float32):
    """Few different values, among them both infinities and NaN."""
    values = torch.tensor([-math.inf, -2, -0.5, 0, 0.5, 1, 3, math.inf, math.nan])
    if not dtype.is_floating_point:
        values = torch.tensor([torch.iinfo(dtype).min, 0, 1, 5, torch.iinfo(dtype).max])
    return values[torch.randint(len(values), shape)].to(dtype)


def sorted_both_ways(x, dim=-1):
    return [tuple(x.sort(dim=dim, descending=way, stable=True)) for way in (False, True)]


@pytest.mark.parametrize("shape", [(300, 2), (70, 5), (3, 300), (2, 2048), (2, 6200)], ids=str)
def test_a_stable_sort_keeps_ties_in_order(lowering, shape):
    assert_exact(sorted_both_ways, with_ties(*shape))


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.bfloat16, torch.int64, torch.uint8], ids=str
)
def test_each_dtype_sorts_along_a_leading_axis(lowering, dtype):
    assert_exact(lambda x: sorted_both_ways(x, 0), with_ties(20, 3, 2, dtype=dtype))


@pytest.mark.parametrize(
    ("length", "count", "dtype"),
    [
        (1000, 5, torch.float64),
        (6200, 1, torch.int64),
        (10_300, 50, torch.float32),
        (10_300, 3000, torch.float32),
    ],
    ids=str,
)
def test_the_top_entries_of_long_rows(lowering, length, count, dtype):
    x = torch.stack([torch.randperm(length) for _ in range(2)]).to(dtype)
    assert_exact(lambda x: [tuple(x.topk(count, largest=way)) for way in (False, True)], x)


def test_topk_reaches_masked_scores_with_indices_in_range(lowering):
    scores = torch.full((2, 300), -math.inf)
    scores[:, 280] = 1
    values, indices = poptorch.inferenceModel(lambda x: x.topk(4))(scores)
    assert_close(values, scores.topk(4).values)
    assert indices.tolist() == [[280, 0, 1, 2]] * 2


def test_order_statistics(lowering):
    def statistics(x, counts):
        return x.median(1).values, x.nanmedian(1).values, x.kthvalue(9).values, counts.mode().values

    x = torch.randn(2, 300, dtype=torch.float64)
    x[0, 7] = math.nan
    assert_exact(statistics, x, torch.randint(20, (2, 300)))


@pytest.mark.parametrize(
    ("shape", "dim"), [((300, 3), 1), ((5, 33), 1), ((2, 70_001), 1), ((1030, 3), 0)], ids=str
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_running_sums(lowering, shape, dim, dtype):
    assert_exact(lambda x: x.cumsum(dim), torch.randint(-4, 5, shape).to(dtype))


def test_a_running_sum_keeps_infinity_until_it_meets_the_other(lowering):
    x = torch.ones(3000)
    x[1023], x[2500] = math.inf, -math.inf
    assert_exact(lambda x: x.cumsum(0), x)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_120"])
def test_nvrtc_builds_the_kernels_without_spills(architecture):
    g = Builder()
    x = g.input("x", torch.float64, (2, 5000))
    sums = g.op("CumSum", [x, g.scalar(1, torch.int64)], x.shape)
    types = [TensorType(dtype, (2, 9)) for dtype in (x.dtype, torch.int64)]
    top = g.emit("TopK", [sums, g.full((1,), 9, torch.int64)], types, axis=1)
    graph = scan.call_scans(sort.call_sorts(g.finish({"indices": top[1]})))
    sources = {node.attrs["source"] for node in graph.nodes if "source" in node.attrs}
    log = nvrtc.compile_source("".join(sources), architecture).log
    assert re.findall(r"(\d+) bytes spill stores", log) == ["0"] * 3
