"""PopTorch's native module, from which programs import its errors."""

from poptorch_like.options.errors import Error, RecoverableError, UnrecoverableError

__all__ = ["Error", "RecoverableError", "UnrecoverableError"]
