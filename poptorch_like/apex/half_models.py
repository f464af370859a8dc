"""What amp does to a model: converts it, casts around `forward`, and checkpoints in float32."""

import collections
import contextlib
import copy
import types
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

from poptorch_like import _torch
from poptorch_like._torch import BatchNorm
from poptorch_like.ops.autocast.casting import policy_region
from poptorch_like.ops.registry import HALF_TYPES
from poptorch_like.optim.masters import master_for, unrounded
from poptorch_like.options.policy import Casting


def is_affine_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, BatchNorm) and module.affine


def convert(model: nn.Module, dtype: torch.dtype, *, spare_batch_norm: bool) -> None:
    """Convert the floating parameters and buffers. The parameters keep their identity."""
    for module in model.modules():
        if not (spare_batch_norm and is_affine_batch_norm(module)):
            convert_module(module, dtype)


def convert_module(module: nn.Module, dtype: torch.dtype) -> None:
    """Convert the module's own floating parameters and buffers, but not its children's."""
    _torch.convert_own_weights(module, lambda x: x.to(dtype) if x.is_floating_point() else x)


def cast_batch(value: Any, dtype: torch.dtype) -> Any:
    """`value` with its floating tensors cast, however they are nested."""
    if isinstance(value, Tensor):
        return value.to(dtype) if value.is_floating_point() else value
    if callable(getattr(value, "to", None)) and not isinstance(value, nn.Module | type):
        return value.to(dtype)
    if isinstance(value, Mapping):
        items = {key: cast_batch(item, dtype) for key, item in value.items()}
        if not isinstance(value, MutableMapping):
            return type(value)(items)  # type: ignore[call-arg]
        rebuilt = copy.copy(value)
        for key, item in items.items():
            rebuilt[key] = item
        return rebuilt
    if is_dataclass(value) and not isinstance(value, type | nn.Module):
        given = {field.name: getattr(value, field.name, None) for field in fields(value)}
        changed = {k: new for k, old in given.items() if (new := cast_batch(old, dtype)) is not old}
        record = copy.copy(value) if changed else value
        for name, item in changed.items():
            object.__setattr__(record, name, item)  # It may be frozen.
        return record
    if isinstance(value, list | tuple | set | frozenset | collections.deque):
        parts = [cast_batch(item, dtype) for item in value]
        if all(new is old for new, old in zip(parts, value, strict=True)):
            return value
        return getattr(type(value), "_make", type(value))(parts)
    return value


@dataclass(eq=False)
class CastingForward:
    """Set as one model's `forward`. Unlike a closure, it can be pickled and deep-copied."""

    model: nn.Module
    own_forward: Callable[..., Any] | None
    """The `forward` that the object had, apart from that of its class."""
    inputs: torch.dtype | None
    outputs: torch.dtype
    casting: Casting | None
    verbose: bool

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """By this name `inspect.signature` finds the model's own parameters."""
        return self.own_forward or types.MethodType(type(self.model).forward, self.model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.inputs:
            args, kwargs = cast_batch((args, kwargs), self.inputs)
        with contextlib.ExitStack() as stack:
            if self.casting:
                stack.enter_context(policy_region(self.casting, verbose=self.verbose))
            result = self.__wrapped__(*args, **kwargs)
        return cast_batch(result, self.outputs)


def checkpoint_in_float(model: nn.Module) -> None:
    """Make the state dicts of a half model, and of its parts, hold and load the masters."""
    for module in model.modules():
        # The root's hooks also cover the layers that surgery adds later.
        if module is model or [*module.parameters(False), *module.buffers(False)]:
            module.register_state_dict_post_hook(_save_unrounded)
            module.register_load_state_dict_pre_hook(_load_masters)


def _save_unrounded(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for named in (module.named_parameters, module.named_buffers):
        for key, weight in named(prefix[:-1], remove_duplicate=False):
            if key in state and weight.dtype in HALF_TYPES:
                state[key] = unrounded(weight)


@torch.no_grad()
def _load_masters(module: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    for key, weight in module.named_parameters(prefix[:-1], remove_duplicate=False):
        master = master_for(weight)
        if master is not weight and key in state and state[key].shape == weight.shape:
            master.copy_(state[key])
