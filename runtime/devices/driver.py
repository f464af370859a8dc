"""The CUDA driver API through ctypes: what a GPU is, its kernels, and CUDA graphs."""

import contextlib
import ctypes
import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, NamedTuple

_HANDLE = POINTER(c_void_p)
_PARAMETERS: dict[str, list[Any]] = {
    "cuDriverGetVersion": [POINTER(c_int)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetName": [c_char_p, c_int, c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDevicePrimaryCtxRetain": [_HANDLE, c_int],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [_HANDLE],
    "cuLibraryLoadData": [_HANDLE, c_char_p, *[c_void_p, c_void_p, c_uint] * 2],
    "cuLibraryUnload": [c_void_p],
    "cuLibraryGetKernel": [_HANDLE, c_void_p, c_char_p],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, _HANDLE, _HANDLE],
    "cuStreamBeginCapture_v2": [c_void_p, c_int],
    "cuStreamEndCapture": [c_void_p, _HANDLE],
    "cuGraphInstantiateWithFlags": [_HANDLE, c_void_p, c_uint64],
    "cuGraphLaunch": [c_void_p, c_void_p],
    "cuGraphDestroy": [c_void_p],
    "cuGraphExecDestroy": [c_void_p],
}
# These constants have the names that cuda.h gives them, without the prefixes.
_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 0
_CAPTURE_MODE_THREAD_LOCAL = 1


class Gpu(NamedTuple):
    name: str
    architecture: str
    """As NVRTC names it, such as `sm_90`."""
    driver_version: int


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    library.cuInit(0)  # If it fails, so does the next call.
    return library


@functools.cache
def _function(name: str) -> Any:
    """Each is looked up when it is needed, so that a driver that is too old can be described."""
    function = getattr(_library(), name)
    function.argtypes = _PARAMETERS[name]
    return function


def _call(name: str, *arguments: object) -> None:
    if code := _function(name)(*arguments):
        text = c_char_p()
        _library().cuGetErrorString(code, byref(text))
        raise RuntimeError(f"CUDA error {code} in {name}: {(text.value or b'unknown').decode()}")


def _result(ctype: Any, name: str, *arguments: object) -> int:
    """Call a function that writes its result through its first parameter."""
    result = ctype()
    _call(name, byref(result), *arguments)
    return int(result.value)


def _free_with(owner: object, name: str, handle: int) -> None:
    """A failure is ignored: it means that the context is gone, as in a forked process."""
    weakref.finalize(owner, _function(name), handle).atexit = False


def _device(ordinal: int) -> int:
    return _result(c_int, "cuDeviceGet", ordinal)


def describe(ordinal: int) -> Gpu:
    """What the driver says of a GPU. Asking makes no context on it."""
    device, name = _device(ordinal), ctypes.create_string_buffer(256)
    _call("cuDeviceGetName", name, len(name), device)
    major = _result(c_int, "cuDeviceGetAttribute", _COMPUTE_CAPABILITY_MAJOR, device)
    minor = _result(c_int, "cuDeviceGetAttribute", _COMPUTE_CAPABILITY_MINOR, device)
    return Gpu(name.value.decode(), f"sm_{major}{minor}", _result(c_int, "cuDriverGetVersion"))


@functools.cache
def _primary_context(ordinal: int) -> int:
    """The context that torch and ONNX Runtime use too."""
    return _result(c_void_p, "cuDevicePrimaryCtxRetain", _device(ordinal))


@contextlib.contextmanager
def in_context(ordinal: int) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", _primary_context(ordinal))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


class _Module:
    """Loaded device code. The driver copies it to a GPU when a kernel first runs there."""

    def __init__(self, cubin: bytes) -> None:
        self.handle = _result(c_void_p, "cuLibraryLoadData", cubin, None, None, 0, None, None, 0)
        _free_with(self, "cuLibraryUnload", self.handle)


_modules: weakref.WeakValueDictionary[bytes, _Module] = weakref.WeakValueDictionary()


class Kernel:
    """A kernel of a cubin. It can run on any GPU that the cubin was compiled for."""

    def __init__(self, cubin: bytes, name: str) -> None:
        self._module = module = _modules[cubin] = _modules.get(cubin) or _Module(cubin)
        self._handle = _result(c_void_p, "cuLibraryGetKernel", module.handle, name.encode())

    def launch(self, stream: int, blocks: int, threads: int, words: Sequence[int]) -> None:
        """Queue a run on the stream, and so in its context. `words` are the packed parameters."""
        packed = (c_uint64 * len(words))(*words)
        size = c_size_t(ctypes.sizeof(packed))
        extra = (c_void_p * 5)(
            _BUFFER_POINTER, ctypes.addressof(packed), _BUFFER_SIZE, ctypes.addressof(size), _END
        )
        grid, block, dynamic_shared_bytes = (blocks, 1, 1), (threads, 1, 1), 0
        _call(
            "cuLaunchKernel", self._handle, *grid, *block, dynamic_shared_bytes, stream, None, extra
        )


class Graph:
    """The work that a function queues on a stream, recorded without being run.

    The capture restricts this thread alone. Under ONNX Runtime's own capture, another thread that
    allocates, such as a loader's `pin_memory` thread, would fail.
    """

    def __init__(
        self, ordinal: int, stream: int, queue_work: Callable[[], None], owners: object
    ) -> None:
        """`owners` is kept alive. It holds the device code that the work launches."""
        self._ordinal, self._stream, self._owners = ordinal, stream, owners
        graph = c_void_p()
        with in_context(ordinal), contextlib.ExitStack() as cleanup:
            cleanup.callback(lambda: _call("cuGraphDestroy", graph) if graph else None)
            _call("cuStreamBeginCapture_v2", stream, _CAPTURE_MODE_THREAD_LOCAL)
            try:
                queue_work()
            except BaseException:
                _function("cuStreamEndCapture")(stream, byref(graph))  # Its error would say less.
                raise
            _call("cuStreamEndCapture", stream, byref(graph))
            self._handle = _result(c_void_p, "cuGraphInstantiateWithFlags", graph, 0)
        _free_with(self, "cuGraphExecDestroy", self._handle)

    def replay(self) -> None:
        with in_context(self._ordinal):
            _call("cuGraphLaunch", self._handle, self._stream)
