"""Apex's automatic mixed precision."""

from collections.abc import Iterator

import torch


def master_params(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    """The parameters that the optimizer updates: under O2, the float32 masters. Clip these."""
    for group in optimizer.param_groups:
        yield from group["params"]
