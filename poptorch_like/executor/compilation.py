"""Compiles one call of a model: captures it, lowers it, places it on devices and optimizes it."""

import contextlib
import dataclasses
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm import tqdm

from poptorch_like.compiler.backends.optimize import optimize_executable
from poptorch_like.compiler.capture.model import Capture, TraceRequest, capture
from poptorch_like.compiler.executable import Executable
from poptorch_like.compiler.garbage import quick_collections
from poptorch_like.compiler.lower.step import build_executable
from poptorch_like.compiler.partition.placement import place
from poptorch_like.executor import arguments, hooks
from poptorch_like.executor.caching import CachedCompilation, Compiled
from poptorch_like.executor.compiled import CompiledEntry
from poptorch_like.executor.guards import ItemGuard, MemoryGuard
from poptorch_like.executor.state import LiveState, StateSnapshot
from poptorch_like.files import export
from poptorch_like.options import Options
from poptorch_like.options.enums import ConnectionType
from poptorch_like.options.errors import UnsupportedOpError
from poptorch_like.options.settings import Settings
from poptorch_like.runtime.devices.device import Device, choose_devices
from poptorch_like.runtime.state import lazy_sync


@quick_collections()
def compile_entry(
    state: LiveState,
    snapshot: StateSnapshot,
    binder: arguments.Binder,
    shape: arguments.CallShape,
    settings: Settings,
    options: Options,
) -> CompiledEntry:
    start = time.perf_counter()
    inputs = arguments.micro_batch(shape, settings)
    devices = target_devices(settings, options.connection_type == ConnectionType.Never)
    root = state.model.root
    lazy_sync.fetch_all()  # A trace needs plain tensors, whichever of them forward reaches.

    def call(tensors: list[Tensor]) -> Any:
        bound = binder.rebuild(shape, tensors)
        return root(*bound.args, **bound.kwargs)

    trained = [name for _, members in snapshot.plan.groups for name in members]
    request = TraceRequest(root, call, inputs, snapshot.weights, trained, state.model.attributes())
    cached = CachedCompilation(inputs, snapshot.plan, settings, devices)
    with _progress(options.show_compilation_progress_bar) as begin:
        with hooks.around_trace():
            captured = capture(request, settings, cached.lookup if settings.cache_dir else None)

        def build() -> Compiled:
            begin("lowering")
            portable = _lowered(captured, snapshot, settings)
            begin("tuning")
            return place_and_optimize(portable, settings, devices)

        compiled = cached.get(build)
    if proto := os.environ.get("POPTORCH_EXPORT_PROTO_FILE"):
        export.export_model(Path(proto), compiled.portable, settings, devices[0].provider)
    seconds, external = time.perf_counter() - start, captured.external
    guards: list[ItemGuard | MemoryGuard] = []
    if external.modes or external.weights:
        guards += ItemGuard(external.registries()), MemoryGuard(external.weights.values(), [])
    provenance = f"Cache: {cached.outcome}"
    entry = CompiledEntry(
        shape, *compiled, captured.result, devices, seconds, external, guards, provenance
    )
    entry.host_functions, entry.python_guards = captured.host_functions, captured.python_guards
    return entry


@quick_collections()
def place_and_optimize(
    portable: Executable, settings: Settings, devices: Sequence[Device]
) -> Compiled:
    """The executable, placed on these devices and optimized for them."""
    placed = place(portable, settings, len(devices))
    programs = optimize_executable(
        placed, settings.training, devices[0].provider, devices[0].threads
    )
    return Compiled(portable, placed, programs)


def target_devices(settings: Settings, offline: bool) -> list[Device]:
    """An offline target may name GPUs that this machine lacks."""
    if not (offline and settings.devices):
        return choose_devices(settings.devices)
    hosts = choose_devices([name.replace("cuda", "cpu") for name in settings.devices])
    return [
        dataclasses.replace(host, name=name, provider=name.partition(":")[0])
        for name, host in zip(settings.devices, hosts, strict=True)
    ]


def _lowered(captured: Capture, snapshot: StateSnapshot, settings: Settings) -> Executable:
    """The executable, or one error with the ops that tracing and lowering each found missing."""
    missing = {op.name: op for op in captured.missing}
    try:
        executable = build_executable(captured, snapshot.plan, settings)
    except UnsupportedOpError as error:
        missing = {op.name: op for op in error.ops} | missing
    if missing:
        raise UnsupportedOpError(list(missing.values()))
    return executable


@contextlib.contextmanager
def _progress(wanted: bool) -> Iterator[Callable[[str], object]]:
    """Yields the function that begins the next phase. Only a terminal gets a bar."""
    if not (wanted and sys.stderr and sys.stderr.isatty()):
        yield lambda phase: None
        return
    layout = "Graph compilation: {bar:20} {desc} [{elapsed}]"
    with tqdm(desc="tracing", total=3, leave=False, bar_format=layout) as bar:

        def begin(phase: str) -> None:
            bar.update()
            bar.set_description_str(phase)

        yield begin
