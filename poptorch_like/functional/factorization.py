"""Low-rank layers: two thin ones, freshly initialised, in place of a wide one."""

import math
from typing import Any

from torch import Tensor, nn

from poptorch_like.functional.checks import check_positive
from poptorch_like.functional.optimizers import Optimizers
from poptorch_like.functional.surgery import Policy, operate


class FactorizedLinear(nn.Module):
    def __init__(self, linear: nn.Linear, rank: int) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.module0 = nn.Linear(linear.in_features, rank, bias=False)
        self.module1 = nn.Linear(rank, linear.out_features, bias=linear.bias is not None)

    def forward(self, x: Tensor) -> Tensor:
        return self.module1(self.module0(x))

    @property
    def weight(self) -> Tensor:
        """For parents that read a layer instead of calling it, as `MultiheadAttention` does."""
        return self.module1.weight @ self.module0.weight

    @property
    def bias(self) -> Tensor | None:
        return self.module1.bias


class FactorizedConv2d(nn.Module):
    def __init__(self, conv: nn.Conv2d, rank: int) -> None:
        super().__init__()
        names = ("kernel_size", "stride", "padding", "dilation", "padding_mode")
        geometry: dict[str, Any] = {name: getattr(conv, name) for name in names}
        self.module0 = nn.Conv2d(conv.in_channels, rank, bias=False, **geometry)
        self.module1 = nn.Conv2d(rank, conv.out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.module1(self.module0(x))


def _useful_rank(inputs: int, outputs: int, area: int, minimum: int, latent: float) -> int | None:
    """The rank, if the layer is wide enough and its factors have fewer weights than it has."""
    width, fan_in = min(inputs, outputs), inputs * area
    rank = int(latent) if latent >= 1 else max(1, int(latent * width))
    return rank if width >= minimum and rank * (fan_in + outputs) < fan_in * outputs else None


def apply_factorization(
    model: nn.Module,
    factorize_convs: bool = True,
    factorize_linears: bool = True,
    min_channels: int = 512,
    latent_channels: float = 0.25,
    min_features: int = 512,
    latent_features: float = 0.25,
    optimizers: Optimizers = None,
) -> nn.Module:
    """Factorize wide layers. A latent size is the rank, or if below 1 its share of the width."""
    check_positive(latent_channels=latent_channels, latent_features=latent_features)

    def convert_conv(conv: nn.Conv2d, _index: int) -> nn.Module | None:
        sizes = conv.in_channels, conv.out_channels, math.prod(conv.kernel_size)
        rank = _useful_rank(*sizes, min_channels, latent_channels)
        return FactorizedConv2d(conv, rank) if rank and conv.groups == 1 else None

    def convert_linear(linear: nn.Linear, _index: int) -> nn.Module | None:
        sizes = linear.in_features, linear.out_features, 1
        rank = _useful_rank(*sizes, min_features, latent_features)
        return FactorizedLinear(linear, rank) if rank else None

    policies: dict[type, Policy] = {}
    if factorize_convs:
        policies[nn.Conv2d] = convert_conv
    if factorize_linears:
        policies[nn.Linear] = convert_linear
    wanted = "Conv2d or Linear that is wide enough, and would shrink,"
    operate(model, policies, optimizers, wanted=wanted, spared=(FactorizedConv2d, FactorizedLinear))
    return model
