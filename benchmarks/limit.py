"""The least time that a step can take: its matmuls and convolutions at the best matmul rate."""

import functools
from collections.abc import Callable

import onnx.parser
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.contestants import session
from benchmarks.timing import race

_MATMUL = """<ir_version: 10, opset_import: ["": 21]>
product (float[n, n] a, float[n, n] b) => (float[n, n] c) {c = MatMul(a, b)}"""


def flops(step: Callable[[], object]) -> int:
    """Of an eager step. The counter cannot see into fused attention or oneDNN's LSTM."""
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        step()
    return counter.get_total_flops()


@functools.cache
def matmul_rate() -> float:
    """FLOP/s in float32: the best round of torch or ONNX Runtime, on square matrices."""
    runner = session(onnx.parser.parse_model(_MATMUL).SerializeToString())
    rates = []
    for size in (512, 1024, 2048):
        a, b = torch.randn(2, size, size)
        products: dict[str, Callable[[], object]] = {
            "torch": functools.partial(torch.mm, a, b),
            "onnxruntime": functools.partial(runner.run, None, {"a": a.numpy(), "b": b.numpy()}),
        }
        rates += [2 * size**3 / min(times) for times in race(products, rounds=4).values()]
    return max(rates)
