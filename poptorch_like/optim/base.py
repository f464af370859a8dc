"""What the `poptorch.optim` classes share: their attributes, and the eager step."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import torch

from poptorch_like.ops.optim.clipping import clip
from poptorch_like.optim.eager import gradients_of, max_grad_norm_of, step_by_rule
from poptorch_like.optim.ipu_state import IpuState
from poptorch_like.options.group import require


class VariableAttributes:
    """PopTorch's record of which attributes may change. It has no effect, since here all may."""

    def __init__(self, variable: Iterable[str], known: Iterable[str]) -> None:
        self._variable, self._known = set(variable), set(known)

    def isConstant(self, attr: str) -> bool:
        return attr not in self._variable

    def markAsVariable(self, attr: str) -> None:
        self._variable.add(self._checked(attr))

    def markAsConstant(self, attr: str) -> None:
        self._variable.discard(self._checked(attr))

    def _checked(self, attr: str) -> str:
        require(attr in self._known, f"Unknown attribute {attr}; known: {sorted(self._known)}")
        return attr


class Optimizer(IpuState):
    """Base of the `poptorch.optim` classes. They step eagerly by the rule that is compiled."""

    _WIDE: ClassVar[Mapping[str, Any]] = {}
    """The attributes of the whole optimizer, with their defaults. The rest are per group."""
    _GROUP_EXTRAS: ClassVar[Mapping[str, Any]] = {}
    """Per-group attributes that the torch namesake lacks."""

    max_grad_norm = math.inf

    def __init__(self, params: Any, **arguments: Any) -> None:
        given = {name: value for name, value in arguments.items() if value is not None}
        vars(self).update({name: given.get(name, default) for name, default in self._WIDE.items()})
        for name in (name for name in self._WIDE if name.endswith("accum_type")):
            is_valid = vars(self)[name] in (torch.float16, torch.float32)
            require(is_valid, f"{name} must be torch.float16 or torch.float32")
        self.variable_attrs = VariableAttributes(given, arguments)
        self._names, self._pending = None, {}
        own = {*self._WIDE, *self._GROUP_EXTRAS}
        super().__init__(params, **{k: v for k, v in given.items() if k not in own})
        for name, default in self._GROUP_EXTRAS.items():
            self.defaults[name] = given.get(name, default)
            for group in self.param_groups:
                group.setdefault(name, self.defaults[name])

    def __getstate__(self) -> dict[str, Any]:
        kept = (*self._WIDE, "variable_attrs", "_names", "_pending")
        return super().__getstate__() | {name: vars(self)[name] for name in kept}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters from their `.grad`, in an ordinary eager loop."""
        with torch.enable_grad():
            loss = closure() if closure else None
        self._pending = {}  # A state that was loaded by name is out of date after this step.
        grads = {weight: grad.to_dense() for weight, grad in gradients_of(self).items()}
        if math.isfinite(limit := max_grad_norm_of(self)):
            clipped = clip("norm", list(grads.values()), list(grads), limit)
            grads = dict(zip(grads, clipped, strict=True))
        step_by_rule(self, grads)
        return loss
