"""Builds the stub libraries, and CUDA source for the host. Builds are kept by their content."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
import uuid
from pathlib import Path

import onnxruntime

HERE = Path(__file__).parent
PROVIDERS = Path(onnxruntime.__file__).parent / "capi"
DRIVER = "libcuda.so.1"

_HEADERS = "".join(path.read_text() for path in sorted(HERE.glob("*.h")))
_KERNEL_FLAGS = (
    *("-include", "builtins.h", "-ffp-contract=off", "-nostdlib", "-lgcc"),
    *("-fno-exceptions", "-fno-asynchronous-unwind-tables", "-fno-gnu-unique"),
)
_KERNEL = re.compile(
    r"__global__\s+(?:void\s+)?(?:__launch_bounds__\(([^,)]+)[^)]*\)\s*)?(?:void\s+)?(\w+)\s*\("
)
_COMPUTES = re.compile(r"cublas[SDH][a-z]|cublasLtMat\w+(mul|form)$|cublasLtMatmul$|Launch|2DAsync")
"""Of the functions that no stub defines, those that would change memory."""


class BuildError(Exception):
    pass


def output_of(*command, text=None, cwd=None):
    done = subprocess.run(command, input=text, cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise BuildError(f"{command[0]} failed: {done.stderr[:3000]}")
    return done.stdout


@functools.cache
def _folder():
    """Each test run has a cache of its own. POPTORCH_TEST_BUILDS keeps builds between runs."""
    root = os.environ.get("POPTORCH_TEST_BUILDS") or os.environ.get("XDG_CACHE_HOME")
    folder = Path(root or tempfile.mkdtemp(), "cuda-stubs")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _built(source, *flags):
    path = _folder() / f"{hashlib.sha256(repr((_HEADERS, source, flags)).encode()).hexdigest()}.so"
    if not path.exists():
        partial = path.with_suffix(f".{uuid.uuid4().hex}")
        command = ("g++", "-std=c++17", "-w", "-pipe", "-shared", "-fPIC", "-fno-strict-aliasing")
        output_of(*command, "-I", HERE, "-o", partial, "-x", "c++", "-", *flags, text=source)
        partial.replace(path)
    return path


def kernels(source, checks_accesses):
    """The path of a library with this CUDA source's kernels, as `kernels.cpp` runs them."""
    entries = (f"ENTRY({name}, {threads or 1024})" for threads, name in _KERNEL.findall(source))
    choice = ("-O0", "-fsanitize=alignment,kernel-address") if checks_accesses else ("-O1",)
    return _built("\n".join([source, *entries]), *choice, *_KERNEL_FLAGS)


def wanted_symbols(providers):
    """The symbols that ONNX Runtime's providers take from each of NVIDIA's libraries."""
    symbols = {}
    for provider in providers:
        path = PROVIDERS / f"libonnxruntime_providers_{provider}.so"
        for soname in re.findall(r"NEEDED.*\[(lib(?:cu|nv).*)\]", output_of("readelf", "-d", path)):
            symbols.setdefault(soname, set())
        pattern = r" ((?:cu|__cuda|create|getInfer|getPlugin|getBuilder)\w+)(?:@(\S+))?$"
        for name, soname in re.findall(pattern, output_of("nm", "-D", "-u", path), re.M):
            symbols[soname or DRIVER].add(name)
    return symbols


def driver(names):
    """The library that holds all state. It defines every name, and most of them do nothing."""
    source = "".join((HERE / name).read_text() for name in ("runtime.cpp", "kernels.cpp"))
    for name in sorted(set(names) - set(re.findall(r"\w+", source))):
        result = "stubs_cannot_run(__func__)" if _COMPUTES.search(name) else "SUCCESS"
        source += f'extern "C" int {name}() {{ return {result}; }}\n'
    flags = ("-O2", "-fcf-protection=none", f"-Wl,-soname,{DRIVER}")
    return ctypes.CDLL(_built(source, *flags), ctypes.RTLD_GLOBAL)


def export(soname, callbacks):
    """Loads a library of these ctypes callbacks, by name. Others then find it by its soname."""
    jumps = (
        f"void *{name}_target;\n"
        f'__attribute__((naked)) void {name}() {{ asm("jmp *{name}_target(%rip)"); }}\n'
        for name in callbacks
    )
    flags = ("-nostdlib", f"-Wl,-soname,{soname},--default-symver,-Bsymbolic")
    source = f'extern "C" {{\nint has_a_symbol;\n{"".join(jumps)}}}'
    library = ctypes.CDLL(_built(source, *flags), ctypes.RTLD_GLOBAL)
    for name, callback in callbacks.items():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(callback))
        address = ctypes.cast(callback, ctypes.c_void_p).value
        ctypes.c_void_p.in_dll(library, f"{name}_target").value = address
    return library
