"""Compiles one call of a model: traces it, asks the cache, and runs the compiler's pipeline."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm import tqdm

from poptorch_like.compiler.capture.model import TraceRequest, tracing
from poptorch_like.compiler.pipeline import quick_collections
from poptorch_like.executor import arguments, hooks
from poptorch_like.executor.caching import CachedCompilation
from poptorch_like.executor.compiled import CompiledEntry
from poptorch_like.executor.guards import ItemGuard, MemoryGuard
from poptorch_like.executor.state import LiveState, StateSnapshot
from poptorch_like.executor.targets import pipeline_for, target_devices
from poptorch_like.files import export
from poptorch_like.options import Options
from poptorch_like.options.enums import ConnectionType
from poptorch_like.options.settings import Settings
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

    trained = snapshot.plan.trained
    request = TraceRequest(root, call, inputs, snapshot.weights, trained, state.model.attributes())
    pipeline = pipeline_for(devices, settings)
    cache = CachedCompilation(pipeline, snapshot.plan)
    with _progress(options.show_compilation_progress_bar) as begin:
        with hooks.around_trace(), tracing(request, settings) as trace:
            found = cache.find(trace)
            build = (
                None if found else partial(pipeline.compile, trace.finish(), snapshot.plan, begin)
            )
            python_guards = trace.python_guards
        compiled = cache.get(build)
    if proto := os.environ.get("POPTORCH_EXPORT_PROTO_FILE"):
        export.export_model(Path(proto), compiled.portable, settings, pipeline.backend)
    seconds, external = time.perf_counter() - start, trace.external
    guards: list[ItemGuard | MemoryGuard] = []
    if external.modes or external.weights:
        guards += ItemGuard(external.registries()), MemoryGuard(external.weights.values(), [])
    provenance = f"Cache: {cache.outcome}"
    entry = CompiledEntry(
        shape, *compiled, trace.result, devices, seconds, external, guards, provenance
    )
    entry.host_functions, entry.python_guards = trace.host_functions, python_guards
    return entry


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
