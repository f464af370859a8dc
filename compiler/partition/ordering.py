"""Lets tasks that were written down one after another run at once, with the same results."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from poptorch_like.compiler.executable import SlotRef, Task


class Job(NamedTuple):
    """A task, with all that decides when it may run."""

    task: Task
    reads: Sequence[SlotRef]
    writes: Sequence[SlotRef]
    priority: tuple[int, ...]
    """Of the tasks that may come next, the lowest does."""


def concurrent_schedule(jobs: Sequence[Job]) -> list[Task]:
    """Each task waits for the earlier ones that write what it touches, or read what it writes.

    A task that commits also waits for all before it, so an update follows only a whole step.
    """
    needs = _hazards(jobs)
    tasks: list[Task] = []
    number: dict[int, int] = {}
    latest: dict[int, int] = {}
    before_commit: dict[int, dict[int, int]] = {}
    for i in _by_priority(jobs, needs):
        task, number[i] = jobs[i].task, len(tasks)
        waits = {tasks[k].device: k for k in sorted(number[need] for need in needs[i])}
        if task.commit:
            for device, k in before_commit.setdefault(task.commit, dict(latest)).items():
                waits[device] = max(k, waits.get(device, k))
        waits.pop(task.device, None)
        latest[task.device] = len(tasks)
        tasks.append(task._replace(after=tuple(sorted(waits.values()))))
    return tasks


def _hazards(jobs: Sequence[Job]) -> list[set[int]]:
    written = {slot_ref for job in jobs for slot_ref in job.writes}
    writer: dict[SlotRef, int] = {}
    readers: dict[SlotRef, list[int]] = defaultdict(list)
    needs = []
    for i, job in enumerate(jobs):
        earlier = {writer[slot_ref] for slot_ref in (*job.reads, *job.writes) if slot_ref in writer}
        for slot_ref in written.intersection(job.reads):
            readers[slot_ref].append(i)
        for slot_ref in job.writes:
            earlier.update(readers.pop(slot_ref, ()))
            writer[slot_ref] = i
        needs.append(earlier - {i})
    return needs


def _by_priority(jobs: Sequence[Job], needs: Sequence[set[int]]) -> list[int]:
    followers = defaultdict(list)
    for i, earlier in enumerate(needs):
        for need in earlier:
            followers[need].append(i)
    missing = [len(earlier) for earlier in needs]
    ready = sorted((job.priority, i) for i, job in enumerate(jobs) if not missing[i])
    order = []
    while ready:
        order.append(heapq.heappop(ready)[1])
        for follower in followers[order[-1]]:
            missing[follower] -= 1
            if not missing[follower]:
                heapq.heappush(ready, (jobs[follower].priority, follower))
    return order
