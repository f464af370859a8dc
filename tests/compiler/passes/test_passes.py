"""Each pass that the back ends share, on a small graph."""

import math
from functools import partial

import torch

from poptorch_like.compiler.passes import (
    constants,
    in_place,
    layout,
    legalize,
    matmul,
    reductions,
    sums,
)
from tests.compiler.graphs import applied, evaluate, graph_of, ops


def test_transposed_as_plain_makes_a_convolution():
    def build(g, x, w):
        attrs = {"strides": (1,), "dilations": (1,), "pads": (0, 0), "output_padding": (0,)}
        return g.op("ConvTranspose", [x, w], (1, 4, 7), group=1, **attrs)

    found = ops(applied(matmul.transposed_as_plain, graph_of(build, x=(1, 2, 5), w=(2, 4, 3))))
    assert (found["Conv"], found["ConvTranspose"]) == (1, 0)


def test_the_sums_of_a_half_matmul_are_kept_or_rounded():
    def build(g, a, b):
        return g.op("Unrounded", [g.matmul(a, b)], (2, 4), torch.float32)

    graph = graph_of(build, torch.float16, a=(2, 3), b=(3, 4))
    assert [node.op for node in matmul.keep_sums(graph).nodes] == ["Cast", "Cast", "MatMul"]
    assert [node.op for node in matmul.round_sums(graph).nodes] == ["MatMul", "Cast"]


def test_fold_transposes_leaves_them_to_gemm():
    graph = graph_of(lambda g, a, b: g.matmul(a, matmul.swap_last(g, b)), a=(2, 3), b=(4, 3))
    assert ops(applied(matmul.fold_transposes, graph)) == {"Gemm": 1}


def test_transpose_matmuls_computes_a_result_the_way_it_is_read():
    def build(g, a, b):
        return matmul.swap_last(g, g.matmul(matmul.swap_last(g, a), matmul.swap_last(g, b)))

    graph = graph_of(build, a=(3, 2), b=(4, 3))
    assert ops(applied(matmul.transpose_matmuls, graph)) == {"MatMul": 1}


def test_join_sums_concatenates_padded_slices_in_half_precision():
    def build(g, a, b):
        first, second = g.pad(a, [(0, 3)]), g.pad(b, [(2, 0)])
        return g.cast(g.cast(first, torch.float32) + g.cast(second, torch.float32), a.dtype)

    assert ops(applied(sums.join_sums, graph_of(build, torch.float16, a=(2,), b=(3,)))) == {
        "Concat": 1
    }


def test_join_sums_makes_one_matmul_of_thin_ones():
    def build(g, a, b, c):
        first, second, third = (g.matmul(matmul.swap_last(g, x), x) for x in (a, b, c))
        return first + second + third

    found = ops(applied(sums.join_sums, graph_of(build, a=(2, 5), b=(2, 5), c=(2, 5))))
    assert (found["MatMul"], found["Add"]) == (1, 0)


def test_join_sums_concatenates_padded_slices():
    graph = graph_of(lambda g, a, b: g.pad(a, [(0, 3)]) + g.pad(b, [(2, 0)]), a=(2,), b=(3,))
    assert ops(applied(sums.join_sums, graph)) == {"Concat": 1}


def test_a_tied_embedding_scatters_onto_its_other_gradient():
    def build(g, other, rows):
        g.origin = g.origin._replace(backward=True)
        index = g.constant(torch.tensor([4, 0, 4]))
        return other + g.op("IndexAdd", [g.full((5, 2), 0, rows.dtype), index, rows], (5, 2))

    graph = graph_of(build, other=(5, 2), rows=(3, 2))
    assert ops(applied(sums.scatter_onto_sums, graph)) == {"IndexAdd": 1}


def test_open_softmax_spells_out_the_reductions():
    graph = graph_of(lambda g, x: g.op("LogSoftmax", [x], x.shape, axis=1), x=(2, 5))
    found = ops(applied(reductions.open_softmax, graph))
    assert (found["LogSoftmax"], found["ReduceMax"], found["ReduceSum"]) == (0, 1, 1)


def test_reshape_reductions_writes_out_a_few_terms():
    graph = graph_of(lambda g, x: g.sum(x, [1]), x=(5, 3))
    assert ops(applied(reductions.reshape_reductions, graph)) == {"Slice": 3, "Add": 2}


def test_reshape_reductions_sums_columns_in_parts():
    graph = graph_of(lambda g, x: g.sum(x, [0]), torch.float64, x=(1024, 16))
    assert ops(applied(reductions.reshape_reductions, graph)) == {"ReduceSum": 2}


def test_keep_layouts_cancels_transposes_across_pointwise_nodes():
    def build(g, x):
        return matmul.swap_last(g, g.apply("Exp", matmul.swap_last(g, x)))

    assert ops(applied(layout.keep_layouts, graph_of(build, x=(2, 3)))) == {"Exp": 1}


def test_expand_composites_leaves_only_those_to_keep():
    graph = graph_of(lambda g, x: g.strided(x, (3, 2), (1, 1), 0), x=(4,))
    assert ops(legalize.expand_composites(graph, lambda _: True)) == {"Strided": 1}
    expanded = legalize.expand_composites(graph)
    assert "Strided" not in ops(expanded)
    assert evaluate(expanded, {"x": torch.arange(4.0)})["result"].tolist() == [
        [0, 1],
        [1, 2],
        [2, 3],
    ]


def test_legalize_computes_in_a_dtype_that_has_a_kernel():
    graph = graph_of(lambda g, x: g.apply("Exp", x), torch.bfloat16, x=(3,))
    legal = legalize.legalize(graph, legalize.CPU)
    assert [node.output.dtype for node in legal.nodes] == [torch.float32] * 2 + [torch.bfloat16]


def test_legalize_keeps_the_nan_that_the_kernel_of_a_maximum_drops():
    graph = graph_of(lambda g, x: g.reduce("ReduceMax", x, [0]), x=(3,))
    assert "IsNaN" in ops(applied(partial(legalize.legalize, provider=legalize.CPU), graph))
    assert evaluate(graph, {"x": torch.tensor([1, math.nan, 0])})["result"].isnan()


def test_fold_constants_computes_what_needs_no_input():
    graph = graph_of(lambda g, x: x + g.apply("Exp", g.iota(4, torch.float32)), x=(4,))
    assert ops(applied(constants.fold_constants, graph)) == {"Add": 1}


def test_fold_costly_constants_leaves_the_cheap_ones():
    def build(g, x):
        return x * g.apply("Exp", g.iota(4, torch.float32)) + g.iota(4, torch.float32)

    folded = applied(
        partial(constants.fold_costly_constants, costly={"Exp"}), graph_of(build, x=(4,))
    )
    assert ops(folded) == {"Mul": 1, "Add": 1, "Range": 1, "Cast": 1}


def test_own_outputs_writes_a_slot_after_its_last_reader():
    graph = graph_of(lambda g, x: {"next/x": -x, "y": g.apply("Exp", x)}, x=(3,))
    assert [node.op for node in in_place.own_outputs(graph).nodes] == ["Exp", "Neg"]


def test_own_outputs_gives_each_port_a_node():
    graph = in_place.own_outputs(graph_of(lambda g, x: {"a": -x, "b": -x, "c": x}, x=(3,)))
    assert len({value.node for value in graph.outputs.values()} - {None}) == 3
