"""Looks a compilation up in the cache on disk, and stores its result there."""

import hashlib
from collections.abc import Callable
from typing import Any

from poptorch_like.compiler.capture.model import Trace
from poptorch_like.compiler.capture.region.trace import RegionCapture
from poptorch_like.compiler.dump import dump_folder
from poptorch_like.compiler.executable import Executable, OptimizedProgram
from poptorch_like.compiler.formats import schema
from poptorch_like.compiler.formats.key import cache_key
from poptorch_like.compiler.lower.update import OptimizerPlan
from poptorch_like.compiler.pipeline import Compiled, Pipeline
from poptorch_like.compiler.records import FormatError
from poptorch_like.ops.ir.size import SizeNeeded
from poptorch_like.options.errors import SourceLine
from poptorch_like.options.log import logger, warn
from poptorch_like.runtime.cache import Cache, Entry

_KERNELS = "kernels/"


class CachedCompilation:
    """Looks one compilation up in the cache, and stores its result there after a miss."""

    def __init__(self, pipeline: Pipeline, plan: OptimizerPlan) -> None:
        self.outcome = "off"
        self._pipeline, self._plan = pipeline, plan
        self._cache = Cache(pipeline.settings.cache_dir or "")
        self._key: dict[str, str] = {}
        self._sources: list[SourceLine] = []
        self._symbols: tuple[int, ...] = ()
        self._found: Compiled | None = None

    def find(self, trace: Trace | RegionCapture) -> bool:
        """Whether the cache has this trace's entry. It takes no lock: the tracer holds one."""
        pipeline = self._pipeline
        if not pipeline.settings.cache_dir:
            return False
        if dump_folder():
            self.outcome = "not used, so that the dump shows every step"
            return False
        try:
            if (fingerprint := trace.fingerprint()) is None:
                return False
            self._sources = fingerprint.sources
            self._symbols = trace.variables.symbol_hints if trace.variables else ()
            self._key = cache_key(
                fingerprint.digest,
                trace.inputs,
                trace.weight_types,
                self._plan,
                pipeline.settings,
                pipeline.backend,
                pipeline.devices,
            )
        except (FormatError, RecursionError) as error:
            self._give_up(error)
            return False
        self._found = self._read()
        return self._found is not None

    def get(self, build: Callable[[], Compiled] | None) -> Compiled:
        """The entry that `find` found or that another process is making, else a new one."""
        if self._found is None:
            assert build is not None
            if not self._key:
                return build()
            with self._cache.locked(self._key):
                self._found = self._read()
                if self._found is None:
                    self.outcome = f"miss; {self._cache.why_missing(self._key)}"
                    compiled = build()
                    self._write(compiled)
                    return compiled
        portable, placed, programs = self._found
        return Compiled(portable, placed, programs or self._pipeline.optimize(placed))

    def _give_up(self, error: Exception) -> None:
        self.outcome = f"not used; {error}"
        warn(f"The executable cannot be cached: {error}.")

    def _write(self, compiled: Compiled) -> None:
        portable, placed, programs = compiled
        manifest: dict[str, Any] = {"sources": schema.encode(self._sources)}
        members: dict[str, bytes] = {}

        def as_member(value: Any) -> Any:
            if not isinstance(value, bytes):
                return value
            # A cubin is native code, as a library is.
            folder = "optimized/" if any(value is p.model for p in programs.values()) else _KERNELS
            name = folder + hashlib.sha256(value).hexdigest()
            members[name] = value
            return name

        try:
            manifest["portable"], files = schema.store(portable, "portable")
            members |= files
            if placed is not portable:
                manifest["placed"], files = schema.store(placed, "placed")
                members |= files
            # The slower programs that a failing toolchain left must not outlast its trouble.
            is_fallback = any(program.is_fallback for program in programs.values())
            manifest["optimized"] = {} if is_fallback else schema.encode(programs, as_member)
        except SizeNeeded:
            self._give_up(FormatError("an operator has a size that varies as an attribute"))
        except (FormatError, OSError) as error:
            self._give_up(error)
        else:
            self._cache.write(self._key, manifest, members)

    def _read(self) -> Compiled | None:
        entry = self._cache.read(self._key)
        if entry is None:
            return None
        try:
            before = schema.decode(list[SourceLine], entry.manifest["sources"])
            moved = dict(zip(before, self._sources, strict=True))

            def relocated(record: Any) -> Any:
                return moved.get(record) if isinstance(record, SourceLine) else record

            portable = placed = schema.restore(entry.manifest["portable"], entry.members, relocated)
            if "placed" in entry.manifest:
                placed = schema.restore(entry.manifest["placed"], entry.members, relocated)
            if placed.variables and not placed.variables.admitter()(*self._symbols):
                return None
            return Compiled(portable, placed, self._optimized(entry, placed))
        except (FormatError, LookupError, TypeError, ValueError, OSError) as error:
            logger.info("Rebuilding a cache entry that cannot be read: %r", error)
            return None

    def _optimized(self, entry: Entry, placed: Executable) -> dict[str, OptimizedProgram]:
        """Empty if the programs have to be optimized again."""
        if not entry.private and any(name.startswith(_KERNELS) for name in entry.members):
            self.outcome = "hit, but optimized again, since other users can write to the cache"
            return {}
        programs, visit = {}, schema.reading_sizes(placed.variables, schema.unchanged)
        for name, record in entry.manifest["optimized"].items():
            model, library = entry.members[record.pop("model")], record.pop("library", None)
            cubins = {k: entry.members[member] for k, member in record.pop("cubins", {}).items()}
            code = library and entry.members[library]
            programs[name] = OptimizedProgram(
                model,
                library=code,
                cubins=cubins,
                **schema.decode_fields(OptimizedProgram, record, visit),
            )
        self.outcome = "hit"
        return programs
