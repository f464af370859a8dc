"""Keeps Python's garbage collector cheap while the compiler makes and drops many objects."""

import contextlib
import gc
from collections.abc import Iterator

_survivors = 0
"""The objects that compilations have left behind since the last full collection."""


@contextlib.contextmanager
def quick_collections() -> Iterator[None]:
    """Inside, collections skip all older objects, such as torch's. On leaving, one more is made."""
    global _survivors
    if not gc.isenabled() or gc.get_freeze_count():
        yield
        return
    gc.collect(1)
    try:
        gc.freeze()
        yield
        gc.collect()
        _survivors += len(gc.get_objects())
    finally:
        older = gc.get_freeze_count()
        gc.unfreeze()
    # Freezing restarts the collector's counts, so its own rule for a full collection is kept here.
    if _survivors > older // 4:
        _survivors = 0
        gc.collect()
