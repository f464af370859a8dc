"""Keeps Python's garbage collector from walking all of torch's objects during a compilation."""

import contextlib
import gc
from collections.abc import Iterator

_MOST_SURVIVORS = 100_000
_BETWEEN_COLLECTIONS = 1_000_000
"""In new objects. A compilation keeps most or frees them itself, so collecting finds little."""
_survivors = 0
"""The objects that compilations have left behind since the last full collection."""
_is_inside = False
"""Spares a nested use the call of `gc.get_freeze_count`, which walks all the frozen objects."""


@contextlib.contextmanager
def quick_collections() -> Iterator[None]:
    """Inside, collections are rare and skip all older objects. On leaving, one more is made."""
    global _survivors, _is_inside
    if _is_inside or not gc.isenabled() or gc.get_freeze_count():
        yield
        return
    # Freezing restarts the collector's counts, so it would never make a full collection itself.
    is_due = _survivors > _MOST_SURVIVORS
    _survivors = 0 if is_due else _survivors
    gc.collect(2 if is_due else 1)
    thresholds = gc.get_threshold()
    try:
        _is_inside = True
        gc.set_threshold(_BETWEEN_COLLECTIONS)
        gc.freeze()
        yield
        gc.collect()
        _survivors += len(gc.get_objects())
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()
        _is_inside = False
