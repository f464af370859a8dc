"""Builds C sources for this processor into a library of kernels."""

import contextlib
import functools
import itertools
import os
import shlex
import shutil
import subprocess
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from poptorch_like.compiler.backends import kernel_cache
from poptorch_like.compiler.codegen.expressions import INTEGERS

_HERE = Path(__file__).parent
# No fast-math: loss scaling reads NaN and infinity. No contraction either, so that a value that
# two kernels both compute comes out the same in each.
_FLAGS = (
    *("-O2", "-fPIC", "-fvisibility=hidden", "-fopenmp-simd", "-ftree-vectorize", "-w", "-pipe"),
    *("-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing", "-ffp-contract=off"),
)
_NATIVE = (("-march=native",), ("-mcpu=native",), ())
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
        if kernel_cache.read(library):
            return library
        with tempfile.TemporaryDirectory(dir=folder) as work, ThreadPoolExecutor() as pool:
            paths = (Path(work, f"{i}.o") for i in range(len(sources)))
            objects = pool.map(_compiled, sources, paths), pool.map(_support_object, support)
            linked, names = Path(work, library.name), map(str, itertools.chain(*objects))
            _run([*find().command, "-shared", *names, "-o", str(linked), "-lm"])
            kernel_cache.write(library, linked.read_bytes())
        kernel_cache.evict(folder)
    except OSError as error:
        raise CompilerError(f"the kernels could not be written to {folder}: {error}") from error
    return library


def _path_for(suffix: str, *texts: str) -> Path:
    tools, headers = (
        find(),
        (header.read_text() for header in (*sorted(_HERE.glob("*.h")), INTEGERS)),
    )
    return kernel_cache.path_for(suffix, *tools.command, tools.identity, *headers, *texts)


def _compiled(source: str, path: Path, *flags: str) -> Path:
    _run([*find().command, *flags, f"-I{_HERE}", "-c", "-x", "c", "-", "-o", str(path)], source)
    return path


def _support_object(name: str) -> Path:
    """Compiled once for all libraries."""
    source = (_HERE / name).read_text()
    kept = _path_for(".o", source)
    with _build_locks[os.getpid(), name]:
        if kernel_cache.read(kept):
            return kept
        with tempfile.TemporaryDirectory(dir=kept.parent) as work:
            made = _compiled(source, Path(work, kept.name), "-ffp-contract=fast")
            return kernel_cache.write(kept, made.read_bytes())
