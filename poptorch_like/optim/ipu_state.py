"""An optimizer's `state_dict` in both layouts: torch's by position, and PopTorch's by name."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch

from poptorch_like.ops.optim.scaling import initial_state
from poptorch_like.optim import wide_moments
from poptorch_like.optim.recipes import parameters_of, reader_for
from poptorch_like.optim.scaler import STATE_KEY, LossScaler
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


class IpuState(torch.optim.Optimizer):
    """The part of `poptorch.optim.Optimizer` that saves and loads its state."""

    _VELOCITY_PREFIX = "Accl3___"

    loss_scaling: float | LossScaler
    _names: dict[int, str] | None
    """Each compiled parameter's name, by its position among all the groups' parameters."""
    _pending: dict[str, dict[str, torch.Tensor]]
    """A loaded `ipu_state` and `ipu_param`, until the names that they go by are known."""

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
        """Take this class's dict or a plain torch one.

        As in torch, `state` replaces all moments. If there is only an `ipu_state`, the moments
        that it lacks keep their values, as in PopTorch. Hyperparameters come from `param_groups`;
        of `ipu_param`, only the loss scale counts.
        """
        states = copy.deepcopy(self._checked_states(state_dict))
        before, groups = self.state, self.param_groups
        wide_moments.load(self, states, state_dict["param_groups"])
        for loaded, old in zip(self.param_groups, groups, strict=True):
            loaded.update({key: value for key, value in old.items() if key not in loaded})
        if not states and state_dict.get("ipu_state") is not None:
            self.state.update(before)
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

    def _checked_states(self, state_dict: Mapping[str, Any]) -> dict[int, dict[str, Any]]:
        """The parameters' entries in `state_dict`, which is refused if it is another model's."""
        if "param_groups" not in state_dict or not {"state", "ipu_state"} & set(state_dict):
            raise RuntimeError(
                "This is not an optimizer's state: it lacks 'state' or 'param_groups'. "
                "Pass what state_dict() returned."
            )
        indices = [index for group in state_dict["param_groups"] for index in group["params"]]
        saved = state_dict.get("state", {})
        # torch compares the counts itself.
        for index, weight in zip(indices, parameters_of(self), strict=False):
            for key, value in saved.get(index, {}).items():
                if key != "step" and torch.is_tensor(value) and value.shape != weight.shape:
                    raise RuntimeError(
                        f"The saved {key} has shape {list(value.shape)}, but its parameter has "
                        f"{list(weight.shape)}. Load the state of an optimizer for this model."
                    )
        return {index: saved[index] for index in indices if index in saved}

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

    def _prefix(self, key: str) -> str:
        return (
            self._VELOCITY_PREFIX
            if key == "momentum_buffer"
            else _IPU_PREFIXES.get(key, f"{key}___")
        )

    def _ipu_parameters(self, names: Mapping[int, str]) -> dict[str, torch.Tensor]:
        groups = [group for group in self.param_groups for _ in group["params"]]
        values = {"lossScaling_FLOAT": float(self.loss_scaling)}
        for index, name in names.items():
            for key, number in self._ipu_numbers(groups[index]).items():
                values[f"{key}___specific___{name}"] = number
        return {key: torch.tensor(float(number)) for key, number in values.items()}

    def _ipu_numbers(self, group: Mapping[str, Any]) -> dict[str, float]:
        return {"learningRate": group["lr"], "weightDecay": group["weight_decay"]}
