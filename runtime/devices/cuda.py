"""NVIDIA GPUs: whether and which ones can be used, and the engine that runs programs on one."""

import contextlib
import datetime
import functools
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence

import numpy as np
import onnx.parser
import onnxruntime as ort
import torch
from torch import Tensor

from poptorch_like.compiler.executable import OptimizedProgram
from poptorch_like.options.errors import Error, RecoverableError
from poptorch_like.options.log import warn
from poptorch_like.runtime import failures
from poptorch_like.runtime.devices import custom_op, driver, launcher
from poptorch_like.runtime.devices.cuda_programs import Launched, Replayed
from poptorch_like.runtime.devices.custom_op import PROVIDER
from poptorch_like.runtime.devices.engine import Engine, Loaded, session_options
from poptorch_like.runtime.devices.pool import Pool

_CONVOLUTIONS, _MATMULS = {"Conv", "ConvTranspose"}, {"Gemm", "MatMul", "FusedMatMul"}
_NCCL_ERROR_HANDLING, _CLEAN_UP_ONLY = "TORCH_NCCL_ASYNC_ERROR_HANDLING", "2"
# Neg runs one of the provider's own kernels, which it may lack for this GPU.
_PROBE = """<ir_version: 10, opset_import: ["": 21]>
probe (float[1, 1, 2, 2] x) => (float[1, 1, 2, 2] y) {y = Neg(x)}"""


@functools.cache
def has_gpu() -> bool:
    """Whether the machine has an NVIDIA GPU that is not hidden, even if torch cannot use it."""
    if torch.cuda.is_available():
        return True
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return False
    try:
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return listed.stdout.startswith("GPU")


def problem(ordinal: int | None = None) -> str | None:
    """Why a GPU, by default this process's first, cannot be used and how to fix that, or None."""
    if not torch.cuda.is_available():
        if torch.version.cuda is None:
            return "this torch is a build without CUDA; install one for CUDA 13"
        return (
            f"torch, built for CUDA {torch.version.cuda}, sees no GPU; check CUDA_VISIBLE_DEVICES, "
            "and that `nvidia-smi` shows a driver for that version"
        )
    if ordinal is not None and ordinal >= torch.cuda.device_count():
        return f"there are only {torch.cuda.device_count()} GPUs"
    return provider_problem(own_ordinals()[0] if ordinal is None else ordinal)


def own_ordinals() -> range:
    """The visible GPUs, or under `torchrun` this process's share of them."""
    count, rank = torch.cuda.device_count(), int(os.environ.get("LOCAL_RANK", "0"))
    processes = os.environ.get("LOCAL_WORLD_SIZE") or (count if "LOCAL_RANK" in os.environ else 1)
    each = max(count // int(processes), 1)
    return range(rank * each % count, rank * each % count + each)


def default_ordinal() -> int:
    """The GPU that plain `cuda` names: the one that torch was set to, else this process's first."""
    return (torch.cuda.current_device() or own_ordinals()[0]) if torch.cuda.is_available() else 0


@functools.cache
def provider_problem(ordinal: int) -> str | None:
    """Why a small graph fails on the CUDA provider, or None. No other GPU is touched."""
    if PROVIDER not in ort.get_available_providers():
        return (
            "the installed ONNX Runtime is CPU-only; run `pip uninstall -y onnxruntime "
            "onnxruntime-gpu` and then `pip install onnxruntime-gpu`"
        )
    model, options = onnx.parser.parse_model(_PROBE).SerializeToString(), ort.SessionOptions()
    options.log_severity_level = 4
    try:
        probe = _Session(model, options, ordinal, {})
        if PROVIDER not in probe.get_providers():
            return (
                "ONNX Runtime cannot load the CUDA 13 libraries; a torch for CUDA 13 brings them, "
                f"and this one is for {torch.version.cuda}"
            )
        with torch.cuda.device(ordinal):
            probe.run(None, {"x": np.ones((1, 1, 2, 2), np.float32)})
    except Exception as error:
        if "no kernel image" in str(error):
            gpu = driver.describe(ordinal)
            return (
                f"this ONNX Runtime has no kernels for the {gpu.name} ({gpu.architecture}); "
                "install a build of onnxruntime-gpu that has"
            )
        return f"ONNX Runtime's CUDA provider needs a driver for CUDA 13, and failed with: {error}"
    return None


class _Session(ort.InferenceSession):
    """ONNX Runtime makes a session's GPU the current one to create or free it. This undoes that."""

    def __init__(
        self,
        model: bytes,
        options: ort.SessionOptions,
        ordinal: int,
        settings: dict[str, object],
        nodes: Sequence[custom_op.Node] = (),
    ) -> None:
        self._ordinal, self._nodes = ordinal, nodes
        # Naming GPU 0, which is the default, draws a warning about plugins.
        providers = [(PROVIDER, {**settings, "device_id": ordinal} if ordinal else settings)]
        with torch.cuda.device(ordinal), custom_op.registered(options, nodes):
            super().__init__(model, options, providers, enable_fallback=0)

    def __del__(self) -> None:
        # CUDA may be gone by now, as at exit or in a forked process.
        with contextlib.suppress(Exception), torch.cuda.device(self._ordinal):
            self.__dict__.clear()


class CudaEngine(Engine):
    """Programs and torch share one stream. A second one brings the inputs."""

    device_type, is_queued = "cuda", True
    alignment = 16  # Generated kernels and cuDNN rely on it.

    def __init__(self, ordinal: int) -> None:
        self.ordinal, self.memory = ordinal, torch.device("cuda", ordinal)
        # ONNX Runtime takes torch's default stream, whose handle is 0, for none at all.
        self._stream, self._uploads = torch.cuda.Stream(ordinal), torch.cuda.Stream(ordinal)
        self.stream_handle = self._stream.cuda_stream
        settings: dict[str, object] = {"user_compute_stream": str(self.stream_handle)}
        start = functools.partial(_Session, ordinal=ordinal, settings=settings)
        self._pool = Pool(PROVIDER, ordinal, start, self.current)

    @property
    def capacity(self) -> int:
        return int(torch.cuda.get_device_properties(self.ordinal).total_memory)

    @property
    def pool(self) -> Pool:
        """Programs can share it although their runs are only queued, since they share a stream."""
        return self._pool

    def _load(self, program: OptimizedProgram, threads: int, *, replayed: bool) -> Loaded:
        if not replayed:
            return self._load_without_replay(
                program, "there are several stages, or tensors kept on the host"
            )
        if program.profile:
            return self._load_without_replay(program, "a replay would show no ops in the profile")
        if os.environ.get("POPTORCH_CUDA_GRAPHS") == "0":
            return self._load_without_replay(program, "POPTORCH_CUDA_GRAPHS is 0")
        try:
            return Replayed(self, program)
        except Exception as error:
            if isinstance(failures.translated(error), RecoverableError):
                raise
            return self._load_without_replay(program, str(error))

    def _load_without_replay(self, program: OptimizedProgram, reason: str) -> Loaded:
        loaded = Launched(self, program)
        loaded.note = f"not replayed as a CUDA graph: {reason}"
        if cpu_nodes := ", ".join(_on_the_cpu(loaded.session)):
            if os.environ.get("POPTORCH_ALLOW_CPU_FALLBACK") != "1":
                raise Error(
                    f"ONNX Runtime has no CUDA kernel for {cpu_nodes}.",
                    fix="Use other operators or dtypes there, or set POPTORCH_ALLOW_CPU_FALLBACK=1 "
                    "to run these on the CPU, which is slow.",
                )
            warn(f"Running {cpu_nodes} on the CPU.")
            loaded.note = f"not replayed as a CUDA graph: the CPU runs {cpu_nodes}"
        return loaded

    def nodes(self, program: OptimizedProgram, values: Sequence[int] = ()) -> list[custom_op.Node]:
        """It takes no lock, since a stage's thread calls it while the caller's holds the pool."""
        with self.current():
            return launcher.nodes_of(program, self.ordinal, values)

    def session(
        self, program: OptimizedProgram, nodes: Sequence[custom_op.Node] = (), *, captured: bool
    ) -> ort.InferenceSession:
        options = session_options(program, threads=1)
        # Buffers are reused by their declared shapes, which a workspace that varies does not keep.
        options.enable_mem_reuse = not program.varies
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(captured)))
        options.log_severity_level = 4  # Its errors are raised, and its warnings are ours to give.
        options.use_deterministic_compute = True  # Else its reductions add with atomics.
        settings = {
            "user_compute_stream": str(self.stream_handle),
            # This makes ONNX Runtime refuse what cannot be captured. It would refuse loops too.
            "enable_cuda_graph": int(captured and "Scan" not in program.op_counts),
            "use_tf32": int(_allows_tf32(program)),
            "cudnn_conv_algo_search": "EXHAUSTIVE"
            if torch.backends.cudnn.benchmark
            else "HEURISTIC",
        }
        # The creation of a session waits for the whole device, which would spoil a capture.
        with self.pool.held(), self.current():
            return _Session(program.model, options, self.ordinal, settings, nodes)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Inside, and only there, this thread's device and stream are the engine's."""
        with torch.cuda.device(self.ordinal), torch.cuda.stream(self._stream):
            yield

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        outer = torch.cuda.current_stream(self.ordinal)
        # A capture would swallow the work that another thread queued on the stream meanwhile.
        with self.pool.held(), self.current():
            self._stream.wait_stream(outer)
            self._uploads.wait_stream(outer)
            try:
                yield
            finally:
                outer.wait_stream(self._stream)

    def start_process_group(self, timeout: datetime.timedelta) -> None:
        """On an error NCCL's watchdog is to clean up only. By default it ends the process."""
        before = os.environ.pop(_NCCL_ERROR_HANDLING, None)
        os.environ[_NCCL_ERROR_HANDLING] = _CLEAN_UP_ONLY
        try:
            torch.distributed.init_process_group("nccl", timeout=timeout, device_id=self.memory)
        finally:
            del os.environ[_NCCL_ERROR_HANDLING]
            os.environ.update({_NCCL_ERROR_HANDLING: before} if before else {})

    def pinned(self, like: Tensor) -> Tensor:
        return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=True)

    def send(self, target: Tensor, pinned: Tensor) -> None:
        with torch.cuda.stream(self._uploads):
            target.copy_(pinned, non_blocking=True)
        self._stream.wait_stream(self._uploads)

    def wait(self) -> None:
        self._stream.synchronize()

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.ordinal)


engine = functools.cache(CudaEngine)


def _on_the_cpu(session: ort.InferenceSession) -> list[str]:
    return [
        f"{node.op_type} (node {node.name})"
        for part in session.get_provider_graph_assignment_info()
        if part.ep_name != PROVIDER
        for node in part.get_nodes()
    ]


def _allows_tf32(program: OptimizedProgram) -> bool:
    """torch has a switch for matmuls and one for convolutions; a session has one for both.

    While it is off, ONNX Runtime keeps even half-precision convolutions from the tensor cores.
    """
    matmul, conv = torch.backends.cuda.matmul, torch.backends.cudnn.conv  # type: ignore[attr-defined]
    switches = ((_MATMULS, matmul), (_CONVOLUTIONS, conv))
    return all(x.fp32_precision == "tf32" for ops, x in switches if ops & program.float32_ops)
