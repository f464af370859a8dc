"""PopTorch's `enums` module."""

from poptorch_like.options.enums import *  # noqa: F403
