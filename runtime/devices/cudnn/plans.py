"""Chooses cuDNN's engine for each library call on one GPU, and launches its plan."""

import ctypes
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from poptorch_like.compiler.executable import LibraryCall
from poptorch_like.options.errors import Error, RecoverableError
from poptorch_like.options.log import logger
from poptorch_like.runtime.devices import driver
from poptorch_like.runtime.devices.cudnn import api
from poptorch_like.runtime.devices.cudnn.api import CudnnError, Descriptor
from poptorch_like.runtime.devices.cudnn.graph import OperationGraph
from poptorch_like.runtime.devices.cudnn.operations import OPERATIONS

_OLDEST = 91501
"""Earlier versions have known faults in attention and in convolutions over three axes."""
_MOST_ENGINES, _MOST_NOTES = 64, 32
_SMALL_WORKSPACE = 256 << 20
_MOST_PLANS = 10_000
"""As many as torch keeps. Each takes about 200 KiB, and each new size needs its own."""


class Plan(NamedTuple):
    graph: OperationGraph
    descriptor: Descriptor
    workspace_bytes: int


def version() -> str | None:
    """cuDNN's version, or None if it cannot be loaded."""
    try:
        number = api.library().cudnnGetVersion()
    except CudnnError:
        return None
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


def problem() -> str | None:
    """Why cuDNN cannot be used and how to fix that, or None if it can."""
    if version() and api.library().cudnnGetVersion() >= _OLDEST:
        return None
    found = f"cuDNN {version()} is too old" if version() else "cuDNN 9 was not found"
    return f"{found}; run `pip install --upgrade nvidia-cudnn-cu13`"


class Cudnn:
    """cuDNN on one GPU."""

    def __init__(self, ordinal: int) -> None:
        self._ordinal = ordinal
        self._plans: dict[Hashable, Plan | None] = {}
        """The most recently used last. A plan that is dropped lasts as long as its launchers."""
        self._supported: dict[Hashable, bool] = {}
        self._lock = threading.RLock()  # One thread at a time may use a handle.

    def identity(self) -> Hashable:
        return version(), driver.describe(self._ordinal)

    def supports(self, call: LibraryCall) -> bool:
        with self._lock, self._current():
            if (key := _key(call)) not in self._supported:
                self._supported[key] = next(self._engines(call), None) is not None
            return self._supported[key]

    def workspace_bytes(self, call: LibraryCall) -> int | None:
        plan = self._plan(call)
        return plan and plan.workspace_bytes

    def with_workspace(self, call: LibraryCall) -> LibraryCall:
        """The call with the workspace that its best plan needs at these sizes."""
        workspace = call.outputs[-1]._replace(shape=(self.workspace_bytes(call) or 1,))
        return call._replace(outputs=(*call.outputs[:-1], workspace))

    def launcher(self, call: LibraryCall) -> Callable[[int, Sequence[int]], None]:
        """A function that queues the call on a stream, given the addresses of its buffers."""
        plan, room = self._plan(call), call.outputs[-1].nbytes
        if plan and plan.workspace_bytes > room:  # It was compiled for another model of GPU.
            plan = self._plan(call, room)
        if plan is None or plan.workspace_bytes > room:
            raise Error(
                f"cuDNN {version()} has no plan for {call.op} of "
                f"{', '.join(map(str, call.inputs))} on GPU {self._ordinal}.",
                fix="Use GPUs of one model, or set POPTORCH_FUSION=never.",
            )
        return functools.partial(self._execute, plan)

    def _execute(self, plan: Plan, stream: int, buffers: Sequence[int]) -> None:
        addresses = plan.graph.addresses(buffers)
        pack = Descriptor(
            "VARIANT_PACK",
            UNIQUE_IDS=list(addresses),
            DATA_POINTERS=list(addresses.values()),
            WORKSPACE=buffers[-1] + plan.graph.scratch_bytes,
        )
        with self._lock:
            api.call("cudnnSetStream", self._handle, stream)
            api.call("cudnnBackendExecute", self._handle, plan.descriptor.address, pack.address)

    def _plan(self, call: LibraryCall, room: int | None = None) -> Plan | None:
        with self._lock, self._current():
            if (key := (_key(call), room)) in self._plans:
                plan = self._plans.pop(key)
            else:
                plan = self._best_plan(call, room or _modest_workspace(call))
            self._plans[key] = plan
            if len(self._plans) > _MOST_PLANS:
                del self._plans[next(iter(self._plans))]
            return plan

    def _best_plan(self, call: LibraryCall, room: int) -> Plan | None:
        """The first plan whose workspace fits in `room` bytes, or else the one that needs least."""
        smallest = None
        for graph, config in self._engines(call):
            try:
                built = self._finalized("EXECUTION_PLAN", ENGINE_CONFIG=config)
                (size,) = built.numbers("WORKSPACE_SIZE", 1)
            except CudnnError as error:
                logger.debug("Passing over an engine for %s: %s", call.op, error)
                continue
            plan = Plan(graph, built, graph.scratch_bytes + size)
            if plan.workspace_bytes <= room:
                return plan
            smallest = min(plan, smallest or plan, key=lambda each: each.workspace_bytes)
        return smallest

    def _engines(self, call: LibraryCall) -> Iterator[tuple[OperationGraph, Descriptor]]:
        """The configurations of the engines that are exact enough, as the heuristics rank them."""
        try:
            if reason := problem():
                raise CudnnError(reason)
            graph = OperationGraph(call)
            OPERATIONS[call.op](graph, call.attrs)
            operations = self._finalized("OPERATIONGRAPH", OPS=graph.operations)
        except CudnnError as error:
            logger.info("cuDNN refuses %s: %s", call.op, error)
            return
        barred = _barred_notes(call, self._architecture())
        for mode in ["B"] * bool(call.attrs.get("benchmark")) + ["A", "FALLBACK"]:
            try:
                heuristic = self._finalized(
                    "ENGINEHEUR", OPERATION_GRAPH=operations, MODE=f"HEUR_MODE_{mode}"
                )
                for config in heuristic.descriptors("RESULTS", "ENGINECFG", _MOST_ENGINES):
                    (engine,) = config.descriptors("ENGINE", "ENGINE", 1)
                    if not any(_has_note(engine, note) for note in barred):
                        yield graph, config
            except CudnnError as error:
                logger.info("cuDNN's heuristic %s has no engine for %s: %s", mode, call.op, error)

    def _finalized(self, kind: str, **attributes: Any) -> Descriptor:
        """A descriptor for this GPU. A heuristic learns of it from its operation graph."""
        device = {} if kind == "ENGINEHEUR" else {"HANDLE": self._handle}
        return Descriptor(kind, **device, **attributes)

    def _architecture(self) -> str:
        return driver.describe(self._ordinal).architecture

    def _current(self) -> AbstractContextManager[None]:
        return driver.in_context(self._ordinal)

    @functools.cached_property
    def _handle(self) -> int | None:
        handle = ctypes.c_void_p()
        try:
            api.call("cudnnCreate", ctypes.byref(handle))
        except CudnnError as error:  # It is no refusal, which would be cached as slow programs.
            problem = f"cuDNN cannot start on GPU {self._ordinal}: {error}"
            raise RecoverableError(problem, fix="Free some of the GPU's memory.") from None
        return handle.value


on = functools.cache(Cudnn)
"""The one `Cudnn` for the GPU of an ordinal."""


def _modest_workspace(call: LibraryCall) -> int:
    """Some engines want many times the memory of their operands, for little gain."""
    return _SMALL_WORKSPACE + 2 * sum(x.nbytes for x in (*call.inputs, *call.outputs[:-1]))


def _barred_notes(call: LibraryCall, architecture: str) -> list[str]:
    is_barred = {
        "NUMERICAL_NOTE_DOWN_CONVERT_INPUTS": True,
        "NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION": True,
        "NUMERICAL_NOTE_NONDETERMINISTIC": not call.attrs.get("atomics"),
        "NUMERICAL_NOTE_TENSOR_CORE": not call.attrs.get("tensor_cores", True),
        # There cuBLAS before 13.6.1 has kernels that access memory out of bounds.
        "BEHAVIOR_NOTE_CUBLASLT_DEPENDENCY": architecture == "sm_120",
    }
    return [note for note in is_barred if is_barred[note]]


def _has_note(engine: Descriptor, note: str) -> bool:
    attribute = note.partition("_NOTE_")[0] + "_NOTE"
    return api.ENUMS[note] in engine.numbers(attribute, _MOST_NOTES)


def _key(call: LibraryCall) -> Hashable:
    """All of a call that its plan depends on."""
    dtypes = (x.dtype for x in (*call.inputs, *call.outputs))
    return call.op, *dtypes, *sorted(call.attrs.items()), *sorted(call.views.items())
