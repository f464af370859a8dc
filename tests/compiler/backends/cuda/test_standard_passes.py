"""Each pass that prepares a graph for ONNX Runtime's own CUDA kernels, on a small graph."""

import torch

from poptorch_like.compiler import names
from poptorch_like.compiler.backends.cuda.backend import CudaBackend
from poptorch_like.compiler.executable import Role, Slot
from poptorch_like.compiler.passes.matmul import swap_last
from poptorch_like.ops.aten import rng
from poptorch_like.ops.aten.activations import gelu
from poptorch_like.ops.ir import TensorType
from tests.compiler.graphs import applied, graph_of, ops

PASSES = CudaBackend().unfused_passes({})


def test_fuse_layers_makes_gelu_one_node():
    graph = graph_of(lambda g, x: gelu(g, x, "none"), x=(4,))
    assert ops(applied(PASSES["fuse_layers"], graph)) == {"Gelu": 1}


def test_flatten_update_steps_small_weights_together():
    weights, vector = [str(i) for i in range(6)], TensorType(torch.float32, (3,))
    slots = {names.weight(k): Slot(Role.WEIGHT, vector, weight=k) for k in weights}

    def stepped(g, name):
        weight, grad = (g.input(slot(name), *vector) for slot in (names.weight, names.gradient))
        return weight - grad / g.apply("Sqrt", grad * grad + 1)

    graph = graph_of(lambda g: {"next/" + names.weight(k): stepped(g, k) for k in weights})
    flat = applied(CudaBackend().unfused_passes(slots)["flatten_update"], graph)
    assert (ops(graph)["Sqrt"], ops(flat)["Sqrt"]) == (6, 1)


def test_flatten_keys_hashes_the_keys_of_all_streams_together():
    graph = graph_of(lambda g: {f"y{i}": rng.uniform(g, (4,), i + 1) for i in range(6)})
    assert ops(applied(PASSES["flatten_keys"], graph)).total() < ops(graph).total()


def test_batched_matmul_reads_a_transposed_operand_where_it_lies():
    graph = graph_of(lambda g, a, b: g.matmul(a, swap_last(g, b)), a=(2, 3, 4), b=(2, 5, 4))
    assert ops(applied(PASSES["batched_matmul"], graph)) == {"com.microsoft::FusedMatMul": 1}


def test_in_half_drops_the_casts_around_one_operation():
    def build(g, a, b):
        return g.cast(g.cast(a, torch.float32) + g.cast(b, torch.float32), a.dtype)

    graph = graph_of(build, torch.float16, a=(4,), b=(4,))
    assert ops(applied(PASSES["in_half"], graph)) == {"Add": 1}


def test_counted_makes_any_a_sum():
    found = ops(
        applied(PASSES["masks_as_sums"], graph_of(lambda g, x: g.any(x > 1, [1]), x=(9, 3)))
    )
    assert (found["ReduceMax"], found["ReduceSum"]) == (0, 1)


def test_in_float64_replaces_a_function_without_a_kernel():
    graph = graph_of(lambda g, x: g.apply("Sinh", x), x=(4,))
    assert "Sinh" not in ops(applied(PASSES["in_float64"], graph))


def test_worked_around_pads_integers_by_concatenating():
    graph = graph_of(lambda g, x: g.pad(x, [(1, 2)], 7), torch.int64, x=(4,))
    found = ops(applied(PASSES["worked_around"], graph))
    assert (found["Pad"], found["Concat"]) == (0, 1)


def test_short_concat_joins_at_most_32_parts():
    graph = graph_of(lambda g, x: g.concat([x + i for i in range(40)], 0), x=(2,))
    assert max(len(node.inputs) for node in applied(PASSES["short_concat"], graph).nodes) == 32


def test_own_outputs_slices_straight_into_a_slot():
    graph = graph_of(
        lambda g, x, y: {"next/x": g.slice(g.concat([x, y], 0) * 2, 0, 1, 3)}, x=(3,), y=(3,)
    )
    assert "Identity" not in ops(PASSES["own_outputs"](graph))
