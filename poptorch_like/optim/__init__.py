"""PopTorch's optimizers. Each works under `trainingModel` and in an eager loop."""

from poptorch_like.ops.updates import Moment
from poptorch_like.optim.base import Optimizer, VariableAttributes
from poptorch_like.optim.optimizers import LAMB, SGD, Adam, AdamW, RMSprop
from poptorch_like.optim.recipes import Recipe

__all__ = [
    "LAMB",
    "SGD",
    "Adam",
    "AdamW",
    "Moment",
    "Optimizer",
    "RMSprop",
    "Recipe",
    "VariableAttributes",
]
