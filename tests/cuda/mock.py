"""Stub CUDA libraries, on which ONNX Runtime's real CUDA provider places, runs and captures.

They show what the provider asks of CUDA. They cannot show values, speed, races, what a driver
refuses, or runs of the ops that need cuDNN.
"""

import ctypes
import functools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import onnxruntime

LIBRARIES = Path(onnxruntime.__file__).parent / "capi"
COUNTERS = (
    *("launches", "replays", "captures", "waits"),
    *("captured_transfers", "captured_waits", "foreign_launches"),
)


def _output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _wanted(providers):
    """The symbols that the providers take from each of NVIDIA's libraries."""
    symbols = {}
    for provider in providers:
        path = LIBRARIES / f"libonnxruntime_providers_{provider}.so"
        for soname in re.findall(r"NEEDED.*\[(lib(?:cu|nv).*)\]", _output("readelf", "-d", path)):
            symbols.setdefault(soname, set())
        pattern = r" ((?:cu|__cuda|create|getInfer|getPlugin|getBuilder)\w+)(?:@(\S+))?$"
        for name, soname in re.findall(pattern, _output("nm", "-D", "-u", path), re.M):
            symbols[soname or "libcuda.so.1"].add(name)
    return symbols


class Mock:
    """Loading the stubs first makes a provider find them by their sonames."""

    def __init__(self, providers=("cuda",)):
        with tempfile.TemporaryDirectory() as scratch:
            behaviour, stubs, versions = (Path(scratch, x) for x in ("mock.o", "stubs.c", "map"))
            _output("cc", "-c", "-fPIC", "-w", Path(__file__).with_name("mock.c"), "-o", behaviour)
            for soname, names in _wanted(providers).items():
                weak = "__attribute__((weak)) int {}(void) {{ return 0; }}\n"
                stubs.write_text("".join(map(weak.format, names)))
                shown = "; ".join((*names, *COUNTERS, "expected_stream"))
                versions.write_text(f"{soname} {{ global: {shown}; local: *; }};")
                flags = (f"-Wl,-soname,{soname},--version-script={versions},-Bsymbolic", "-fPIC")
                _output("cc", "-shared", *flags, stubs, behaviour, "-o", Path(scratch, soname))
                library = ctypes.CDLL(str(Path(scratch, soname)), ctypes.RTLD_GLOBAL)
                if soname.startswith("libcudart"):
                    self._runtime = library

    def __getattr__(self, counter):
        return ctypes.c_long.in_dll(self._runtime, counter).value

    def reset(self, stream=None):
        """Count from zero. A replay on another stream than `stream` is a foreign launch."""
        for counter in COUNTERS:
            ctypes.c_long.in_dll(self._runtime, counter).value = 0
        ctypes.c_void_p.in_dll(self._runtime, "expected_stream").value = stream


load = functools.cache(Mock)


@functools.cache
def registry():
    """The CUDA provider's kernels. A process of its own keeps cuDNN's stub out of this one."""
    return json.loads(_output(sys.executable, "-P", __file__))


if __name__ == "__main__":
    Mock(["cuda", "tensorrt"])  # Listing the kernels loads every provider.
    kernels = onnxruntime.capi._pybind_state.get_all_opkernel_def()
    rows = [
        (kernel.domain, kernel.op_name, kernel.version_range, kernel.type_constraints)
        for kernel in kernels
        if kernel.provider == "CUDAExecutionProvider"
    ]
    print(json.dumps(rows))
