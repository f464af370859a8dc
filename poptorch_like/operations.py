"""The `poptorch.*` operations and helpers that the package exports on first use."""

from poptorch_like.data import AsynchronousDataAccessor
from poptorch_like.options.hints import TensorLocationSettings

__all__ = ["AsynchronousDataAccessor", "TensorLocationSettings"]
