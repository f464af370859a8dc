"""Rewrites attention into an equal one whose operands suit cuDNN. The nodes stay composites."""

import functools
from collections.abc import Sequence

from poptorch_like.compiler.backends.cuda.cudnn import masks
from poptorch_like.compiler.passes.attention import unrepeated
from poptorch_like.compiler.passes.constants import constant_values
from poptorch_like.compiler.passes.manager import sole_users
from poptorch_like.ops.ir import Builder, Graph, Node, Value
from poptorch_like.ops.ir.attention import ATTENTION, ATTENTION_GRAD, Attention, Gradient

_FEATURES_PER_TILE = 8
_HUGE = 1e30


def prepare_attention(graph: Graph) -> Graph:
    """Afterwards attention's masks are safe, and its heads are in multiples of eight features.

    Where the model repeats keys and values for each group of heads, it gets them unrepeated.
    """
    if not any(node.op in (ATTENTION, ATTENTION_GRAD) for node in graph.nodes):
        return graph
    return Builder().rebuild(graph, _Preparation(graph).rewrite)


class _Preparation:
    def __init__(self, graph: Graph) -> None:
        self._sole_users = sole_users(graph)
        self._used = {x for node in graph.nodes for x in node.inputs} | {*graph.outputs.values()}
        constants = constant_values(graph)
        self._facts = functools.cache(functools.partial(masks.mask_facts, constants=constants))
        self._group_sums: dict[Node, Value] = {}

    def rewrite(self, g: Builder, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        if (total := self._group_sums.get(node)) is not None:
            return [g.cast(g.reshape(total, node.output.shape), node.output.dtype)]
        if node.op not in (ATTENTION, ATTENTION_GRAD):
            return None
        attention, mask = self._masked(g, node, Attention.of(node, inputs))
        attention = self._grouped(g, node, attention)
        query, key, value = (
            _padded(g, x) for x in (attention.query, attention.key, attention.value)
        )
        attention = attention._replace(
            query=_zeroed(g, query, mask.absorbed_rows), key=key, value=value
        )
        if node.op == ATTENTION:
            out, logsumexp = attention.forward(g)
            return _zeroed(g, _cropped(g, out, node.output), mask.hidden_rows), logsumexp
        grad, out, logsumexp = Gradient.of(inputs)
        grad = _zeroed(g, grad, mask.hidden_rows)
        gradient = Gradient(_padded(g, grad), _padded(g, out), logsumexp)
        padded = list(attention.backward(g, gradient))
        if (rows := mask.absorbed_rows) is not None:
            padded[1] += _key_gradient_of_rows(g, attention._replace(query=query), gradient, rows)
        grads = [_cropped(g, x, like) for x, like in zip(padded, node.outputs, strict=True)]
        return [self._ungrouped(g, x, old) for x, old in zip(grads, node.outputs, strict=True)]

    def _masked(self, g: Builder, node: Node, each: Attention) -> tuple[Attention, masks.Mask]:
        if each.bias is None:
            return each, masks.Mask(None)
        sizes = each.query.shape[2], each.key.shape[2]
        facts = self._facts(Attention.of(node).bias, *sizes)
        mask = masks.safe_mask(g, each.bias, facts, *sizes)
        return each._replace(bias=mask.bias, causal=each.causal or facts.is_causal), mask

    def _grouped(self, g: Builder, node: Node, each: Attention) -> Attention:
        key, value = unrepeated(g, each.key), unrepeated(g, each.value)
        if key is None or value is None or key.shape[1] != value.shape[1]:
            return each
        grads = [x for x in node.outputs[1:] if node.op == ATTENTION_GRAD and x in self._used]
        if any(self._group_sum(x, key.shape[1]) is None for x in grads):
            return each
        return each._replace(key=key, value=value)

    def _group_sum(self, grad: Value, groups: int) -> Node | None:
        """The only reader of a repeated tensor's gradient, if it sums over each group."""
        node, (batch, heads, *rest) = self._sole_users.get(grad), grad.shape
        while node and node.op in ("Cast", "Reshape") and node.output.dtype.is_floating_point:
            node = self._sole_users.get(node.output)
        if node is None or node.op != "ReduceSum":
            return None
        form = node.inputs[0].shape, node.attrs["axes"]
        return node if form == ((batch, groups, heads // groups, *rest), (2,)) else None

    def _ungrouped(self, g: Builder, grad: Value, old: Value) -> Value:
        """A gradient that is already summed over each group takes the place of that sum."""
        if grad.shape == old.shape:
            return grad
        if node := self._group_sum(old, grad.shape[1]):
            self._group_sums[node] = grad
        return g.full(old.shape, 0, old.dtype)  # Nothing will read it.


def _key_gradient_of_rows(g: Builder, each: Attention, gradient: Gradient, rows: Value) -> Value:
    """What absorbed rows add to the keys' gradient, which their zeroed queries have left out.

    Keys of zero give these rows the same scores. A huge logsumexp keeps the other rows finite.
    """
    query, key = g.where(rows, each.query, 0), g.full(each.key.shape, 0, each.key.dtype)
    gradient = gradient._replace(logsumexp=g.where(rows, gradient.logsumexp, _HUGE))
    return each._replace(query=query, key=key).backward(g, gradient)[1]


def _zeroed(g: Builder, x: Value, rows: Value | None) -> Value:
    return x if rows is None else g.where(rows, 0, x)


def _padded(g: Builder, x: Value) -> Value:
    return g.pad(x, [(0, 0), (0, 0), (0, 0), (0, -x.shape[3] % _FEATURES_PER_TILE)])


def _cropped(g: Builder, x: Value, like: Value) -> Value:
    return g.slice(x, 3, 0, like.shape[3])
