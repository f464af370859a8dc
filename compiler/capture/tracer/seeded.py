"""Random operators that follow a `torch.manual_seed` inside `forward`.

They draw the same numbers on every call, so they are run for real, and those become constants.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from poptorch_like import _torch
from poptorch_like.compiler.capture.tracer import schemas

TRACE_SEED = 2**63
"""What torch's generator is seeded with for a trace: no model would pick it."""


def is_seeded_draw(op: Any) -> bool:
    """Whether `op` is one of torch's own random kernels, and forward has seeded the generator."""
    is_random = torch.Tag.nondeterministic_seeded in op.tags and op.namespace == "aten"
    return is_random and torch.initial_seed() != TRACE_SEED and not _torch.is_composite(op)


def draw(
    op: Any, named: Mapping[str, Any], value_of: Callable[[Tensor], Tensor | None]
) -> Tensor | None:
    """What eager draws, or None if that depends on a tensor for which `value_of` has no value."""
    name = op.overloadpacket.__name__
    # These take only the shape, the dtype and the strides from their first argument.
    template = "self" if name.endswith(("_", "_like")) else None
    real: dict[str, Any] = {}
    for key, value in named.items():
        if isinstance(value, Tensor) and key == template:
            shape, strides = [*map(int, value.shape)], [*map(int, value.stride())]
            with _torch.real_tensors():
                value = torch.empty_strided(shape, strides, dtype=value.dtype)
        elif isinstance(value, Tensor):
            if key in schemas.written(op) or (value := value_of(value)) is None:
                return None
        elif key == "size":
            value = [*map(int, value)]
        elif key == "generator" and value is not None:
            return None
        real[key] = value
    with _torch.real_tensors():
        result = schemas.call(op, real)
    return result if isinstance(result, Tensor) else None
