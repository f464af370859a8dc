"""Traces one micro-batch of a model: forward, and backward if it trains."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from poptorch_like.compiler import names
from poptorch_like.compiler.capture import internals, nest
from poptorch_like.compiler.capture.borrow import borrowed, weight_places
from poptorch_like.compiler.capture.calls import Calls
from poptorch_like.compiler.capture.loss import LossMark, find_loss, seed_for
from poptorch_like.compiler.capture.origins import Origins
from poptorch_like.compiler.capture.recorder import Recorder
from poptorch_like.compiler.capture.trace import Trace, clean_slate
from poptorch_like.ops import context
from poptorch_like.ops.ir import TensorType
from poptorch_like.options.errors import Error
from poptorch_like.options.settings import Settings


@dataclass(frozen=True)
class Subject:
    """What is to be traced."""

    root: nn.Module
    call: Callable[[list[Tensor]], Any]
    """Calls the model with these tensors in its arguments."""
    inputs: Sequence[TensorType]
    """The tensors of one micro-batch."""
    weights: Mapping[str, Tensor]
    """Parameters and buffers, each once."""
    trained: Sequence[str]
    attributes: Mapping[nn.Module, Mapping[str, Any]]
    """Values that modules have during the trace, such as their mode."""


@dataclass(frozen=True)
class Capture:
    """The trace's outputs are a dict by slot name: results, gradients, and what forward wrote."""

    trace: Trace
    inputs: Sequence[TensorType]
    weights: Mapping[str, TensorType]
    result: nest.Nest


def capture(subject: Subject, settings: Settings) -> Capture:
    """Run the model once without data. The model and torch's globals are left as they were."""
    paths = {id(module): path for path, module in subject.root.named_modules()}
    recorder = Recorder(Origins(paths, settings.source_excludes))
    calls = Calls(recorder)
    with clean_slate():
        inputs = [recorder.placeholder(names.input_(i), k) for i, k in enumerate(subject.inputs)]
        weights = {name: _weight(recorder, name, real) for name, real in subject.weights.items()}
        with borrowed(subject.root, recorder.twin, subject.attributes), _recording(calls):
            before = [(*place, place[1][place[2]]) for place in weight_places(subject.root)]
            result = subject.call(inputs)
            results: list[Tensor] = []
            structure = nest.flatten(result, results)
            outputs = {names.output(i): recorder.node(tensor) for i, tensor in enumerate(results)}
            rebound = _rebound_buffers(before, weights)
            if settings.training:
                loss = find_loss(recorder, calls.marks, result, results)
                outputs |= _gradients(recorder, loss, subject, weights)
            for name, fake in weights.items():
                if name in rebound or recorder.was_written(fake):
                    outputs[names.working(name)] = recorder.node(rebound.get(name, fake))
            for i, fake in enumerate(inputs):
                if recorder.was_written(fake):
                    outputs[names.written_input(i)] = recorder.node(fake)
    kinds = {name: TensorType.of(real) for name, real in subject.weights.items()}
    return Capture(Trace.of(recorder.graph, outputs), subject.inputs, kinds, structure)


@contextlib.contextmanager
def _recording(calls: Calls) -> Iterator[None]:
    with (
        # Gradients stay on for inference too: a model may call `autograd.grad`.
        torch.enable_grad(),
        # The CPU's fused attention decomposes to wrong gradients.
        sdpa_kernel(SDPBackend.MATH),
        internals.unchecked_distributions(),
        context.entered(calls),
        calls.recorder.fakes,
        calls.recorder,
        calls,
    ):
        yield


def _weight(recorder: Recorder, name: str, real: Tensor) -> Tensor:
    fake = recorder.placeholder(names.weight(name), TensorType.of(real), real)
    fake.requires_grad_(real.requires_grad)
    vars(fake).update(vars(real) | vars(fake))
    if isinstance(real, nn.Parameter):
        internals.pass_for_parameter(fake)
    for hook in internals.gradient_hooks(real) if real.requires_grad else ():
        fake.register_hook(hook)
    return fake


def _rebound_buffers(
    before: Sequence[tuple[str, dict[str, Any], str, Tensor | None]], weights: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The new value of each buffer that forward replaced with a tensor of the same type."""
    canonical = {id(fake): name for name, fake in weights.items()}
    rebound = {}
    for name, holder, key, old in before:
        new = holder.get(key)
        if new is old:
            continue
        kind = "Parameter" if isinstance(old, nn.Parameter) else "Buffer"
        fix = "Register it with its final shape and dtype, and update it with copy_()."
        if new is None:
            raise Error(f"{kind} {name} is removed from the model in forward.", fix=fix)
        if old is None or kind == "Parameter" or TensorType.of(new) != TensorType.of(old):
            raise Error(f"{kind} {name} is reassigned in forward.", fix=fix)
        rebound[canonical[id(old)]] = new
    return rebound


def _gradients(
    recorder: Recorder, loss: LossMark, subject: Subject, weights: Mapping[str, Tensor]
) -> dict[str, fx.Node]:
    """A weight that the loss does not reach has no gradient, which is not a gradient of zero."""
    if loss.edge is None:
        raise Error(
            "The loss does not depend on any parameter that requires a gradient.",
            loss.source,
            "Check for detach(), no_grad() and frozen layers, or use inferenceModel.",
        )
    seed = seed_for(loss)
    kind = loss.node.meta["type"]
    seed = seed * recorder.placeholder(names.LOSS_SCALE, TensorType(torch.float64, ())).to(
        kind.dtype
    )
    internals.run_backward(loss.edge, seed)
    grads = {name: weights[name].grad for name in subject.trained}
    return {names.gradient(k): recorder.node(grad) for k, grad in grads.items() if grad is not None}
