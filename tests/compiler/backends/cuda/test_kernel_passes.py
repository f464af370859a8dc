"""Each step from a graph to CUDA launches, on a small graph."""

import pytest
import torch

from poptorch_like.compiler.backends.cuda import nvrtc, scatter
from poptorch_like.compiler.backends.cuda.kernels import HAND_WRITTEN, DeviceCode, launch_kernels
from poptorch_like.compiler.backends.cuda.materialize import materialized_values
from poptorch_like.compiler.backends.cuda.reductions import tile_reductions
from poptorch_like.compiler.backends.cuda.transposes import reorder_rows_last
from poptorch_like.compiler.passes.in_place import own_outputs
from poptorch_like.ops.ir.onnx import ELEMENT_TYPES
from poptorch_like.ops.ir.opset import POINTWISE
from poptorch_like.ops.ir.verify import verify
from tests.compiler.graphs import applied, graph_of, ops


def launched(graph):
    code = DeviceCode()
    result = launch_kernels(own_outputs(tile_reductions(graph), copy_state=True), code)
    verify(result)
    return result, code


@pytest.mark.parametrize(
    ("shape", "strides", "offset"),
    [
        ((5, 3, 4), (8, 4, 1), 0),
        ((5, 3), (1, 1), 2),
        ((4, 3), (3, 2), 1),
        ((2, 3, 2), (1, 7, 2), 0),
        ((3, 2), (10, 1), 5),
    ],
)
def test_overlap_and_add_leaves_no_fold(shape, strides, offset):
    graph = graph_of(lambda g, x: g.fold(x, (50,), strides, offset), x=shape)
    assert not {"Fold", "ScatterElements"} & set(ops(applied(scatter.overlap_and_add, graph)))


def test_call_scatters_shares_out_the_source_of_a_small_table():
    def build(g, table, rows):
        return g.op("IndexAdd", [table, g.iota(4096) / 2048, rows], table.shape)

    found = ops(scatter.call_scatters(graph_of(build, table=(2, 8), rows=(4096, 8))))
    assert (found["IndexAdd"], found[HAND_WRITTEN], found["ReduceSum"]) == (0, 1, 1)


def test_reorder_rows_last_casts_and_sums_before_the_transpose():
    def build(g, x):
        rows = g.reshape(g.transpose(x, (1, 0, 2)), (-1, 16))
        return {"cast": g.cast(rows, torch.float64), "sum": g.sum(rows, [0])}

    result = applied(reorder_rows_last, graph_of(build, x=(2, 3, 16)))
    (transpose,) = (node for node in result.nodes if node.op == "Transpose")
    assert transpose.output.dtype == torch.float64


@pytest.mark.parametrize(
    ("shape", "axes", "expected"),
    [
        ((4, 3), [1], {}),
        ((4, 500), [1], {"RowReduce": 1}),
        ((2, 10**6), [1], {"RowReduce": 2}),
        ((50, 7), [0], {"ColumnReduce": 1}),
        ((10**4, 7), [0], {"ColumnReduce": 1, "RowReduce": 1}),
    ],
)
def test_tile_reductions_splits_those_with_few_results(shape, axes, expected):
    result = tile_reductions(graph_of(lambda g, x: g.sum(x, axes), x=shape))
    verify(result)
    assert {op: count for op, count in ops(result).items() if "Reduce" in op} == expected


def test_a_mean_and_a_variance_down_columns_read_their_operand_once():
    def build(g, x):
        centred = x - g.sum(x, [0]) / x.shape[0]
        return g.sum(centred * centred, [0])

    first, second = launched(graph_of(build, x=(2**20, 64)))[1].launches
    assert first.bytes_moved + second.bytes_moved < 1.1 * 2**20 * 64 * 4


@pytest.mark.parametrize(("operands", "is_kept"), [(1, False), (3, True)])
def test_a_value_is_kept_only_if_computing_it_again_reads_more(operands, is_kept):
    def build(g, w, **inputs):
        total = g.apply("Exp", sum(inputs.values()))
        return g.matmul(total * 2, w) + total

    graph = graph_of(build, w=(64, 64), **{f"x{i}": (64, 64) for i in range(operands)})
    assert any(value.made_by("Exp") for value in materialized_values(graph)) == is_kept


def test_nests_that_wait_for_nothing_share_the_first_launch():
    def build(g, x, **weights):
        for weight in weights.values():
            x = g.matmul(x, weight * 2)
        return x

    graph = graph_of(build, x=(8, 8), **{f"w{i}": (8, 8) for i in range(5)})
    result, code = launched(graph)
    assert list(ops(result).values()) == [1, 5]
    assert "".join(code.sources.values()).count("void nest") == 1


_OF_FLOATS = "Floor Ceil Round Sqrt Exp Log Tanh Erf IsNaN IsInf Sin Cos Tan Asin Acos Atan"
_OF_FLOATS += " Sinh Cosh Asinh Acosh Atanh"


def _takes(op, dtype):
    if op in ("And", "Or", "Xor", "Not"):
        return dtype == torch.bool
    if op.startswith("Bit"):
        return not dtype.is_floating_point
    return dtype.is_floating_point or op not in _OF_FLOATS.split()


@pytest.mark.skipif(nvrtc.version() is None, reason="NVRTC is not installed")
@pytest.mark.parametrize("dtype", ELEMENT_TYPES, ids=str)
def test_nvrtc_takes_every_op_in_every_dtype(dtype):
    """The stubs' compiler knows more names, and allows more conversions."""
    unary = {*_OF_FLOATS.split(), "Neg", "Abs", "Sign", "Not", "BitwiseNot"}

    def build(g, x, y, rows):
        results = {str(to): g.cast(x, to) for to in ELEMENT_TYPES}
        for op in sorted(
            op for op in POINTWISE - {"Cast", "Where", "Unrounded", "Pair"} if _takes(op, dtype)
        ):
            attrs = {"direction": "LEFT"} if op == "BitShift" else {}
            results[op] = g.apply(op, *([x] if op in unary else [x, y]), **attrs)
        results["Where"] = g.where(x < y, x, 1)
        return results | {"rows": g.reduce("ReduceMax", rows, [1]), "sum": g.sum(rows, [0])}

    _, code = launched(graph_of(build, dtype, x=(3,), y=(3,), rows=(11, 101)))
    assert nvrtc.compile_source("".join(code.sources.values()), "sm_75").cubin
