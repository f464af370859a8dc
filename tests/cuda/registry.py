"""The CUDA provider's table of kernels."""

import functools
import json
import runpy
import sys
from pathlib import Path

import onnxruntime


@functools.cache
def kernels():
    """Listing them loads every provider, so a process of its own keeps those out of this one."""
    return json.loads(_build()["output_of"](sys.executable, "-P", __file__))


def _build():
    """Run by its path, since its package imports torch, which may load the real CUDA libraries."""
    return runpy.run_path(str(Path(__file__).with_name("stubs") / "build.py"))


if __name__ == "__main__":
    build = _build()
    wanted = build["wanted_symbols"](["cuda", "tensorrt"])
    for soname in wanted.keys() - {build["DRIVER"]}:
        build["export"](soname, {})
    build["driver"](set().union(*wanted.values()))
    rows = [
        (kernel.domain, kernel.op_name, kernel.version_range, kernel.type_constraints)
        for kernel in onnxruntime.capi._pybind_state.get_all_opkernel_def()
        if kernel.provider == "CUDAExecutionProvider"
    ]
    print(json.dumps(rows))
