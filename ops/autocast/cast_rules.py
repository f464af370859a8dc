"""Chooses the dtype of one torch call, and makes the call with its operands cast to it."""

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from poptorch_like.ops import context
from poptorch_like.ops.poptorch.marks import LOSS_FUNCTIONS
from poptorch_like.ops.registry import HALF_TYPES
from poptorch_like.options.enums import HalfFloatCastingBehavior
from poptorch_like.options.policy import CONVOLUTIONS, RECURRENT, Casting, Entry, op_name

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
# In-place operations for which torch refuses an operand of another dtype.
_STRICT_WRITES = {
    *("__setitem__", "index_put_", "index_add_", "index_copy_", "index_reduce_", "put_", "lerp_"),
    *("scatter_", "scatter_add_", "scatter_reduce_", "masked_scatter_"),
    *("addmm_", "addmv_", "addbmm_", "baddbmm_"),
}
_KEEP_STATISTICS = {"batch_norm", "instance_norm"}
_NORMS = {"layer_norm", "group_norm", *_KEEP_STATISTICS}


class Region(NamedTuple):
    """What holds at one point of a forward pass."""

    casting: Casting | None = None
    """None while casting is off."""
    inside: tuple[Entry, ...] = ()
    """The policy's module classes whose instances are running, innermost first."""
    as_eager: bool = False
    """An enclosing region also acts eagerly, so unlisted operations must follow torch."""
    verbose: bool = False


def cast_all(value: Any, dtype: torch.dtype) -> Any:
    """`value` with its half and float32 tensors cast, also within lists, tuples and dicts."""
    if isinstance(value, Tensor):
        return value.to(dtype) if value.dtype in CAST_TYPES else value
    if type(value) is dict:
        return {key: cast_all(item, dtype) for key, item in value.items()}
    if _is_sequence(value):
        return getattr(type(value), "_make", type(value))(cast_all(item, dtype) for item in value)
    return value


def floats_in(value: Any) -> list[Tensor]:
    """The tensors that `cast_all` would cast."""
    if isinstance(value, Tensor):
        return [value] if value.dtype in CAST_TYPES else []
    items = value.values() if type(value) is dict else value if _is_sequence(value) else ()
    return [tensor for item in items for tensor in floats_in(item)]


def _is_sequence(value: Any) -> bool:
    return type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make"))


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


def cast_call(
    mode: TorchFunctionMode,
    region: Region,
    function: Callable[..., Any],
    run: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    mixing: Mixing | None = None,
) -> Any:
    """`run`, which computes `function`, in the dtype that `region` or else `mixing` chooses."""
    if region.casting and function is functional.multi_head_attention_forward:
        with mode:
            return _inlined_attention(*args, **kwargs)
    # A distance function is the user's own code, which may need the dtype that it is given.
    is_loss = function in LOSS_FUNCTIONS and not kwargs.get("distance_function")
    if is_loss and region.casting and not region.as_eager:
        run = functools.partial(_call_widened, run)
    name = op_name(function)
    operands = floats_in((args, kwargs)) if _is_castable(name, kwargs) else []
    dtype = _dtype_for(name, operands, args, kwargs, region, mixing) if operands else None
    if dtype is None or all(x.dtype == dtype for x in operands):
        return run(*args, **kwargs)
    if dtype in HALF_TYPES:
        context.note_downcast()
    if region.verbose:
        print(f"Casting the inputs of {name} to {dtype}")
    if name in _KEEP_STATISTICS and args:
        return _normalize(dtype, run, args, kwargs)
    return run(*cast_all(tuple(args), dtype), **cast_all(kwargs, dtype))


def _is_castable(name: str, kwargs: Mapping[str, Any]) -> bool:
    is_internal = name.startswith(("_", "native_", "fake_quantize", "fused_"))
    stays = name in _NEVER_CAST or is_internal or kwargs.get("out") is not None
    return name in _STRICT_WRITES or not stays


def _dtype_for(
    name: str,
    operands: Sequence[Tensor],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    region: Region,
    mixing: Mixing | None,
) -> torch.dtype | None:
    """None leaves the operands to torch."""
    is_mixed, listed = len({x.dtype for x in operands}) > 1, None
    if casting := region.casting:
        if name in casting.refused and operands[0].dtype in HALF_TYPES:
            raise NotImplementedError(_refusal(name))
        listed = casting.dtype_for(name.removesuffix("_"), region.inside, is_mixed)
    if name.endswith("_") or kwargs.get("inplace") is True:
        follows_destination = (listed or name in _STRICT_WRITES) and args and args[0] is operands[0]
        return operands[0].dtype if follows_destination else None
    # The user's own `torch.autocast` reconciles the operands in its own way.
    is_autocast = any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
    if listed or not (is_mixed and mixing) or region.as_eager or is_autocast:
        return listed
    return mixing.dtype_for(name, operands)


def _refusal(name: str) -> str:
    if name == "binary_cross_entropy":
        return (
            "binary_cross_entropy is unsafe on a half input: its gradient overflows. Drop the "
            "sigmoid and use binary_cross_entropy_with_logits or nn.BCEWithLogitsLoss."
        )
    return f"{name} needs float32, which a half tensor cannot take in place. Use {name[:-1]}."


def _call_widened(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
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
        positions = slice(2, 4) if is_builtin else slice(0, 2)
        pairs = list(zip(args[1:][positions], wide_args[positions], strict=True))
        pairs += [(kwargs[key], wide_kwargs[key]) for key in kwargs if key.startswith("running_")]
        for kept, moved in pairs:
            if kept is not moved:
                kept.data.copy_(moved)
    return result


def with_globals(function: Any, **names: Any) -> Callable[..., Any]:
    """A copy of `function` that sees these values in place of its module's."""
    names = function.__globals__ | names
    return types.FunctionType(function.__code__, names, argdefs=function.__defaults__)


_inlined_attention = with_globals(
    functional.multi_head_attention_forward, has_torch_function=lambda _: False
)
"""It does not hand itself to a mode whole, so the mode sees each call that it makes."""
