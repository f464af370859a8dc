"""The lines of `summary()` on stages."""

from poptorch_like.executor.variant import Variant


def lines(variant: Variant) -> list[str]:
    return []
