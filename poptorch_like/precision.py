"""The package's names for mixed precision. Importing this adds `nn.Module.autocast`."""

from poptorch_like.autocasting import autocast
from poptorch_like.optim.trainer import (
    MixedPrecisionStats,
    MixedPrecisionTrainer,
    TensorCoreConfig,
    TensorCoreInfo,
    TensorCoreOperationType,
    TensorCorePrecision,
)

__all__ = [
    "MixedPrecisionStats",
    "MixedPrecisionTrainer",
    "TensorCoreConfig",
    "TensorCoreInfo",
    "TensorCoreOperationType",
    "TensorCorePrecision",
    "autocast",
]
