"""Keeps a lack of memory from stopping an update halfway."""

from collections.abc import Container, Iterable

from torch import Tensor

from poptorch_like.compiler.executable import Task
from poptorch_like.runtime.engine import Run


def update_runs(bound: Iterable[tuple[Task, Run]], programs: Container[str]) -> list[Run]:
    """One run of each part of the update, in order: `update`, or `stage0/update-check`, say."""
    parts = {
        task[:2]: run
        for task, run in bound
        if task.program in programs and task.program.rpartition("/")[2].startswith("update")
    }
    return list(parts.values())


def rehearse(runs: list[Run], fault: Tensor) -> None:
    """Run them with the fault flag set, under which they write the old values. Empties `runs`.

    A session allocates as it goes, between its writes, and keeps that memory for its later runs.
    """
    fault.fill_(1)
    try:
        for run in runs:
            run()
    finally:
        fault.zero_()
    runs.clear()  # Last, so that an interrupt cannot leave the flag set for a real run.
