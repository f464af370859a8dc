"""Groups statements into kernels, and those of a kernel into stages.

A kernel runs as equal tasks. Task t runs every stage on the t-th share of its nest, so what one
stage hands to the next stays in the cache. A statement can join a kernel if each task would read
only its own share of what the kernel writes; with a single task, any can.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from poptorch_like.compiler.codegen.index import nested
from poptorch_like.compiler.codegen.statements import MatMul, Statement
from poptorch_like.ops.ir import Node, Value

# A rough cost model, in processor cycles. It only has to rank choices.
_NODE, _FORK = 3_000, 12_000
_CACHE_BYTES, _BYTES_PER_CYCLE = 48 * 1024, 8
_MAX_TASKS = 4096
_WINDOW = 8
"""How many of the latest steps a statement may join. Further back it would hold memory longer."""
_MAX_STAGE = 48
_SWELLING = 4
"""A result this many times its largest operand is made no sooner than it must be."""


@dataclass(eq=False)
class Unit:
    """A node whose results are stored. ONNX Runtime runs it if it has no statements."""

    node: Node
    statements: list[Statement]
    reads: list[Value]
    overwrites: Value | None = None


class Load(NamedTuple):
    """The work of a kernel, and the numbers of tasks that it allows."""

    cycles: float = 0
    cycles_per_task: float = 0
    shared_cycles: float = 0
    widest: int = 0
    """The bytes of its largest result."""
    shares: int = 0
    """The number of tasks must divide this, and nest with each of `levels`."""
    levels: frozenset[int] = frozenset()

    def plus(self, other: "Load", shares: int = 0) -> "Load":
        return Load(
            self.cycles + other.cycles,
            self.cycles_per_task + other.cycles_per_task,
            self.shared_cycles + other.shared_cycles,
            max(self.widest, other.widest),
            math.gcd(self.shares, other.shares, shares),
            self.levels | other.levels,
        )

    @classmethod
    def of(cls, statements: Iterable[Statement]) -> "Load":
        total = cls()
        for s in statements:
            levels = frozenset(s.size // cut for cut in s.cuts)
            cycles = (s.cycles, s.cycles_per_task, s.shared_cycles)
            total = total.plus(cls(*cycles, s.target.nbytes, s.shares, levels))
        return total

    def best(self, threads: int) -> tuple[float, int]:
        """The least time, and the number of tasks that reaches it."""
        return min((self._time(n, threads), n) for n in _task_counts(self.shares, self.levels))

    def workers(self, tasks: int, threads: int) -> int:
        if self.shared_cycles > 3 * _FORK:
            return threads
        return min(tasks, threads) if self.cycles > 3 * _FORK else 1

    def _time(self, tasks: int, threads: int) -> float:
        spilled = max(self.widest - _CACHE_BYTES * tasks, 0)
        work = self.cycles + self.cycles_per_task * tasks + spilled / _BYTES_PER_CYCLE
        workers = self.workers(tasks, threads)
        if workers == 1:
            return _NODE + work
        if workers > tasks:
            helped = work * self.shared_cycles / self.cycles
            return _NODE + _FORK + (work - helped) / tasks + helped / workers
        # A tenth of a task stands for the wait at the end, since threads are never quite equal.
        return _NODE + _FORK + work / tasks * (math.ceil(tasks / threads) + 0.1)


@functools.lru_cache(4096)
def _task_counts(shares: int, levels: frozenset[int]) -> list[int]:
    divisors = (n for n in range(1, min(shares, _MAX_TASKS) + 1) if shares % n == 0)
    return [n for n in divisors if all(level % n == 0 or n % level == 0 for level in levels)]


@dataclass(eq=False)
class Step:
    """One node of the tuned graph: a kernel, or a single unit without statements."""

    units: list[Unit] = field(default_factory=list)
    needs: set["Step"] = field(default_factory=set)
    load: Load = field(default_factory=Load)
    read_shares: dict[Value, int] = field(default_factory=dict)

    @property
    def is_kernel(self) -> bool:
        return bool(self.units[0].statements)

    def add(self, unit: Unit, needs: set["Step"], load: Load) -> None:
        self.units.append(unit)
        self.needs |= needs - {self}
        self.load = load
        for access in (access for s in unit.statements for access in s.loads):
            known = self.read_shares.get(access.buffer, 0)
            self.read_shares[access.buffer] = math.gcd(known, access.shares)


def group(units: Sequence[Unit], threads: int) -> list[Step]:
    """The steps in running order."""
    steps: list[Step] = []
    makers: dict[Value, Step] = {}
    readers: dict[Value, set[Step]] = {}
    for unit in units:
        needs = {makers[value] for value in unit.reads if value in makers}
        if unit.overwrites is not None:
            needs |= readers.get(unit.overwrites, set())
        own = Load.of(unit.statements)
        step, load = _best_host(unit, own, needs, steps[-_WINDOW:], makers, threads)
        if step.units:
            at = steps.index(step, max(len(steps) - _WINDOW, 0))
            later = _dependents(steps[at:])
            steps[at:] = [s for s in steps[at:] if s not in later] + later
        else:
            steps.append(step)
        step.add(unit, needs, load)
        makers.update(dict.fromkeys(unit.node.outputs, step))
        for value in unit.reads:
            readers.setdefault(value, set()).add(step)
    return steps


def _dependents(steps: Sequence[Step]) -> list[Step]:
    """The first step, and those of the others that wait for it."""
    found = [steps[0]]
    for step in steps[1:]:
        if not step.needs.isdisjoint(found):
            found.append(step)
    return found


def _best_host(
    unit: Unit,
    own: Load,
    needs: set[Step],
    recent: Sequence[Step],
    makers: Mapping[Value, Step],
    threads: int,
) -> tuple[Step, Load]:
    best, most = (Step(), own), 0.0
    if not unit.statements:
        return best
    alone = own.best(threads)[0]
    loads = [access for statement in unit.statements for access in statement.loads]
    swells = own.widest > _SWELLING * max([_CACHE_BYTES, *(a.buffer.nbytes for a in loads)])
    for at, step in enumerate(recent):
        waiting = _dependents(recent[at:])[1:]
        if not step.is_kernel or not needs.isdisjoint(waiting):
            continue
        if waiting and unit.node.origin.backward and not step.units[0].node.origin.backward:
            continue  # What backward computes again must not be computed, and kept, in forward.
        if waiting and swells:
            continue  # It would be kept whole while the waiting steps run.
        shares = [access.shares for access in loads if makers.get(access.buffer) is step]
        if unit.overwrites is not None:
            shares.append(step.read_shares.get(unit.overwrites, 0))
        near = {
            a.buffer for a in loads if makers.get(a.buffer) is step or a.buffer in step.read_shares
        }
        saved = sum(value.nbytes for value in near) / _BYTES_PER_CYCLE
        if own.cycles > _FORK and saved < own.cycles / 100 and step not in needs:
            continue  # Unrelated work would only keep each other's tensors alive.
        joint = step.load.plus(own, math.gcd(*shares))
        gain = step.load.best(threads)[0] + alone + saved - joint.best(threads)[0]
        if gain >= most:
            best, most = (step, joint), gain
    return best


def stages_of(step: Step) -> list[list[Statement]]:
    """A stage is statements that share one loop nest, and pass values on in registers."""
    stages: list[list[Statement]] = []
    overwritten = {unit.node.output: unit.overwrites for unit in step.units}
    for unit in step.units:
        for statement in unit.statements:
            host = _stage_for(statement, overwritten[statement.target], stages[-4:])
            if host is None:
                stages.append([statement])
            else:
                host.append(statement)
    return stages


def _stage_for(
    new: Statement, overwrites: Value | None, stages: Sequence[list[Statement]]
) -> list[Statement] | None:
    reads = {access.buffer for access in new.loads}
    for stage in reversed(stages):
        loads = [access for statement in stage for access in statement.loads]
        targets = {statement.target for statement in stage}
        is_needed = new.target in targets or not targets.isdisjoint(reads)
        is_needed |= any(access.buffer is overwrites for access in loads)
        is_related = is_needed or any(
            a.buffer in reads and a.buffer.numel * 4 >= new.size for a in loads
        )
        if is_related and _can_share(stage, new, overwrites):
            return stage
        if is_needed:
            break
    return None


def _can_share(stage: list[Statement], new: Statement, overwrites: Value | None) -> bool:
    both = [*stage, new]
    if len(both) > _MAX_STAGE or any(
        isinstance(s, MatMul) or s.scatter or s.size != new.size for s in both
    ):
        return False
    cuts = {cut for s in both for cut in s.cuts}
    innermost = [min(s.cuts - {1}, default=1) for s in both]
    if not nested(cuts) or min(innermost) < min(max(innermost), 8):
        return False
    for statement in stage:
        # An unfinished value, such as a sum, cannot be passed on.
        whole = statement.is_plain and sum(s.target is statement.target for s in both) == 1
        if any(a.buffer is statement.target and not (whole and a.in_step) for a in new.loads):
            return False
        if any(a.buffer is overwrites and not a.in_step for a in statement.loads):
            return False
    return True
