"""Trains the weights that an argument was computed from, as in `trainer(model.codes[rows])`.

That computation ran eagerly before the call. So the traced backward pass stops at the argument,
and a host step has torch's autograd carry its gradient on to the weights.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from poptorch_like import _torch
from poptorch_like.compiler.capture.cond import autograd_leaves
from poptorch_like.compiler.capture.effects import Effects
from poptorch_like.ops.ir import TensorType
from poptorch_like.options.errors import Error
from poptorch_like.options.settings import Settings


class GradientSource(NamedTuple):
    """A tensor among the arguments that requires a gradient, as `forward` can tell."""

    position: int
    weights: tuple[str, ...]
    """The trained weights that lead to it."""
    is_leaf: bool


Sources = tuple[GradientSource, ...]


@dataclass
class RunningCall:
    """The real tensors of the call that an executor is running."""

    arguments: Sequence[Tensor] = ()
    weights: Mapping[str, Tensor] = field(default_factory=dict)


def find_sources(tensors: Sequence[Tensor], trained: Mapping[str, Tensor]) -> Sources:
    name_of = {id(weight): name for name, weight in trained.items()}

    def weights_leading_to(tensor: Tensor) -> tuple[str, ...]:
        leaves = autograd_leaves(tensor.grad_fn) if trained and tensor.grad_fn else [tensor]
        return tuple(sorted({name_of[id(x)] for x in leaves if id(x) in name_of}))

    return tuple(
        GradientSource(i, weights_leading_to(tensor), tensor.is_leaf)
        for i, tensor in enumerate(tensors)
        if tensor.requires_grad
    )


class _Receive(torch.autograd.Function):
    """Makes a tensor require a gradient, and hands that over. Unlike a leaf, it may be written."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, _leaf: Tensor, receive: Callable[[Tensor], None]) -> Tensor:
        ctx.mark_dirty(x)
        ctx.receive = receive
        return x

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, None, None]:
        ctx.receive(grads[0])
        return None, None, None


class ArgumentGradients:
    """The gradients of one trace's arguments."""

    def __init__(self, sources: Sources, inputs: Sequence[Tensor], call: RunningCall) -> None:
        self._sources, self._call = {i: weights for i, weights, _ in sources}, call
        self._gradients: dict[int, Tensor] = {}
        with _torch.no_function_modes():
            for i, weights, is_leaf in sources:
                if is_leaf and not weights:
                    inputs[i].requires_grad_()
                    continue
                leaf = torch.zeros((), requires_grad=True)
                _Receive.apply(inputs[i], leaf, lambda x, i=i: self._gradients.update({i: x}))

    def of_weights(
        self,
        effects: Effects,
        weight_types: Mapping[str, TensorType],
        settings: Settings,
        *,
        may_repeat: bool,
    ) -> dict[str, Tensor]:
        """After the backward pass: by name, the gradient that a weight gets through arguments.

        A call that `may_repeat`, as after a wrong count, needs their history a second time.
        """
        indices, call = sorted(filter(self._sources.get, self._gradients)), self._call
        reached = sorted({name for i in indices for name in self._sources[i]})
        if not reached:
            return {}
        if settings.micro_batches_per_call > 1:
            raise Error(
                f"An argument is computed from the trained parameter {reached[0]}, but the call "
                f"is split into {settings.micro_batches_per_call} micro-batches.",
                fix="Use the parameter inside forward and pass indices, or detach() the argument.",
            )

        def backward(*grads: Tensor) -> list[Tensor]:
            outputs = [call.arguments[i] for i in indices]
            inputs = [call.weights[name] for name in reached]
            grads = tuple(grad.to(x.device) for grad, x in zip(grads, outputs, strict=True))
            found = torch.autograd.grad(
                outputs, inputs, grads, retain_graph=may_repeat, materialize_grads=True
            )
            return [grad.to_dense() for grad in found]

        given = [self._gradients[i] for i in indices]
        types = [weight_types[name] for name in reached]
        results = effects.call("The backward pass of an argument", backward, given, types)
        return dict(zip(reached, results, strict=True))
