"""Puts the groups of a CUDA program in order, and packs independent nests into one launch.

A launch takes every nest that is waiting when something needs one of them. It also takes later
nests that are ready, such as the casts of all weights. Nests that only write the program's outputs,
such as the optimizer's for each parameter, wait until the end and run together.
"""

import heapq
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence

from poptorch_like.compiler.backends.cuda.fusion import Group
from poptorch_like.ops.ir import Value
from poptorch_like.ops.ir.size import hint

_SPARE_BYTES = 128 << 20
"""The most memory that running nests early may hold, and the same for running them late."""
_SMALL_BYTES = 64 << 10


def schedule(groups: Sequence[Group], ports: Container[Value]) -> list[list[Group]]:
    """Batches in running order: a single group that is not generated, or any number that are.

    The memory of `ports` is the caller's, so it is held whenever a group runs.
    """
    scheduler = _Scheduler(groups, ports)
    for group in _in_order(groups, scheduler.dependents):
        scheduler.add(group)
    scheduler.launch(with_postponed=True)
    return scheduler.batches


def _in_order(groups: Sequence[Group], dependents: dict[Group, list[Group]]) -> list[Group]:
    """Each group after those that it needs, and otherwise as they are numbered."""
    missing = {group: len(group.needs) for group in groups}
    ready, ordered = [group.number for group in groups if not group.needs], []
    while ready:
        ordered.append(group := groups[heapq.heappop(ready)])
        for dependent in dependents[group]:
            missing[dependent] -= 1
            if not missing[dependent]:
                heapq.heappush(ready, dependent.number)
    assert len(ordered) == len(groups), "Fusion made a cycle."
    return ordered


class _Scheduler:
    def __init__(self, groups: Sequence[Group], ports: Container[Value]) -> None:
        self.batches: list[list[Group]] = []
        self.dependents: dict[Group, list[Group]] = defaultdict(list)
        for group in groups:
            for needed in group.needs:
                self.dependents[needed].append(group)
        self._ports = ports
        self._done: set[Group] = set()
        self._ready = dict.fromkeys(group for group in groups if not group.needs)
        self._waiting: list[Group] = []
        self._postponed: list[Group] = []
        self._early_bytes = self._late_bytes = 0

    def add(self, group: Group) -> None:
        if group in self._done:
            self._early_bytes -= self._bytes(group.results)
            return
        self._ready.pop(group, None)
        if group.members and not group.is_needed:
            self._postponed.append(group)
            self._late_bytes += self._bytes(group.reads.keys() - group.results)
            if self._late_bytes > _SPARE_BYTES:
                self.launch(with_postponed=True)
            return
        if not group.needs <= self._done:
            self.launch(with_postponed=False)
            self._ready.pop(group, None)
        if group.members:
            self._waiting.append(group)
        else:
            self._run([group])

    def launch(self, *, with_postponed: bool) -> None:
        """Run the waiting groups. The postponed ones may have to follow in a second launch."""
        postponed = self._postponed if with_postponed else []
        first = [group for group in postponed if group.needs <= self._done]
        # What is left over would need a launch anyway, and like nests share their code in one.
        first = first if len(first) == len(postponed) else []
        if self._waiting:
            self._run(self._waiting + self._early() + first)
        if len(first) < len(postponed) or (first and not self._waiting):
            self._run(postponed)
        self._waiting = []
        if with_postponed:
            self._postponed, self._late_bytes = [], 0

    def _early(self) -> list[Group]:
        """The later groups that can run now without holding much memory."""
        taken = []
        for group in self._ready:
            made, origin = self._bytes(group.results), group.node.origin
            # What backward computes again from forward's values is put off on purpose.
            follows_backward = any(needed.node.origin.backward for needed in group.needs)
            is_put_off = origin.recomputed or (origin.backward and not follows_backward)
            fits = not is_put_off and self._early_bytes + made <= _SPARE_BYTES
            is_later = group not in self._waiting and group.is_needed
            if group.members and is_later and (made <= _SMALL_BYTES or fits):
                taken.append(group)
                self._early_bytes += made
        return taken

    def _run(self, batch: list[Group]) -> None:
        self.batches.append(batch)
        self._done.update(batch)
        for group in batch:
            self._ready.pop(group, None)
            later = (d for d in self.dependents[group] if d.needs <= self._done)
            self._ready |= dict.fromkeys(later)

    def _bytes(self, values: Iterable[Value]) -> int:
        return sum(hint(value.nbytes) for value in values if value not in self._ports)
