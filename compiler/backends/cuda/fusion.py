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
    is_generated,
    is_inlinable,
)
from poptorch_like.compiler.backends.cuda.tiling import Domain, lanes_to_hold
from poptorch_like.compiler.backends.cuda.transposes import moves_whole_rows
from poptorch_like.compiler.codegen.body import Body
from poptorch_like.compiler.codegen.index import Index, Loop, View, nested, with_splits
from poptorch_like.compiler.codegen.statements import Statement, statements_for
from poptorch_like.compiler.passes import in_place
from poptorch_like.ops.ir import Graph, Node, Value
from poptorch_like.ops.ir.graph import contiguous_strides, inverse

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
    """A loop nest; a Concat, with a nest for each part; or a node that is not generated."""

    node: Node
    """The first."""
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
    def results(self) -> list[Value]:
        return list(dict.fromkeys(m.target for m in self.members)) or list(self.node.outputs)


def fuse(graph: Graph, materialized: Container[Value]) -> list[Group]:
    """The groups in the order of their first nodes. One may wait for a later one."""
    nodes = (n for n in graph.nodes if n.op != "Constant" and n.output in materialized)
    singles = {node.output: _single(node, materialized) for node in nodes}
    writers = {
        singles[graph.outputs[port]]: old for port, old in in_place.overwritten(graph).items()
    }
    ordered = in_place.place_writers(
        list(singles.values()), lambda group: group.reads, lambda group: group.results, writers
    )
    fuser = _Fuser(ordered)
    for single in ordered:
        if single in writers:
            single.members[0].overwrites = writers[single]
        fuser.add(single, writers.get(single))
    return fuser.groups


def _single(node: Node, materialized: Container[Value]) -> Group:
    if not is_generated(node):
        return Group(node, [], dict.fromkeys(map(in_place.memory_of, node.inputs)))
    out, domain = node.output, Domain(node.output.numel)
    if node.op in ("RowReduce", "ColumnReduce"):
        (x,), span = node.inputs, node.attrs["span"]
        domain = Domain(x.numel, x.shape[-1], tile_columns=span)
        if node.op == "ColumnReduce":
            domain = Domain(x.numel, x.shape[-1], tile_rows=span, batch_rows=x.shape[1])
        statements = [Statement(out, x, x.numel, combine=node.attrs["combine"])]
    elif node.op == "Transpose" and moves_whole_rows(node):
        # In the order of its operand, it can join the nest that computes that.
        (x,), strides = node.inputs, contiguous_strides(out.shape)
        index_map = View.of(x.shape, [strides[axis] for axis in inverse(node.attrs["perm"])])
        statements = [Statement(out, x, x.numel, index_map)]
    elif is_inlinable(node):
        statements = [Statement(out, out, out.numel)]
    else:
        statements = list(statements_for(node))
    members = [_member(s, domain._replace(size=s.size), materialized) for s in statements]
    reads = dict.fromkeys(load.buffer for member in members for load in member.loads)
    return Group(node, members, reads, domain if len(members) == 1 else None)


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
    steps = dict(max(accesses, key=lambda access: access[0].nbytes)[1].terms)
    along = (loop for loop in loops if steps.get(loop) == 1 and loops[-1] in steps)
    return next((loop.stride for loop in along if min(loop.stride, loop.size) >= _TRANSPOSED), 0)


def _repeats(index: Index, loops: Iterable[Loop], size: int, buffer: Value) -> int | None:
    repeats, rest = divmod(size, buffer.numel)
    if rest:
        return None
    outer = [loop for loop in loops if loop.stride >= repeats]
    is_split_there = min((loop.stride for loop in outer), default=size) == repeats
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
            is_large = value.numel * 4 >= member.domain.size
            near = self._readers[value][-_RECENT:] if is_large else []
            for group in dict.fromkeys([*near, self._makers.get(value)]):
                if group is not None and group.domain is not None:
                    saved[group] += value.nbytes
        for group, _ in saved.most_common():
            if self._is_in_time(group, single, needs - {group}) and _can_join(group, member):
                return group
        return None

    def _is_in_time(self, group: Group, single: Group, others: set[Group]) -> bool:
        """Whether `single` can run with `group`. Waiting only for lower levels rules out cycles."""
        assert group.domain is not None
        is_recent = group.number >= len(self.groups) - _RECENT
        is_small = single.node.output.numel * 8 <= group.domain.size
        undoes_recomputation = single.node.origin.recomputed and not group.node.origin.recomputed
        if not (
            is_small or "port" in single.node.attrs or (is_recent and not undoes_recomputation)
        ):
            return False
        can_wait = is_recent and not group.is_needed and single.node.output.numel > 1
        return can_wait or all(other.level < group.level for other in others)


def _joint_domain(group: Group, new: Member) -> Domain | None:
    """A nest that reduces whole rows also takes statements with one element for each row."""
    domain = group.domain
    assert domain is not None
    if domain.reduces_whole_rows and new.domain == Domain(domain.size // domain.columns):
        return domain
    return domain.joined(new.domain)


def _can_join(group: Group, new: Member) -> bool:
    domain, members = _joint_domain(group, new), [*group.members, new]
    if domain is None or not _fits_registers(members, domain):
        return False
    splits = {s * (domain.size // m.domain.size) for m in members for s in m.splits}
    if not nested(splits):
        return False
    makers = {member.target: member for member in group.members}
    for buffer, repeats in new.loads:
        if (maker := makers.get(buffer)) is None:
            continue
        is_at_hand = maker.statement.is_plain or maker.domain.reduces_whole_rows
        if not is_at_hand or repeats is None:
            return False
    old = (load for member in members for load in member.loads if load.buffer is new.overwrites)
    return all(load.repeats == 1 for load in old)


def registers_for_each_lane(members: Sequence[Member], domain: Domain) -> int:
    """Roughly, and at least 1."""
    loads = {x for member in members for x, _ in member.loads if x.numel * 4 >= domain.size}
    return 2 + len(loads) + 2 * sum(bool(member.domain.tile_rows) for member in members)


def _fits_registers(members: list[Member], domain: Domain) -> bool:
    buffers = {load.buffer for member in members for load in member.loads}
    lanes = lanes_to_hold(domain.columns) if domain.tile_rows and domain.tile_columns else None
    return (
        len(buffers | {member.target for member in members}) <= _MOST_BUFFERS
        and sum(member.instructions for member in members) <= 4 * MOST_INSTRUCTIONS
        and registers_for_each_lane(members, domain) * max(lanes or 0, 4) <= REGISTERS
    )
