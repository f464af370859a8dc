"""Ghost batch norm (Hoffer, Hubara and Soudry, 2017): statistics over chunks of the batch."""

import copy
import math

import torch
from torch import Tensor, nn

from poptorch_like.functional.checks import check_count
from poptorch_like.functional.optimizers import Optimizers
from poptorch_like.functional.surgery import operate
from poptorch_like.ops.overrides.batch_norm import CumulativeMomentum


class _GhostBatchNorm(nn.Module):
    def __init__(
        self, batchnorm: nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d, ghost_batch_size: int
    ) -> None:
        super().__init__()
        self.batchnorm, self.ghost_batch_size = batchnorm, ghost_batch_size

    def forward(self, x: Tensor) -> Tensor:
        layer = self.batchnorm
        if not layer.training and layer.running_mean is not None:
            return layer(x)
        if layer.training and len(x) < self.ghost_batch_size:
            raise ValueError(
                f"A batch of {len(x)} is smaller than ghost_batch_size={self.ghost_batch_size}. "
                "Lower that, or enlarge the batch (when compiled, the micro-batch)."
            )
        count = math.ceil(len(x) / self.ghost_batch_size)
        if layer.momentum is not None and not isinstance(layer.momentum, CumulativeMomentum):
            momentum, layer = layer.momentum, copy.copy(layer)  # It shares the tensors.
            layer.momentum = momentum / count
        return torch.cat([layer.forward(chunk) for chunk in x.chunk(count)])


class GhostBatchNorm1d(_GhostBatchNorm):
    """Holds a `BatchNorm1d`."""


class GhostBatchNorm2d(_GhostBatchNorm):
    """Holds a `BatchNorm2d`."""


class GhostBatchNorm3d(_GhostBatchNorm):
    """Holds a `BatchNorm3d`."""


def apply_ghost_batchnorm(
    model: nn.Module, ghost_batch_size: int = 32, optimizers: Optimizers = None
) -> nn.Module:
    """Make each batch norm work on chunks of at most `ghost_batch_size` samples."""
    check_count(1, ghost_batch_size=ghost_batch_size)
    operate(
        model,
        {
            nn.BatchNorm1d: lambda layer, _: GhostBatchNorm1d(layer, ghost_batch_size),
            nn.BatchNorm2d: lambda layer, _: GhostBatchNorm2d(layer, ghost_batch_size),
            nn.BatchNorm3d: lambda layer, _: GhostBatchNorm3d(layer, ghost_batch_size),
        },
        optimizers,
        wanted="batch norm",
        spared=(_GhostBatchNorm,),
    )
    return model
