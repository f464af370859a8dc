"""Layer freezing (Brock et al., 2017): the early layers stop training first."""

from torch import nn

from poptorch_like.functional.checks import check_range
from poptorch_like.functional.optimizers import Optimizers, listed, remove_parameters
from poptorch_like.functional.wrappers import Model, compiled_update, is_trainer, unwrapped
from poptorch_like.optim.masters import master_for


def freeze_layers(
    model: Model,
    optimizers: Optimizers,
    current_duration: float,
    freeze_start: float = 0.5,
    freeze_level: float = 1.0,
) -> tuple[int, float]:
    """Freeze the first layers for good. Returns their number, and the share that it stands for.

    The share grows from 0 at `freeze_start` to `freeze_level` at the end of training, where
    `current_duration` is 1. A wrapped model recompiles when the number changes.
    """
    check_range(0, 1, current_duration=current_duration)
    check_range(0, 1, freeze_start=freeze_start, freeze_level=freeze_level)
    updated = listed(optimizers)
    if is_trainer(model):
        updated += listed(compiled_update(model).optimizer)
    share = 0.0
    if current_duration > freeze_start:
        share = freeze_level * ((current_duration - freeze_start) / (1 - freeze_start))
    layers = list(filter(_is_layer, unwrapped(model).modules()))
    depth = int(share * max(len(layers) - 1, 0))
    frozen = {p.requires_grad_(False) for layer in layers[:depth] for p in layer.parameters()}
    for parameter in frozen:
        # No `zero_grad` will reach these again, and clipping would count them.
        parameter.grad = master_for(parameter).grad = None
    remove_parameters(updated, frozen)
    return depth, share


def _is_layer(module: nn.Module) -> bool:
    return not list(module.children()) and bool(list(module.parameters()))
