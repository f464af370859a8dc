"""The ways to run a step. Each returns the call that is timed: a batch in, a result out.

The model and the batch lie on the device. The result comes to the host, so a step ends when the
device's work does.
"""

import importlib
from collections.abc import Callable
from importlib.util import find_spec
from types import ModuleType

import onnxruntime as ort
import torch
from torch import Tensor, nn

import poptorch_like as poptorch

Step = Callable[[], Tensor]
Batch = tuple[Tensor, ...]
OURS, EAGER, COMPILE, EXPORT = "poptorch_like", "eager", "torch.compile", "torch.onnx.export"
BACKEND = "poptorch_like backend"
GRAPHED = "reduce-overhead"
"""`torch.compile` in the mode that replays CUDA graphs. It runs on a GPU only."""
JAX = "jax"


def jax_peer() -> ModuleType | None:
    """The module `jax_peer`, if JAX is installed. `make benchmark` installs it."""
    return importlib.import_module("benchmarks.jax_peer") if find_spec("jax") else None


def adam(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)


def session(model: bytes, provider: str = "cpu") -> ort.InferenceSession:
    """ONNX Runtime as it comes, on as many threads as torch."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return ort.InferenceSession(
        model, options, providers=[f"{provider.upper()}ExecutionProvider"], enable_fallback=0
    )


def _beside(x: Tensor) -> poptorch.Options:
    return poptorch.Options().useDevices([x.device.type])


def _compiled(model: nn.Module, backend: str = "inductor") -> Callable[..., Tensor]:
    return torch.compile(model, backend=backend, dynamic=False)


def _graphed(model: nn.Module) -> Callable[..., Tensor]:
    compiled = torch.compile(model, dynamic=False, mode=GRAPHED)

    def call(*batch: Tensor) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(*batch)

    return call


def _train_ours(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Batch) -> Step:
    trainer = poptorch.trainingModel(model, _beside(batch[0]), optimizer)
    return lambda: trainer(*batch).cpu()


def _train_eager(
    model: Callable[..., Tensor], optimizer: torch.optim.Optimizer, batch: Batch
) -> Step:
    def step() -> Tensor:
        optimizer.zero_grad()
        loss = model(*batch)
        loss.backward()
        optimizer.step()
        return loss.detach().cpu()

    return step


def _infer_ours(net: nn.Module, x: Tensor) -> Step:
    scorer = poptorch.inferenceModel(net, _beside(x))
    # On the CPU a call takes microseconds, and even a `cpu()` that does nothing would show.
    return (lambda: scorer(x)) if x.is_cpu else (lambda: scorer(x).cpu())


def _infer_eager(net: Callable[..., Tensor], x: Tensor) -> Step:
    def step() -> Tensor:
        with torch.inference_mode():
            return net(x).cpu()

    return step


def _infer_exported(net: nn.Module, x: Tensor) -> Step:
    program = torch.onnx.export(net, (x,), input_names=["x"], verbose=False)
    assert program is not None
    runner = session(program.model_proto.SerializeToString(), x.device.type)
    feed = {"x": x.numpy() if x.is_cpu else ort.OrtValue.from_dlpack(x)}
    return lambda: torch.from_numpy(runner.run(None, feed)[0])


TRAINERS: dict[str, Callable[[nn.Module, torch.optim.Optimizer, Batch], Step]] = {
    OURS: _train_ours,
    EAGER: _train_eager,
    COMPILE: lambda model, optimizer, batch: _train_eager(_compiled(model), optimizer, batch),
    GRAPHED: lambda model, optimizer, batch: _train_eager(_graphed(model), optimizer, batch),
}
LOOPS: dict[str, Callable[[nn.Module, torch.optim.Optimizer, Batch], Step]] = {
    BACKEND: lambda model, *rest: _train_eager(_compiled(model, "poptorch_like"), *rest),
    COMPILE: TRAINERS[COMPILE],
    EAGER: TRAINERS[EAGER],
}
"""These differ only in the call of the model."""
SCORERS: dict[str, Callable[[nn.Module, Tensor], Step]] = {
    OURS: _infer_ours,
    EAGER: _infer_eager,
    COMPILE: lambda net, x: _infer_eager(_compiled(net), x),
    GRAPHED: lambda net, x: _infer_eager(_graphed(net), x),
    EXPORT: _infer_exported,
}
