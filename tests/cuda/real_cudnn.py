"""The real cuDNN without a GPU: it builds plans for a described device, though it cannot run them.

Run as a script, it reads pickled library calls and prints as JSON what cuDNN says of each. It
needs a process of its own, since its stub driver cannot be loaded beside the one that computes.
"""

import contextlib
import ctypes
import importlib.util
import json
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from poptorch_like.runtime.devices.cudnn import api
from poptorch_like.runtime.devices.cudnn.plans import Cudnn

H100 = {
    **{"deviceName": "NVIDIA H100 80GB HBM3", "deviceVer": 900, "driverVer": 13000},
    **{"cudaDeviceId": 0, "pciDeviceId": 0, "isTccDriver": 0, "supportCoopLaunch": 1},
    **{"multiProcessorCount": 132, "warpSize": 32, "maxCtasPerSM": 32},
    **{"maxGridSize": [2**31 - 1, 65535, 65535], "maxBlockSize": [1024, 1024, 64]},
    **{"maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048},
    **{"regsPerBlock": 65536, "maxRegistersPerSM": 65536},
    **{"maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": 232448},
    **{"reservedSharedMemoryPerBlock": 1024, "oversizedSharedMemoryPerBlock": 0},
    **{"maxSharedMemoryPerSM": 233472, "totalGlobalMem": 80 << 30, "l2CacheSize": 50 << 20},
    **{"smClockRateKHz": 1980000, "memClockRateKHz": 2619000, "memoryBusWidth": 5120},
}
DESCRIPTORS = {"DEVICEPROP": 38}
TYPES = {"CHAR": (24, ctypes.c_byte)}
ATTRIBUTES = {
    "DEVICEPROP_JSON_REPRESENTATION": (2702, "CHAR"),
    "ENGINEHEUR_DEVICEPROP": (204, "BACKEND_DESCRIPTOR"),
    "EXECUTION_PLAN_DEVICEPROP": (407, "BACKEND_DESCRIPTOR"),
}
_SUCCEED = "KernelSetAttribute KernelGetAttribute KernelGetFunction LibraryUnload"
_FIND_NO_DEVICE = """
    Init DeviceGet DeviceGetCount CtxGetCurrent CtxGetLimit CtxPopCurrent CtxPushCurrent
    StreamGetCtx LibraryLoadFromFile LinkCreate LinkAddData LinkComplete LinkDestroy LaunchKernel
    LaunchKernelEx LaunchCooperativeKernel OccupancyMaxPotentialClusterSize
"""
_DRIVER = """
static int handle;
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuLibraryLoadData(void **library) { *library = &handle; return 0; }
int cuLibraryGetKernel(void **kernel) { *kernel = &handle; return 0; }
int cuGetErrorName(int error, const char **text) { *text = "no device"; return 0; }
int cuGetErrorString(int error, const char **text) { *text = "no device"; return 0; }
""" + "".join(
    f"int cu{name}(void) {{ return {status}; }}\n"
    for names, status in ((_SUCCEED, 0), (_FIND_NO_DEVICE, 100))
    for name in names.split()
)


def wheel_file(pattern):
    """A file of NVIDIA's wheels, or None."""
    spec = importlib.util.find_spec("nvidia")
    roots = spec.submodule_search_locations if spec else []
    return next((path for root in roots for path in sorted(Path(root).glob(pattern))), None)


class Described(Cudnn):
    """The product's planner, with a description of the device where it would give its handle."""

    def __init__(self, device):
        super().__init__(0)
        api.DESCRIPTORS |= DESCRIPTORS
        api.TYPES |= TYPES
        api.ATTRIBUTES |= ATTRIBUTES
        self._name = f"sm_{device['deviceVer'] // 10}"
        text = list(json.dumps(device).encode() + b"\0")
        self._device = api.Descriptor("DEVICEPROP", JSON_REPRESENTATION=text)

    def _finalized(self, kind, **attributes):
        device = {} if kind == "OPERATIONGRAPH" else {"DEVICEPROP": self._device}
        return api.Descriptor(kind, **device, **attributes)

    def _architecture(self):
        return self._name

    def _current(self):
        return contextlib.nullcontext()


def load():
    """Load what cuDNN opens by name, and a driver that takes the code that cuDNN compiles."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ("-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", f"{folder}/driver.so")
        subprocess.run(["cc", *flags, "-x", "c", "-"], input=_DRIVER, text=True, check=True)
        ctypes.CDLL(f"{folder}/driver.so", ctypes.RTLD_GLOBAL)
    for name in ("libnvrtc-builtins.so.*", "libnvrtc.so.*", "libcublasLt.so.*"):
        ctypes.CDLL(wheel_file(f"cu13/lib/{name}"), ctypes.RTLD_GLOBAL)


if __name__ == "__main__":
    load()
    planner, calls = Described(H100), pickle.load(sys.stdin.buffer)
    print(json.dumps([[planner.supports(call), planner.workspace_bytes(call)] for call in calls]))
