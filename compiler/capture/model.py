"""Traces one micro-batch of a model: forward, and backward if it trains."""

import contextlib
import functools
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
from poptorch_like.compiler.capture.fingerprint import Fingerprint
from poptorch_like.compiler.capture.loss import LossMark, find_loss, seed_for
from poptorch_like.compiler.capture.python import pytree
from poptorch_like.compiler.capture.python.parameters import Weights
from poptorch_like.compiler.capture.python.state import PythonGuards, PythonState
from poptorch_like.compiler.capture.tracer.graph import as_module
from poptorch_like.compiler.capture.tracer.origins import Origins
from poptorch_like.compiler.capture.tracer.recorder import Recorder, clean_slate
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
    """A finished trace, which is all that lowering needs to know of the model."""

    module: fx.GraphModule
    """It returns a dict by slot name: the results, the gradients, and what forward wrote."""
    inputs: Sequence[TensorType]
    weights: Mapping[str, TensorType]
    results: Sequence[str]
    """The slots of the tensors that forward returns."""
    missing: Sequence[MissingOp]
    """If there are any, the trace serves only to find the others."""
    activations: Sequence[str]
    prints: Sequence[Print]
    host_functions: Mapping[str, HostFunction]


@contextlib.contextmanager
def tracing(request: TraceRequest, settings: Settings) -> Iterator["Trace"]:
    """Run forward once without data. On leaving, the model and the globals are as they were."""
    with clean_slate(), contextlib.ExitStack() as undo:
        yield Trace(request, settings, undo)


class Trace:
    """A traced forward pass. The backward pass is traced when it is first needed."""

    def __init__(
        self, request: TraceRequest, settings: Settings, undo: contextlib.ExitStack
    ) -> None:
        self._request, self._settings, self.inputs = request, settings, request.inputs
        paths = {id(module): path for path, module in request.root.named_modules()}
        self._origins = Origins(paths, settings)
        self._recorder = recorder = Recorder(self._origins)
        recorder.keeps_tensors = bool(settings.anchors)
        trained = (request.weights[name] for name in request.trained)
        self._python_state = PythonState(request.root, request.attributes, trained)
        inputs = [recorder.placeholder(names.input_(i), t) for i, t in enumerate(request.inputs)]
        self._weights = Weights(recorder, undo, request.root, request.weights, request.attributes)
        _refuse_shared_statistics(request.root, settings)
        self._calls = Calls(recorder, self._weights, settings)
        self._effects = Effects(recorder, self._weights)
        self.weight_types = self._weights.kinds
        self.external, self.host_functions = self._weights.external, self._effects.functions
        self._hooks_before = _torch.hooks_made()
        with self._recording():
            self._forward(inputs)

    def fingerprint(self) -> Fingerprint | None:
        """Equal for traces that compile to the same programs. None if operators are missing.

        The backward pass is traced for this only if Python can steer it.
        """
        loss, outline = self._pending_loss, None
        with self._recording():
            if loss and loss.edge and self._hooks_before == _torch.hooks_made():
                weights = self._request.weights.values()
                outline = fingerprint.backward_outline(self._recorder, loss.edge, weights)
            if outline is None:
                self._backward()
            facts = (self._all_outputs(), outline, loss and loss.node, self._effects.prints)
        if self._recorder.missing:
            return None
        return fingerprint.fingerprint(self._recorder.graph, facts)

    def finish(self) -> Capture:
        """The graph of forward and backward. Nothing more can be traced afterwards."""
        with self._recording():
            self._backward()
            outputs = self._all_outputs()
        _ = self.python_guards  # They read the graph, which is about to be pruned.
        return Capture(
            as_module(self._recorder.graph, outputs),
            self.inputs,
            self.weight_types,
            self._results,
            list(self._recorder.missing.values()),
            self._activations,
            self._effects.prints,
            self.host_functions,
        )

    @functools.cached_property
    def python_guards(self) -> PythonGuards:
        return self._python_state.guards_for(self._recorder)

    def _forward(self, inputs: list[Tensor]) -> None:
        recorder, settings = self._recorder, self._settings
        placeholders = list(map(recorder.node, inputs))
        # These keep the caller's view of the inputs, whatever `t_()` or `resize_()` forward calls.
        self._given = [fake.detach() for fake in inputs]
        if settings.synthetic_data:
            # Nothing is fed, so other inputs are zero, which is a valid index.
            inputs = [torch.randn_like(x) if x.is_floating_point() else x for x in inputs]
        returned = self._request.call(inputs)
        results: list[Tensor] = []
        self.result = pytree.flatten(returned, results)
        """The containers around the tensors that forward returns."""
        results = [self._weights.to_fake(tensor) for tensor in results]
        overlap.note_misplaced(recorder, placeholders, results)
        self._outputs = {names.output(i): recorder.node(x) for i, x in enumerate(results)}
        self._results = list(self._outputs)
        self._pending_loss: LossMark | None = None
        """The loss, until its backward pass has been traced."""
        if settings.training:
            self._pending_loss = find_loss(recorder, self._calls.marks, returned, results)
        named = activations.named(recorder.graph)
        wanted = (each.long_name for each in settings.anchors)
        activations.anchor(recorder, named, wanted, self._outputs)
        self._activations = list(named)

    def _backward(self) -> None:
        loss, self._pending_loss = self._pending_loss, None
        if loss:
            self._outputs |= _gradients(self._recorder, loss, self._request.trained, self._weights)

    def _all_outputs(self) -> dict[str, fx.Node]:
        return self._outputs | self._writes | self._effects.outputs()

    @functools.cached_property
    def _writes(self) -> dict[str, fx.Node]:
        """The new values of the weights and the inputs that forward wrote to, by slot."""
        recorder = self._recorder
        writes = {names.working(name): node for name, node in self._weights.changed().items()}
        for i, fake in enumerate(self._given):
            if recorder.memory.version(fake):
                writes[names.written_input(i)] = recorder.node(fake)
        return writes

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        try:
            with _modes(self._calls), self._effects.collected():
                yield
        except Exception as error:
            # The shapes that a missing op left behind were a guess, and may be the cause.
            if self._recorder.missing:
                raise self._recorder.refusal() from None
            if re.search("its data is not allocated|Cannot access data pointer", str(error)):
                raise Error(
                    "This reads a tensor's memory, which a trace does not have.",
                    self._origins.line_of(error),
                    "Compute with torch operators: torch.stack([a, b]) for torch.Tensor([a, b]), "
                    "say. poptorch.CPU runs other Python on real values.",
                ) from None
            raise


def _refuse_shared_statistics(root: nn.Module, settings: Settings) -> None:
    replicas = settings.replication_factor * settings.parallel.processes
    if replicas > 1 and any(isinstance(m, nn.SyncBatchNorm) and m.training for m in root.modules()):
        raise Error(
            f"A compiled SyncBatchNorm cannot share its statistics among {replicas} replicas.",
            fix="Use BatchNorm for statistics per replica, GroupNorm, or one replica with a "
            "larger batch.",
        )


@contextlib.contextmanager
def _modes(calls: Calls) -> Iterator[None]:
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
        needed = cond.guard_sources(loss.edge.node)
        leaves = {name: needed.get(id(weights.fake(name))) for name in trained}
        uses = {names.uses(k): x.to(torch.float32) for k, x in leaves.items() if x is not None}
    _torch.run_backward(loss.edge, seed)
    found = {names.gradient(name): weights.gradient(name) for name in trained} | uses
    return {slot: recorder.node(value) for slot, value in found.items() if value is not None}
