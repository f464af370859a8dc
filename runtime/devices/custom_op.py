"""The custom op on the CUDA provider, made with ctypes alone, so that no compiler is needed.

Each of its nodes hands ONNX Runtime's stream and the addresses of its tensors to a Python function.
"""

import contextlib
import ctypes
import functools
import os
import platform
import struct
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import onnxruntime as ort

from poptorch_like.compiler.executable import LAUNCH

PROVIDER = "CUDAExecutionProvider"
Launch = Callable[[int, Sequence[int]], None]
"""Queues work, given the stream and the addresses of a node's inputs and then its outputs."""

_DOMAIN, _, _NAME = LAUNCH.encode().partition(b"::")
_API_VERSION, _OP_VERSION, _VARIADIC, _FAIL = 17, 16, 2, 1
# The wheels ship no headers, but the C API is an append-only table. These are the positions in it
# and the parameters of some functions. Each returns a status, which is null on success.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "CreateStatus": (0, c_int, c_char_p),
    "CreateCustomOpDomain": (26, c_char_p, c_void_p),
    "CustomOpDomain_Add": (27, c_void_p, c_void_p),
    "AddCustomOpDomain": (28, c_void_p, c_void_p),
    "GetTensorMutableData": (51, c_void_p, c_void_p),
    "KernelInfoGetAttribute_int64": (86, c_void_p, c_char_p, c_void_p),
    "KernelContext_GetInputCount": (88, c_void_p, c_void_p),
    "KernelContext_GetInput": (90, c_void_p, c_size_t, c_void_p),
    "KernelContext_GetOutput": (91, c_void_p, c_size_t, c_void_p, c_size_t, c_void_p),
    "KernelContext_GetGPUComputeStream": (193, c_void_p, c_void_p),
}
_ELF_MACHINES = {"x86_64": 62, "aarch64": 183}

_api = types.SimpleNamespace()


class Node:
    """What one node of the op does. It must outlive the runs of its session."""

    def __init__(self, launch: Launch, output_shapes: Sequence[Sequence[int]]) -> None:
        self.launch = launch
        self.output_shapes = [(c_int64 * len(shape))(*shape) for shape in output_shapes]


_nodes: weakref.WeakValueDictionary[int, Node] = weakref.WeakValueDictionary()
"""By their `id`, which ONNX Runtime keeps as the state of its kernel."""
_starting = threading.local()
"""Its `nodes` are those of the session that this thread is creating."""


def problem() -> str | None:
    """Why the op cannot be made on this system, or None."""
    if sys.platform == "linux" and platform.machine() in _ELF_MACHINES:
        return None
    return "generated CUDA kernels need Linux"


@contextlib.contextmanager
def registered(options: ort.SessionOptions, nodes: Sequence[Node]) -> Iterator[None]:
    """For a session that is created inside, the op with `number=i` does what `nodes[i]` says."""
    _starting.nodes = nodes
    try:
        if nodes:
            options.register_custom_ops_library(_library_path())
        yield
    finally:
        _starting.nodes = ()


class _StatusError(Exception):
    """Carries a status of the C API back to ONNX Runtime."""


def _get(function: Callable[..., int | None], *arguments: object) -> int:
    """Call a function that writes one word through its last parameter."""
    result = c_size_t()
    if status := function(*arguments, byref(result)):
        raise _StatusError(status)
    return result.value


def _callback(function: Callable[..., int | None], *parameters: Any) -> int | None:
    """The address of a C function that lasts. An exception becomes a status: ctypes drops it."""

    def call(*arguments: object) -> Any:
        try:
            return function(*arguments)
        except _StatusError as error:
            return error.args[0]
        except BaseException as error:
            return _api.CreateStatus(_FAIL, f"{type(error).__name__}: {error}".encode())

    return _lasting(CFUNCTYPE(c_void_p, *parameters)(call))


def _lasting(value: Any) -> int | None:
    """The address of a ctypes value that is never freed, since sessions may outlive this module."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return ctypes.cast(value, c_void_p).value


def _create_kernel(_op: int, _table: int, info: int, state: Any) -> None:
    node = _starting.nodes[_get(_api.KernelInfoGetAttribute_int64, info, b"number")]
    _nodes[id(node)], state[0] = node, id(node)


def _compute(state: int, context: int) -> None:
    node, inputs = _nodes[state], range(_get(_api.KernelContext_GetInputCount, context))
    values = [_get(_api.KernelContext_GetInput, context, i) for i in inputs]
    for i, shape in enumerate(node.output_shapes):
        values.append(_get(_api.KernelContext_GetOutput, context, i, shape, len(shape)))
    stream = _get(_api.KernelContext_GetGPUComputeStream, context)
    node.launch(stream, [_get(_api.GetTensorMutableData, value) for value in values])


@functools.cache
def _domain() -> int:
    def returning(value: int | None) -> int | None:
        return _callback(lambda: value)

    zero, one, variadic = returning(0), returning(1), returning(_VARIADIC)
    fields = {  # Of an OrtCustomOp, in order. Zero means any type, the device's memory, or false.
        "version": _OP_VERSION,
        "CreateKernel": None,
        "GetName": returning(_lasting(c_char_p(_NAME))),
        "GetExecutionProviderType": returning(_lasting(c_char_p(PROVIDER.encode()))),
        "GetInputType": zero,
        "GetInputTypeCount": one,
        "GetOutputType": zero,
        "GetOutputTypeCount": one,
        "KernelCompute": None,
        # It may be called after Python has ended, so it is a function of libc that does no harm.
        "KernelDestroy": _lasting(ctypes.CDLL(None).labs),
        "GetInputCharacteristic": variadic,
        "GetOutputCharacteristic": variadic,
        "GetInputMemoryType": zero,
        "GetVariadicInputMinArity": zero,
        "GetVariadicInputHomogeneity": zero,
        "GetVariadicOutputMinArity": one,
        "GetVariadicOutputHomogeneity": zero,
        "CreateKernelV2": _callback(_create_kernel, *[c_void_p] * 3, POINTER(c_size_t)),
        "KernelComputeV2": _callback(_compute, c_size_t, c_void_p),
        "InferOutputShapeFn": None,
    }
    domain = _get(_api.CreateCustomOpDomain, _DOMAIN)
    op = _lasting((c_void_p * len(fields))(*fields.values()))
    if status := _api.CustomOpDomain_Add(domain, op):
        raise _StatusError(status)
    return domain


def _register(options: int, api_base: Any) -> Any:
    table = CFUNCTYPE(POINTER(c_void_p), ctypes.c_uint32)(api_base[0])(_API_VERSION)
    for name, (position, *parameters) in _FUNCTIONS.items():
        setattr(_api, name, CFUNCTYPE(c_void_p, *parameters)(table[position]))
    return _api.AddCustomOpDomain(options, _domain())


@functools.cache
def _library_path() -> str:
    """ONNX Runtime registers ops only from a file, so this makes one, in memory."""
    address = _callback(_register, c_void_p, POINTER(c_void_p))
    file = os.memfd_create("poptorch_like")
    os.write(file, _shared_object(b"RegisterCustomOps", address or 0))
    return f"/proc/self/fd/{file}"


def _shared_object(symbol: bytes, address: int) -> bytes:
    """A 64-bit ELF library without code, whose one symbol is an absolute address."""
    shared_object, read_write, global_function, absolute = 3, 6, 0x12, 0xFFF1
    pt_load, pt_dynamic, pt_gnu_stack = 1, 2, 0x6474E551
    dt_hash, dt_strtab, dt_symtab, dt_strsz, dt_syment = 4, 5, 6, 10, 11
    header, segment, entry = map(struct.Struct, ("<16sHHIQQQIHHH6x", "<II6Q", "<IBBHQQ"))
    dynamic = struct.Struct("<10Q16x")

    hashes = struct.pack("<5I4x", 1, 2, 1, 0, 0)  # One bucket, which holds symbol 1 of 2.
    symbols = bytes(entry.size) + entry.pack(1, global_function, 0, absolute, address, 0)
    names = b"\0" + symbol + b"\0"
    dynamic_at = header.size + 3 * segment.size
    hashes_at = dynamic_at + dynamic.size
    symbols_at = hashes_at + len(hashes)
    names_at = symbols_at + len(symbols)

    def mapped(kind: int, start: int, size: int, alignment: int) -> bytes:
        return segment.pack(kind, read_write, start, start, start, size, size, alignment)

    target = (b"\x7fELF\2\1\1", shared_object, _ELF_MACHINES[platform.machine()], 1)
    tables = (dt_hash, hashes_at, dt_symtab, symbols_at, dt_strtab, names_at)
    parts = [
        header.pack(*target, 0, header.size, 0, 0, header.size, segment.size, 3),
        mapped(pt_load, 0, names_at + len(names), 1 << 16),
        mapped(pt_dynamic, dynamic_at, dynamic.size, 8),
        mapped(pt_gnu_stack, 0, 0, 16),  # Without it, the loader would make stacks executable.
        dynamic.pack(*tables, dt_strsz, len(names), dt_syment, entry.size),
    ]
    return b"".join([*parts, hashes, symbols, names])
