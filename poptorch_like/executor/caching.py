"""Looks a compilation up in the cache on disk, and stores its result there."""

import contextlib
import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from poptorch_like.compiler import records
from poptorch_like.compiler.backends.cpu.c import toolchain
from poptorch_like.compiler.backends.optimize import optimize_executable, wants_kernels
from poptorch_like.compiler.capture.fingerprint import Fingerprint
from poptorch_like.compiler.executable import Executable, OptimizedProgram
from poptorch_like.compiler.formats import schema
from poptorch_like.compiler.formats.key import c_compiler, cache_key
from poptorch_like.compiler.lower.update import OptimizerPlan
from poptorch_like.ops.ir import TensorType
from poptorch_like.options.errors import SourceLine
from poptorch_like.options.log import logger, warn
from poptorch_like.options.settings import Settings
from poptorch_like.runtime import archive
from poptorch_like.runtime.cache import Cache, Entry
from poptorch_like.runtime.devices.device import Device

_KERNELS = "kernels/"


class Compiled(NamedTuple):
    portable: Executable
    placed: Executable
    programs: dict[str, OptimizedProgram]


class CachedCompilation:
    def __init__(
        self,
        inputs: Sequence[TensorType],
        plan: OptimizerPlan,
        settings: Settings,
        devices: Sequence[Device],
    ) -> None:
        self.outcome = "off"
        self._inputs, self._plan, self._settings, self._devices = inputs, plan, settings, devices
        self._cache = Cache(settings.cache_dir or "")
        self._key: dict[str, str] = {}
        self._sources: list[SourceLine] = []
        self._found: Compiled | None = None

    def lookup(
        self, identify: Callable[[], Fingerprint], weights: Mapping[str, TensorType]
    ) -> bool:
        """Called from inside the trace, where waiting for a lock could block its holder."""
        devices = [(device.provider, device.threads) for device in self._devices]
        try:
            trace, self._sources = identify()
            self._key = cache_key(trace, self._inputs, weights, self._plan, self._settings, devices)
        except (records.FormatError, RecursionError) as error:
            self._give_up(error)
            return False
        self._found = self._read()
        return self._found is not None

    def get(self, build: Callable[[], Compiled]) -> Compiled:
        """The entry that `lookup` found or that another process is making, else a new one."""
        if not self._key:
            return build()
        if self._found is None:
            with self._cache.locked(self._key):
                self._found = self._read()
                if self._found is None:
                    self.outcome = f"miss; {self._cache.why_missing(self._key)}"
                    compiled = build()
                    self._write(compiled)
                    return compiled
        portable, placed, programs = self._found
        training, device = self._settings.training, self._devices[0]
        programs = programs or optimize_executable(
            placed, training, device.provider, device.threads
        )
        return Compiled(portable, placed, programs)

    def _give_up(self, error: Exception) -> None:
        self.outcome = f"not used; {error}"
        warn(f"The executable cannot be cached: {error}.")

    def _write(self, compiled: Compiled) -> None:
        portable, placed, programs = compiled
        manifest: dict[str, Any] = {"sources": schema.encode(self._sources)}
        members: dict[str, bytes] = {}

        def as_member(value: Any) -> Any:
            if not isinstance(value, bytes | Path):
                return value
            folder, data = (
                ("tuned/", value) if isinstance(value, bytes) else (_KERNELS, value.read_bytes())
            )
            name = folder + hashlib.sha256(data).hexdigest()
            members[name] = data
            return name

        try:
            manifest["portable"], files = schema.store(portable, "portable")
            members |= files
            if placed is not portable:
                manifest["placed"], files = schema.store(placed, "placed")
                members |= files
            manifest["tuned"] = (
                {} if self._build_failed(compiled) else schema.encode(programs, as_member)
            )
        except (records.FormatError, OSError) as error:
            self._give_up(error)
        else:
            self._cache.write(self._key, manifest, members)

    def _build_failed(self, compiled: Compiled) -> bool:
        """The slower programs that a failing C compiler left must not outlast its trouble."""
        expected = self._devices[0].provider == "cpu" and c_compiler() is not None
        has_kernels = any(program.library for program in compiled.programs.values())
        return expected and not has_kernels and wants_kernels(compiled.placed.programs)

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
            return Compiled(portable, placed, self._optimized(entry))
        except (records.FormatError, LookupError, TypeError, ValueError, OSError) as error:
            logger.info("Rebuilding a cache entry that cannot be read: %r", error)
            return None

    def _optimized(self, entry: Entry) -> dict[str, OptimizedProgram]:
        """Empty if the programs have to be optimized again."""
        if not entry.private and any(name.startswith(_KERNELS) for name in entry.members):
            self.outcome = "hit, but tuned again, since other users can write to the cache"
            return {}
        programs = {}
        for name, record in entry.manifest["tuned"].items():
            model, library = entry.members[record.pop("model")], record.pop("library", None)
            path = library and _installed(entry.members[library])
            programs[name] = OptimizedProgram(
                model, library=path, **schema.decode_fields(OptimizedProgram, record)
            )
        self.outcome = "hit"
        return programs


def _installed(library: bytes) -> Path:
    """Native code is loaded from the user's private folder only."""
    path = toolchain.cache_folder() / f"{hashlib.sha256(library).hexdigest()[:32]}.so"
    with contextlib.suppress(OSError):
        if path.read_bytes() == library:
            path.touch()
            return path
    with archive.replacing(path, 0o700) as file:
        file.write(library)
    return path
