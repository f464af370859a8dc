"""PopTorch changes the class of a model that it trains, and these undo and redo that.

Here a model keeps its class, so they have nothing to do.
"""

from torch import nn


def isWrapped(obj: object) -> bool:
    return False


def unwrapModelIfNecessary(model: nn.Module) -> None:
    """Afterwards the model can be pickled, as it always can."""


def rewrapModelIfNecessary(model: nn.Module) -> None:
    """Afterwards a read of a weight gives its trained value, as it always does."""
