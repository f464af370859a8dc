"""Builds C sources for this processor, and keeps the results in a folder private to the user."""

import atexit
import functools
import hashlib
import os
import shlex
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

_HERE = Path(__file__).parent
# No fast-math: loss scaling reads NaN and infinity. No contraction either, so that a value that
# two kernels both compute comes out the same in each.
_FLAGS = (
    *("-O2", "-fPIC", "-fvisibility=hidden", "-fopenmp-simd", "-ftree-vectorize", "-w", "-pipe"),
    *("-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing", "-ffp-contract=off"),
)
_NATIVE = (("-march=native",), ("-mcpu=native",), ())
_MAX_CACHE_BYTES = 256 << 20
_TIMEOUT_SECONDS = 600


class CompilerError(Exception):
    """There is no C compiler, or it failed."""


class Toolchain(NamedTuple):
    command: tuple[str, ...]
    identity: str
    """The compiler's predefined macros: its version, and every processor feature that it uses."""

    @property
    def lanes(self) -> int:
        """The floats in one row of a product's tile: two vector registers."""
        return 32 if "__AVX512F__" in self.identity else 16 if "__AVX__" in self.identity else 8


def find() -> Toolchain:
    """The compiler named by `CC`, else the system's."""
    named = os.environ.get("CC") or next(filter(shutil.which, ("cc", "gcc", "clang")), "cc")
    found = _probe(named, os.environ.get("POPTORCH_CFLAGS", ""), os.environ.get("PATH", ""))
    if isinstance(found, str):
        raise CompilerError(found)
    return found


@functools.cache
def _probe(compiler: str, extra: str, _path: str) -> Toolchain | str:
    problem = ""
    for native in _NATIVE:
        command = (*shlex.split(compiler), *_FLAGS, *native, *shlex.split(extra))
        try:
            return Toolchain(command, _run([*command, "-dM", "-E", "-x", "c", "-"], ""))
        except CompilerError as error:
            problem = str(error)
    return problem


def _run(command: Sequence[str], source: str = "") -> str:
    try:
        done = subprocess.run(
            command, input=source, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CompilerError(f"{command[0]} could not be run: {error}") from error
    if done.returncode:
        raise CompilerError(f"{command[0]} failed: {done.stderr.strip()[:500]}")
    return done.stdout


def cache_folder() -> Path:
    """Its files are loaded as code, so it is used only if nobody else can write there."""
    try:
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        folder = Path(home) / "poptorch_like" / "kernels"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.lstat()
        is_own = not hasattr(os, "getuid") or status.st_uid == os.getuid()
        private = is_own and stat.S_ISDIR(status.st_mode) and not status.st_mode & 0o077
        if private and os.access(folder, os.W_OK):
            return folder
    except (OSError, RuntimeError):
        pass
    return _temporary_folder()


@functools.cache
def _temporary_folder() -> Path:
    folder, owner = tempfile.mkdtemp(prefix="poptorch_like-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # Not in a forked child.
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)


def build(sources: Sequence[str], support: Sequence[str]) -> Path:
    """A shared library of the generated `sources` and the named files of this package."""
    tools, folder = find(), cache_folder()
    fixed = [(_HERE / name).read_text() for name in support]
    headers = [header.read_text() for header in sorted(_HERE.glob("*.h"))]

    def path_for(suffix: str, *texts: str) -> Path:
        parts = (*tools.command, tools.identity, *headers, *texts)
        return folder / (hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32] + suffix)

    library = path_for(".so", *sources, *fixed)
    try:
        if _is_whole(library):
            return library
        with tempfile.TemporaryDirectory(dir=folder) as work, ThreadPoolExecutor() as pool:

            def compiled(source: str, keep: bool) -> Path:
                kept = path_for(".o", source)
                if keep and _is_whole(kept):
                    return kept
                made = Path(work) / kept.name
                fused = ["-ffp-contract=fast"] if keep else []
                _run(
                    [*tools.command, *fused, f"-I{_HERE}", "-c", "-x", "c", "-", "-o", str(made)],
                    source,
                )
                return _publish(made, kept) if keep else made

            keeps = [False] * len(sources) + [True] * len(fixed)
            objects = list(pool.map(compiled, [*sources, *fixed], keeps))
            linked = Path(work) / library.name
            _run([*tools.command, "-shared", *map(str, objects), "-o", str(linked), "-lm"])
            _publish(linked, library)
        _evict(folder)
    except OSError as error:
        raise CompilerError(f"the kernels could not be written to {folder}: {error}") from error
    return library


def _publish(made: Path, path: Path) -> Path:
    """Append a checksum, which linkers and loaders ignore, and move the file into place."""
    content = made.read_bytes()
    made.write_bytes(content + hashlib.sha256(content).digest())
    return made.replace(path)


def _is_whole(path: Path) -> bool:
    """Loading a truncated library would crash the process."""
    try:
        content = path.read_bytes()
        os.utime(path)
    except OSError:
        return False
    return hashlib.sha256(content[:-32]).digest() == content[-32:]


def _evict(folder: Path) -> None:
    """Remove the least recently used libraries past the size limit."""
    try:
        files = [
            (entry.stat(), entry.path) for entry in os.scandir(folder) if entry.name.endswith(".so")
        ]
        total = 0
        for status, path in sorted(files, key=lambda item: -item[0].st_mtime):
            total += status.st_size
            if total > _MAX_CACHE_BYTES:
                os.unlink(path)
    except FileNotFoundError:
        pass  # Another process is evicting too.
