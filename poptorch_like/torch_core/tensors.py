"""Making tensors, and small functions of them."""

import functools
from collections.abc import Callable, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor

from poptorch_like.options.log import warn


def tensor(x: Any, *rest: Any) -> Tensor:
    """Several arguments form one sequence. Sequences are copied; arrays and tensors are shared."""
    x = (x, *rest) if rest else x
    if isinstance(x, list | tuple) and not x:
        return torch.tensor(0)
    result = torch.as_tensor(x)
    if result.dtype == torch.int32:
        warn("The tensor is int32, and is converted to int64. Pass int64 to save the copy.")
        return result.long()
    return result


def model_type(dtype: Any) -> torch.dtype | None:
    """The dtype that a model takes for this numpy dtype, if there is one."""
    if np.issubdtype(dtype, np.floating):
        return torch.float32
    return torch.int64 if np.issubdtype(dtype, np.integer) else None


def np2model_tensor(a: np.ndarray) -> Tensor:
    return torch.as_tensor(a, dtype=model_type(a.dtype))


def to_np(x: Tensor) -> np.ndarray:
    """numpy has no bfloat16, so that becomes float32."""
    return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)


def tensor__array__(t: Tensor, dtype: Any = None) -> np.ndarray:
    return np.asarray(to_np(t), dtype=dtype)


def np_func(f: Callable[..., Any]) -> Callable[..., Tensor]:
    """Make a function of arrays take tensors and return one. No gradient passes through it."""

    def unwrapped(x: Any) -> Any:
        return to_np(x) if isinstance(x, Tensor) else x

    @functools.wraps(f)
    def on_tensors(*args: Any, **kwargs: Any) -> Tensor:
        return tensor(f(*map(unwrapped, args), **{k: unwrapped(x) for k, x in kwargs.items()}))

    return on_tensors


def np_address(x: np.ndarray) -> int:
    return x.ctypes.data


def try_int(o: Any) -> Any:
    """`int(o)` for a number or a 0-D array. Anything else comes back as it is."""
    has_length = o.ndim > 0 if isinstance(o, np.ndarray | Tensor) else isinstance(o, Sized)
    try:
        return o if has_length else int(o)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return o


def trange_of(x: Sized) -> Tensor:
    return torch.arange(len(x))


def grab_idx(x: Any, i: Any, batch_first: bool = True) -> Any:
    """Sample `i` of a batch, or of each batch in a list, on the CPU."""
    if isinstance(x, list | tuple):
        return [grab_idx(part, i, batch_first) for part in x]
    return (x[i] if batch_first else x[:, i]).cpu()


def flatten_check(out: Tensor, targ: Tensor) -> tuple[Tensor, Tensor]:
    """Both flattened. They must have as many elements."""
    if out.numel() != targ.numel():
        raise AssertionError(
            f"The output has {out.numel()} elements and the target {targ.numel()}, but they must "
            "have as many."
        )
    return out.reshape(-1), targ.reshape(-1)


def logit(x: Tensor) -> Tensor:
    """The inverse of the sigmoid, finite at 0 and 1."""
    # In half precision the upper bound would be 1.
    wide = x.to(torch.promote_types(x.dtype, torch.float32)).clamp(1e-7, 1 - 1e-7)
    result = -(1 / wide - 1).log()
    return result.to(x.dtype) if x.is_floating_point() else result


def logit_(x: Tensor) -> Tensor:
    if not x.is_floating_point():
        raise TypeError(f"logit_ cannot store its result in {x.dtype}. Use logit.")
    return x.copy_(logit(x.clone()))  # Autograd keeps the input, which the copy overwrites.
