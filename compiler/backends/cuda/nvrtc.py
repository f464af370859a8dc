"""Compiles CUDA C with NVRTC, which is called through ctypes and needs neither GPU nor headers."""

import contextlib
import ctypes
import ctypes.util
import functools
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from poptorch_like.compiler.backends import kernel_cache
from poptorch_like.compiler.backends.base import ToolchainError
from poptorch_like.compiler.codegen.expressions import INTEGERS
from poptorch_like.options import background

PRELUDE = Path(__file__).with_name("prelude.cuh").read_text() + INTEGERS.read_text()
# No contraction, so that a value that two kernels both compute comes out the same in each.
_OPTIONS = ("--fmad=false", "--ptxas-options=-v", "-w")
_INVALID_OPTION = 5
_IN_WHEELS = ("nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib")


class NvrtcError(Exception):
    """NVRTC is missing, or it failed."""


class Compilation(NamedTuple):
    cubin: bytes
    ptx: str
    log: str
    """Has each kernel's registers and spills."""


def build(kernels: Mapping[str, str], architecture: str) -> dict[str, bytes]:
    """For each kernel's name and source, a cubin that holds it, for an architecture like `sm_90`.

    Each source follows the prelude, and the sources may also be joined into one. They are
    compiled side by side and cached one by one, so that other shapes and models find them.
    """
    jobs = [functools.partial(_cached, source, architecture) for source in kernels.values()]
    futures = background.start(jobs, os.cpu_count() or 1)
    try:
        cubins = [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()  # After a failure or an interrupt, no further job starts.
    kernel_cache.evict()
    return dict(zip(kernels, cubins, strict=True))


def version() -> str | None:
    """NVRTC's version, or None if it cannot be loaded."""
    major, minor = ctypes.c_int(), ctypes.c_int()
    try:
        _library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    except NvrtcError:
        return None
    return f"{major.value}.{minor.value}"


def compile_source(source: str, architecture: str) -> Compilation:
    """Compile the prelude and `source`, without the cache."""
    library, program = _library(), ctypes.c_void_p()
    text = (PRELUDE + source).encode()
    if library.nvrtcCreateProgram(ctypes.byref(program), text, b"kernel.cu", 0, None, None):
        raise NvrtcError("NVRTC could not create a program")

    def result(name: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(library, f"nvrtcGet{name}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(library, f"nvrtcGet{name}")(program, buffer)
        return buffer.raw

    try:
        options = [option.encode() for option in (f"-arch={architecture}", *_OPTIONS)]
        array = (ctypes.c_char_p * len(options))(*options)
        failed = library.nvrtcCompileProgram(program, len(options), array)
        log = result("ProgramLog").decode(errors="replace").strip("\0\n")
        if failed == _INVALID_OPTION:
            raise ToolchainError(
                f"NVRTC {version()} cannot compile for {architecture}.\n"
                "Install a build of torch whose CUDA supports this GPU."
            )
        if failed:
            raise NvrtcError(f"NVRTC {version()} failed for {architecture}: {log[:500]}")
        return Compilation(result("CUBIN"), result("PTX").decode().rstrip("\0"), log)
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


def _cached(source: str, architecture: str) -> bytes:
    texts = (str(version()), architecture, *_OPTIONS, PRELUDE, source)
    return kernel_cache.cached(".cubin", texts, lambda: compile_source(source, architecture).cubin)


@functools.cache
def _library() -> ctypes.CDLL:
    for path in _candidates():
        with contextlib.suppress(OSError):
            # NVRTC opens its built-ins by name, and a wheel's folder is not on the loader's path.
            for builtins in path.parent.glob("libnvrtc-builtins.so.*") if path.is_file() else ():
                ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(path))
    raise NvrtcError("NVRTC was not found")


def _candidates() -> Iterator[Path]:
    """The copy that torch's CUDA wheels bring along, and then the system's."""
    for folder in _IN_WHEELS:
        for root in sys.path:
            yield from Path(root, folder).absolute().glob("libnvrtc.so.*")
    if name := ctypes.util.find_library("nvrtc"):
        yield Path(name)
