"""Every private ONNX Runtime API that the package uses, and the library's first import.

That import turns its telemetry off, whose thread hangs a forked process at its exit.
"""

import contextlib
import os
from typing import Any

from poptorch_like._version import private_names_of

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# A broken wheel fails again at first use, and `doctor` has to start to explain it.
with contextlib.suppress(ImportError):
    import onnxruntime


def device(device_type: str, ordinal: int) -> Any:
    """As the C++ object inside an `IOBinding` takes it."""
    with private_names_of("onnxruntime"):
        return onnxruntime.OrtDevice.make(device_type, ordinal)._get_c_device()


def native(wrapper: Any) -> Any:
    """The C++ object inside an `InferenceSession` or an `IOBinding`."""
    with private_names_of("onnxruntime"):
        return wrapper._iobinding if isinstance(wrapper, onnxruntime.IOBinding) else wrapper._sess
