"""The CUDA provider's table of kernels."""

import functools
import json
import sys
from pathlib import Path

import onnxruntime

from tests.cuda import stubs
from tests.cuda.stubs.build import output_of


@functools.cache
def kernels():
    """Listing them loads every provider, so a process of its own keeps those out of this one."""
    return json.loads(output_of(sys.executable, "-m", __name__, cwd=Path(__file__).parents[2]))


if __name__ == "__main__":
    libraries = stubs.Stubs(["cuda", "tensorrt"])
    rows = [
        (kernel.domain, kernel.op_name, kernel.version_range, kernel.type_constraints)
        for kernel in onnxruntime.capi._pybind_state.get_all_opkernel_def()
        if kernel.provider == "CUDAExecutionProvider"
    ]
    print(json.dumps(rows))
