"""Fuses the statements of a CUDA program into loop nests, within which values pass in registers.

A statement joins the nest with which it shares the most memory, if each thread would read only
what it has computed itself, or what belongs to its row as a whole.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from poptorch_like.compiler.backends.cuda.materialize import (
    MOST_INSTRUCTIONS,
    has_few_equal_parts,
    is_generated,
    is_inlinable,
)
from poptorch_like.compiler.backends.cuda.reductions import source_through
from poptorch_like.compiler.backends.cuda.tiling import Domain, lanes_to_hold, likely
from poptorch_like.compiler.backends.cuda.transposes import moves_whole_rows
from poptorch_like.compiler.codegen.body import Body
from poptorch_like.compiler.codegen.index import Index, Loop, View, nested, with_splits
from poptorch_like.compiler.codegen.statements import Statement, statements_for
from poptorch_like.compiler.passes import in_place
from poptorch_like.ops.ir import Graph, Node, Value
from poptorch_like.ops.ir.graph import contiguous_strides, inverse
from poptorch_like.ops.ir.size import divides, hint

_RECENT = 12
"""How many groups back a large result may be computed. Further back it would hold memory longer."""
REGISTERS = 160
"""Of a thread's 255, those that may hold lanes of what it loads and accumulates."""
_MOST_BUFFERS = 40
_FEW_READERS = 8
"""A scalar with more readers does not draw them into one nest, where they would take turns."""
_TRANSPOSED = 32
"""From this many rows and columns on, a transposed read gets tiles that are tall."""


class Load(NamedTuple):
    buffer: Value
    repeats: int | None
    """The `k` for which element `i` of the statement reads element `i // k`, if there is one."""


@dataclass(eq=False)
class Member:
    """A statement, and what fusion has to know of it."""

    statement: Statement
    domain: Domain
    splits: frozenset[int]
    loads: list[Load]
    instructions: int
    transposed_columns: int
    """The columns of the matrix as whose transpose it reads its largest operand, or 0."""
    overwrites: Value | None = None

    @property
    def target(self) -> Value:
        return self.statement.target


@dataclass(eq=False)
class Group:
    """A loop nest; a long Concat, with a nest for each part; or a node that is not generated."""

    node: Node
    """The node of its first statement, or the one that is not generated."""
    members: list[Member]
    reads: dict[Value, None]
    domain: Domain | None = None
    """None unless it is one nest, which more statements can join."""
    needs: set[Group] = field(default_factory=set)
    level: int = 0
    """The longest chain of groups that it waits for."""
    is_needed: bool = False
    number: int = 0

    @property
    def nests(self) -> list[tuple[list[Member], Domain]]:
        if self.domain is not None:
            return [(self.members, self.domain)]
        return [([member], member.domain) for member in self.members]

    @property
    def results(self) -> list[Value]:
        return list(dict.fromkeys(m.target for m in self.members)) or list(self.node.outputs)


def fuse(graph: Graph, materialized: Container[Value]) -> list[Group]:
    """The groups in the order of their first nodes. One may wait for a later one."""
    nodes = (n for n in graph.nodes if n.op != "Constant" and n.output in materialized)
    column_sums = (node for node in graph.nodes if node.op == "ColumnReduce")
    reduced = {source_through(node.inputs[0], "Reshape", "Cast") for node in column_sums}
    singles = {n.output: _single(n, materialized, n.output in reduced) for n in nodes}
    writers = {
        singles[graph.outputs[port]]: old for port, old in in_place.overwritten(graph).items()
    }
    ordered = in_place.place_writers(
        list(singles.values()), lambda group: group.reads, lambda group: group.results, writers
    )
    fuser = _Fuser(ordered)
    for single in ordered:
        if single in writers and single.members:
            single.members[0].overwrites = writers[single]
        fuser.add(single, writers.get(single))
    return fuser.groups


def _single(node: Node, materialized: Container[Value], is_reduced: bool) -> Group:
    if not is_generated(node):
        return Group(node, [], dict.fromkeys(map(in_place.memory_of, node.inputs)))
    statements = _statements(node, is_reduced)
    members = [_member(s, _domain(node, s.size), materialized) for s in statements]
    reads = dict.fromkeys(load.buffer for member in members for load in member.loads)
    is_one_nest = len(members) == 1 or has_few_equal_parts(node)
    return Group(node, members, reads, members[0].domain if is_one_nest else None)


def _statements(node: Node, is_reduced: bool) -> list[Statement]:
    """A copy goes in the order of its operands, so that it can join the nest that computes them.

    But a reduction of its result can only join it if it goes in the order of that.
    """
    out = node.output
    if node.op in ("RowReduce", "ColumnReduce"):
        return [Statement(out, node.inputs[0], node.inputs[0].numel, combine=node.attrs["combine"])]
    if node.op == "Transpose" and moves_whole_rows(node) and not is_reduced:
        (x,), strides = node.inputs, contiguous_strides(out.shape)
        index_map = View.of(x.shape, [strides[axis] for axis in inverse(node.attrs["perm"])])
        return [Statement(out, x, x.numel, index_map)]
    if is_inlinable(node) and (is_reduced or not has_few_equal_parts(node)):
        return [Statement(out, out, out.numel)]
    return list(statements_for(node))


def _domain(node: Node, size: int) -> Domain:
    if node.op == "RowReduce":
        return Domain(size, node.inputs[0].shape[1], tile_columns=node.attrs["span"])
    if node.op == "ColumnReduce":
        _, rows, columns = node.inputs[0].shape
        return Domain(size, columns, tile_rows=node.attrs["span"], batch_rows=rows)
    return Domain(size)


def _member(statement: Statement, domain: Domain, materialized: Container[Value]) -> Member:
    def attempt(position: Index) -> Body:
        statement.evaluate(body := Body(materialized), position)
        return body

    splits, loops, body = with_splits({1, domain.columns or 1, statement.size}, attempt)
    accesses = body.loads()
    loads = [
        Load(buffer, _repeats(index, loops, statement.size, buffer)) for buffer, index in accesses
    ]
    columns = _transposed_columns(accesses, loops)
    return Member(statement, domain, splits, loads, len(body.instructions), columns)


def _transposed_columns(accesses: Sequence[tuple[Value, Index]], loops: Sequence[Loop]) -> int:
    if not accesses or not loops:
        return 0
    steps = dict(max(accesses, key=lambda access: hint(access[0].nbytes))[1].terms)
    along = (loop for loop in loops if steps.get(loop) == 1 and loops[-1] in steps)
    return next((loop.stride for loop in along if min(map(likely, loop)) >= _TRANSPOSED), 0)


def _repeats(index: Index, loops: Iterable[Loop], size: int, buffer: Value) -> int | None:
    if not divides(buffer.numel, size):
        return None
    repeats = size // buffer.numel
    outer = [loop for loop in loops if divides(repeats, loop.stride)]
    is_split_there = (outer[-1].stride if outer else size) == repeats
    expected = Index(0, frozenset((loop, loop.stride // repeats) for loop in outer))
    return repeats if is_split_there and index == expected else None


class _Fuser:
    def __init__(self, singles: Iterable[Group]) -> None:
        self.groups: list[Group] = []
        self._makers: dict[Value, Group] = {}
        self._readers: dict[Value, list[Group]] = defaultdict(list)
        counts = Counter(value for single in singles for value in single.reads)
        self._common = {x for x, count in counts.items() if x.numel == 1 and count > _FEW_READERS}

    def add(self, single: Group, overwrites: Value | None) -> None:
        needs = {self._makers[value] for value in single.reads if value in self._makers}
        needs.update(self._readers[overwrites] if overwrites is not None else ())
        group = self._best_host(single, needs) if single.domain else None
        if group is None:
            group, single.number = single, len(self.groups)
            self.groups.append(single)
        else:
            group.domain = _joint_domain(group, single.members[0])
            group.members += single.members
            group.reads |= single.reads
        for needed in needs - {group}:
            needed.is_needed = True
            group.needs.add(needed)
            group.level = max(group.level, needed.level + 1)
        self._makers |= dict.fromkeys(single.results, group)
        for value in single.reads:
            self._readers[value].append(group)

    def _best_host(self, single: Group, needs: set[Group]) -> Group | None:
        member, saved = single.members[0], Counter[Group]()
        for value in single.reads:
            if value in self._common:
                continue
            is_large = value.numel_hint * 4 >= hint(member.domain.size)
            near = self._readers[value][-_RECENT:] if is_large else []
            for group in dict.fromkeys([*near, self._makers.get(value)]):
                if group is not None and group.domain is not None:
                    saved[group] += hint(value.nbytes)
        for group, _ in saved.most_common():
            is_in_time = self._is_in_time(group, single, needs - {group})
            if is_in_time and _can_join(group, single.members):
                return group
        return None

    def _is_in_time(self, group: Group, single: Group, others: set[Group]) -> bool:
        """Whether `single` can run with `group`. Waiting only for lower levels rules out cycles."""
        assert group.domain is not None
        is_recent = group.number >= len(self.groups) - _RECENT
        is_small = single.node.output.numel_hint * 8 <= hint(group.domain.size)
        undoes_recomputation = single.node.origin.recomputed and not group.node.origin.recomputed
        if not (
            is_small or "port" in single.node.attrs or (is_recent and not undoes_recomputation)
        ):
            return False
        can_wait = is_recent and not group.is_needed and single.node.output.numel != 1
        return can_wait or all(other.level < group.level for other in others)


def _joint_domain(group: Group, new: Member) -> Domain | None:
    """A nest that reduces whole rows also takes statements with one element for each row."""
    domain = group.domain
    assert domain is not None
    if domain.reduces_whole_rows and new.domain == Domain(domain.size // domain.columns):
        return domain
    return domain.joined(new.domain)


def _can_join(group: Group, new: list[Member]) -> bool:
    domain, members = _joint_domain(group, new[0]), group.members + new
    if domain is None or not _fits_registers(members, domain):
        return False
    splits = {s * (domain.size // m.domain.size) for m in members for s in m.splits}
    if not nested(splits):
        return False
    makers = {member.target: member for member in group.members}
    for buffer, repeats in (load for member in new for load in member.loads):
        if (maker := makers.get(buffer)) is None:
            continue
        is_at_hand = maker.statement.is_plain or maker.domain.reduces_whole_rows
        if not is_at_hand or repeats is None:
            return False
    old = (load for member in members for load in member.loads if load.buffer is new[0].overwrites)
    return all(load.repeats == 1 for load in old)


def registers_for_each_lane(members: Sequence[Member], domain: Domain) -> int:
    """An estimate of the registers that a thread needs for each of its lanes."""
    loads = {
        x for member in members for x, _ in member.loads if x.numel_hint * 4 >= hint(domain.size)
    }
    return 2 + len(loads) + 2 * sum(bool(member.domain.tile_rows) for member in members)


def _fits_registers(members: list[Member], domain: Domain) -> bool:
    buffers = {load.buffer for member in members for load in member.loads}
    lanes = lanes_to_hold(domain.columns) if domain.tile_rows and domain.tile_columns else None
    return (
        len(buffers | {member.target for member in members}) <= _MOST_BUFFERS
        and sum(member.instructions for member in members) <= 4 * MOST_INSTRUCTIONS
        and registers_for_each_lane(members, domain) * max(lanes or 0, 4) <= REGISTERS
    )
