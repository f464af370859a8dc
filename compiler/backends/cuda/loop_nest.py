"""Evaluates the statements of a CUDA loop nest into one body, and finds where each part must run.

Each reduction along the rows ends a phase, since what follows needs its result.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from poptorch_like.compiler.backends.cuda.addressing import Addressing, Varies
from poptorch_like.compiler.backends.cuda.fusion import REGISTERS, Member, registers_for_each_lane
from poptorch_like.compiler.backends.cuda.tiling import Domain, Tiling, lanes_to_hold
from poptorch_like.compiler.codegen.body import Body, Instruction
from poptorch_like.compiler.codegen.index import Digit, Index, Loaded, Loop, with_splits
from poptorch_like.ops.ir import Value
from poptorch_like.ops.ir.size import gcd, hint, may_exceed, upper_bound

_LARGEST_INT = 2**31 - 2**20
"""The most elements for 32-bit indices. The last tile may reach past the end."""
_SMALL_SHARE = 0.15


class Result(NamedTuple):
    """What a member stores: an instruction's value, and the position in its target."""

    member: Member
    instruction: int
    position: Index


class LoopNest:
    """The nest of some members, which writes to memory only the targets that are `stored`.

    Instructions are named by their number, which indexes each of the lists here.
    """

    def __init__(
        self,
        members: Sequence[Member],
        domain: Domain,
        materialized: Container[Value],
        stored: Container[Value],
    ) -> None:
        if not domain.columns:
            columns = max((member.transposed_columns for member in members), key=hint)
            domain = domain._replace(columns=columns)
        lanes, targets = _lanes_for(members, domain, stored), {member.target for member in members}
        loops, body, results = _evaluated(members, domain, materialized, {lanes})
        if any(buffer in targets for buffer, _ in body.loads()):
            # The lanes split the loops so that a result's position is not recognised in a load.
            splits = {n * (domain.size // m.domain.size) for m in members for n in m.splits}
            lanes = gcd(lanes, *(splits - {1}))
            loops, body, results = _evaluated(members, domain, materialized, splits | {lanes})
        assert targets.isdisjoint(x for x, _ in body.loads()), "A nest loads its own result."
        self.tiling, self.instructions = Tiling.of(domain, lanes), body.instructions

        self.element_results: list[Result] = []
        self.row_results: list[Result] = []
        self.column_results: list[Result] = []
        for result in (result for result in results if result.member.target in stored):
            own = result.member.domain
            if own.tile_rows:
                self.column_results.append(result)
            elif own.tile_columns or own.size != domain.size:
                self.row_results.append(result)
            else:
                self.element_results.append(result)
        assert self.tiling.holds_rows or not self.column_results, "Threads change their columns."

        positions = [x.position for x in self.instructions if x.position is not None]
        reaches = (n for x in (*positions, *(r.position for r in results)) for n in _reaches(x))
        is_large = may_exceed(upper_bound([domain.size, *reaches]), _LARGEST_INT)
        self.index_type = "int64_t" if is_large else "int"
        self.variation: list[Varies] = []
        self.phases: list[int] = []
        self.vector_starts: dict[int, Index] = {}
        """For each load that takes all lanes at once, the position of the first."""
        self.addressing = Addressing(self.tiling, loops, self.variation, self.index_type)
        self._operands = [(*x.operands, *_loaded_in(x.position)) for x in self.instructions]
        for number, instruction in enumerate(self.instructions):
            self._analyse(number, instruction)
        self.last_phase = max(self.phases)

    def _analyse(self, number: int, instruction: Instruction) -> None:
        varies, position = Varies.NEVER, instruction.position
        for operand in instruction.operands:
            varies |= self.variation[operand]
        if position is not None:
            varies = self.addressing.varies(position)
            can_be_vector = instruction.buffer is not None and self.tiling.lanes > 1
            if can_be_vector and (start := self.addressing.vector_start(position)):
                self.vector_starts[number] = start
        phase = max((self.phases[operand] for operand in self._operands[number]), default=0)
        is_reduction = instruction.op == "Reduce"
        self.variation.append(Varies.ROW if is_reduction else varies)
        self.phases.append(phase + is_reduction)

    def phase_of(self, result: Result) -> int:
        """State is overwritten last, when all of the old content has been read."""
        is_in_place = result.member.overwrites is not None
        return self.last_phase if is_in_place else self.phases[result.instruction]

    def in_phase(self, phase: int) -> list[int]:
        return [n for n, own in enumerate(self.phases) if own == phase and not self.is_hoisted(n)]

    def is_in_lane_loop(self, number: int) -> bool:
        return Varies.LANE in self.variation[number] and number not in self.vector_starts

    def is_hoisted(self, number: int) -> bool:
        """Whether a thread can compute it once for all its rows."""
        varies = self.variation[number]
        keeps_column = self.tiling.holds_rows or Varies.COLUMN not in varies
        is_same = Varies.ROW not in varies and not self.phases[number]
        return is_same and keeps_column and not self.is_in_lane_loop(number)

    def crossing_phases(self) -> set[int]:
        """The values of one phase's loop over the lanes that a later phase needs."""
        results = self.element_results + self.column_results
        uses = [(result.instruction, self.phase_of(result)) for result in results]
        for number, operands in enumerate(self._operands):
            if self.instructions[number].op != "Reduce":
                uses += [(operand, self.phases[number]) for operand in operands]
        return {x for x, phase in uses if phase > self.phases[x] and self.is_in_lane_loop(x)}

    def needed_for(self, wanted: Iterable[int]) -> list[int]:
        """The instructions that a loop over the columns has to run to get the `wanted` ones."""
        needed = set(wanted)
        for number in reversed(range(len(self.instructions))):
            if number in needed and Varies.COLUMN in self.variation[number]:
                needed.update(self._operands[number])
        return sorted(needed)


def _lanes_for(members: Sequence[Member], domain: Domain, stored: Container[Value]) -> int:
    """Enough for accesses of 16 bytes, and to hold a row if the registers allow it.

    Narrow buffers set the number, unless they are a small share of the traffic.
    """
    buffers = {x for m in members for x in (m.target, *(load.buffer for load in m.loads))}
    sizes = [
        x.dtype.itemsize for x in buffers if x in stored and x.numel_hint * 4 >= hint(domain.size)
    ]
    shares = ((n, sum(size for size in sizes if size <= n) / sum(sizes)) for n in sizes)
    narrowest = min((n for n, share in shares if share > _SMALL_SHARE), default=4)
    lanes = gcd(16 // max(narrowest, 2), domain.columns or domain.size)
    most = max(REGISTERS // registers_for_each_lane(members, domain), 1)
    while lanes > most:
        lanes //= 2
    holding = lanes_to_hold(domain.columns) if domain.reduces_whole_rows else None
    return max(lanes, holding) if holding and (domain.tile_rows or holding <= most) else lanes


def _evaluated(
    members: Sequence[Member], domain: Domain, materialized: Container[Value], splits: set[int]
) -> tuple[list[Loop], Body, list[Result]]:
    columns = domain.columns or domain.size

    def attempt(position: Index) -> tuple[Body, list[Result]]:
        body, row, results = Body(materialized), position.split(columns)[0], []
        for member in members:
            statement, target = member.statement, member.target
            own_position = position if statement.size == domain.size else row
            result, index = statement.evaluate(body, own_position)
            if member.domain.tile_columns:
                attrs = {"combine": statement.combine}
                result, index = body.add(Instruction("Reduce", target.dtype, (result,), attrs)), row
                body.remember(target, row, result)
            results.append(Result(member, result, index))
        return body, results

    _, loops, (body, results) = with_splits({1, columns, domain.size, *splits}, attempt)
    return loops, body, results


def _reaches(index: Index) -> Iterator[int]:
    """Numbers, of which the greatest is the largest magnitude that computing the index meets."""
    low, high = index.bounds()
    yield from (-low, high)
    for atom, _ in index.terms:
        if isinstance(atom, Digit):
            yield from _reaches(atom.of)


def _loaded_in(index: Index | None) -> Iterator[int]:
    """The instructions whose results an index uses."""
    for atom, _ in index.terms if index else ():
        if isinstance(atom, Loaded):
            yield atom.instruction
        elif isinstance(atom, Digit):
            yield from _loaded_in(atom.of)
