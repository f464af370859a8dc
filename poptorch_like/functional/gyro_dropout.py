"""Gyro dropout (Lee et al., 2022): dropout that trains a fixed bank of subnetworks."""

from typing import Any

import torch
from torch import Tensor, nn

from poptorch_like.functional.checks import check_count
from poptorch_like.functional.surgery import operate

_PRIME = 2**31 - 1
_COEFFICIENTS = 8


class GyroDropoutLayer(nn.Module):
    """Covers a batch with `tau` of its `sigma` masks, and picks others every `period` calls.

    A graph's state has its shape before the first input shows the width. So `bank` keeps each mask
    as a random polynomial modulo a prime, which gives every feature a uniform number, any eight
    of them independent.
    """

    bank: Tensor
    selection: Tensor
    calls: Tensor

    def __init__(self, iters_per_epoch: int, max_epoch: int, p: float, sigma: int, tau: int):
        super().__init__()
        self.p, self.sigma, self.tau = p, sigma, tau
        self.period = _checked_period(iters_per_epoch * max_epoch, p, sigma, tau)
        self.register_buffer("bank", torch.randint(_PRIME, (sigma, _COEFFICIENTS)))
        self.register_buffer("selection", torch.zeros(tau, dtype=torch.long))
        self.register_buffer("calls", torch.tensor(0))
        self.register_load_state_dict_pre_hook(_keep_bank_if_absent)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        if x.dim() != 2 or len(x) % self.tau:
            raise ValueError(
                f"Gyro dropout needs an input of (batch, features), with a batch that tau="
                f"{self.tau} divides, got {list(x.shape)}."
            )
        fresh = torch.randint(self.sigma, (self.tau,), device=x.device)
        self.selection.copy_(torch.where(self.calls % self.period == 0, fresh, self.selection))
        self.calls.add_(1)
        masks = self.masks(self.selection, x.shape[1])
        return (x.unflatten(0, (self.tau, -1)) * masks[:, None]).flatten(0, 1) / (1 - self.p)

    def masks(self, indices: Tensor, width: int) -> Tensor:
        """These masks of the bank, as rows of `width` booleans."""
        features = torch.arange(width, device=indices.device)
        numbers, *coefficients = self.bank[indices].split(1, dim=1)
        for coefficient in coefficients:
            numbers = (numbers * features + coefficient) % _PRIME
        return numbers >= int(self.p * _PRIME)


def _keep_bank_if_absent(layer: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Composer's checkpoints have nothing of this layer."""
    own = layer.state_dict(prefix=prefix)
    if own.keys().isdisjoint(state):
        state.update(own)


def _checked_period(steps: int, p: float, sigma: int, tau: int) -> int:
    check_count(1, sigma=sigma, tau=tau)
    if not 0 <= p < 1:
        raise ValueError(f"p must be at least 0 and below 1, got {p!r}.")
    if steps < sigma:
        raise ValueError(
            f"The period between selections would be zero: sigma={sigma} must not exceed "
            f"iters_per_epoch * max_epoch = {steps}."
        )
    return int(steps / sigma) * tau


def apply_gyro_dropout(
    model: nn.Module, iters_per_epoch: int, max_epoch: int, p: float, sigma: int, tau: int
) -> None:
    """Replace each `Dropout`. When compiled, `iters_per_epoch` counts a replica's micro-batches."""
    _checked_period(iters_per_epoch * max_epoch, p, sigma, tau)
    settings = iters_per_epoch, max_epoch, p, sigma, tau
    operate(model, {nn.Dropout: lambda *_: GyroDropoutLayer(*settings)}, wanted="Dropout")
