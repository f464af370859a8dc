"""What the `poptorch.optim` classes share: attributes, the eager step, and state in and out."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import torch

from poptorch_like.ops.scaling import initial_state
from poptorch_like.ops.updates import clip_factor
from poptorch_like.optim.recipes import reader_for, state_for
from poptorch_like.optim.scaler import STATE_KEY, LossScaler
from poptorch_like.options.group import require
from poptorch_like.options.log import logger

_FACTOR = "lossScaleUpdateFactor"
_IPU_PREFIXES = {
    "step": "Step___",
    "exp_avg": "Accl1___",
    "exp_avg_sq": "Accl2___",
    "max_exp_avg_sq": "Accl3___",
    "square_avg": "Accl1___",
    "grad_avg": "Accl2___",
}


class VariableAttributes:
    """PopTorch's record of which attributes may change. Here all may; this keeps its answers."""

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


class Optimizer(torch.optim.Optimizer):
    """Base of the `poptorch.optim` classes. They step eagerly by the rule that is compiled."""

    _WIDE: ClassVar[Mapping[str, Any]] = {}
    """The attributes of the whole optimizer, with their defaults. The rest are per group."""
    _GROUP_EXTRAS: ClassVar[Mapping[str, Any]] = {}
    """Per-group attributes that the torch namesake lacks."""
    _VELOCITY_PREFIX = "Accl3___"

    loss_scaling: float | LossScaler
    max_grad_norm = math.inf

    def __init__(self, params: Any, **arguments: Any) -> None:
        given = {name: value for name, value in arguments.items() if value is not None}
        vars(self).update({name: given.get(name, default) for name, default in self._WIDE.items()})
        for name in (name for name in self._WIDE if name.endswith("accum_type")):
            is_valid = vars(self)[name] in (torch.float16, torch.float32)
            require(is_valid, f"{name} must be torch.float16 or torch.float32")
        self.variable_attrs = VariableAttributes(given, arguments)
        self._names: dict[int, str] | None = None
        """Each compiled parameter's name, by its position among all the groups' parameters."""
        self._pending: dict[str, dict[str, torch.Tensor]] = {}
        """A loaded `ipu_state` and `ipu_param`, until the names that they go by are known."""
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
        self._pending = {}  # This step outdates it.
        _, read = reader_for(self)
        grads = {p: p.grad for p in self._parameters() if p.grad is not None}
        with torch.no_grad():
            if math.isfinite(self.max_grad_norm):
                norm = torch.nn.utils.get_total_norm(list(grads.values()))
                grads = {
                    p: grad * clip_factor(norm, self.max_grad_norm) for p, grad in grads.items()
                }
            for group in self.param_groups:
                recipe = read(self, group)
                for weight in (p for p in group["params"] if p in grads):
                    kept = state_for(self, weight, recipe.update)
                    state = {key: kept[key] for key in recipe.state}
                    new, moved = recipe.update.apply(weight, grads[weight], state, recipe.numbers)
                    for key, value in moved.items():
                        state[key].copy_(value)
                    weight.copy_(new)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """A copy of torch's dict, with PopTorch's `ipu_state` and `ipu_param` once compiled."""
        result = copy.deepcopy(super().state_dict())
        if isinstance(self.loss_scaling, LossScaler):
            result["state"][STATE_KEY] = self.loss_scaling.state_dict()
        if self._names is None:
            return result | {"ipu_state": None, "ipu_param": None} | copy.deepcopy(self._pending)
        ipu_state = {
            self._prefix(key) + name: value
            for index, name in self._names.items()
            for key, value in result["state"].get(index, {}).items()
        }
        if STATE_KEY in result["state"]:
            ipu_state[_FACTOR] = result["state"][STATE_KEY]["scale"] / float(self.loss_scaling)
        return result | {"ipu_state": ipu_state, "ipu_param": self._ipu_parameters(self._names)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take this class's dict or a plain torch one. Missing entries keep their value.

        Hyperparameters come from `param_groups`; of `ipu_param`, only the loss scale counts.
        """
        states = self._checked_states(state_dict)
        before, groups = self.state, self.param_groups
        # torch would cast the moments to their parameter's dtype, and share them with the dict.
        super().load_state_dict({"state": {}, "param_groups": state_dict["param_groups"]})
        for loaded, old in zip(self.param_groups, groups, strict=True):
            loaded.update({key: value for key, value in old.items() if key not in loaded})
        self.state.update(before)
        for weight, state in states.items():
            self.state[weight] = self.state[weight] | copy.deepcopy(state)
        own = [key for key in ("ipu_state", "ipu_param") if state_dict.get(key) is not None]
        self._pending = {key: copy.deepcopy(state_dict[key]) for key in own}
        self._load_scale(state_dict.get("state", {}).get(STATE_KEY))
        if self._names is not None:
            self._name_parameters(self._names)

    def _load_scale(self, scaler: Mapping[str, torch.Tensor] | None) -> None:
        if isinstance(self.loss_scaling, LossScaler):
            self.loss_scaling.load_state_dict(scaler or {})
            return
        scale = self._pending.get("ipu_param", {}).get("lossScaling_FLOAT")
        self.loss_scaling = self.loss_scaling if scale is None else float(scale)
        factor = self._pending.get("ipu_state", {}).get(_FACTOR)
        if scaler is None and factor is not None:
            scaler = initial_state(self.loss_scaling * float(factor))
        if scaler is not None:
            state: dict[Any, Any] = self.state
            state[STATE_KEY] = copy.deepcopy(scaler)

    def _checked_states(self, state_dict: Mapping[str, Any]) -> dict[torch.Tensor, dict[str, Any]]:
        """Each parameter's entry in `state_dict`, which is refused if it is another model's."""
        if "param_groups" not in state_dict or not {"state", "ipu_state"} & set(state_dict):
            raise RuntimeError(
                "This is not an optimizer's state: it lacks 'state' or 'param_groups'. "
                "Pass what state_dict() returned."
            )
        indices = [index for group in state_dict["param_groups"] for index in group["params"]]
        saved = state_dict.get("state", {})
        # torch compares the counts itself.
        pairs = zip(indices, self._parameters(), strict=False)
        states = {weight: saved[index] for index, weight in pairs if index in saved}
        for weight, state in states.items():
            for key, value in state.items():
                if key != "step" and torch.is_tensor(value) and value.shape != weight.shape:
                    raise RuntimeError(
                        f"The saved {key} has shape {list(value.shape)}, but its parameter has "
                        f"{list(weight.shape)}. Load the state of an optimizer for this model."
                    )
        return states

    def _name_parameters(self, names: Mapping[int, str]) -> None:
        """Learn the parameters' names, and with them take in what was loaded by name."""
        self._names, pending, self._pending = dict(names), self._pending, {}
        if not pending:
            return
        _, read = reader_for(self)
        saved = pending.get("ipu_state", {})
        members = [(p, group) for group in self.param_groups for p in group["params"]]
        for index, name in names.items():
            weight, group = members[index]
            for key, moment in read(self, group).state.items():
                prefix = self._prefix(key)
                value = saved.get(prefix + name, saved.get(f"{prefix}model.{name}"))
                if value is not None:
                    self.state[weight][key] = value.reshape(()) if moment.scalar else value
        loaded = pending.get("ipu_param", {})
        overruled = [
            key
            for key, number in self._ipu_parameters(names).items()
            if not math.isclose(loaded.get(key, number), number, rel_tol=1e-6)
        ]
        if overruled:
            logger.warning(
                "The loaded ipu_param differs from param_groups, as in %s. param_groups counts.",
                overruled[0],
            )

    def _parameters(self) -> list[torch.Tensor]:
        return [weight for group in self.param_groups for weight in group["params"]]

    def _prefix(self, key: str) -> str:
        return (
            self._VELOCITY_PREFIX
            if key == "momentum_buffer"
            else _IPU_PREFIXES.get(key, f"{key}___")
        )

    def _ipu_parameters(self, names: Mapping[int, str]) -> dict[str, torch.Tensor]:
        groups = [group for group in self.param_groups for _ in group["params"]]
        numbers = {"lossScaling_FLOAT": float(self.loss_scaling)}
        for index, name in names.items():
            for key, number in self._ipu_numbers(groups[index]).items():
                numbers[f"{key}___specific___{name}"] = number
        return {key: torch.tensor(float(number)) for key, number in numbers.items()}

    def _ipu_numbers(self, group: Mapping[str, Any]) -> dict[str, float]:
        return {"learningRate": group["lr"], "weightDecay": group["weight_decay"]}
