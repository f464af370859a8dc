"""Fuses nodes into kernels, and the statements of a kernel into loop nests.

A kernel runs as equal tasks. Task t runs the t-th partition of every loop nest, so what one nest
hands to the next stays in the cache. A statement can join a kernel if each task would read only
its own partition of what the kernel writes; with a single task, any can. The workers of such a
kernel divide each loop nest among themselves, and wait for each other before the next.
"""

import functools
import itertools
import math
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from poptorch_like.compiler.backends.cpu.statements import Statement
from poptorch_like.compiler.codegen.index import nested
from poptorch_like.ops.ir import Node, Value
from poptorch_like.ops.ir.size import divides, factors, gcd, hint, varies

# A rough cost model, in processor cycles. It only has to rank choices.
_NODE, _STEP, _FORK = 3_000, 10_000, 12_000
_JOB = 750
"""What a loop nest costs for each worker that takes a share of it."""
_MOST_DIVIDED_BYTES = 256 * 1024
"""A larger result is better made by many tasks, each of which keeps its partition in the cache."""
_CACHE_BYTES, _BYTES_PER_CYCLE = 48 * 1024, 8
_MAX_TASKS = 4096
_WINDOW = 8
"""How many of the latest groups a statement may join. Further back it would hold memory longer."""
_MAX_STATEMENTS = 48
_SWELLING = 4
"""A result this many times its largest operand is made no sooner than it must be."""


@dataclass(eq=False)
class FusionNode:
    """A node whose results are materialized. ONNX Runtime runs it if it has no statements."""

    node: Node
    statements: list[Statement]
    reads: list[Value]
    overwrites: Value | None = None


class Cost(NamedTuple):
    """The work of a kernel, and the numbers of tasks that it allows."""

    cycles: float = 0
    cycles_per_task: float = 0
    shared_cycles: float = 0
    divided_cycles: float = 0
    """How much of `cycles` the workers share if there is a single task."""
    widest: int = 0
    """The bytes of its largest result."""
    partitions: int = 0
    """The number of tasks must divide this, and nest with each of `levels`."""
    levels: frozenset[int] = frozenset()

    def plus(self, other: "Cost", partitions: int = 0) -> "Cost":
        return Cost(
            self.cycles + other.cycles,
            self.cycles_per_task + other.cycles_per_task,
            self.shared_cycles + other.shared_cycles,
            self.divided_cycles + other.divided_cycles,
            max(self.widest, other.widest),
            gcd(self.partitions, other.partitions, partitions),
            self.levels | other.levels,
        )

    @classmethod
    def of(cls, statements: Iterable[Statement]) -> "Cost":
        total = cls()
        for s in statements:
            levels = frozenset(s.size // split for split in s.splits)
            cycles = (s.cycles, s.cycles_per_task, s.shared_cycles, _divided_cycles(s))
            total = total.plus(cls(*cycles, hint(s.target.nbytes), s.partitions, levels))
        return total

    def repeated(self, times: int) -> "Cost":
        work = (self.cycles, self.cycles_per_task, self.shared_cycles, self.divided_cycles)
        return Cost(*(cycles * times for cycles in work), *self[len(work) :])  # type: ignore[arg-type]

    @functools.lru_cache(4096)  # noqa: B019  Equal layers ask the same.
    def best(self, threads: int) -> tuple[float, int]:
        """The least time, and the number of tasks that reaches it."""
        counts = _task_counts(self.partitions, self.levels)
        return min(((self._time(hint(n), threads), n) for n in counts), key=lambda pair: pair[0])

    @functools.lru_cache(4096)  # noqa: B019
    def parts(self, workers: int) -> int:
        """Into how many parts the workers of a single task best divide a loop nest."""

        def time(parts: int) -> float:
            if parts == 1:
                return self.cycles - self.shared_cycles * (1 - 1 / workers)
            work = self.cycles + self.cycles_per_task * (parts - 1)
            return _JOB * min(parts, workers) + work / parts * math.ceil(parts / workers)

        return min(_task_counts(self.partitions, self.levels), key=lambda n: time(hint(n)))

    def _helped_cycles(self, tasks: int) -> float:
        return self.divided_cycles if tasks == 1 else self.shared_cycles

    def workers(self, tasks: int, threads: int) -> int:
        if self._helped_cycles(tasks) > 3 * _FORK:
            return threads
        return (threads if varies(tasks) else min(tasks, threads)) if self.cycles > 3 * _FORK else 1

    def _time(self, tasks: int, threads: int) -> float:
        spilled = max(self.widest - _CACHE_BYTES * tasks, 0)
        work = self.cycles + self.cycles_per_task * tasks + spilled / _BYTES_PER_CYCLE
        workers = self.workers(tasks, threads)
        if workers == 1:
            return _NODE + work
        if workers > tasks:
            helped = work * self._helped_cycles(tasks) / self.cycles
            return _NODE + _FORK + (work - helped) / tasks + helped / workers
        # A tenth of a task stands for the wait at the end, since threads are never quite equal.
        return _NODE + _FORK + work / tasks * (math.ceil(tasks / threads) + 0.1)


def _divided_cycles(s: Statement) -> float:
    if hint(s.partitions) == 1 or hint(s.target.nbytes) > _MOST_DIVIDED_BYTES:
        return s.shared_cycles
    # Two workers save half of the result, so the cost of their two jobs is subtracted twice.
    return max(s.cycles - s.cycles_per_task - 4 * _JOB, s.shared_cycles)


@functools.lru_cache(4096)
def _task_counts(partitions: int, levels: frozenset[int]) -> list[int]:
    content, symbolic = factors(partitions)
    subsets = (
        x for size in range(len(symbolic) + 1) for x in itertools.combinations(symbolic, size)
    )
    multiples = dict.fromkeys(map(math.prod, subsets))
    divisors = [n for n in range(1, min(content, _MAX_TASKS) + 1) if content % n == 0]
    counts = (n * multiple for multiple in multiples for n in divisors)
    return [n for n in counts if all(divides(n, level) or divides(level, n) for level in levels)]


@dataclass(eq=False)
class FusionGroup:
    """One node of the optimized graph: a kernel, or a single node without statements."""

    members: list[FusionNode] = field(default_factory=list)
    needs: set["FusionGroup"] = field(default_factory=set)
    cost: Cost = field(default_factory=Cost)
    read_partitions: dict[Value, int] = field(default_factory=dict)
    touched: set[Value] = field(default_factory=set)
    """The values that it reads or writes."""

    @property
    def is_kernel(self) -> bool:
        return bool(self.members[0].statements)

    def add(self, member: FusionNode, needs: set["FusionGroup"], cost: Cost) -> None:
        self.members.append(member)
        self.needs |= needs - {self}
        self.cost = cost
        self.touched.update(member.reads, member.node.outputs)
        for access in (access for s in member.statements for access in s.loads):
            known = self.read_partitions.get(access.buffer, 0)
            self.read_partitions[access.buffer] = gcd(known, access.partitions)


def fuse_nodes(members: Sequence[FusionNode], threads: int) -> list[FusionGroup]:
    """The groups in running order."""
    groups: list[FusionGroup] = []
    makers: dict[Value, FusionGroup] = {}
    readers: dict[Value, set[FusionGroup]] = {}
    for member in members:
        needs = {makers[value] for value in member.reads if value in makers}
        if member.overwrites is not None:
            needs |= readers.get(member.overwrites, set())
        own = Cost.of(member.statements)
        group, cost = _best_host(member, own, needs, groups[-_WINDOW:], makers, threads)
        if group.members:
            at = groups.index(group, max(len(groups) - _WINDOW, 0))
            later = _dependents(groups[at:])
            groups[at:] = [s for s in groups[at:] if s not in later] + later
        else:
            groups.append(group)
        group.add(member, needs, cost)
        makers.update(dict.fromkeys(member.node.outputs, group))
        for value in member.reads:
            readers.setdefault(value, set()).add(group)
    return groups


def fuse_loop(
    members: Sequence[FusionNode], carried: Container[Value], steps: int, threads: int
) -> FusionGroup | None:
    """One group whose tasks each run all steps of a loop, unless a node for each step is quicker.

    The next step reads what this one writes, so a task may read only its part of what is `carried`.
    """
    if not all(member.statements for member in members):
        return None
    whole, made = FusionGroup(), {member.node.output for member in members}
    for member in members:
        loads = (access for statement in member.statements for access in statement.loads)
        own = (a.partitions for a in loads if a.buffer in made or a.buffer in carried)
        whole.add(member, set(), whole.cost.plus(Cost.of(member.statements), gcd(*own)))
    whole.cost = whole.cost.repeated(steps)
    apart = _STEP + sum(group.cost.best(threads)[0] for group in fuse_nodes(members, threads))
    return whole if whole.cost.best(threads)[0] <= steps * apart else None


def _dependents(groups: Sequence[FusionGroup]) -> list[FusionGroup]:
    """The first group, and those of the others that wait for it."""
    found = [groups[0]]
    for group in groups[1:]:
        if not group.needs.isdisjoint(found):
            found.append(group)
    return found


def _best_host(
    member: FusionNode,
    own: Cost,
    needs: set[FusionGroup],
    recent: Sequence[FusionGroup],
    makers: Mapping[Value, FusionGroup],
    threads: int,
) -> tuple[FusionGroup, Cost]:
    best, most = (FusionGroup(), own), 0.0
    if not member.statements:
        return best
    alone = own.best(threads)[0]
    loads = [access for statement in member.statements for access in statement.loads]
    buffers = {(access.buffer, hint(access.buffer.nbytes)) for access in loads}
    swells = own.widest > _SWELLING * max([_CACHE_BYTES, *(n for _, n in buffers)])
    for at, group in enumerate(recent):
        if not group.is_kernel:
            continue
        saved = sum([n for x, n in buffers if x in group.touched]) / _BYTES_PER_CYCLE
        if own.cycles > _FORK and saved < own.cycles / 100 and group not in needs:
            continue  # Unrelated work would only keep each other's tensors alive.
        waiting = _dependents(recent[at:])[1:]
        if not needs.isdisjoint(waiting):
            continue
        if waiting and member.node.origin.backward and not group.members[0].node.origin.backward:
            continue  # What backward computes again must not be computed, and kept, in forward.
        if waiting and swells:
            continue  # It would be kept whole while the waiting groups run.
        partitions = [access.partitions for access in loads if makers.get(access.buffer) is group]
        if member.overwrites is not None:
            partitions.append(group.read_partitions.get(member.overwrites, 0))
        joint = group.cost.plus(own, gcd(*partitions))
        gain = group.cost.best(threads)[0] + alone + saved - joint.best(threads)[0]
        if gain >= most:
            best, most = (group, joint), gain
    return best


def loop_nests_of(group: FusionGroup) -> list[list[Statement]]:
    """The statements of a group by loop nest. Within a nest, values pass in registers."""
    nests: list[list[Statement]] = []
    overwritten = {member.node.output: member.overwrites for member in group.members}
    for member in group.members:
        for statement in member.statements:
            host = _nest_for(statement, overwritten[statement.target], nests[-4:])
            if host is None:
                nests.append([statement])
            else:
                host.append(statement)
    return nests


def _nest_for(
    new: Statement, overwrites: Value | None, nests: Sequence[list[Statement]]
) -> list[Statement] | None:
    reads = {access.buffer for access in new.loads}
    for nest in reversed(nests):
        loads = [access for statement in nest for access in statement.loads]
        targets = {statement.target for statement in nest}
        is_needed = new.target in targets or not targets.isdisjoint(reads)
        is_needed |= any(access.buffer is overwrites for access in loads)
        is_related = is_needed or any(
            a.buffer in reads and a.buffer.numel_hint * 4 >= hint(new.size) for a in loads
        )
        if is_related and _can_share(nest, new, overwrites):
            return nest
        if is_needed:
            break
    return None


def _can_share(nest: list[Statement], new: Statement, overwrites: Value | None) -> bool:
    both = [*nest, new]
    if len(both) > _MAX_STATEMENTS or any(
        s.calls_routine or s.scatter or s.size != new.size for s in both
    ):
        return False
    splits = {split for s in both for split in s.splits}
    innermost = [min(map(hint, s.splits - {1}), default=1) for s in both]
    if not nested(splits) or min(innermost) < min(max(innermost), 8):
        return False
    for statement in nest:
        # An unfinished value, such as a sum, cannot be passed on.
        whole = statement.is_plain and sum(s.target is statement.target for s in both) == 1
        if any(a.buffer is statement.target and not (whole and a.in_step) for a in new.loads):
            return False
        if any(a.buffer is overwrites and not a.in_step for a in statement.loads):
            return False
    return True
