"""Chooses the objective: the one loss that a training step differentiates."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.autograd.graph import GradientEdge, get_gradient_edge

from poptorch_like import _torch
from poptorch_like.compiler.capture.tracer.graph import ancestors
from poptorch_like.compiler.capture.tracer.recorder import Recorder
from poptorch_like.ops import context
from poptorch_like.ops.ir import Shape
from poptorch_like.ops.ir.symints import shape_to_torch
from poptorch_like.ops.registry import aten
from poptorch_like.options.errors import Error, SourceLine
from poptorch_like.options.log import warn

_KEEPS_VALUE = {
    *(aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze, aten.expand),
    *(aten.clone, aten.alias, aten.detach, aten._to_copy),
}
_MARK_IT = 'poptorch.identity_loss(value, reduction="none")'

_Edge = tuple[Any, int]
"""An autograd node, and the number of one of its forward results."""


class LossMark(NamedTuple):
    """A tensor that may be the objective, as it was before any later write to it."""

    node: fx.Node
    edge: GradientEdge | None
    source: SourceLine | None
    explicit: bool
    """Whether `identity_loss` made it."""

    @classmethod
    def of(cls, recorder: Recorder, tensor: Tensor, explicit: bool) -> "LossMark":
        edge = get_gradient_edge(tensor) if tensor.requires_grad else None
        return cls(recorder.node(tensor), edge, recorder.origin().source, explicit)

    @property
    def shape(self) -> Shape:
        shape: Shape = self.node.meta["type"].shape
        return shape

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


def find_loss(
    recorder: Recorder, marks: Sequence[LossMark], result: Any, outputs: Sequence[Tensor]
) -> LossMark:
    """The objective, given the `marks` of the loss functions called and what forward returned.

    `identity_loss` decides, or else the result's `loss` field, or else what is returned.
    In strict mode the last is PopTorch's rule instead, which looks at the marks alone.
    """
    strict = context.running().settings.parallel.strict
    field = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
    has_field = isinstance(field, Tensor) and field.requires_grad
    if has_field and not any(mark.explicit for mark in marks):
        assert isinstance(field, Tensor)
        return _returned(recorder, field)
    returned = [_returned(recorder, tensor) for tensor in outputs if tensor.requires_grad]
    candidates = _outermost(marks)
    if not strict:
        candidates = _Choice(marks, returned).candidates() or candidates[:1]
    if not candidates:
        scalar = "" if strict else "return it as a scalar, "
        raise Error(
            "Couldn't find a loss in the model's forward, so there is nothing to train on.",
            recorder.origin().source,
            f"Compute the loss inside forward, and {scalar}use a torch loss such as "
            'nn.CrossEntropyLoss, or mark it with poptorch.identity_loss(value, reduction="mean").',
        )
    if len(candidates) > 1:
        lines = "\n".join(_described(recorder, each, outputs) for each in candidates)
        total = "Combine them and mark the total" if strict else "Return their total, or mark it"
        raise Error(
            f"Multiple independent losses found in the model's forward:\n{lines}",
            fix=f"{total} with {_MARK_IT}. "
            + ("Compute a metric outside the model." if strict else "Detach what is a metric."),
        )
    (loss,) = candidates
    if strict or loss.explicit:
        if source := _returned_instead(loss, [each.node for each in returned]):
            warn(
                f"The model returns a value computed from its loss (at {source}), but trains on "
                f"the bare loss (at {loss.source}). To train on the returned value, wrap it in "
                f"{_MARK_IT}."
            )
    elif loss.edge and not any(_edge(each) == _edge(loss) for each in returned):
        floats = [recorder.node(tensor) for tensor in outputs if tensor.is_floating_point()]
        if source := _returned_instead(loss, floats):
            raise Error(
                f"The model returns only a detached value computed from its loss (at {loss.source})"
                ", so it is unclear which of the two to train on.",
                source,
                f"Return the loss without detach(), or mark it with {_MARK_IT}.",
            )
    return loss


class _Choice:
    """Narrows the torch losses called and the differentiable tensors returned to the objective."""

    def __init__(self, marks: Sequence[LossMark], returned: Sequence[LossMark]) -> None:
        self._marks, self._returned = [mark for mark in marks if mark.edge], returned
        self._behind_outputs = _upstream_edges(returned)
        self._marked = {_edge(mark) for mark in self._marks}

    def candidates(self) -> list[LossMark]:
        """Those that feed no other. It is a single one unless the objective is ambiguous."""
        losses = _outermost(self._marks)
        if explicit := [mark for mark in losses if mark.explicit]:
            if len(explicit) == 1:
                return explicit
            losses = explicit
        # What goes into a torch loss is a prediction or a part, even if that loss is a metric.
        inner = _feeding(self._marks)
        values = [each for each in self._returned if self._may_be_loss(each)]
        values = [each for each in values if each.node not in inner]
        values = _unless(self._is_summary, values)
        found = list({_edge(each): each for each in (*values, *losses)}.values())
        found = _unless(self._is_detached_metric, found) or found
        feeding = _upstream_edges(found, inclusive=False)
        found = _unless(lambda each: _edge(each) in feeding, found)
        if len(found) == 1:
            return found
        found = _unless(lambda each: self._reports_a_part(each, found), found) or found
        return _unless(lambda each: self._is_unreduced(each, found), found)

    def _may_be_loss(self, value: LossMark) -> bool:
        """A scalar may, and so may a tensor of any shape that is computed from a torch loss."""
        if not value.shape or not self._marked.isdisjoint(_upstream_edges([value])):
            return True
        # A batch of one score has one element too, but has not met the labels.
        inputs = _placeholders(value)
        return value.numel == 1 and not any(inputs < _placeholders(m) for m in self._marks)

    def _is_summary(self, value: LossMark) -> bool:
        """Whether `value` is a mere function of another returned loss, as its perplexity is."""
        if _edge(value) in self._marked:
            return False
        for loss in self._returned:
            if loss.numel == value.numel and _is_function_of(value, loss):
                # A returned score is no loss: the value that compares it to its label is.
                is_torch_loss = not self._marked.isdisjoint(_upstream_edges([loss]))
                if is_torch_loss or _placeholders(value) <= _placeholders(loss):
                    return True
        return False

    def _is_detached_metric(self, loss: LossMark) -> bool:
        return _edge(loss) not in self._behind_outputs and bool(loss.node.users)

    def _reports_a_part(self, value: LossMark, rivals: Sequence[LossMark]) -> bool:
        """Whether `value` is a mere function of terms of a rival, as a weighted penalty is."""
        return any(
            self._has_only_terms_of(value, rival) and not self._has_only_terms_of(rival, value)
            for rival in rivals
        )

    def _has_only_terms_of(self, value: LossMark, total: LossMark) -> bool:
        """Whether it adds no weight and no torch loss to the losses and scalars in `total`."""
        terms = {x for x in _upstream_edges([total]) if x in self._marked or _is_scalar(x)}
        own = _upstream_edges([value], barriers=terms) - terms
        return self._marked.isdisjoint(own) and all(map(_sources, own))

    def _is_unreduced(self, value: LossMark, rivals: Sequence[LossMark]) -> bool:
        """Whether `value` has several elements, and a scalar rival comes from its torch loss."""
        scalars = [rival for rival in rivals if rival.numel == 1]
        shared = self._marked & _upstream_edges([value]) & _upstream_edges(scalars)
        return value.numel != 1 and bool(shared)


def _returned(recorder: Recorder, tensor: Tensor) -> LossMark:
    mark = LossMark.of(recorder, tensor, explicit=False)
    origin = mark.node.meta.get("origin")
    return mark._replace(source=origin.source if origin else None)


def _unless(is_dropped: Callable[[LossMark], bool], losses: Sequence[LossMark]) -> list[LossMark]:
    return [loss for loss in losses if not is_dropped(loss)]


def _feeding(marks: Sequence[LossMark]) -> set[fx.Node]:
    return ancestors(source for mark in marks for source in mark.node.all_input_nodes)


def _outermost(marks: Sequence[LossMark]) -> list[LossMark]:
    """The marks that feed no other."""
    feeding = _feeding(marks)
    return list({mark.node: mark for mark in marks if mark.node not in feeding}.values())


def _placeholders(loss: LossMark) -> set[fx.Node]:
    """The inputs and weights that `loss` is computed from."""
    return {node for node in ancestors([loss.node]) if node.op == "placeholder"}


def _edge(loss: LossMark) -> _Edge:
    assert loss.edge is not None
    return loss.edge.node, loss.edge.output_nr


def _is_scalar(edge: _Edge) -> bool:
    return math.prod(_torch.result_shape(*edge)) == 1


def _sources(edge: _Edge) -> list[_Edge]:
    return [source for source in edge[0].next_functions if source[0] is not None]


def _upstream_edges(
    losses: Sequence[LossMark], *, inclusive: bool = True, barriers: Container[_Edge] = ()
) -> set[_Edge]:
    """All that a gradient from `losses` reaches, without passing through `barriers`."""
    pending = [*map(_edge, losses)]
    if not inclusive:
        pending = [source for edge in pending for source in _sources(edge)]
    found = set()
    while pending:
        if (edge := pending.pop()) not in found:
            found.add(edge)
            pending += () if edge in barriers else _sources(edge)
    return found


def _is_function_of(value: LossMark, loss: LossMark) -> bool:
    """Whether `value` is another tensor than `loss`, and all its gradient flows through that."""
    barrier = _edge(loss)
    upstream = _upstream_edges([value], barriers={barrier})
    return (
        _edge(value) != barrier and barrier in upstream and all(map(_sources, upstream - {barrier}))
    )


def _described(recorder: Recorder, loss: LossMark, outputs: Sequence[Tensor]) -> str:
    nodes = [recorder.node(tensor) for tensor in outputs]
    name = f"output {nodes.index(loss.node)}" if loss.node in nodes else "a loss, not returned"
    return f"- {name}" + (f", from\n{loss.source.quoted()}" if loss.source else "")


def _returned_instead(loss: LossMark, returned: Sequence[fx.Node]) -> SourceLine | None:
    """The line of a value that is computed from `loss`, and returned while `loss` is not."""
    nodes = [_without_copies(node, loss.node) for node in returned]
    extended = [node for node in nodes if loss.node in ancestors([node])]
    return extended[0].meta["origin"].source if extended and loss.node not in extended else None


def _without_copies(node: fx.Node, until: fx.Node) -> fx.Node:
    while node is not until and getattr(node.target, "overloadpacket", None) in _KEEPS_VALUE:
        node = node.all_input_nodes[0]
    return node


def seed_for(loss: LossMark) -> Tensor:
    """The gradient that the backward pass starts with: that of the loss's sum."""
    return torch.ones(shape_to_torch(loss.shape), dtype=loss.node.meta["type"].dtype)
