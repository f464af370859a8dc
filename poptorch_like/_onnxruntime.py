"""Imports ONNX Runtime without its telemetry, whose thread hangs a forked process at its exit."""

import contextlib
import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# A broken wheel fails again at first use, and `doctor` has to start to explain it.
with contextlib.suppress(ImportError):
    import onnxruntime  # noqa: F401
