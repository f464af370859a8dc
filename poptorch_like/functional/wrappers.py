"""What the methods need to know of an executor."""

from typing import Any

from torch import nn

from poptorch_like.executor.executor import PoplarExecutor
from poptorch_like.executor.optimizer import LinkedOptimizer

Model = nn.Module | PoplarExecutor


def unwrapped(model: Model) -> nn.Module:
    return model._model.root if isinstance(model, PoplarExecutor) else model


def is_trainer(model: Any) -> bool:
    return isinstance(model, PoplarExecutor) and model._state.optimizer is not None


def compiled_update(trainer: Any) -> LinkedOptimizer:
    """The trainer's linked optimizer, which clips, updates and averages the weights."""
    if not is_trainer(trainer):
        found = "an inferenceModel" if isinstance(trainer, PoplarExecutor) else type(trainer)
        raise TypeError(f"This needs the executor that trainingModel returned, got {found}.")
    return trainer._state.optimizer
