"""Keeps executors usable in a forked process, such as a loader's worker."""

import os
import threading
import weakref
from typing import Any

from poptorch_like.compiler.capture.trace import TRACING

EXECUTORS: weakref.WeakSet[Any] = weakref.WeakSet()


def _in_child() -> None:
    TRACING.release()
    for executor in EXECUTORS:
        if executor._lock.acquire(blocking=False):
            executor._lock.release()
            continue
        # Another thread was in a call, so its sessions are caught in the middle of a run.
        executor._lock, executor._shortcut = threading.RLock(), None
        for variant in executor._variants.values():
            variant.runner = variant.bound_to = None


if hasattr(os, "register_at_fork"):
    # During a trace the model holds stand-ins for its weights, so a fork waits for its end.
    os.register_at_fork(
        before=TRACING.acquire, after_in_parent=TRACING.release, after_in_child=_in_child
    )
