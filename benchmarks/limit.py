"""The least time that a step can take: its matmuls and convolutions at the best matmul rate."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx.parser
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.contestants import JAX, jax_peer, session
from benchmarks.timing import race

Shape = Sequence[int]
_MATMUL = """<ir_version: 10, opset_import: ["": 21]>
matmul (float[n, n] a, float[n, n] b) => (float[n, n] c) {c = MatMul(a, b)}"""


def _convolution_backward(grad: Shape, _: Shape, weight: Shape, *rest: Any, **__: Any) -> int:
    """torch's own formula forgets the groups. Each gradient costs what the forward pass does."""
    wanted = sum(rest[-1][:2])
    return wanted * 2 * math.prod(grad) * math.prod(weight[1:])


def _grouped_matmul(left: Shape, right: Shape, *_: Any, **__: Any) -> int:
    return 2 * math.prod(left) * right[-1]


_FORMULAS = {
    torch.ops.aten.convolution_backward: _convolution_backward,
    torch.ops.aten._grouped_mm: _grouped_matmul,
}


def flops(step: Callable[[], object]) -> int:
    """Of an eager step. The counter cannot see into fused attention or a library's LSTM."""
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        torch.backends.cudnn.flags(enabled=False),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False, custom_mapping=_FORMULAS) as counter,
    ):
        step()
    return counter.get_total_flops()


def _matmul(a: torch.Tensor, b: torch.Tensor) -> float:
    """Reading an element waits for the device."""
    return torch.mm(a, b)[0, 0].item()


@functools.cache
def matmul_rates(device: str = "cpu", dtype: torch.dtype = torch.float32) -> dict[str, float]:
    """Each library's best FLOP/s on square matrices. Only torch's is timed in half or on a GPU."""
    runner = session(onnx.parser.parse_model(_MATMUL).SerializeToString())
    rates: dict[str, float] = {}
    for size in (512, 1024, 2048) if device == "cpu" else (4096, 8192):
        a, b = torch.randn(2, size, size, dtype=dtype, device=device)
        matmuls: dict[str, Callable[[], object]] = {"torch": functools.partial(_matmul, a, b)}
        if (device, dtype) == ("cpu", torch.float32):
            feed = {"a": a.numpy(), "b": b.numpy()}
            matmuls["onnxruntime"] = functools.partial(runner.run, None, feed)
            matmuls |= {JAX: jax.matmul(a, b)} if (jax := jax_peer()) else {}
        for name, times in race(matmuls, rounds=4).items():
            rates[name] = max(rates.get(name, 0), 2 * size**3 / min(times))
    return rates
