"""The channels-last memory format. The compiler chooses its own layouts, whatever the model's."""

import torch
from torch import nn

from poptorch_like.functional.checks import NoEffectWarning
from poptorch_like.functional.surgery import check_operable
from poptorch_like.options.log import warn


def apply_channels_last(model: nn.Module) -> None:
    """Give the 4-D weights channels-last strides. Their values stay."""
    check_operable(model)
    # `Module.to` would stop halfway at a 5-D weight.
    weights = [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.dim() == 4]
    before = [tensor.stride() for tensor in weights]
    for tensor in weights:
        tensor.data = tensor.data.to(memory_format=torch.channels_last)
    if before == [tensor.stride() for tensor in weights]:
        warn("Nothing was changed: the model has no 4-D weight left to convert.", NoEffectWarning)
