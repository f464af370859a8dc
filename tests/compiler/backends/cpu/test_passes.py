"""Each pass of the CPU back end, on a small graph."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from poptorch_like.compiler.backends.cpu import convolutions, panels, prepack
from poptorch_like.compiler.backends.cpu.backend import legalize_unfusible
from poptorch_like.compiler.backends.cpu.fuse import fuse
from poptorch_like.compiler.executable import PREPACK
from poptorch_like.compiler.passes.deferral import Deferral
from poptorch_like.compiler.passes.matmul import swap_last
from poptorch_like.ops.ir.verify import verify
from tests.compiler.graphs import applied, evaluate, graph_of, ops, random_inputs

choose_matmuls = partial(panels.choose_matmuls, target=panels.Target(16, ()))


def test_as_matmuls_leaves_no_convolution():
    def build(g, x, w):
        attrs = {"strides": (1,), "dilations": (1,), "pads": (1, 1), "group": 1}
        return g.op("Conv", [x, w], (1, 4, 5), **attrs)

    found = ops(applied(convolutions.as_matmuls, graph_of(build, x=(1, 2, 5), w=(4, 2, 3))))
    assert (found["Conv"], found["MatMul"]) == (0, 1)


def square(size):
    return graph_of(lambda g, a, b: g.matmul(a, b), a=(size, size), b=(size, size))


def test_choose_matmuls_takes_a_small_one_and_leaves_a_large_one():
    verify(small := choose_matmuls(square(16)))
    assert (ops(small)["PanelMatMul"], ops(small)["MatMul"]) == (1, 0)
    assert ops(choose_matmuls(square(512), target=panels.Target(8, ()))) == {"MatMul": 1}


@pytest.mark.parametrize("lanes", [16, 32], ids=["avx2", "avx512"])
def test_with_wide_vectors_choose_matmuls_takes_a_large_one_that_has_rows_for_each_thread(lanes):
    assert ops(choose_matmuls(square(512), target=panels.Target(lanes, ())))["PanelMatMul"] == 1
    crowded = panels.Target(lanes, (), threads=8)
    assert ops(choose_matmuls(square(512), target=crowded)) == {"MatMul": 1}


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "lanes", "is_taken"),
    [
        pytest.param(2048, 128, 64, 32, True, id="narrow"),
        pytest.param(2049, 128, 64, 32, False, id="narrow-with-odd-rows"),
        pytest.param(2048, 128, 64, 16, False, id="narrow-without-avx512"),
        pytest.param(64, 128, 2048, 32, True, id="narrow-once-transposed"),
    ],
)
def test_choose_matmuls_takes_a_narrow_one_if_its_long_side_splits_evenly(
    rows, depth, columns, lanes, is_taken
):
    graph = graph_of(lambda g, a, b: g.matmul(a, b), a=(rows, depth), b=(depth, columns))
    verify(chosen := choose_matmuls(graph, target=panels.Target(lanes, (), threads=2)))
    assert (ops(chosen)["PanelMatMul"], ops(chosen)["MatMul"]) == (is_taken, not is_taken)


def test_fold_biases_makes_the_bias_an_operand():
    graph = graph_of(lambda g, a, b, c: g.matmul(a, b) + c, a=(16, 16), b=(16, 16), c=(16,))
    verify(folded := panels.fold_biases(choose_matmuls(graph)))
    assert ops(folded) == {"PanelMatMul": 1}
    assert folded.outputs["result"].node.inputs[2] is folded.inputs["c"]


def test_legalize_unfusible_leaves_what_kernels_take():
    def build(g, x):
        return g.op("Softmax", [g.apply("Exp", x)], x.shape, axis=0)

    legal = legalize_unfusible(graph_of(build, torch.bfloat16, x=(4,)))
    dtypes = {node.op: node.output.dtype for node in legal.nodes}
    assert (dtypes["Exp"], dtypes["Softmax"]) == (torch.bfloat16, torch.float32)


def test_a_stage_leaves_its_last_transpose_to_the_next():
    deferral = Deferral({"handed"}, lambda node: node.op == "Transpose")
    first = graph_of(lambda g, x: {"next/handed": swap_last(g, -x)}, x=(2, 3))
    second = graph_of(lambda g, handed: swap_last(g, handed) * 2, handed=(3, 2))
    first = deferral.defer_last_ops(deferral.do_deferred_ops(first))
    second = deferral.do_deferred_ops(second)
    assert (ops(first), ops(second)) == ({"Neg": 1}, {"Mul": 1})
    inputs = random_inputs(first)
    handed = evaluate(first, inputs)["next/handed"]
    assert_close(evaluate(second, {"handed": handed})["result"], -2 * inputs["x"])


def test_split_off_moves_work_on_read_only_weights_to_a_program_of_its_own():
    graph = graph_of(lambda g, x, w: g.matmul(x, g.apply("Exp", w)), x=(2, 64), w=(64, 64))
    programs = prepack.split_off({"forward": graph}, {"w"})
    assert (ops(programs["forward"]), ops(programs[PREPACK])) == ({"MatMul": 1}, {"Exp": 1})
    inputs = random_inputs(graph)
    prepacked = evaluate(programs[PREPACK], inputs)
    assert_close(evaluate(programs["forward"], inputs | prepacked), evaluate(graph, inputs))


def test_fuse_makes_one_kernel_of_a_chain():
    kernels = []
    graph = graph_of(lambda g, x: g.sum(g.apply("Exp", -x), [1]), x=(4, 32))
    verify(fused := fuse(graph, 1, kernels))
    assert (len(fused.nodes), len(kernels)) == (1, 1)
