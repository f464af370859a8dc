"""What the fused optimizers share: the eager step, and state in and out."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from poptorch_like.optim import wide_moments
from poptorch_like.optim.eager import gradients_of, step_by_rule
from poptorch_like.optim.recipes import Group, reader_for


def dense_gradients(optimizer: torch.optim.Optimizer) -> dict[Tensor, Tensor]:
    """The gradient of each parameter that has one. A sparse one is refused."""
    grads = gradients_of(optimizer)
    if any(grad.layout != torch.strided for grad in grads.values()):
        raise RuntimeError(
            f"{type(optimizer).__name__} does not support sparse gradients. Use "
            "torch.optim.SparseAdam, or make the embedding with sparse=False."
        )
    return grads


class FusedOptimizer(torch.optim.Optimizer):
    """Steps eagerly by the rule that is compiled. `attributes` belong to the whole optimizer."""

    set_grad_none: bool

    def __init__(
        self, params: Any, defaults: dict[str, Any], amsgrad: bool = False, **attributes: Any
    ) -> None:
        name = type(self).__name__
        if amsgrad:
            raise RuntimeError(
                f"{name} does not support the AMSGrad variant. Use torch.optim.Adam(amsgrad=True)."
            )
        for key in ("lr", "eps", "momentum", "weight_decay"):
            if not defaults.get(key, 0) >= 0:
                raise ValueError(f"Invalid {key}: {name} needs at least 0, got {defaults[key]}.")
        betas = defaults.get("betas", (0, 0))
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"Invalid betas: {name} needs two numbers in [0, 1), got {betas}.")
        super().__init__(params, defaults)
        vars(self).update(attributes)
        self._attributes = tuple(attributes)

    def __getstate__(self) -> dict[str, Any]:
        kept = (*self._attributes, "_attributes")
        return super().__getstate__() | {name: vars(self)[name] for name in kept}

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Drop or zero the gradients, by default as `set_grad_none` says."""
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters from their `.grad`, which stays as it is."""
        with torch.enable_grad():
            loss = closure() if closure else None
        step_by_rule(self, dense_gradients(self))
        return loss

    def state_dict(self) -> dict[str, Any]:
        """A copy of torch's dict, in which each group's `step` is an int."""
        result = copy.deepcopy(super().state_dict())
        for group in result["param_groups"]:
            if "step" in group:
                group["step"] = int(group["step"])
        return result

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take a copy of the state. Unlike torch, keep float32 moments for half parameters."""
        saved = copy.deepcopy(state_dict["state"])
        groups = self._checked_groups(state_dict["param_groups"], saved)
        wide_moments.load(self, saved, groups)

    def _checked_groups(self, groups: list[Group], saved: dict[Any, Any]) -> list[Group]:
        """The groups to load. One from torch's namesake gets its missing entries and its count."""
        if [len(g["params"]) for g in groups] != [len(g["params"]) for g in self.param_groups]:
            raise ValueError(
                "The saved parameter groups do not match this optimizer's in number or size. "
                "Load the state of an optimizer for this model."
            )
        _, read = reader_for(self)
        checked: list[Group] = []
        for own, loaded in zip(self.param_groups, groups, strict=True):
            recipe, states = read(self, own), [saved.get(i, {}) for i in loaded["params"]]
            for weight, state in zip(own["params"], states, strict=True):
                for key, moment in recipe.state.items():
                    shape = () if moment.scalar else weight.shape
                    if torch.is_tensor(state.get(key)) and state[key].shape != shape:
                        raise RuntimeError(
                            f"The saved {key} has shape {list(state[key].shape)}, but "
                            f"{list(shape)} is needed. Load the state of a {type(self).__name__} "
                            "for this model."
                        )
            group = {key: value for key, value in own.items() if key != "step"}
            if "step" in recipe.shared:
                group["step"] = max((int(state.pop("step", 0)) for state in states), default=0)
            checked.append(group | dict(loaded))
        return checked
