"""Runs one call's tasks with a thread for each device. No thread outlives the call."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from poptorch_like.compiler.executable import Task


class Span(NamedTuple):
    """When a task ran, in nanoseconds."""

    task: Task
    start: int
    end: int


class Crew:
    """After an error or an interrupt no task starts, but those of an update that has begun."""

    def __init__(self, tasks: Sequence[Task], runs: Sequence[Callable[[], None]]) -> None:
        self._tasks, self._runs = tasks, runs
        self._spans: dict[int, Span] = {}
        self._changed = threading.Condition()
        self._failure: BaseException | None = None
        self._commit = 0
        self._working: set[int] = set()

    def run(self) -> list[Span]:
        """The caller only waits, so an interrupt never lands in the middle of a task."""
        threads = {
            device: threading.Thread(target=self._work, args=[device], name=f"poptorch-{device}")
            for device in {task.device for task in self._tasks}
        }
        try:
            for thread in threads.values():
                thread.start()
            with self._changed:
                self._changed.wait_for(lambda: self._failure or self._is_done())
        except BaseException as error:
            self._stop(error)
        while any(thread.is_alive() for thread in threads.values()):
            with contextlib.suppress(KeyboardInterrupt):
                # An interrupted `join` can take a running thread for ended, so this comes first.
                with self._changed:
                    self._changed.wait_for(lambda: not self._working)
                for thread in filter(threading.Thread.is_alive, threads.values()):
                    thread.join()
        if self._failure:
            raise self._failure
        return list(self._spans.values())

    def _is_done(self) -> bool:
        return len(self._spans) == len(self._tasks)

    def _stop(self, error: BaseException) -> None:
        with self._changed:
            self._failure = self._failure or error
            self._changed.notify_all()

    def _work(self, device: int) -> None:
        with self._changed:
            self._working.add(device)
        try:
            for index, task in enumerate(self._tasks):
                if task.device == device and not self._perform(index, task):
                    break
        finally:
            with self._changed:
                self._working.remove(device)
                self._changed.notify_all()

    def _perform(self, index: int, task: Task) -> bool:
        """Wait for the task's turn and run it. False if the device is to stop."""
        with self._changed:
            while not self._is_called_off(task) and not all(i in self._spans for i in task.after):
                self._changed.wait()
            if self._is_called_off(task):
                return False
            self._commit = task.commit or self._commit
        start = time.perf_counter_ns()
        try:
            self._runs[index]()
        except BaseException as error:
            if task.commit:
                self._commit = 0  # The rest of it would wait for this task forever.
                error.add_note("This happened while the update was written: it may be partial.")
            self._stop(error)
            return False
        with self._changed:
            self._spans[index] = Span(task, start, time.perf_counter_ns())
            self._changed.notify_all()
        return True

    def _is_called_off(self, task: Task) -> bool:
        return self._failure is not None and not (task.commit and task.commit == self._commit)
