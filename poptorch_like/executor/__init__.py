"""The two wrappers, and the executor that joins the compiler to the runtime."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from poptorch_like.executor.executor import PoplarExecutor
from poptorch_like.options import Options

__all__ = ["PoplarExecutor", "inferenceModel", "trainingModel"]


def trainingModel(
    model: nn.Module | PoplarExecutor,
    options: Options | None = None,
    optimizer: torch.optim.Optimizer | None = None,
) -> PoplarExecutor:
    """Wrap `model` so that a call runs forward, backward and the update.

    The loss is computed inside `forward`. The default optimizer is SGD with `lr=0.01`.
    """
    return PoplarExecutor(_unwrapped(model), options, training=True, optimizer=optimizer)


def inferenceModel(
    model: nn.Module | Callable[..., Any], options: Options | None = None
) -> PoplarExecutor:
    """Wrap a module or any function of tensors for inference, in the mode that it has now."""
    return PoplarExecutor(_unwrapped(model), options, training=False)


def _unwrapped(model: Any) -> Any:
    return model._model.root if isinstance(model, PoplarExecutor) else model
