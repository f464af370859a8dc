"""Chooses the dtype of one torch call, and makes the call with its operands cast to it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from poptorch_like.ops.registry import HALF_TYPES
from poptorch_like.options.enums import HalfFloatCastingBehavior
from poptorch_like.options.policy import CONVOLUTIONS, RECURRENT

CAST_TYPES = (*HALF_TYPES, torch.float32)

# These ask about a tensor, convert it or take only its shape, so their operands must stay.
_NEVER_CAST = {
    *("to", "type", "type_as", "float", "half", "bfloat16", "double", "cpu", "cuda", "detach"),
    *("expand_as", "view_as", "reshape_as", "is_same_size", "is_set_to", "broadcast_tensors"),
    *("size", "dim", "stride", "numel", "element_size", "is_contiguous", "is_floating_point"),
    *("grad", "backward", "register_hook", "retain_grad", "result_type", "new_tensor", "new"),
    *("atleast_1d", "atleast_2d", "atleast_3d"),
}
_FOLLOW_INPUT = {
    *f"linear convolution {CONVOLUTIONS} {RECURRENT}".split(),
    "multi_head_attention_forward",
}
_KEEP_STATISTICS = {"batch_norm", "instance_norm"}
_NORMS = {"layer_norm", "group_norm", *_KEEP_STATISTICS}


def cast_all(value: Any, dtype: torch.dtype) -> Any:
    """`value` with its half and float32 tensors cast, also within lists, tuples and dicts."""
    if isinstance(value, Tensor):
        return value.to(dtype) if value.dtype in CAST_TYPES else value
    if type(value) is dict:
        return {key: cast_all(item, dtype) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(cast_all(item, dtype) for item in value)
    return value


def floats_in(value: Any) -> list[Tensor]:
    """The tensors that `cast_all` would cast."""
    if isinstance(value, Tensor):
        return [value] if value.dtype in CAST_TYPES else []
    if type(value) not in (list, tuple, dict):
        return []
    items = value.values() if isinstance(value, dict) else value
    return [tensor for item in items for tensor in floats_in(item)]


def is_castable(name: str, kwargs: Mapping[str, Any]) -> bool:
    is_internal = name.startswith(("_", "native_", "fake_quantize", "fused_"))
    return name not in _NEVER_CAST and not is_internal and kwargs.get("out") is None


class Mixing(NamedTuple):
    """What a compiled model does where half meets float32 and no policy decides."""

    behavior: HalfFloatCastingBehavior
    is_weight: Callable[[Tensor], bool]

    def dtype_for(self, name: str, operands: Sequence[Tensor]) -> torch.dtype | None:
        """None leaves the operands to torch."""
        halves = {x.dtype for x in operands} - {torch.float32}
        if name in _FOLLOW_INPUT:
            return operands[0].dtype
        if len(halves) > 1:
            return None
        if self.behavior == HalfFloatCastingBehavior.HalfUpcastToFloat:
            return torch.float32
        if self.behavior == HalfFloatCastingBehavior.FloatDowncastToHalf:
            return halves.pop()
        if name in _NORMS:
            # torch takes float32 weights for a half input, but not the other way round.
            is_narrow = operands[0].dtype in halves
            return None if is_narrow and name not in _KEEP_STATISTICS else operands[0].dtype
        # As in torch, a tensor without dimensions yields to those that have some.
        deciding = [x for x in operands if x.dim()] or operands
        wide = [x for x in deciding if x.dtype == torch.float32]
        if len(wide) in (0, len(deciding)):
            return None
        return halves.pop() if all(map(self.is_weight, wide)) else torch.float32


def call_in(
    dtype: torch.dtype,
    name: str,
    run: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    """`run(*args, **kwargs)` on operands of `dtype`."""
    if name in _KEEP_STATISTICS and args:
        return _normalize(dtype, run, args, kwargs)
    return run(*cast_all(tuple(args), dtype), **cast_all(kwargs, dtype))


def call_widened(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`run` in float32 if its operands share a half dtype, to which only its result is rounded."""
    found = {x.dtype for x in floats_in((args, kwargs))}
    if len(found) != 1:
        return run(*args, **kwargs)
    wide_args, wide_kwargs = cast_all((args, kwargs), torch.float32)
    return cast_all(run(*wide_args, **wide_kwargs), found.pop())


def _normalize(
    dtype: torch.dtype, run: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Weights and statistics are widened, and a write to the statistics reaches the originals."""
    wide_args, wide_kwargs = cast_all((tuple(args[1:]), kwargs), torch.float32)
    result = run(args[0].to(dtype), *wide_args, **wide_kwargs)
    is_builtin = len(args) > 5  # `torch.batch_norm`, where the functional form names these.
    if args[5] if is_builtin else kwargs.get("training", kwargs.get("use_input_stats")):
        places = slice(2, 4) if is_builtin else slice(0, 2)
        pairs = list(zip(args[1:][places], wide_args[places], strict=True))
        pairs += [(kwargs[key], wide_kwargs[key]) for key in kwargs if key.startswith("running_")]
        for kept, moved in pairs:
            if kept is not moved:
                kept.data.copy_(moved)
    return result
