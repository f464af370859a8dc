"""Keeps Python's garbage collector cheap while the compiler makes and drops many objects."""

import contextlib
import gc
from collections.abc import Iterator

_MOST_SURVIVORS = 200_000
_survivors = 0
"""The objects that compilations have left behind since the last full collection."""
_is_inside = False
"""Asked first, since counting the frozen objects walks them all."""


@contextlib.contextmanager
def quick_collections() -> Iterator[None]:
    """Inside, collections skip all older objects, such as torch's. On leaving, one more is made."""
    global _survivors, _is_inside
    if _is_inside or not gc.isenabled() or gc.get_freeze_count():
        yield
        return
    gc.collect(1)
    try:
        _is_inside = True
        gc.freeze()
        yield
        gc.collect()
        _survivors += len(gc.get_objects())
    finally:
        gc.unfreeze()
        _is_inside = False
    # Freezing restarts the collector's counts, so it would never make a full collection itself.
    if _survivors > _MOST_SURVIVORS:
        _survivors = 0
        gc.collect()
