"""All that is particular to NVIDIA GPUs: starting CUDA, sessions, streams, capture and replay."""

import contextlib
import functools
import os
import shutil
import subprocess
import threading
from collections.abc import Container, Iterator, Mapping
from typing import Any

import onnx.parser
import onnxruntime as ort
import torch
from torch import Tensor

from poptorch_like.compiler.executable import NEXT, OptimizedProgram
from poptorch_like.options.errors import Error
from poptorch_like.options.log import warn
from poptorch_like.runtime.devices.engine import Engine, Loaded, Run, session_options

PROVIDER = "CUDAExecutionProvider"
_CONVOLUTIONS, _MATMULS = {"Conv", "ConvTranspose"}, {"Gemm", "MatMul", "FusedMatMul"}
_PROBE = """<ir_version: 10, opset_import: ["": 21]>
probe (float[1, 1, 2, 2] x) => (float[1, 1, 1, 1] y) {y = Conv(x, x)}"""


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


@functools.cache
def problem() -> str | None:
    """Why CUDA cannot be used and how to fix that, or None if it can."""
    if not torch.cuda.is_available():
        if torch.version.cuda is None:
            return "this torch is a build without CUDA; install one for CUDA 13"
        return (
            f"torch, built for CUDA {torch.version.cuda}, sees no GPU; check CUDA_VISIBLE_DEVICES, "
            "and that `nvidia-smi` shows a driver for that version"
        )
    return provider_problem()


def own_ordinals() -> range:
    """The visible GPUs, or under `torchrun` this process's share of them."""
    count, rank = torch.cuda.device_count(), int(os.environ.get("LOCAL_RANK", "0"))
    processes = os.environ.get("LOCAL_WORLD_SIZE") or (count if "LOCAL_RANK" in os.environ else 1)
    each = max(count // int(processes), 1)
    return range(rank * each % count, rank * each % count + each)


def provider_problem() -> str | None:
    """Why the CUDA provider fails, or None. The probe is a convolution, which loads cuDNN."""
    if PROVIDER not in ort.get_available_providers():
        return (
            "the installed ONNX Runtime is CPU-only; run `pip uninstall -y onnxruntime "
            "onnxruntime-gpu` and then `pip install onnxruntime-gpu`"
        )
    model, options = onnx.parser.parse_model(_PROBE).SerializeToString(), ort.SessionOptions()
    options.log_severity_level = 4
    try:
        probe = ort.InferenceSession(model, options, [PROVIDER], enable_fallback=0)
        if PROVIDER not in probe.get_providers():
            return (
                "ONNX Runtime cannot load the CUDA 13 libraries; a torch for CUDA 13 brings them, "
                f"and this one is for {torch.version.cuda}"
            )
        probe.run(None, {"x": torch.ones(1, 1, 2, 2, dtype=torch.float32, device="cpu").numpy()})
    except Exception as error:
        if "cudnn" in str(error).lower():
            return f"cuDNN 9 does not work; run `pip install nvidia-cudnn-cu13` ({error})"
        return f"ONNX Runtime's CUDA provider needs a driver for CUDA 13, and failed with: {error}"
    return None


class CudaEngine(Engine):
    """Programs and torch share one stream. A second one brings the inputs."""

    device_type, is_queued = "cuda", True

    def __init__(self, ordinal: int) -> None:
        self.ordinal, self.memory = ordinal, torch.device("cuda", ordinal)
        # ONNX Runtime takes torch's default stream, whose handle is 0, for none at all.
        self._stream, self._uploads = torch.cuda.Stream(ordinal), torch.cuda.Stream(ordinal)
        self.stream_handle = self._stream.cuda_stream
        # A capture would swallow the work that another thread queued on the stream meanwhile.
        self._lock = threading.RLock()

    def load(self, program: OptimizedProgram, threads: int, *, replayed: bool) -> Loaded:
        if not replayed:
            return self.load_plain(program, "there are several stages, or tensors kept on the host")
        if program.profile:
            return self.load_plain(program, "a replay would show no ops in the profile")
        if os.environ.get("POPTORCH_CUDA_GRAPHS") == "0":
            return self.load_plain(program, "POPTORCH_CUDA_GRAPHS is 0")
        try:
            return Replayed(self, program)
        except Exception as error:
            return self.load_plain(program, str(error))

    def load_plain(self, program: OptimizedProgram, reason: str) -> Loaded:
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

    def session(self, program: OptimizedProgram, *, captured: bool) -> ort.InferenceSession:
        options = session_options(program, threads=1)
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(captured)))
        options.log_severity_level = 4  # Its errors are raised, and its warnings are ours to give.
        settings = {
            # Naming GPU 0 draws a warning about plugins.
            **({"device_id": self.ordinal} if self.ordinal else {}),
            "user_compute_stream": str(self.stream_handle),
            "enable_cuda_graph": int(captured),
            "use_tf32": int(_allows_tf32(program)),
            "cudnn_conv_algo_search": "EXHAUSTIVE"
            if torch.backends.cudnn.benchmark
            else "HEURISTIC",
        }
        providers = [(PROVIDER, settings)]
        return ort.InferenceSession(program.model, options, providers, enable_fallback=0)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        outer = torch.cuda.current_stream(self.ordinal)
        with self._lock, torch.cuda.stream(self._stream):
            self._stream.wait_stream(outer)
            self._uploads.wait_stream(outer)
            try:
                yield
            finally:
                outer.wait_stream(self._stream)

    def group_settings(self) -> dict[str, Any]:
        return {"backend": "nccl", "device_id": self.memory}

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
    """torch has a switch for matmuls and one for convolutions; a session has one for both."""
    matmul, conv = torch.backends.cuda.matmul, torch.backends.cudnn.conv  # type: ignore[attr-defined]
    switches = ((_MATMULS, matmul), (_CONVOLUTIONS, conv))
    return all(x.fp32_precision == "tf32" for ops, x in switches if ops & program.op_counts.keys())


def _read_on_the_host(session: ort.InferenceSession) -> list[str]:
    """ONNX Runtime copies these inputs to the host when they are bound, and not on each run."""
    infos = zip(session.get_inputs(), session.get_input_memory_infos(), strict=True)
    return [port.name for port, info in infos if info.name.lower() != "cuda"]


class Launched(Loaded):
    """A program whose runs launch each kernel, and wait for the stream."""

    def __init__(self, engine: CudaEngine, program: OptimizedProgram) -> None:
        super().__init__(
            engine.session(program, captured=False), (engine.device_type, engine.ordinal)
        )
        self._engine = engine

    def bind(self, tensors: Mapping[str, Tensor], streamed: Container[str] = ()) -> Run:
        def bind_and_run() -> None:
            self._engine.wait()
            self.session.run_with_iobinding(self._binding(tensors))

        return bind_and_run if _read_on_the_host(self.session) else super().bind(tensors)


class Replayed(Loaded):
    """A program that is captured on its first run and replayed afterwards.

    A replay keeps the addresses of its capture. So that micro-batches share one capture, their rows
    pass through fixed buffers.
    """

    note = "replayed as a CUDA graph"

    def __init__(self, engine: CudaEngine, program: OptimizedProgram) -> None:
        super().__init__(
            engine.session(program, captured=True), (engine.device_type, engine.ordinal)
        )
        if ports := _read_on_the_host(self.session):
            raise Error(f"a kernel reads {', '.join(ports)} on the host")
        self._engine, self._program = engine, program
        self._buffers: dict[str, Tensor] = {}
        self._graphs: dict[tuple[int, ...], str] = {}
        # ONNX Runtime keeps its captures by thread.
        self._captured = threading.local()
        self._plain: Loaded | None = None

    def bind(self, tensors: Mapping[str, Tensor], streamed: Container[str] = ()) -> Run:
        fixed, copies_in, copies_out = dict(tensors), [], []
        for port in (port for port in tensors if port in streamed):
            slot, row = port.removeprefix(NEXT), tensors[port].view(-1)
            if slot not in self._buffers:
                with torch.inference_mode(False):
                    self._buffers[slot] = torch.empty_like(row)
            buffer = fixed[port] = self._buffers[slot]
            if port in self._program.inputs:
                copies_in.append((buffer, row))
            else:
                copies_out.append((row, buffer))
        addresses = tuple(fixed[port].data_ptr() for port in sorted(fixed))
        graph = self._graphs.setdefault(addresses, str(len(self._graphs) + 1))
        binding, options = self._binding(fixed), ort.RunOptions()
        options.add_run_config_entry("gpu_graph_id", graph)
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")

        def run() -> None:
            for target, source in copies_in:
                target.copy_(source)
            if self._plain is None and not hasattr(self._captured, graph):
                self._capture(binding, options)
                setattr(self._captured, graph, True)
            if self._plain is None:
                self.session.run_with_iobinding(binding, options)
            else:
                self._plain.bind(fixed)()
            for target, source in copies_out:
                target.copy_(source)

        return run

    def _capture(self, binding: Any, options: ort.RunOptions) -> None:
        """The run that captures executes the program several times, so its writes are undone."""
        ports = (port for port in self._program.inputs if NEXT + port in self._program.outputs)
        saved = [(x, x.to("cpu", copy=True)) for x in map(binding.tensors.__getitem__, ports)]
        try:
            self.session.run_with_iobinding(binding, options)
        except RuntimeError as error:
            self._plain = self._engine.load_plain(self._program, f"capture failed with {error}")
            self.note = self._plain.note
        finally:
            for tensor, before in saved:
                tensor.copy_(before)
