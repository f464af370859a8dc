"""Runs jobs on other threads.

`ThreadPoolExecutor` refuses all work once the main thread has ended, even for a thread that is
still training.
"""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")
_NAME = "poptorch-background"


def start(jobs: Iterable[Callable[[], T]], threads: int, name: str = _NAME) -> list[Future[T]]:
    """Up to so many threads take the jobs in order, and end with the last.

    A fork waits for them, unless they are given a name of their own.
    """
    waiting = deque((job, Future[T]()) for job in jobs)
    futures = [future for _, future in waiting]
    for _ in range(min(threads, len(futures))):
        threading.Thread(target=_work, args=[waiting], name=name, daemon=False).start()
    return futures


def _work(waiting: deque[tuple[Callable[[], T], Future[T]]]) -> None:
    with contextlib.suppress(IndexError):
        while True:
            job, future = waiting.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except BaseException as error:
                    future.set_exception(error)


def _finish() -> None:
    for thread in threading.enumerate():
        if thread.name == _NAME and thread.is_alive():
            thread.join()


if hasattr(os, "register_at_fork"):
    # A child would hold the pipes to a compiler open, which would then wait for the child to end.
    os.register_at_fork(before=_finish)
