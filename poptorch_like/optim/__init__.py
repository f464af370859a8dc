"""PopTorch's optimizers. Each works under `trainingModel` and in an eager loop."""

from poptorch_like.ops.optim.updates import Moment
from poptorch_like.optim import torch_recipes  # noqa: F401 (It registers its rules.)
from poptorch_like.optim.base import Optimizer, VariableAttributes
from poptorch_like.optim.optimizers import LAMB, SGD, Adam, AdamW, RMSprop
from poptorch_like.optim.recipes import Recipe
from poptorch_like.optim.scaler import LossScaler

__all__ = [
    "LAMB",
    "SGD",
    "Adam",
    "AdamW",
    "LossScaler",
    "Moment",
    "Optimizer",
    "RMSprop",
    "Recipe",
    "VariableAttributes",
]
