"""Random numbers for the host: a number from Python's `random`, or with `size` a tensor."""

import math
import random
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

Size = int | Sequence[int] | None


def set_all_seed(seed: int) -> None:
    """Seed NumPy, torch and Python's `random`."""
    np.random.seed(seed)
    torch.manual_seed(seed)
    random.seed(seed)


def uniform(low: float, high: float | None = None, size: Size = None) -> float | Tensor:
    high = low if high is None else high
    if size is None:
        return random.uniform(low, high)
    return torch.empty(_shape(size), dtype=torch.float32).uniform_(low, high)


def log_uniform(low: float, high: float, size: Size = None) -> float | Tensor:
    if low <= 0 or high <= 0:
        raise ValueError(f"log_uniform needs positive bounds, got {low} and {high}.")
    exponent = uniform(math.log(low), math.log(high), size)
    return exponent.exp() if isinstance(exponent, Tensor) else math.exp(exponent)


def rand_bool(p: float, size: Size = None) -> bool | Tensor:
    return uniform(0, 1, size) < p


def uniform_int(low: int, high: int, size: Size = None) -> int | Tensor:
    """Both ends are included."""
    if size is None:
        return random.randint(low, high)
    return torch.randint(low, high + 1, _shape(size))


def _shape(size: int | Sequence[int]) -> Sequence[int]:
    return size if isinstance(size, Sequence) else (size,)
