"""Chooses the one loss that a training step differentiates."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.autograd.graph import GradientEdge, get_gradient_edge

from poptorch_like.compiler.capture.tracer.recorder import Recorder, ancestors
from poptorch_like.ops.registry import aten
from poptorch_like.options.errors import Error, SourceLine
from poptorch_like.options.log import warn

_KEEPS_VALUE = {
    *(aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze, aten.expand),
    *(aten.clone, aten.alias, aten.detach, aten._to_copy),
}


class LossMark(NamedTuple):
    """What a loss function returned, as it was before any later write to it."""

    node: fx.Node
    edge: GradientEdge | None
    source: SourceLine | None
    explicit: bool

    @classmethod
    def of(cls, recorder: Recorder, tensor: Tensor, explicit: bool) -> "LossMark":
        edge = get_gradient_edge(tensor) if tensor.requires_grad else None
        return cls(recorder.node(tensor), edge, recorder.origin().source, explicit)


def find_loss(
    recorder: Recorder, marks: Sequence[LossMark], result: Any, outputs: Sequence[Tensor]
) -> LossMark:
    """The result's own `loss`, or else the one mark that feeds no other."""
    named = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
    is_scalar = isinstance(named, Tensor) and named.numel() == 1 and named.requires_grad
    if is_scalar and not any(mark.explicit for mark in marks):
        assert isinstance(named, Tensor)
        return LossMark.of(recorder, named, explicit=False)
    feeding = ancestors(source for mark in marks for source in mark.node.all_input_nodes)
    final = list({mark.node: mark for mark in marks if mark.node not in feeding}.values())
    if not final:
        raise Error(
            "Couldn't find a loss in the model's forward, so there is nothing to train on.",
            recorder.origin().source,
            "Compute the loss inside forward with a torch loss, such as nn.CrossEntropyLoss, or "
            'mark your own with poptorch.identity_loss(value, reduction="mean").',
        )
    if len(final) > 1:
        lines = "\n".join(mark.source.quoted() for mark in final if mark.source)
        raise Error(
            f"Multiple independent losses found in the model's forward:\n{lines}",
            fix='Combine them and mark the total: poptorch.identity_loss(a + b, reduction="none"). '
            "Compute a loss that is only a metric outside the model.",
        )
    _warn_if_extended(recorder, final[0], outputs)
    return final[0]


def _warn_if_extended(recorder: Recorder, loss: LossMark, outputs: Sequence[Tensor]) -> None:
    for tensor in outputs:
        node = recorder.node(tensor)
        while (
            node is not loss.node and getattr(node.target, "overloadpacket", None) in _KEEPS_VALUE
        ):
            node = node.all_input_nodes[0]
        if tensor.requires_grad and node is not loss.node and loss.node in ancestors([node]):
            warn(
                f"The model returns a value computed from its loss (at {node.meta['origin'].source}"
                f"), but trains on the loss itself (at {loss.source}). To train on the returned "
                'value, wrap it in poptorch.identity_loss(value, reduction="none").'
            )
            return


def seed_for(loss: LossMark) -> Tensor:
    """The gradient that the backward pass starts with: that of the loss's sum."""
    loss_type = loss.node.meta["type"]
    return torch.ones(loss_type.shape, dtype=loss_type.dtype)
