"""Builds C sources for this processor into a library of kernels."""

import functools
import os
import shlex
import shutil
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Callable, MutableMapping, Sequence
from pathlib import Path
from typing import NamedTuple

from poptorch_like.compiler.backends import kernel_cache
from poptorch_like.compiler.codegen.expressions import INTEGERS
from poptorch_like.options import background, progress

_HERE = Path(__file__).parent
# No fast-math: loss scaling reads NaN and infinity. No contraction either, so that a value that
# two kernels both compute comes out the same in each.
_FLAGS = (
    *("-O2", "-fPIC", "-fvisibility=hidden", "-fopenmp-simd", "-ftree-vectorize", "-w", "-pipe"),
    *("-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing", "-ffp-contract=off"),
)
_INCLUDED = (*sorted(_HERE.glob("*.[ch]")), INTEGERS)
_NATIVE = (("-march=native",), ("-mcpu=native",), ())
_TIMEOUT_SECONDS = 600
_build_locks: MutableMapping[tuple[int, str], threading.Lock] = weakref.WeakValueDictionary()
"""By source and by process, since a forked child may inherit a lock that is held."""


class CompilerError(Exception):
    """There is no C compiler, or it failed."""


class Toolchain(NamedTuple):
    command: tuple[str, ...]
    identity: str
    """The compiler's predefined macros: its version, and every processor feature that it uses."""

    @property
    def lanes(self) -> int:
        """The floats in one row of a matmul's tile: two vector registers."""
        return 32 if "__AVX512F__" in self.identity else 16 if "__AVX__" in self.identity else 8

    @property
    def multiplies_pairs(self) -> bool:
        """Whether the processor has the bfloat16 instruction that `multiply_pairs.c` uses."""
        return "__AVX512BF16__" in self.identity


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
        command = (*_words(compiler), *_FLAGS, *native, *_words(extra))
        try:
            macros = _run([*command, "-dM", "-E", "-x", "c", "-"], "")
        except CompilerError as error:
            problem = str(error)
            continue
        # GCC for Windows does not align vectors on the stack (its bug 54412).
        is_misaligned = "__MINGW64__" in macros and "__clang__" not in macros
        return Toolchain(command + ("-Wa,-muse-unaligned-vector-move",) * is_misaligned, macros)
    return problem


def _words(command: str) -> list[str]:
    """On Windows a backslash separates folders, and escapes nothing."""
    return shlex.split(command.replace("\\", "/") if os.name == "nt" else command)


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


def build_ahead(support: Sequence[str], sources: Sequence[str] = ()) -> None:
    """Have another core compile these parts of a library. `build` reports any failure."""
    background.start(_jobs(find(), sources, support), threads=1 if support else len(sources))


def build(sources: Sequence[str], support: Sequence[str]) -> bytes:
    """A shared library of the generated `sources` and the named files of this package."""
    tools = find()
    try:
        return _cached(tools, ".so", (*sources, *support), lambda: _linked(tools, sources, support))
    except OSError as error:
        raise CompilerError(f"could not write its temporary files: {error}") from error


def _cached(
    tools: Toolchain, suffix: str, texts: Sequence[str], make: Callable[[], bytes]
) -> bytes:
    headers = (path.read_text() for path in _INCLUDED)
    return kernel_cache.cached(suffix, (*tools.command, tools.identity, *headers, *texts), make)


def _linked(tools: Toolchain, sources: Sequence[str], support: Sequence[str]) -> bytes:
    progress.begin("building kernels")
    kernel_cache.evict()
    jobs = _jobs(tools, sources, support)
    objects = background.start(jobs, threads=len(jobs))
    with tempfile.TemporaryDirectory() as work:
        paths = [Path(work, f"{i}.o") for i in range(len(objects))]
        for path, content in zip(paths, objects, strict=True):
            path.write_bytes(content.result())
        return _output_of(tools, "-shared", *map(str, paths), "-lm")


def _jobs(
    tools: Toolchain, sources: Sequence[str], support: Sequence[str]
) -> list[Callable[[], bytes]]:
    generated = (functools.partial(_object, tools, source) for source in sources)
    texts = ((_HERE / name).read_text() for name in support)
    return [
        *generated,
        *(functools.partial(_object, tools, x, "-ffp-contract=fast") for x in texts),
    ]


def _object(tools: Toolchain, source: str, *flags: str) -> bytes:
    """Compiled once for all libraries. A second thread that needs it waits for the first."""
    arguments = (*flags, f"-I{_HERE}", "-c", "-x", "c", "-")
    compile_it = functools.partial(_output_of, tools, *arguments, source=source)
    with _build_locks.setdefault((os.getpid(), source), threading.Lock()):
        return _cached(tools, ".o", [source], compile_it)


def _output_of(tools: Toolchain, *arguments: str, source: str = "") -> bytes:
    with tempfile.TemporaryDirectory() as work:
        output = Path(work, "output")
        _run([*tools.command, *arguments, "-o", str(output)], source)
        return output.read_bytes()
