"""Runs one call's tasks with a thread for each device. No thread outlives the call."""

import itertools
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from poptorch_like.compiler.executable import ALL_REDUCE, OPTIMIZER_STEP, Task


class Span(NamedTuple):
    """When a task ran, in nanoseconds."""

    task: Task
    start: int
    end: int


def queues_of(tasks: Sequence[Task]) -> list[list[int]]:
    """The tasks of each thread. If each waits for the one before, more threads would only cost."""
    pairs = enumerate(itertools.pairwise(tasks))
    if all(i in task.after or task.device == before.device for i, (before, task) in pairs):
        return [list(range(len(tasks)))]
    devices = sorted({task.device for task in tasks})
    return [[i for i, task in enumerate(tasks) if task.device == device] for device in devices]


def run_between_steps(tasks: Sequence[Task], runs: Sequence[Callable[[], None]]) -> list[Span]:
    """Run tasks that end with the optimizer's own step, which the caller's thread runs alone."""
    spans, start = [], 0
    for end in (i for i, task in enumerate(tasks) if task.program == OPTIMIZER_STEP):
        part = [
            task._replace(after=tuple(i - start for i in task.after if i >= start))
            for task in tasks[start:end]
        ]
        spans += Workers(part, runs[start:end]).run(queues_of(part))
        runs[end]()
        start = end + 1
    return spans


class Workers:
    """After an error or an interrupt, only the tasks of an update that has begun still start."""

    def __init__(self, tasks: Sequence[Task], runs: Sequence[Callable[[], None]]) -> None:
        self._tasks, self._runs = tasks, runs
        self._spans: dict[int, Span] = {}
        lock = threading.RLock()
        # Two conditions, so that a task's end does not wake the caller.
        self._changed, self._left = threading.Condition(lock), threading.Condition(lock)
        self._failure: BaseException | None = None
        self._commit = 0
        """The number of the update that has begun, whose tasks all have to run."""
        self._working = 0

    def run(self, queues: Sequence[Sequence[int]]) -> list[Span]:
        """The caller only waits, so an interrupt never lands in the middle of a task."""
        threads = [threading.Thread(target=self._work, args=[q], name="poptorch") for q in queues]
        try:
            for thread in threads:
                thread.start()
            with self._left:
                # A signal does not end a wait on Windows, or if a library has set `SA_RESTART`.
                while not self._left.wait_for(lambda: self._failure or self._is_done(), 0.02):
                    pass
        except BaseException as error:
            self._stop(error)
        while alive := [thread for thread in threads if thread.is_alive()]:
            try:
                # An interrupted `join` can take a running thread for ended, so this comes first.
                with self._left:
                    self._left.wait_for(lambda: not self._working)
                for thread in alive:
                    thread.join()
            except KeyboardInterrupt as error:
                self._stop(error)
        if self._failure:
            raise self._failure
        return list(self._spans.values())

    def _is_done(self) -> bool:
        return len(self._spans) == len(self._tasks)

    def _stop(self, error: BaseException) -> None:
        with self._changed:
            self._failure = self._failure or error
            self._changed.notify_all()

    def _work(self, queue: Sequence[int]) -> None:
        with self._left:
            self._working += 1
        try:
            for index in queue:
                if not self._perform(index, self._tasks[index]):
                    break
        finally:
            with self._left:
                self._working -= 1
                self._left.notify()

    def _perform(self, index: int, task: Task) -> bool:
        """Wait for the task's turn and run it. False if the thread is to stop."""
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
            if task.commit and task.program != ALL_REDUCE:
                error.add_note("This happened while the update was written: it may be partial.")
            with self._changed:  # In one go, or another thread could take the commit up again.
                if task.commit:
                    self._commit = 0  # The rest of it would wait for this task forever.
                self._stop(error)
            return False
        with self._changed:
            self._spans[index] = Span(task, start, time.perf_counter_ns())
            self._changed.notify_all()
        return True

    def _is_called_off(self, task: Task) -> bool:
        return self._failure is not None and not (task.commit and task.commit == self._commit)
