"""What the CUDA engine needs of a torch for CUDA, made from the CPU build and the stub driver."""

import contextlib
import ctypes
import types

import torch


class _Stream:
    """Work runs as soon as it is queued, so streams have no need to wait for each other."""

    def __init__(self, driver, handle=None):
        self._driver, self._handle = driver, ctypes.c_void_p()
        if handle is None:
            driver.cudaStreamCreate(ctypes.byref(self._handle))
        self.cuda_stream = self._handle.value or 0

    def wait_stream(self, other):
        pass

    def synchronize(self):
        _check(self._driver.cudaStreamSynchronize(self._handle))


def _check(status):
    if status:
        raise RuntimeError(f"CUDA error: code {status}")


class _Cuda:
    """In place of `torch.cuda`."""

    def __init__(self, driver):
        self._driver = driver

    def is_available(self):
        return True

    def device_count(self):
        return 2

    def get_device_properties(self, ordinal):
        return types.SimpleNamespace(total_memory=80 << 30)

    def current_device(self):
        device = ctypes.c_int()
        self._driver.cudaGetDevice(ctypes.byref(device))
        return device.value

    def set_device(self, ordinal):
        self._driver.cudaSetDevice(ordinal)

    @contextlib.contextmanager
    def device(self, ordinal):
        """Like torch's, it makes no context on the device to which it returns."""
        before = self.current_device()
        self.set_device(ordinal)
        try:
            yield
        finally:
            self._driver.stubs_select_device(before)

    def Stream(self, ordinal):
        return _Stream(self._driver)

    def current_stream(self, ordinal):
        return _Stream(self._driver, 0)

    def stream(self, stream):
        return contextlib.nullcontext()

    def synchronize(self, ordinal):
        _check(self._driver.cudaDeviceSynchronize())


class FakeTorch:
    """In place of the module `torch`. Device memory and pinned memory are the host's."""

    def __init__(self, driver):
        self.cuda = _Cuda(driver)

    def __getattr__(self, name):
        return getattr(torch, name)

    def device(self, *_):
        return torch.device("cpu")

    def empty(self, *sizes, pin_memory=False, **keywords):
        return torch.empty(*sizes, **keywords)
