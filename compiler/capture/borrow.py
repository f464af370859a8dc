"""Lends a model traced tensors for one trace, and puts back all that the trace changed.

The model itself is traced, not a copy: its hooks and closures refer to the original.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from torch import nn

from poptorch_like.compiler.capture import internals
from poptorch_like.ops.stand_ins.batch_norm import CumulativeMomentum

REGISTRIES = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def module_hooks(module: nn.Module) -> list[dict[int, Any]]:
    """The tables of the hooks that run with `module`."""
    return [vars(module)[name] for name in _HOOKS]


def own_places(module: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """For each parameter and buffer of `module` itself: the dict that holds it, and its key."""
    for holder in (vars(module)["_parameters"], vars(module)["_buffers"]):
        for key in holder:
            yield holder, key


def weight_places(root: nn.Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    """For each parameter and buffer: its full name, the dict that holds it, and its key there."""
    for path, module in root.named_modules():
        for holder, key in own_places(module):
            yield f"{path}.{key}" if path else key, holder, key


def borrow(module: nn.Module, attributes: Mapping[str, Any], undo: ExitStack) -> None:
    """Give `module` these `attributes`. `undo` puts back all of them, its weights and its hooks."""
    # Hooks too, or a model that installs them once, behind a flag, would do so on every trace.
    registries = (vars(module)[name] for name in REGISTRIES)
    for holder in (vars(module), *registries, *module_hooks(module)):
        undo.callback(_restore, holder, dict(holder.items()))
    vars(module).update(attributes)
    if isinstance(module, internals.BatchNorm) and module.momentum is None:
        module.momentum = CumulativeMomentum.of(module)


def _restore(holder: dict[Any, Any], content: dict[Any, Any]) -> None:
    if list(holder) != list(content):
        holder.clear()
    holder.update(content)
