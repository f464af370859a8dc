"""Stochastic depth (Huang et al., 2016): residual branches are left out at random."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from poptorch_like.functional.checks import check_range, optional_import
from poptorch_like.functional.surgery import check_operable, operate, report_lost_forward

_BRANCH = ("conv1", "bn1", "relu", "conv2", "bn2", "relu", "conv3", "bn3")


def _forward(block: Any, x: Tensor) -> Tensor:
    """A graph cannot skip work, so the branch always runs, and a draw selects the result."""
    branch = [getattr(block, name) for name in _BRANCH]
    drops_whole = block.training and block.stochastic_method == "block"
    statistics = {b: b.clone() for layer in branch for b in layer.buffers() if drops_whole}
    y = functools.reduce(lambda value, layer: layer(value), branch, x)
    shortcut = x if block.downsample is None else block.downsample(x)
    if not block.training:
        return block.relu(y * (1 - block.drop_rate) + shortcut)
    if not drops_whole:
        dropped = torch.rand(len(x), 1, 1, 1, device=x.device) < block.drop_rate
        return block.relu(y.masked_fill(dropped, 0) + shortcut)
    dropped = torch.rand((), device=x.device) < block.drop_rate
    for buffer, before in statistics.items():
        # Through `data`, since autograd has saved the buffer, though it will not read it.
        buffer.data.copy_(torch.where(dropped, before, buffer))
    skipped = x if block.downsample is None else shortcut.relu()
    return torch.where(dropped, skipped, block.relu(y + shortcut))


def apply_stochastic_depth(
    model: nn.Module,
    target_layer_name: str,
    stochastic_method: str = "block",
    drop_rate: float = 0.2,
    drop_distribution: str = "linear",
) -> nn.Module:
    """Drop the branches of torchvision's `Bottleneck`s, for the whole batch or by sample.

    Each block's rate is its buffer `drop_rate`, which may be written between steps.
    """
    for name, value, choices in (
        ("target_layer_name", target_layer_name, ("ResNetBottleneck",)),
        ("stochastic_method", stochastic_method, ("block", "sample")),
        ("drop_distribution", drop_distribution, ("linear", "uniform")),
    ):
        if value not in choices:
            raise ValueError(f"{name} must be one of {choices}, got {value!r}.")
    check_range(0, 1, drop_rate=drop_rate)
    check_operable(model)
    bottleneck = optional_import("torchvision.models.resnet").Bottleneck
    count = sum(isinstance(module, bottleneck) for module in model.modules() if module is not model)

    def convert(block: Any, index: int) -> nn.Module | None:
        share = (index + 1) / count if drop_distribution == "linear" else 1.0
        rate = torch.tensor(drop_rate * share)
        is_converted = vars(block).get("stochastic_method") == stochastic_method
        if is_converted and block.drop_rate == rate.to(block.drop_rate):
            return None
        report_lost_forward(block, bottleneck)
        block.register_buffer("drop_rate", rate, persistent=False)
        block.stochastic_method = stochastic_method
        block.forward = functools.partial(_forward, block)  # Unlike a closure, it copies and saves.
        return block

    operate(model, {bottleneck: convert}, wanted="torchvision Bottleneck")
    return model
