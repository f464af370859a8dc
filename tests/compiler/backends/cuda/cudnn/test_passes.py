"""The passes around cuDNN, each on a small graph."""

import math

import pytest
import torch

from poptorch_like.compiler.backends.cuda.cudnn.attention import (
    call_attention,
    expand_refused_attention,
)
from poptorch_like.compiler.backends.cuda.cudnn.calls import OfflinePlanner, library_call
from poptorch_like.compiler.backends.cuda.cudnn.convolution import call_convolutions
from poptorch_like.compiler.backends.cuda.cudnn.operands import prepare_attention
from poptorch_like.compiler.passes import convolution, layout
from poptorch_like.ops.ir.attention import Attention, Gradient
from tests.compiler.graphs import applied, graph_of, ops

HEADS = (2, 2, 4, 8)


def attention(g, query, key, value, bias=None):
    words = (g.scalar(0, torch.uint32),) * 2
    return Attention(query, key, value, words, bias, scale=0.5, dropout=0.0, causal=False)


def both_passes(g, query, key, value, bias=None):
    each = attention(g, query, key, value, bias)
    out, logsumexp = each.forward(g)
    grads = each.backward(g, Gradient(out * out, out, logsumexp))
    return {"out": out, **{f"grad{i}": x for i, x in enumerate(grads)}}


def window(g, back, ahead):
    """Each query sees this many keys before and after its own."""
    distance = g.iota(4) - g.iota(4, trailing=1)
    return (distance >= -back) & (distance <= ahead)


def as_bias(g, visible):
    return g.where(visible, g.scalar(0, torch.float32), -math.inf)


MASKS = {
    "open": (lambda g, x: as_bias(g, window(g, 9, 9)), False, None),
    "causal": (lambda g, x: as_bias(g, window(g, 9, 0)), True, None),
    "sliding": (lambda g, x: as_bias(g, window(g, 1, 0)), True, (1, 1, 4, 4)),
    "blind first query": (lambda g, x: as_bias(g, window(g, 9, -1)), False, (1, 1, 4, 4)),
    "padding": (lambda g, x: g.expand(as_bias(g, x > 0), (2, 2, 4, 4)), False, (2, 1, 4, 4)),
    "causal and padding": (lambda g, x: as_bias(g, window(g, 9, 0) & (x > 0)), True, (2, 1, 4, 4)),
    "causal or given": (lambda g, x: as_bias(g, window(g, 9, 0) | (x > 0)), False, (2, 1, 4, 4)),
    "sum": (lambda g, x: as_bias(g, window(g, 9, 0)) + x, True, (2, 1, 4, 4)),
}


@pytest.mark.parametrize(("mask", "causal", "bias_shape"), MASKS.values(), ids=list(MASKS))
def test_prepare_attention_finds_what_a_mask_does(mask, causal, bias_shape):
    graph = graph_of(lambda g, q, x: both_passes(g, q, q, q, mask(g, x)), q=HEADS, x=(2, 1, 1, 4))
    nodes = [node for node in applied(prepare_attention, graph).nodes if "Attention" in node.op]
    found = {(x.causal, None if x.bias is None else x.bias.shape) for x in map(Attention.of, nodes)}
    assert found == {(causal, bias_shape)}


@pytest.mark.parametrize("is_summed", [True, False])
def test_prepare_attention_unrepeats_heads_only_if_their_gradients_are_summed(is_summed):
    def build(g, q, k):
        repeated = g.reshape(g.expand(k, (2, 2, 2, 4, 8)), q.shape)
        results = both_passes(g, q, repeated, repeated)
        sums = {n: g.sum(g.reshape(results[n], (2, 2, 2, 4, 8)), [2]) for n in ("grad1", "grad2")}
        return results | sums if is_summed else results

    prepared = applied(prepare_attention, graph_of(build, q=(2, 4, 4, 8), k=(2, 2, 1, 4, 8)))
    heads = [Attention.of(node).key.shape[1] for node in prepared.nodes if "Attention" in node.op]
    assert heads == [2, 2 if is_summed else 4]


@pytest.mark.parametrize(("queries", "keys", "kept"), [(4, 4, 1), (1, 4, 0), (4, 1, 0)])
def test_expand_refused_attention_knows_cudnn_s_faults(queries, keys, kept):
    graph = graph_of(
        lambda g, q, k: both_passes(g, q, k, k), q=(1, 1, queries, 8), k=(1, 1, keys, 8)
    )
    found = ops(applied(lambda x: expand_refused_attention(x, OfflinePlanner()), graph))
    assert found["Attention"] == found["AttentionGrad"] == kept


def test_call_attention_absorbs_the_views_around_it():
    def build(g, x):
        heads = (g.transpose(g.slice(x, 3, 8 * i, 8), (0, 2, 1, 3)) for i in range(3))
        return g.transpose(attention(g, *heads).forward(g)[0], (0, 2, 1, 3))

    graph = graph_of(build, torch.float16, x=(2, 4, 3, 24))
    assert ops(call_attention(graph, OfflinePlanner())) == {"cudnn::Attention": 1}


@pytest.mark.parametrize(("length", "is_masked"), [(128, False), (192, True)])
def test_call_attention_masks_the_rest_of_a_tile_in_the_backward_pass(length, is_masked):
    graph = graph_of(lambda g, q: both_passes(g, q, q, q), torch.float16, q=(1, 1, length, 8))
    backward = library_call(call_attention(graph, OfflinePlanner()).nodes[-1])
    assert ("keys" in backward.views) == is_masked


def test_a_misaligned_view_is_not_read_in_place():
    def build(g, x):
        return both_passes(g, *(g.slice(x, 3, start, 8) for start in (4, 8, 8)))

    graph = call_attention(graph_of(build, torch.float16, x=(2, 2, 4, 16)), OfflinePlanner())
    views = library_call(graph.nodes[-1]).views
    assert (views["query"].strides[2], views["key"].strides[2]) == (8, 16)


def two_layers(g, x, w):
    attrs = {"strides": (1,), "dilations": (1,), "pads": (1, 1), "group": 1}
    hidden = g.apply("Tanh", g.op("Conv", [x, w], x.shape, **attrs))
    return g.op("ConvTranspose", [hidden, w], x.shape, output_padding=(0,), **attrs)


def test_call_convolutions_leaves_no_transposes_between_layers():
    graph = graph_of(two_layers, x=(2, 3, 5), w=(3, 3, 3))
    found = ops(layout.keep_layouts(call_convolutions(graph, OfflinePlanner())))
    assert found == {"cudnn::Conv": 1, "Tanh": 1, "cudnn::ConvTranspose": 1, "Transpose": 3}


def test_convolutions_as_matmuls_leaves_none():
    graph = graph_of(two_layers, x=(2, 3, 5), w=(3, 3, 3))
    found = ops(applied(convolution.convolutions_as_matmuls, graph))
    assert (found["Conv"], found["ConvTranspose"], found["MatMul"]) == (0, 0, 2)
