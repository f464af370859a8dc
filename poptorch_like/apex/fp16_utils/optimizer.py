"""`FP16_Optimizer`: master weights and loss scaling for a model that the user halved."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from poptorch_like.ops.autocast.casting import casting_disabled
from poptorch_like.optim.eager import gradients_of
from poptorch_like.optim.masters import MasterWeights, unscaled
from poptorch_like.optim.recipes import parameters_of
from poptorch_like.optim.scaler import LossScaler, until_clean
from poptorch_like.options.log import warn

_ARGUMENTS = {
    "init_scale": "scale",
    "scale_factor": "growth",
    "scale_window": "interval",
    "min_loss_scale": "min_scale",
    "max_loss_scale": "max_scale",
}


def _dynamic_scaler(given: Mapping[str, Any]) -> LossScaler:
    if unknown := sorted(given.keys() - _ARGUMENTS.keys()):
        raise ValueError(f"dynamic_loss_args has {unknown}. It takes {', '.join(_ARGUMENTS)}.")
    options = {_ARGUMENTS[key]: value for key, value in given.items() if value is not None}
    return LossScaler(**options, backoff=1 / options.get("growth", 2.0))


class FP16_Optimizer:
    """For eager loops only. Call `backward(loss)` in the place of `loss.backward()`."""

    def __init__(
        self,
        init_optimizer: torch.optim.Optimizer,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: Mapping[str, Any] | None = None,
        verbose: bool = True,
    ) -> None:
        warn("FP16_Optimizer is deprecated: use amp.initialize with O2.", DeprecationWarning)
        self.optimizer, self.verbose = init_optimizer, verbose
        self.dynamic_loss_scale = dynamic_loss_scale
        self.loss_scaler = (
            _dynamic_scaler(dynamic_loss_args or {})
            if dynamic_loss_scale
            else LossScaler(static_loss_scale, dynamic=False)
        )
        self.overflow = False
        self.first_closure_call_this_step = True
        self._scale_of_earlier: float | None = None
        """The scale by which `update_master_grads` has divided the present gradients, if it has."""
        self._masters = MasterWeights()
        self._masters.take_over(init_optimizer)

    @property
    def loss_scale(self) -> float:
        return self.loss_scaler.scale

    @loss_scale.setter
    def loss_scale(self, scale: float) -> None:
        self.loss_scaler.load_state_dict({"scale": scale})

    @property
    def state(self) -> Any:
        return self.optimizer.state

    @state.setter
    def state(self, state: Any) -> None:
        self.optimizer.state = state

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.optimizer.param_groups = groups

    def zero_grad(self, set_grads_to_None: bool = False) -> None:
        self._scale_of_earlier = None
        for pair in self._masters.pairs(self.optimizer):
            for weight in (weight for weight in pair if weight.grad is not None):
                weight.grad = None if set_grads_to_None else torch.zeros_like(weight)

    def backward(
        self, loss: Tensor, update_master_grads: bool = True, retain_graph: bool = False
    ) -> None:
        """The scaled backward pass. Gradients add up until `zero_grad`."""
        self._rescale_earlier_gradients()
        (loss.float() * self.loss_scale).backward(retain_graph=retain_graph)
        if update_master_grads:
            self.update_master_grads()

    def update_master_grads(self) -> None:
        """Overwrite the masters' gradients with the unscaled ones, and update the scaler."""
        for weight, master in self._masters.pairs(self.optimizer):
            master.grad = None if weight.grad is None else unscaled(weight.grad, self.loss_scale)
        self._scale_of_earlier = self.loss_scale
        self.overflow = self.loss_scaler.overflows(gradients_of(self.optimizer).values())
        self.loss_scaler.update(self.overflow)

    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> float:
        """Clip, and return the norm from before; -1 after an overflow."""
        if self.overflow:
            return -1
        masters = parameters_of(self.optimizer)
        return float(torch.nn.utils.clip_grad_norm_(masters, max_norm, norm_type))

    def inspect_master_grad_data(self) -> list[list[Tensor | None]] | None:
        """The gradients of each group; None after an overflow."""
        return None if self.overflow else [[p.grad for p in g["params"]] for g in self.param_groups]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Does nothing after an overflow. A closure is run again until it has none."""
        if closure is None and self.overflow:
            if self.verbose:
                print(f"Gradient overflow: skipping a step; the loss scale is {self.loss_scale}")
            return None
        if closure is None:
            with casting_disabled():
                result = self.optimizer.step()
        else:
            result = self.optimizer.step(lambda: self._until_clean(closure))
        self._masters.copy_to_model(self.optimizer)
        return result

    def state_dict(self) -> dict[str, Any]:
        return {
            "loss_scaler": self.loss_scaler.state_dict(),
            "dynamic_loss_scale": self.dynamic_loss_scale,
            "overflow": self.overflow,
            "first_closure_call_this_step": self.first_closure_call_this_step,
            "optimizer_state_dict": self.optimizer.state_dict(),
            "fp32_from_fp16": [[p.detach().clone() for p in own] for own in self._master_groups()],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict["optimizer_state_dict"])
        self.dynamic_loss_scale = dynamic = state_dict["dynamic_loss_scale"]
        self.loss_scaler.rule = self.loss_scaler.rule._replace(dynamic=dynamic)
        self.loss_scaler.load_state_dict(state_dict["loss_scaler"])
        self.overflow = state_dict["overflow"]
        for own, saved in zip(self._master_groups(), state_dict["fp32_from_fp16"], strict=True):
            for master, value in zip(own, saved, strict=True):
                master.detach().copy_(value)

    def _rescale_earlier_gradients(self) -> None:
        """Bring the gradients of earlier backward passes to the present scale.

        A float32 weight is its own master, so its gradient has been unscaled.
        """
        earlier, self._scale_of_earlier = self._scale_of_earlier, None
        if earlier is None:
            return
        for weight, master in self._masters.pairs(self.optimizer):
            factor = self.loss_scale if weight is master else self.loss_scale / earlier
            if weight.grad is not None and factor != 1:
                weight.grad = weight.grad * factor

    def _until_clean(self, closure: Callable[[], Any]) -> Any:
        # An optimizer such as L-BFGS moves the masters between its calls of the closure.
        self._masters.copy_to_model(self.optimizer)
        return until_clean(closure, lambda: self.overflow, [self.loss_scaler])

    def _master_groups(self) -> list[list[Tensor]]:
        masters = self._masters.model_of
        return [[p for p in group["params"] if p in masters] for group in self.param_groups]
