"""Runs one call: it repeats what `forward` does to Python's state, and then runs the programs.

If the run shows that its trace assumed a wrong count, those changes are undone, and the call starts
again with another trace.
"""

import contextlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from poptorch_like.compiler.capture.python import writes
from poptorch_like.compiler.capture.python.parameters import UnequalMicroBatches, UnfrozenWeights
from poptorch_like.compiler.capture.tracer import counts
from poptorch_like.executor.compilation import Compilation, TracedCall
from poptorch_like.executor.counts import BrokenAssumption
from poptorch_like.executor.state import LiveState
from poptorch_like.executor.traces import Request, Traces
from poptorch_like.options.errors import Error
from poptorch_like.runtime.devices import transfer


class _MicroBatch(NamedTuple):
    traced: TracedCall
    inputs: list[Tensor]
    """The plain tensors that were its inputs when its turn came."""
    stored: list[Tensor]
    """The tensors that its writes have put into Python's state. They are filled after the run."""


class CallRunner:
    """Runs the calls of one executor, and asks `traces` for the traces and entries they need."""

    def __init__(self, state: LiveState, traces: Traces) -> None:
        self._state, self._traces = state, traces

    def run(
        self, request: Request, traced: TracedCall | None, tensors: Sequence[Tensor]
    ) -> tuple[TracedCall, list[Tensor]]:
        """Run a call that the state is `serving`, given what `Traces.find` returned for it.

        Returns the trace that served it, and its outputs: the results, and then the tensors for
        `write_to_arguments`.
        """
        refuted: list[TracedCall] = []
        plan, tried = self._state.counts, list[counts.CountPlan]()
        while True:
            try:
                return self._run_or_restart(request, traced, tensors)
            except BrokenAssumption as broken:
                latest = self._traces.latest
                assert latest is not None
                refuted.append(latest)
                counts.learn(plan, latest.sites, broken.rows)
                traced = self._traces.find(request, refuted)
                if not broken.can_repeat or (traced is None and plan in tried):
                    raise
                if traced is None:
                    tried.append(dict(plan))
                self._state.host_calls.start_again()

    def _run_or_restart(
        self, request: Request, traced: TracedCall | None, tensors: Sequence[Tensor]
    ) -> tuple[TracedCall, list[Tensor]]:
        """Run the call, and start again from a new snapshot if its trace shows a need for one."""
        with contextlib.ExitStack() as undo:
            try:
                return self._run(request, traced, tensors)
            except UnfrozenWeights as unfrozen:
                for weight in unfrozen.weights:
                    weight.requires_grad_()
            except UnequalMicroBatches:
                if not self._fill_caches(request, undo):
                    raise
            request = request._replace(snapshot=self._state.snapshot())
            served = self.run(request, self._traces.find(request), tensors)
            undo.pop_all()
        return served

    def _fill_caches(self, request: Request, undo: contextlib.ExitStack) -> bool:
        """Do the first micro-batch's writes before the call. True if that changes no result.

        That is the case if they only cache a table that is computed from constants and buffers.
        """

        def trace() -> TracedCall:
            with self._traces.compiling(
                request._replace(snapshot=self._state.snapshot())
            ) as compilation:
                return compilation.trace(folds_buffers=True)

        first = trace()
        if first.python.stored or first.python.is_idle:
            return False
        writes.apply_to_state(first.python.state_writes, (), undo)
        second = trace()
        digests = {each.outline and each.outline.digest for each in (first, second)}
        return second.python.is_idle and first.result == second.result and len(digests) == 1

    def _run(
        self, request: Request, traced: TracedCall | None, tensors: Sequence[Tensor]
    ) -> tuple[TracedCall, list[Tensor]]:
        traced = traced or self._traces.compile_symbolic(request)
        if traced and traced.is_plain:
            return traced, traced.entry.run(self._state, request.snapshot, tensors)
        is_traced = traced is None
        with contextlib.ExitStack() as undo:
            micro_batches = self._run_python(request, traced, undo)
            traced = micro_batches[-1].traced
            rebound = self._state.rebound
            if traced.rebound and rebound.unshare(traced.rebound, self._bindings(request)):
                undo.close()
                request = request._replace(snapshot=self._state.snapshot())
                return self.run(request, self._traces.find(request), tensors)
            extra = _extra_inputs(micro_batches)
            call = self._state.running_call
            call.arguments, call.weights = tensors, request.snapshot.weights
            try:
                outputs = traced.entry.run(self._state, request.snapshot, [*tensors, *extra])
            finally:
                call.arguments, call.weights = (), {}
            _fill_stored(micro_batches, outputs)
            undo.pop_all()
        if traced.rebound:
            # What a trace leaves to the garbage collector would hide a reference of the user's.
            rebound.note_call(traced.rebound, None if is_traced else self._bindings(request))
        return traced, outputs

    def _bindings(self, request: Request) -> Hashable:
        """Changes whenever the entries' references to the weights may have."""
        return id(request.snapshot), *(id(entry.bound_to) for entry in self._traces.entries)

    def _run_python(
        self,
        request: Request,
        traced: TracedCall | None,
        undo: contextlib.ExitStack,
        compilation: Compilation | None = None,
    ) -> list[_MicroBatch]:
        """Do to Python's state what `forward` does in each micro-batch, and get them an entry."""
        micro_batches: list[_MicroBatch] = []
        with contextlib.ExitStack() as stack:
            unfilled: set[int] = set()
            for _ in range(request.settings.micro_batches_per_call):
                previous = micro_batches[-1].traced if micro_batches else None
                if traced is None or (previous and not _serves_again(previous)):
                    compilation = compilation or stack.enter_context(
                        self._traces.compiling(request)
                    )
                    try:
                        traced = self._traces.trace(request, compilation, previous)
                    except UnfrozenWeights as unfrozen:
                        # Starting again would unfreeze them for the earlier micro-batches too.
                        raise Error(unfrozen.message) if previous else unfrozen from None
                python = traced.python
                if unfilled.intersection(map(id, (*python.inputs, *python.constants))):
                    raise _refusal(request, micro_batches[0].traced, "reads what it has stored")
                is_idle = not python.state_writes and request.settings.micro_batches_per_call == 1
                types = () if is_idle else traced.stored_types()
                with torch.inference_mode(False):
                    stored = [
                        torch.empty(shape, dtype=dtype, device="cpu") for dtype, shape in types
                    ]
                micro_batches.append(_MicroBatch(traced, list(python.inputs), stored))
                writes.apply_to_state(python.state_writes, stored, undo)
                unfilled.update(map(id, stored))
            if compilation:
                calls = list(dict.fromkeys(each.traced for each in micro_batches))
                varying = _varying_leaves(request, calls)
                if not self._traces.give_entry(request, compilation, calls, varying):
                    undo.close()
                    return self._run_python(request, None, undo, compilation)
        return micro_batches


def write_to_arguments(
    traced: TracedCall, outputs: list[Tensor], given: Mapping[str, Any]
) -> list[Tensor]:
    """Do what `forward` does to the containers that it is given. Returns the results alone."""
    count = len(outputs) - len(traced.python.stored)
    variables = traced.pattern.variables.values(traced.entry.symbols) if traced.pattern else ()
    computed = writes.Computed(outputs[count:], variables)
    writes.apply_to_arguments(traced.python.argument_writes, computed, given)
    return outputs[:count]


def _fill_stored(micro_batches: Sequence[_MicroBatch], outputs: Sequence[Tensor]) -> None:
    """Give the tensors that were put into Python's state their values, the last of `outputs`."""
    last = micro_batches[-1].stored
    for i, rows in enumerate(outputs[len(outputs) - len(last) :]):
        rows = rows.view(len(micro_batches), *last[i].shape)
        for micro_batch, row in zip(micro_batches, rows, strict=True):
            micro_batch.stored[i].data = row if len(rows) == 1 else row.clone()


def _serves_again(traced: TracedCall) -> bool:
    """Whether the next micro-batch finds Python's state as this trace did, after its writes."""
    return traced.python.is_idle or traced.python.guards.holds()


def _extra_inputs(micro_batches: Sequence[_MicroBatch]) -> list[Tensor]:
    """The inputs that follow the arguments, with a row for each micro-batch."""
    rows = [(*each.inputs, *each.traced.lifted) for each in micro_batches]
    if len(rows) == 1:
        return list(rows[0])
    executable = micro_batches[0].traced.entry.executable
    slots = executable.inputs[len(executable.inputs) - len(rows[0]) :]
    return [
        transfer.joined(torch.stack(values[: executable.slots[slot].rows]))
        for slot, values in zip(slots, zip(*rows, strict=True), strict=True)
    ]


def _varying_leaves(request: Request, calls: Sequence[TracedCall]) -> set[int]:
    """The leaves in which the outlines of these micro-batches' traces differ."""
    outline, varying = calls[-1].outline, set[int]()
    for traced in calls[:-1]:
        other = traced.outline
        if not (other and outline and other.structure == outline.structure):
            raise _refusal(request, calls[0], "runs other operators in each micro-batch")
        varying |= outline.differences(other)
    if varying and request.settings.parallel.input_group_size > 1:
        raise _refusal(request, calls[0], "uses other numbers in each micro-batch")
    return varying


def _refusal(request: Request, traced: TracedCall, problem: str) -> Error:
    python, count = traced.python, request.settings.micro_batches_per_call
    sources = [write.source for write in python.state_writes] + python.guards.changes()
    read = {source.identity for source in python.guards.changes()}
    source = next((each for each in sources if each.identity in read), sources[0])
    return UnequalMicroBatches(
        f"forward {problem}, through {source.name}, but a call runs its {count} micro-batches "
        "without Python in between.",
        python.lines.get(source.name),
        "Keep the state with register_buffer and draw with torch, or run one micro-batch per call.",
    )
