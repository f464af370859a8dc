"""Where programs run: the choice of devices, and each one's sessions and memory."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnxruntime as ort
import torch

from poptorch_like.compiler.executable import Tuned
from poptorch_like.options.errors import Error
from poptorch_like.options.log import warn

_CUDA = "CUDAExecutionProvider"


@dataclass(frozen=True)
class Device:
    name: str
    provider: str
    """`"cpu"` or `"cuda"`."""
    ordinal: int
    threads: int

    @property
    def memory(self) -> torch.device:
        return (
            torch.device("cuda", self.ordinal) if self.provider == "cuda" else torch.device("cpu")
        )

    def session(self, program: Tuned) -> ort.InferenceSession:
        options = ort.SessionOptions()
        # Tuning has optimized the graph, and writing in place relies on its order of nodes.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        # The memory pattern doubles the peak and saves no time.
        options.enable_mem_pattern = False
        options.intra_op_num_threads = self.threads
        options.log_severity_level = 3
        # Left spinning, one session's threads would slow the next session's, and torch's.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if program.library:
            options.register_custom_ops_library(str(program.library))
        return ort.InferenceSession(program.model, options, self._providers(), enable_fallback=0)

    def synchronize(self) -> None:
        """Wait for torch's copies, which run on another stream than the sessions."""
        if self.provider == "cuda":
            torch.cuda.synchronize(self.ordinal)

    def _providers(self) -> list[Any]:
        if self.provider == "cpu":
            return ["CPUExecutionProvider"]
        tf32 = int(torch.backends.cuda.matmul.allow_tf32)
        return [(_CUDA, {"device_id": self.ordinal, "use_tf32": tf32})]


@functools.cache
def cuda_problem() -> str | None:
    """Why CUDA cannot be used, or None if it can."""
    if not torch.cuda.is_available():
        return "torch sees no CUDA device (no GPU, no driver, or a CPU-only build of torch)"
    if _CUDA not in ort.get_available_providers():
        return (
            "the installed ONNX Runtime is CPU-only; run `pip uninstall -y onnxruntime "
            "onnxruntime-gpu` and then `pip install onnxruntime-gpu`"
        )
    try:
        probe = ort.InferenceSession(_probe_model(), providers=[_CUDA], enable_fallback=0)
    except Exception as error:
        return f"ONNX Runtime's CUDA provider failed to start: {error}"
    return None if _CUDA in probe.get_providers() else "ONNX Runtime's CUDA provider did not load"


def _probe_model() -> bytes:
    import onnx.parser

    text = (
        '<ir_version: 10, opset_import: ["": 21]> probe (float[1] x) => (float[1] y) {y = Neg(x)}'
    )
    return bytes(onnx.parser.parse_model(text).SerializeToString())


def choose_devices(names: Sequence[str] | None) -> list[Device]:
    """The named devices; by default the visible GPUs if CUDA works, else the CPU."""
    if names is None:
        problem = cuda_problem()
        if problem and torch.cuda.is_available():
            warn(f"Running on the CPU although there is a GPU: {problem}.")
        names = ["cpu"] if problem else [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    threads = max(torch.get_num_threads() // len(names), 1)
    return [_device(name, threads) for name in names]


def _device(name: str, threads: int) -> Device:
    match = re.fullmatch(r"(cpu|cuda)(?::(\d+))?", name)
    if not match:
        raise Error(f"Unknown device {name!r}.", fix="Name devices as cpu, cpu:1, cuda or cuda:1.")
    device = Device(name, match[1], int(match[2] or 0), threads)
    if device.provider == "cuda":
        problem = cuda_problem()
        if problem is None and device.ordinal >= torch.cuda.device_count():
            problem = f"there are only {torch.cuda.device_count()} GPUs"
        if problem:
            raise Error(f"Cannot use {name}: {problem}.", fix="Or run with useDevices(['cpu']).")
    return device
