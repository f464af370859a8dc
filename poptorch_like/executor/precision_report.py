"""The lines of `summary()` on precision."""

from poptorch_like.executor.variant import Variant


def lines(variant: Variant) -> list[str]:
    return []
