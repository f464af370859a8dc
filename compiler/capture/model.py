"""Traces one micro-batch of a model: forward, and backward if it trains."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, fx, nn

from poptorch_like import _torch
from poptorch_like.compiler import names
from poptorch_like.compiler.capture import (
    activations,
    cond,
    fingerprint,
    for_loop,
    overlap,
    replica_groups,
)
from poptorch_like.compiler.capture.argument_gradients import (
    ArgumentGradients,
    RunningCall,
    Sources,
)
from poptorch_like.compiler.capture.calls import Calls, reads_memory
from poptorch_like.compiler.capture.devices import Devices
from poptorch_like.compiler.capture.effects import Effects, HostFunction
from poptorch_like.compiler.capture.fingerprint import Fingerprint
from poptorch_like.compiler.capture.loss import LossMark, find_loss, seed_for
from poptorch_like.compiler.capture.python import pytree
from poptorch_like.compiler.capture.python.guard_maker import AUTOCAST_DEVICES
from poptorch_like.compiler.capture.python.parameters import Weights
from poptorch_like.compiler.capture.python.stand_ins import StandIn, left_unread
from poptorch_like.compiler.capture.python.trace import Changing, PythonCall, PythonTrace
from poptorch_like.compiler.capture.tracer import subclasses
from poptorch_like.compiler.capture.tracer.aliasing import Alias
from poptorch_like.compiler.capture.tracer.counts import Counts
from poptorch_like.compiler.capture.tracer.graph import as_module
from poptorch_like.compiler.capture.tracer.origins import Origins
from poptorch_like.compiler.capture.tracer.recorder import Recorder, clean_slate
from poptorch_like.compiler.capture.wanted import wanted_parts
from poptorch_like.compiler.executable import Print
from poptorch_like.ops import context
from poptorch_like.ops.ir import TensorType, symints
from poptorch_like.ops.ir.size import SizeNeeded
from poptorch_like.ops.ir.variables import Variables
from poptorch_like.ops.loops import MustUnroll
from poptorch_like.ops.overrides.attention import math_attention_only
from poptorch_like.options.enums import OutputMode
from poptorch_like.options.errors import Error, MissingOp, SourceLine
from poptorch_like.options.settings import Settings


@dataclass(frozen=True)
class TraceRequest:
    """What is to be traced."""

    root: nn.Module
    arguments: Callable[[list[Tensor]], inspect.BoundArguments]
    """Makes the model's arguments, with these tensors in them."""
    inputs: Sequence[TensorType]
    """The tensors of one micro-batch."""
    weights: Mapping[str, Tensor]
    """Parameters and buffers, each once."""
    trained: Sequence[str]
    modes: Mapping[nn.Module, bool]
    """Whether each module is in training mode during the trace."""
    strides: Sequence[Sequence[int] | None] = ()
    """Of each of the `inputs`, if they are special."""
    aliases: Sequence[Alias] = ()
    """The weights and the inputs that share memory."""
    sources: Sources = ()
    """The inputs that require gradients."""
    running_call: RunningCall = dataclasses.field(default_factory=RunningCall)
    autocast: Mapping[str, torch.dtype] = dataclasses.field(default_factory=dict)
    """The device types for which the caller has `torch.autocast` on, with its dtypes."""
    targets_cuda: bool = False
    has_gradients: bool = True
    """They stay on for inference too, since a model may call `autograd.grad`."""
    changing: Changing = dataclasses.field(default_factory=Changing)
    written: Sequence[Tensor] = ()
    """Plain tensors that forward writes to in place, and that are therefore traced as buffers."""
    does_writes: bool = True
    """Whether the programs compute the tensors that forward stores in Python's state."""
    folds_buffers: bool = False
    """Whether buffers are constants. Such a trace is only compared with another, and never run."""
    variables: Variables | None = None
    """The symbols in the shapes of `inputs`, and the counts, if there are any."""
    counts: Counts | None = None
    """Set if sizes may depend on the data."""
    specs: Sequence[pytree.TreeSpec] = ()
    """The structure of the arguments. A result that is one of their containers refers to it."""
    unrolled: frozenset[SourceLine | None] = frozenset()
    """The user's lines whose loops have to be unrolled."""
    module: nn.Module | None = None
    """The part of `root` that is called in its place."""


@dataclass(frozen=True)
class Capture:
    """A finished trace, which is all that lowering needs to know of the model."""

    module: fx.GraphModule
    """It returns a dict by slot name: the results, the gradients, and what forward wrote."""
    inputs: Sequence[TensorType]
    weights: Mapping[str, TensorType]
    results: Sequence[str]
    """The slots of the tensors that forward returns."""
    stored: Sequence[str]
    """The slots of the tensors that forward stores in Python's state."""
    missing: Sequence[MissingOp]
    """If there are any, the trace serves only to find the others."""
    activations: Sequence[str]
    prints: Sequence[Print]
    host_functions: Mapping[str, HostFunction]
    variables: Variables | None


@contextlib.contextmanager
def tracing(request: TraceRequest, settings: Settings) -> Iterator["Trace"]:
    """Run forward once without data. On leaving, the model and the globals are as they were."""
    while True:
        with clean_slate(), _torch.without_dynamo(), contextlib.ExitStack() as undo:
            if request.variables:
                undo.enter_context(symints.passing_for_ints())
            try:
                trace = Trace(request, settings, undo)
            except MustUnroll as loop:
                request = dataclasses.replace(request, unrolled=request.unrolled | {loop.source})
                continue
            yield trace
            return


class Trace:
    """A traced forward pass. The backward pass is traced when it is first needed."""

    def __init__(
        self, request: TraceRequest, settings: Settings, undo: contextlib.ExitStack
    ) -> None:
        self._request, self._settings, self.inputs = request, settings, list(request.inputs)
        self.variables = request.variables
        paths = {id(module): path for path, module in request.root.named_modules()}
        self._origins = Origins(paths, settings)
        self._recorder = recorder = Recorder(self._origins, request.variables)
        if request.counts:
            is_one_step = settings.device_iterations == settings.parallel.processes == 1
            request.counts.begin(recorder, can_repeat=is_one_step and request.does_writes)
            recorder.size_of = request.counts.size
        recorder.keeps_tensors = bool(settings.anchors)
        self._python = python = PythonTrace(recorder, self.inputs, request.changing)
        recorder.aliases = {alias.slot: alias for alias in request.aliases}
        inputs = [
            recorder.placeholder(names.input_(i), tensor_type, strides=strides)
            for i, (tensor_type, strides) in enumerate(zip_longest(request.inputs, request.strides))
        ]
        self._weights = Weights(
            recorder, undo, request.root, request.weights, request.modes, python, request.trained
        )
        if request.folds_buffers:
            self._weights.fold_buffers()
        for tensor in request.written:
            self._weights.add_external(tensor)
        _refuse_shared_statistics(request.root, settings)
        devices = Devices(request.weights.values(), request.targets_cuda, undo)
        self._calls = Calls(recorder, self._weights, devices, settings)
        self._calls.unrolled, self._calls.incomparable = request.unrolled, python.state.incomparable
        self._effects = Effects(recorder, self._weights)
        self.weight_types = self._weights.types
        self.external, self.host_functions = self._weights.external, self._effects.functions
        self._stand_ins: list[StandIn] = []
        self._hooks_before = _torch.hooks_made()
        undo.callback(python.restore)
        with self._recording():
            try:
                self._forward(inputs)
            except MustUnroll:
                python.is_abandoned = True
                raise

    def reached_weights(self) -> set[str]:
        """The trained weights that the loss depends on. Ask before the backward pass is traced."""
        loss = self._pending_loss
        leaves = set(map(id, cond.autograd_leaves(loss.edge.node) if loss and loss.edge else ()))
        return {name for name in self._request.trained if id(self._weights.fake(name)) in leaves}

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
        quotients = self.variables and self.variables.definitions()
        return fingerprint.fingerprint(self._recorder.graph, (facts, quotients))

    def finish(self) -> Capture:
        """The graph of forward and backward. Nothing more can be traced afterwards."""
        with self._recording():
            self._backward()
            outputs = self._all_outputs()
        return Capture(
            as_module(self._recorder.graph, outputs),
            self.inputs,
            self.weight_types,
            self._results,
            list(self._stored),
            list(self._recorder.missing.values()),
            self._activations,
            self._effects.prints,
            self.host_functions,
            self._request.variables,
        )

    def revised_request(self, caller_has_gradients: bool) -> TraceRequest | None:
        """If the trace has shown its request to be wrong, the one to trace in its place."""
        request, python = self._request, self._python
        if self._recorder.missing and len(self.inputs) > len(request.inputs):
            return dataclasses.replace(request, changing=Changing())
        if request.has_gradients and not caller_has_gradients and python.asks_for_grad_mode():
            return dataclasses.replace(request, has_gradients=False)
        if written := python.tensors.written(self._weights.is_weight):
            return dataclasses.replace(request, written=[*request.written, *written])
        return None

    @property
    def changes_python(self) -> bool:
        """Whether forward has changed Python's state, so that another trace may follow soon."""
        return self._python.has_changes

    @property
    def rebound(self) -> list[tuple[dict[str, Any], str]]:
        """The dict and the key of each buffer that forward assigns."""
        return self._weights.rebound

    def python_call(self) -> PythonCall:
        """The guards and the writes. They can be made only after `tracing` has been left."""
        return self._python.finish(self._weights.is_weight)

    def _forward(self, inputs: list[Tensor]) -> None:
        recorder, settings = self._recorder, self._settings
        placeholders = list(map(recorder.node, inputs))
        # These keep the caller's view of the inputs, whatever `t_()` or `resize_()` forward calls.
        self._given = [fake.detach() for fake in inputs]
        if settings.synthetic_data:
            # Nothing is fed, so other inputs are zero, which is a valid index.
            inputs = [torch.randn_like(x) if x.is_floating_point() else x for x in inputs]
        request = self._request
        self._argument_gradients = ArgumentGradients(request.sources, inputs, request.running_call)
        bound = request.arguments(inputs)
        containers, unread = self._parts_of(tuple(bound.arguments.values()))
        refuse_writes = replica_groups.select_rows(recorder, self._weights, settings)
        self._python.start(request.root, request.weights, request.trained, bound.arguments)
        with (
            torch.set_grad_enabled(request.has_gradients),
            autocast_as(request.autocast),
            self._python.running(),
        ):
            module = request.root if request.module is None else request.module
            returned = module(*bound.args, **bound.kwargs)
        for_loop.require_no_escapes(recorder.graph)
        refuse_writes()
        self._python.note_result(returned)
        results: list[Tensor] = []
        wanted = wanted_parts(returned, settings.outputs) if settings.outputs else returned
        result = pytree.flatten(wanted, results, _result_traits, containers | unread)
        self.result = result.map_integers(_returned_size)
        """The containers around the tensors that forward returns."""
        results = [self._weights.to_fake(tensor) for tensor in results]
        overlap.note_misplaced(recorder, placeholders, results)
        self._outputs = {names.output(i): recorder.node(x) for i, x in enumerate(results)}
        self._results = list(self._outputs)
        self._pending_loss: LossMark | None = None
        """The loss, until its backward pass has been traced."""
        if settings.training:
            # The loss may be in a container of the arguments.
            pytree.flatten(returned, results := [], None, unread)
            results = [self._weights.to_fake(tensor) for tensor in results]
            self._pending_loss = find_loss(recorder, self._calls.marks, returned, results)
        named = activations.named(recorder.graph)
        anchored = (each.long_name for each in settings.anchors)
        activations.anchor(recorder, named, anchored, self._outputs)
        self._activations = list(named)

    def _parts_of(self, arguments: tuple[Any, ...]) -> tuple[pytree.Parts, pytree.Parts]:
        """The containers and the stand-ins for which a result has the caller's own objects."""
        # Without the writes to a container, or with several micro-batches, it needs a copy.
        is_shared = self._request.does_writes and self._settings.micro_batches_per_call == 1
        containers, unread = {}, {}
        for path, spec in pytree.tuple_of(self._request.specs).walk():
            if spec.form == "unread":
                self._stand_ins.append(part := pytree.part_at(arguments, path))
                self._python.expect_stand_ins()
                unread[id(part)] = path, part
            elif spec.is_mutable and is_shared:
                part = pytree.part_at(arguments, path)
                containers[id(part)] = path, part
        return containers, unread

    def _backward(self) -> None:
        loss, self._pending_loss = self._pending_loss, None
        if loss:
            # So the guards stand at one point of the graph, whether or not it is fingerprinted.
            if self._request.counts:
                self._request.counts.record_guards()
            trained = self._request.trained
            with self._python.running():
                self._outputs |= _gradients(self._recorder, loss, trained, self._weights)
            with _torch.no_function_modes():
                self._weights.require_planned_gradients()
                self._add_argument_gradients()

    def _add_argument_gradients(self) -> None:
        has_counts = bool(self._request.counts and self._request.counts.sites)
        found = self._argument_gradients.of_weights(
            self._effects, self.weight_types, self._settings, may_repeat=has_counts
        )
        for name, grad in found.items():
            own = self._weights.gradient(name)
            total = grad if own is None else own + grad
            self._outputs[names.gradient(name)] = self._recorder.node(total)
            self._outputs.pop(names.uses(name), None)

    def _all_outputs(self) -> dict[str, fx.Node]:
        outputs = self._outputs | self._stored | self._writes | self._effects.outputs()
        if self.variables and self._request.counts:
            # The host cuts only results to size, so the counts in other outputs are fixed.
            is_summed = self._settings.output_mode == OutputMode.Sum
            for slot in outputs.keys() - (() if is_summed else self._results):
                self.variables.require_no_counts(outputs[slot].meta["type"].shape)
            self._request.counts.record_guards()
        return outputs

    @functools.cached_property
    def _stored(self) -> dict[str, fx.Node]:
        if not self._request.does_writes:
            return {}
        micro_batches = self._settings.micro_batches_per_call
        self._weights.leave_to_python(may_replace=micro_batches == 1 or self._request.folds_buffers)
        return self._python.stored_outputs(self._weights.to_fake, micro_batches)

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
            unread = left_unread(self._stand_ins, explain_errors=self.variables is None)
            with unread, tracing_modes(self._calls), self._effects.collected():
                yield
                # The model has caught it, and gone on in a way that eager would not.
                if self._calls.refusal:
                    raise self._calls.refusal
        except SizeNeeded as needed:
            needed.source = needed.source or self._origins.line_of(needed)
            raise
        except Exception as error:
            # The shapes that a missing op left behind were a guess, and may be the cause.
            if self._recorder.missing:
                raise self._recorder.refusal() from None
            if reads_memory(error):
                raise Error(
                    "This reads a tensor's memory, which a trace does not have.",
                    self._origins.line_of(error),
                    "Compute with torch operators: torch.stack([a, b]) for torch.Tensor([a, b]), "
                    "say. poptorch.CPU runs other Python on real values.",
                ) from None
            raise


def _result_traits(fake: Tensor) -> pytree.Traits | None:
    """A result that the host cuts to size is contiguous."""
    with _torch.no_function_modes():
        is_counted = symints.depends_on_data(*fake.shape)
    return None if is_counted else pytree.result_traits(fake)


def _returned_size(size: Any) -> Any:
    return int(size) if symints.depends_on_data(size) else symints.from_torch(size)


def _refuse_shared_statistics(root: nn.Module, settings: Settings) -> None:
    replicas = settings.replication_factor * settings.parallel.processes
    if replicas > 1 and any(isinstance(m, nn.SyncBatchNorm) and m.training for m in root.modules()):
        raise Error(
            f"A compiled SyncBatchNorm cannot share its statistics among {replicas} replicas.",
            fix="Use BatchNorm for statistics per replica, GroupNorm, or one replica with a "
            "larger batch.",
        )


@contextlib.contextmanager
def tracing_modes(calls: Calls) -> Iterator[None]:
    """Inside, torch's calls go to `calls` and its recorder."""
    with (
        torch.enable_grad(),
        autocast_as({}),
        math_attention_only(),
        _without_fast_path(),
        _torch.unchecked_distributions(),
        subclasses.conversions(),
        context.entered(calls),
        calls.recorder.fakes,
        calls.recorder,
        calls,
    ):
        yield


def present_autocast() -> dict[str, torch.dtype]:
    """The device types for which `torch.autocast` is on, with its dtypes."""
    devices = filter(torch.is_autocast_enabled, AUTOCAST_DEVICES)
    return {device: torch.get_autocast_dtype(device) for device in devices}


@contextlib.contextmanager
def autocast_as(dtypes: Mapping[str, torch.dtype]) -> Iterator[None]:
    """Turn `torch.autocast` on for these device types alone, even in a build without them."""
    with contextlib.ExitStack() as undo:
        # Its cache would keep fake tensors until the caller leaves their own region.
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        for device in AUTOCAST_DEVICES:
            undo.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            undo.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
            torch.set_autocast_enabled(device, device in dtypes)
            if device in dtypes:
                torch.set_autocast_dtype(device, dtypes[device])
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
        needed = cond.guard_conditional_gradients(loss.edge.node)
        leaves = {name: needed.get(id(weights.fake(name))) for name in trained}
        uses = {names.uses(k): x.to(torch.float32) for k, x in leaves.items() if x is not None}
    try:
        _torch.run_backward([loss.edge], [seed])
    except MustUnroll as loop:
        raise Error(
            "A custom backward differentiates this loop twice, or for some of its weights alone.",
            loop.source,
            "Write the loop in Python, with a cell such as nn.LSTMCell for a recurrent layer.",
        ) from None
    found = {names.gradient(name): weights.gradient(name) for name in trained} | uses
    return {slot: recorder.node(value) for slot, value in found.items() if value is not None}
