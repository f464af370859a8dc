"""Traces one micro-batch of a model: forward, and backward if it trains."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from poptorch_like import _torch
from poptorch_like.compiler import names
from poptorch_like.compiler.capture import activations, cond, fingerprint, overlap
from poptorch_like.compiler.capture.calls import Calls
from poptorch_like.compiler.capture.effects import Effects, HostFunction
from poptorch_like.compiler.capture.loss import LossMark, find_loss, seed_for
from poptorch_like.compiler.capture.python import pytree
from poptorch_like.compiler.capture.python.parameters import ExternalWeights, Weights
from poptorch_like.compiler.capture.python.state import PythonGuards, PythonState
from poptorch_like.compiler.capture.tracer.origins import Origins
from poptorch_like.compiler.capture.tracer.recorder import Recorder, Trace, clean_slate
from poptorch_like.compiler.executable import Print
from poptorch_like.ops import context
from poptorch_like.ops.ir import TensorType
from poptorch_like.options.errors import Error, MissingOp
from poptorch_like.options.settings import Settings


@dataclass(frozen=True)
class TraceRequest:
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
    result: pytree.TreeSpec
    external: ExternalWeights
    python_guards: PythonGuards
    missing: Sequence[MissingOp]
    """If there are any, the trace serves only to find the others."""
    activations: Sequence[str]
    prints: Sequence[Print]
    host_functions: Mapping[str, HostFunction]


Lookup = Callable[[Callable[[], fingerprint.Fingerprint], Mapping[str, TensorType]], bool]
"""Says whether the cache has the executable, given the fingerprint's maker and the weight types."""


def capture(request: TraceRequest, settings: Settings, lookup: Lookup | None = None) -> Capture:
    """Run the model once without data. The model and the globals are left as they were.

    If `lookup` knows the executable, the trace may lack its backward pass.
    """
    paths = {id(module): path for path, module in request.root.named_modules()}
    origins = Origins(paths, settings)
    recorder = (fingerprint.NumberingRecorder if lookup else Recorder)(origins)
    recorder.keeps_tensors = bool(settings.anchors)
    with clean_slate(), contextlib.ExitStack() as undo:
        trained = (request.weights[name] for name in request.trained)
        snapshot = PythonState(request.root, request.attributes, trained)
        inputs = [recorder.placeholder(names.input_(i), t) for i, t in enumerate(request.inputs)]
        weights = Weights(recorder, undo, request.root, request.weights, request.attributes)
        _refuse_shared_statistics(request.root, settings)
        calls = Calls(recorder, weights, settings)
        effects = Effects(recorder, weights)
        try:
            with _recording(calls), effects.collected():
                structure, outputs, named = _run(request, inputs, calls, effects, lookup)
        except Exception as error:
            # The shapes that a missing op left behind were a guess, and may be the cause.
            if recorder.missing:
                raise recorder.refusal() from None
            if re.search("its data is not allocated|Cannot access data pointer", str(error)):
                raise Error(
                    "This reads a tensor's memory, which a trace does not have.",
                    origins.line_of(error),
                    "Compute with torch operators: torch.stack([a, b]) for torch.Tensor([a, b]), "
                    "say. poptorch.CPU runs other Python on real values.",
                ) from None
            raise
        python_guards = snapshot.guards_for(recorder)
    trace, missing = Trace.of(recorder.graph, outputs), list(recorder.missing.values())
    return Capture(
        trace,
        request.inputs,
        weights.kinds,
        structure,
        weights.external,
        python_guards,
        missing,
        named,
        effects.prints,
        effects.functions,
    )


def _refuse_shared_statistics(root: nn.Module, settings: Settings) -> None:
    replicas = settings.replication_factor * settings.parallel.processes
    if replicas > 1 and any(isinstance(m, nn.SyncBatchNorm) and m.training for m in root.modules()):
        raise Error(
            f"A compiled SyncBatchNorm cannot share its statistics among {replicas} replicas.",
            fix="Use BatchNorm for statistics per replica, GroupNorm, or one replica with a "
            "larger batch.",
        )


def _run(
    request: TraceRequest,
    inputs: list[Tensor],
    calls: Calls,
    effects: Effects,
    lookup: Lookup | None,
) -> tuple[pytree.TreeSpec, dict[str, fx.Node], list[str]]:
    """The structure of the result, the trace's outputs, and the names of the activations."""
    recorder, weights, settings = calls.recorder, calls.weights, calls.settings
    # These keep the caller's view of the inputs, whatever `t_()` or `resize_()` forward calls.
    given = [fake.detach() for fake in inputs]
    hooks = fingerprint.hooks_made()
    if settings.synthetic_data:
        # Nothing is fed, so other inputs are zero, which is a valid index.
        inputs = [torch.randn_like(x) if x.is_floating_point() else x for x in inputs]
    result = request.call(inputs)
    results: list[Tensor] = []
    structure = pytree.flatten(result, results)
    results = [weights.to_fake(tensor) for tensor in results]
    overlap.note_misplaced(recorder, results)
    outputs = {names.output(i): recorder.node(tensor) for i, tensor in enumerate(results)}
    loss = find_loss(recorder, calls.marks, result, results) if settings.training else None
    named = activations.named(recorder.graph)
    activations.anchor(recorder, named, (each.long_name for each in settings.anchors), outputs)
    outline = None
    if lookup and loss and loss.edge and hooks == fingerprint.hooks_made():
        outline = fingerprint.backward_outline(recorder, loss.edge, request.weights.values())
    if loss and outline is None:
        outputs |= _gradients(recorder, loss, request.trained, weights)
    outputs |= {names.working(name): node for name, node in weights.changed().items()}
    for i, fake in enumerate(given):
        if recorder.memory.version(fake):
            outputs[names.written_input(i)] = recorder.node(fake)
    if lookup and not recorder.missing:
        facts = (outputs | effects.outputs(), outline, loss and loss.node, effects.prints)
        with _torch.real_tensors():
            known = lookup(lambda: fingerprint.fingerprint(recorder.graph, facts), weights.kinds)
        outline = None if known else outline
    if loss and outline is not None:
        outputs |= _gradients(recorder, loss, request.trained, weights)
    return structure, outputs | effects.outputs(), list(named)


@contextlib.contextmanager
def _recording(calls: Calls) -> Iterator[None]:
    with (
        # Gradients stay on for inference too: a model may call `autograd.grad`.
        torch.enable_grad(),
        # The CPU's fused attention decomposes to wrong gradients.
        sdpa_kernel(SDPBackend.MATH),
        _without_fast_path(),
        _torch.unchecked_distributions(),
        context.entered(calls),
        calls.recorder.fakes,
        calls.recorder,
        calls,
    ):
        yield


@contextlib.contextmanager
def _without_fast_path() -> Iterator[None]:
    """In eval mode, `nn.TransformerEncoder` would read its padding mask to drop the padding."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


def _gradients(
    recorder: Recorder, loss: LossMark, trained: Sequence[str], weights: Weights
) -> dict[str, fx.Node]:
    """A weight that the loss does not reach has no gradient, which is not a gradient of zero."""
    if loss.edge is None:
        raise Error(
            "The loss does not depend on any parameter that requires a gradient.",
            loss.source,
            "Check for detach(), no_grad() and frozen layers, or use inferenceModel.",
        )
    seed = seed_for(loss)
    loss_type = loss.node.meta["type"]
    # These calls are ours: no casting policy or floating-point trap is meant for them.
    with _torch.no_function_modes():
        scale = recorder.placeholder(names.LOSS_SCALE, TensorType(torch.float64, ()))
        seed = seed * scale.to(loss_type.dtype)
        cond.guard_sources(loss.edge.node)
    _torch.run_backward(loss.edge, seed)
    grads = {name: weights.gradient(name) for name in trained}
    return {names.gradient(k): recorder.node(grad) for k, grad in grads.items() if grad is not None}
