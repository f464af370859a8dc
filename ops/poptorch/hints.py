"""Ops that tune an IPU and change no result, and those that are refused."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Self

from torch import Tensor

from poptorch_like.ops.aten.markers import NOP
from poptorch_like.ops.poptorch.arguments import misuse, require_tensors
from poptorch_like.options.group import checked, require


def nop(tensor: Tensor) -> Tensor:
    """A copy of `tensor`, which stays in the graph as an `Identity` node."""
    require_tensors("nop", tensor)
    return NOP(tensor)


def set_available_memory(tensor: Tensor, available_memory_proportion: float) -> Tensor:
    """Return `tensor`. On an IPU this limits the scratch memory of the op that made it."""
    require_tensors("set_available_memory", tensor)
    share = checked("available_memory_proportion", available_memory_proportion, float, int)
    require(0 <= share <= 1, f"available_memory_proportion must lie in [0, 1], got {share}")
    return tensor


class Attribute:
    """A context whose operations get attributes in PopTorch's backend. Each value is a dict."""

    def __init__(self, **kwargs: Mapping[str, str]) -> None:
        self.attributes = {k: checked(f"Attribute {k}", v, dict) for k, v in kwargs.items()}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        return None


def fps(
    src: Tensor, ptr: Sequence[int], ratio: float = 0.5, random_start: bool = False
) -> NoReturn:
    """Refused: farthest-point sampling."""
    raise misuse("poptorch.fps is not supported.", "Sample the points in the dataset instead.")


def nearest(x: Tensor, y: Tensor, batch_x: Any = None, batch_y: Any = None) -> NoReturn:
    """Refused: the nearest point of `y` for each of `x`."""
    raise misuse("poptorch.nearest is not supported.", "Try torch.cdist(x, y).argmin(1).")
