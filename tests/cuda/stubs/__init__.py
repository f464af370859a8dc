"""Stub CUDA libraries that compute, on which ONNX Runtime's real CUDA provider runs.

Generated kernels are built for the host, cuBLAS and cuDNN calls are computed by torch, and a
capture records work for its replays. The stubs cannot run the provider's own kernels. They cannot
show speed, races between blocks or streams, inline PTX, or the rounding of the device's math
functions.
"""

import ctypes
import enum
import functools
import itertools
import traceback
from ctypes import CFUNCTYPE, c_char_p, c_int, c_long, c_void_p

from tests.cuda.stubs import build, cublas, cudnn
from tests.cuda.stubs.build import export
from tests.cuda.stubs.memory import tensor_at

__all__ = ["Stubs", "ThreadOrder", "export", "load", "tensor_at"]


class ThreadOrder(enum.IntEnum):
    """The order of a grid's blocks, a block's warps and a warp's lanes."""

    ALTERNATING = 0
    """It differs between neighbouring blocks, and between one run of a kernel and the next."""
    FORWARDS = 1
    BACKWARDS = 2


class _Variable:
    """A `long` of the same name in the stub driver."""

    def __init__(self, initial=0):
        """`reset` restores `initial`, unless it is None."""
        self.initial = initial

    def __set_name__(self, owner, name):
        self._name = name

    def __get__(self, stubs, owner):
        return c_long.in_dll(stubs.driver, self._name).value

    def __set__(self, stubs, value):
        c_long.in_dll(stubs.driver, self._name).value = value


class Stubs:
    """The libraries are loaded before the provider, which then finds them by their sonames."""

    launches = _Variable()
    """All work that was queued or recorded: kernels, copies and library calls."""
    generated_launches = _Variable()
    provider_launches = _Variable()
    captures = _Variable()
    captured_transfers = _Variable()
    """Copies to or from the host that a capture recorded."""
    replays = _Variable()
    waits = _Variable()
    devices_used = _Variable()
    """A bit for each device on which a context was made."""
    peak_bytes = _Variable()
    held_bytes = _Variable(None)
    """What ONNX Runtime has allocated. torch's tensors are the host's, and do not count."""
    live_graphs = _Variable(None)
    loaded_libraries = _Variable(None)

    thread_order = _Variable(ThreadOrder.ALTERNATING)
    skips_provider_kernels = _Variable(False)
    """If set, the provider's own kernels are counted and do nothing. Otherwise each is a fault."""
    refused_allocations = _Variable(False)
    refused_captures = _Variable()
    """How many of the next captures will fail."""
    driver_version = _Variable(13000)
    checks_accesses = True
    """Whether kernels are built to check bounds and alignment. A long run is quicker without."""

    def __init__(self, providers=("cuda",)):
        wanted, computed = build.wanted_symbols(providers), cublas.functions(self)
        for soname in wanted.keys() - {build.DRIVER}:
            export(soname, {name: computed[name] for name in computed if name in wanted[soname]})
        self.driver = build.driver(set().union(*wanted.values()) - computed.keys())
        self.driver.stubs_take_faults.restype = c_char_p
        self._work, self._numbers = {}, itertools.count()
        self._run = CFUNCTYPE(c_int, c_long)(self.reporting(self._run_work))
        self._build = CFUNCTYPE(c_void_p, c_char_p)(self._build_kernels)
        self._paths = {}
        self.cudnn = cudnn.Cudnn(self)
        hook = c_void_p.in_dll(self.driver, "stubs_build")
        hook.value = ctypes.cast(self._build, c_void_p).value

    def reset(self):
        """Count from zero, with the default settings."""
        self.cudnn.reset()
        self.checks_accesses = True
        for name, variable in vars(Stubs).items():
            if isinstance(variable, _Variable) and variable.initial is not None:
                setattr(self, name, variable.initial)

    def take_faults(self):
        """What went wrong on the device since the last call, as text."""
        return self.driver.stubs_take_faults().decode()

    def submit(self, stream, work):
        """Queue a callable as a library would its kernel. Returns a status, 0 for success."""
        number, is_recorded = next(self._numbers), c_int()
        self._work[number] = work
        self.driver.cudaStreamIsCapturing(c_void_p(stream), ctypes.byref(is_recorded))
        status = self.driver.stubs_submit(c_void_p(stream), self._run, c_long(number))
        if not is_recorded:
            del self._work[number]
        return status

    def reporting(self, function):
        """Wraps a callback that returns a status, so that an exception becomes a fault."""

        def call(*arguments):
            try:
                return function(*arguments) or 0
            except BaseException:
                return self.driver.stubs_fault(traceback.format_exc().encode())

        return call

    def _run_work(self, number):
        self._work[number]()

    def _build_kernels(self, source):
        try:
            path = bytes(build.kernels(source.decode(), self.checks_accesses))
        except BaseException as error:
            self.driver.stubs_fault(repr(error).replace("\\n", "\n").encode())
            return None
        return ctypes.addressof(self._paths.setdefault(path, ctypes.create_string_buffer(path)))


load = functools.cache(Stubs)
