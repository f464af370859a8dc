"""Builds C sources for this processor, and keeps the results in a folder private to the user."""

import atexit
import contextlib
import functools
import hashlib
import itertools
import os
import shlex
import shutil
import stat
import subprocess
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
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
_build_locks: defaultdict[tuple[int, str], threading.Lock] = defaultdict(threading.Lock)
"""By process, since a forked child may inherit a lock that is held."""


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


@contextlib.contextmanager
def building_ahead(support: Sequence[str]) -> Iterator[None]:
    """Meanwhile another core compiles these files of this package. `build` reports any failure."""
    with ThreadPoolExecutor(1) as pool:
        for name in support:
            pool.submit(_support_object, name)
        yield


def build(sources: Sequence[str], support: Sequence[str]) -> Path:
    """A shared library of the generated `sources` and the named files of this package."""
    library = _path_for(".so", *sources, *((_HERE / name).read_text() for name in support))
    folder = library.parent
    try:
        if _is_whole(library):
            return library
        with tempfile.TemporaryDirectory(dir=folder) as work, ThreadPoolExecutor() as pool:
            paths = (Path(work, f"{i}.o") for i in range(len(sources)))
            objects = pool.map(_compiled, sources, paths), pool.map(_support_object, support)
            linked, names = Path(work, library.name), map(str, itertools.chain(*objects))
            _run([*find().command, "-shared", *names, "-o", str(linked), "-lm"])
            _publish(linked, library)
        _evict(folder)
    except OSError as error:
        raise CompilerError(f"the kernels could not be written to {folder}: {error}") from error
    return library


def _path_for(suffix: str, *texts: str) -> Path:
    tools, headers = find(), (header.read_text() for header in sorted(_HERE.glob("*.h")))
    digest = hashlib.sha256("\0".join((*tools.command, tools.identity, *headers, *texts)).encode())
    return cache_folder() / (digest.hexdigest()[:32] + suffix)


def _compiled(source: str, path: Path, *flags: str) -> Path:
    _run([*find().command, *flags, f"-I{_HERE}", "-c", "-x", "c", "-", "-o", str(path)], source)
    return path


def _support_object(name: str) -> Path:
    """Compiled once for all libraries."""
    source = (_HERE / name).read_text()
    kept = _path_for(".o", source)
    with _build_locks[os.getpid(), name]:
        if _is_whole(kept):
            return kept
        with tempfile.TemporaryDirectory(dir=kept.parent) as work:
            return _publish(_compiled(source, Path(work, kept.name), "-ffp-contract=fast"), kept)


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
