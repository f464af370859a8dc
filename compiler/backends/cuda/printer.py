"""Prints a loop nest as the body of a CUDA function, which one block runs on one tile.

The function takes `pointers`, `sizes` and its `block`. Offsets and the extents of loops are among
those, so the nests of different layers, time steps and parameters share their code.

Each reduction along the rows ends a phase, since what follows needs its result. If the threads hold
a whole row, its values stay in registers from phase to phase. Otherwise each phase is a loop over
the columns that computes again what it needs.
"""

import math
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

import torch

from poptorch_like.compiler.backends.cuda.addressing import Addressing, Varies
from poptorch_like.compiler.backends.cuda.fusion import REGISTERS, Member, registers_for_each_lane
from poptorch_like.compiler.backends.cuda.tiling import Domain, Tiling, lanes_to_hold
from poptorch_like.compiler.codegen import expressions as c
from poptorch_like.compiler.codegen.body import Body, Instruction
from poptorch_like.compiler.codegen.index import Digit, Index, Loaded, Loop, with_splits
from poptorch_like.ops.ir import Value
from poptorch_like.ops.ir.builder import neutral

CUDA_C = c.Dialect(infinity="__uint_as_float(0x7f800000)", nan="__uint_as_float(0x7fc00000)")
_LARGEST_INT = 2**31 - 2**20
"""The most elements for 32-bit indices. The last tile may reach past the end."""


class Section(NamedTuple):
    """The blocks of a launch that run one nest."""

    code: str
    blocks: int
    pointers: list[tuple[Value, int]]
    """A buffer, and the element that the pointer starts at."""
    sizes: list[int]
    bytes_moved: int


class _Result(NamedTuple):
    member: Member
    instruction: int
    position: Index


def print_nest(
    members: Sequence[Member],
    domain: Domain,
    materialized: Container[Value],
    stored: Container[Value],
) -> Section:
    """The nest of these members. It writes to memory only the targets that are `stored`."""
    if not domain.columns:
        domain = domain._replace(columns=max(member.transposed_columns for member in members))
    lanes, targets = _lanes_for(members, domain, stored), {member.target for member in members}
    loops, body, results = _evaluated(members, domain, materialized, {lanes})
    if any(buffer in targets for buffer, _ in body.loads()):
        # The lanes split the loops so that one statement's position is not recognised in another.
        splits = {n * (domain.size // m.domain.size) for m in members for n in m.splits}
        lanes = math.gcd(lanes, *(splits - {1}))
        loops, body, results = _evaluated(members, domain, materialized, splits | {lanes})
    assert targets.isdisjoint(buffer for buffer, _ in body.loads()), "A nest loads its own result."
    kept = [result for result in results if result.member.target in stored]
    return _Printer(Tiling.of(domain, lanes), loops, body.instructions, kept).section()


def _lanes_for(members: Sequence[Member], domain: Domain, stored: Container[Value]) -> int:
    """Enough for accesses of 16 bytes, and to hold a row if the registers allow it.

    Narrow buffers set the number, unless they are a small share of the traffic.
    """
    buffers = {x for m in members for x in (m.target, *(load.buffer for load in m.loads))}
    sizes = [x.dtype.itemsize for x in buffers if x in stored and x.numel * 4 >= domain.size]
    shares = ((n, sum(size for size in sizes if size <= n) / sum(sizes)) for n in sizes)
    narrowest = min((n for n, share in shares if share > 0.15), default=4)
    lanes = math.gcd(16 // max(narrowest, 2), domain.columns or domain.size)
    most = max(REGISTERS // registers_for_each_lane(members, domain), 1)
    while lanes > most:
        lanes //= 2
    holding = lanes_to_hold(domain.columns) if domain.reduces_whole_rows else None
    return max(lanes, holding) if holding and (domain.tile_rows or holding <= most) else lanes


def _evaluated(
    members: Sequence[Member], domain: Domain, materialized: Container[Value], splits: set[int]
) -> tuple[list[Loop], Body, list[_Result]]:
    columns = domain.columns or domain.size

    def attempt(position: Index) -> tuple[Body, list[_Result]]:
        body, row, results = Body(materialized), position.split(columns)[0], []
        for member in members:
            statement, target = member.statement, member.target
            result, index = statement.evaluate(
                body, position if statement.size == domain.size else row
            )
            if member.domain.tile_columns:
                attrs = {"combine": statement.combine}
                result, index = body.add(Instruction("Reduce", target.dtype, (result,), attrs)), row
                body.remember(target, row, result)
            results.append(_Result(member, result, index))
        return body, results

    _, loops, (body, results) = with_splits({1, columns, domain.size, *splits}, attempt)
    return loops, body, results


def _loaded_in(index: Index | None) -> list[int]:
    """The instructions whose results an index uses."""
    found = []
    for atom, _ in index.terms if index else ():
        if isinstance(atom, Loaded):
            found.append(atom.instruction)
        elif isinstance(atom, Digit):
            found += _loaded_in(atom.of)
    return found


def _block(head: str, lines: Iterable[str]) -> list[str]:
    return [f"{head} {{".lstrip(), *(f"    {line}" for line in lines), "}"]


class _Printer:
    def __init__(
        self,
        tiling: Tiling,
        loops: list[Loop],
        instructions: list[Instruction],
        results: list[_Result],
    ) -> None:
        self._tiling, self._instructions = tiling, instructions
        self._size = tiling.rows * tiling.columns
        self._each_lane = f"EACH_LANE({tiling.lanes})"
        self._index_type = "int" if self._largest_index(results) <= _LARGEST_INT else "int64_t"
        self._head: list[str] = []
        self._pointers: dict[Value, tuple[int, int]] = {}
        self._sizes: dict[str, int] = {}
        self._moved: Counter[Value] = Counter()

        self._variation: list[Varies] = []
        self._phases: list[int] = []
        self._addressing = Addressing(tiling, loops, self._variation, self._index_type)
        self._operands = [(*i.operands, *_loaded_in(i.position)) for i in instructions]
        for number in range(len(instructions)):
            self._analyse(number)
        self._last_phase = max(self._phases)

        self._column_results = [r for r in results if r.member.domain.tile_rows]
        self._row_results = [
            r for r in results if r.member.domain.tile_columns or r.member.domain.size < self._size
        ]
        self._element_results = [r for r in results if r not in self._row_results]
        self._vectors = {
            number: start
            for number, i in enumerate(instructions)
            if i.buffer is not None and i.position is not None and tiling.lanes > 1
            if (start := self._addressing.vector_start(i.position)) is not None
        }
        self._arrays = self._crossing_phases() if tiling.holds_rows else set()

    def section(self) -> Section:
        tiling = self._tiling
        assert tiling.holds_rows or not self._column_results, "A thread has no columns of its own."
        lines = self._tile()
        numbers = range(len(self._instructions))
        lines += [line for n in numbers if self._is_hoisted(n) for line in self._define(n)]
        for k, result in enumerate(self._column_results):
            lines += self._accumulator(
                f"c{k}", result.member.statement.combine, result.member.target.dtype, tiling.lanes
            )
        each_row = [line for phase in range(self._last_phase + 1) for line in self._phase(phase)]
        lines += self._over_rows(each_row + self._row_stores())
        for k, result in enumerate(self._column_results):
            lines += self._column_store(f"c{k}", result.member.target)
        pointers = [(buffer, start) for buffer, (_, start) in self._pointers.items()]
        moved = sum(min(n, x.numel) * x.dtype.itemsize for x, n in self._moved.items())
        code = "\n".join(f"    {line}" for line in self._head + lines)
        return Section(code, tiling.blocks, pointers, list(self._sizes.values()), moved)

    # What each instruction depends on

    def _largest_index(self, results: list[_Result]) -> int:
        def reach(index: Index) -> int:
            inner = (reach(atom.of) for atom, _ in index.terms if isinstance(atom, Digit))
            return max(*map(abs, index.bounds()), *inner)

        indices = [i.position for i in self._instructions if i.position] + [
            r.position for r in results
        ]
        return max(self._size, *map(reach, indices))

    def _analyse(self, number: int) -> None:
        instruction, varies = self._instructions[number], Varies.NEVER
        for operand in instruction.operands:
            varies |= self._variation[operand]
        if instruction.position is not None:
            varies = self._addressing.varies(instruction.position)
        is_reduction = instruction.op == "Reduce"
        self._variation.append(Varies.ROW if is_reduction else varies)
        self._phases.append(
            max((self._phases[x] for x in self._operands[number]), default=0) + is_reduction
        )

    def _phase_of(self, result: _Result) -> int:
        """State is overwritten last, when all of the old content has been read."""
        is_in_place = result.member.overwrites is not None
        return self._last_phase if is_in_place else self._phases[result.instruction]

    def _is_in_lane_loop(self, number: int) -> bool:
        return Varies.LANE in self._variation[number] and number not in self._vectors

    def _is_hoisted(self, number: int) -> bool:
        """Whether a thread can compute it once for all its rows."""
        varies = self._variation[number]
        keeps_column = self._tiling.holds_rows or Varies.COLUMN not in varies
        is_same = Varies.ROW not in varies and not self._phases[number]
        return is_same and keeps_column and not self._is_in_lane_loop(number)

    def _crossing_phases(self) -> set[int]:
        """The values of a lane loop that a later one needs, and which are therefore arrays."""
        uses = [(r.instruction, self._phase_of(r)) for r in self._element_results]
        for number, operands in enumerate(self._operands):
            if self._instructions[number].op != "Reduce":
                uses += [(operand, self._phases[number]) for operand in operands]
        return {x for x, phase in uses if phase > self._phases[x] and self._is_in_lane_loop(x)}

    def _needed_for(self, wanted: Iterable[int]) -> list[int]:
        """The instructions that a loop over the columns has to run to get the `wanted` ones."""
        needed = set(wanted)
        for number in reversed(range(len(self._instructions))):
            if number in needed and Varies.COLUMN in self._variation[number]:
                needed.update(self._operands[number])
        return sorted(needed)

    # Loops

    def _size_named(self, name: str, size: int) -> str:
        """The variable for an extent, which the kernel gets as an argument."""
        if name not in self._sizes:
            self._head.append(f"const {self._index_type} {name} = sizes[{len(self._sizes)}];")
            self._sizes[name] = size
        return name

    def _tile(self) -> list[str]:
        """Defines where the block's tile starts and ends, and the thread's first column."""
        t, size = self._tiling, self._size_named
        if t.rows == 1 or t.tiles_across == 1:
            down, across = ("0", "block") if t.rows == 1 else ("block", "0")
        else:
            tiles = size("tiles_across", t.tiles_across)
            down, across = f"block / {tiles}", f"block % {tiles}"
        values = {"tile_down": down, "tile_across": across}
        height, width = size("tile_rows", t.tile_rows), size("tile_columns", t.tile_columns)
        end = rows = size("batch_rows", t.batch_rows)
        values["first_row"] = f"tile_down * {height}"
        if t.batch_rows < t.rows:
            tiles = size("tiles_down_a_batch", t.tiles_down_a_batch)
            values["first_row"] = f"tile_down / {tiles} * {rows} + tile_down % {tiles} * {height}"
            end = f"(tile_down / {tiles} + 1) * {rows}"
        values["end_row"] = f"smaller(first_row + {height}, {end})"
        values["first_column"] = f"tile_across * {width}"
        values["end_column"] = f"smaller(first_column + {width}, {size('columns', t.columns)})"
        values["own_column"] = f"first_column + threadIdx.x % {t.threads_across} * {t.lanes}"
        lines = [f"const {self._index_type} {name} = {text};" for name, text in values.items()]
        if not t.holds_rows:
            return [*lines, "const bool has_column = true;"]
        return lines + self._clamped("column")

    def _clamped(self, coordinate: str) -> list[str]:
        """A thread past the end of a tile works on the first entry, and keeps nothing of it.

        So it loads only valid memory, and takes part in each reduction. Without any, it can leave.
        """
        has, own = f"has_{coordinate}", f"own_{coordinate}"
        lines = [f"const bool {has} = {own} < end_{coordinate};"]
        if not self._last_phase and not self._column_results:
            lines.append(f"if (!{has}) return;")
        return [
            *lines,
            f"const {self._index_type} {coordinate} = {has} ? {own} : first_{coordinate};",
        ]

    def _over_rows(self, lines: list[str]) -> list[str]:
        t, index = self._tiling, self._index_type
        is_loop = t.tile_rows > t.threads_down
        own = f"{'top' if is_loop else 'first_row'} + threadIdx.x / {t.threads_across}"
        lines = [f"const {index} own_row = {own};", *self._clamped("row"), *lines]
        loop = f"for ({index} top = first_row; top < end_row; top += {t.threads_down})"
        return _block(loop, lines) if is_loop else lines

    def _phase(self, phase: int) -> list[str]:
        t, numbers = self._tiling, range(len(self._instructions))
        now = [n for n in numbers if self._phases[n] == phase and not self._is_hoisted(n)]
        lines = [x for n in now if Varies.COLUMN not in self._variation[n] for x in self._define(n)]
        results = [r for r in self._element_results if self._phase_of(r) == phase]
        reductions = [
            n
            for n in numbers
            if self._instructions[n].op == "Reduce" and self._phases[n] == phase + 1
        ]
        terms = {n: self._instructions[n].operands[0] for n in reductions}
        if not t.holds_rows:
            now = self._needed_for([*terms.values(), *(r.instruction for r in results)])
        for n in reductions:
            reduction = self._instructions[n]
            lines += self._accumulator(f"r{n}", reduction.attrs["combine"], reduction.dtype)
        adding = [f"if (has_column) r{n}.add({self._name(term)});" for n, term in terms.items()]
        step = self._step([n for n in now if Varies.COLUMN in self._variation[n]], adding, results)
        if t.holds_rows or not step:
            return lines + step
        stride = t.threads_across * t.lanes
        loop = (
            f"for ({self._index_type} column = own_column; column < end_column; column += {stride})"
        )
        return lines + _block(loop, step)

    def _step(self, numbers: list[int], adding: list[str], results: list[_Result]) -> list[str]:
        """A thread's work on its lanes: all loads of vectors, a loop over the lanes, all stores."""
        before: list[str] = []
        inside: list[str] = []
        after: list[str] = []
        for n in numbers:
            if n in self._arrays:
                before.append(
                    f"{c.value_type(self._instructions[n].dtype)} v{n}[{self._tiling.lanes}];"
                )
            (inside if self._is_in_lane_loop(n) else before).extend(self._define(n))
        inside += adding
        for result in results:
            target, value = result.member.target, self._name(result.instruction)
            if result in self._column_results:
                inside.append(
                    f"if (has_row) c{self._column_results.index(result)}[j].add({value});"
                )
                continue
            self._moved[target] += self._size
            value, start = (
                c.stored(target.dtype, value),
                self._addressing.vector_start(result.position),
            )
            element = self._element(target, start or result.position, as_vector=start is not None)
            store = f"if (has_row && has_column) {element} ="
            if start is None:
                inside.append(f"{store} {value};")
            else:
                name = f"s{self._element_results.index(result)}"
                before.append(f"{self._vector_type(target)} {name};")
                inside.append(f"{name}.lanes[j] = {value};")
                after.append(f"{store} {name};")
        return before + (_block(self._each_lane, inside) if inside else []) + after

    # Reductions

    def _accumulator(
        self, name: str, op: str | None, dtype: torch.dtype, lanes: int = 0
    ) -> list[str]:
        start = neutral(op, dtype) if op in ("Mul", "Max", "Min") else 0
        declaration, call = (
            f"Reduction<{op}, {c.value_type(dtype)}> {name}",
            f"start({CUDA_C.literal(start, dtype)});",
        )
        if not lanes:
            return [f"{declaration};", f"{name}.{call}"]
        return [f"{declaration}[{lanes}];", f"{self._each_lane} {name}[j].{call}"]

    def _row_stores(self) -> list[str]:
        """The first thread of a row stores what belongs to the row as a whole."""
        t, stores = self._tiling, []
        for member, instruction, index in self._row_results:
            target = member.target
            self._moved[target] += target.numel
            if member.domain.tile_columns and t.tiles_across > 1:
                tiles = self._size_named("tiles_across", t.tiles_across)
                element = f"{self._pointer(target, 0)[0]}[row * {tiles} + tile_across]"
            else:
                element = self._element(target, index)
            stores.append(f"{element} = {c.stored(target.dtype, self._name(instruction))};")
        if not stores:
            return []
        # The other threads of the row read the old state too.
        is_in_place = any(result.member.overwrites is not None for result in self._row_results)
        first = f"if (has_row && threadIdx.x % {t.threads_across} == 0)"
        return ["__syncthreads();"] * is_in_place + _block(first, stores)

    def _column_store(self, name: str, target: Value) -> list[str]:
        across, vector = self._tiling.threads_across, self._vector_type(target)
        self._moved[target] += target.numel
        address = f"{self._pointer(target, 0)[0]} + tile_down * columns + column"
        return [
            f"{vector} {name}_total;",
            f"{self._each_lane} {name}_total.lanes[j] = {name}[j].total<{across}, 256>();",
            f"if (has_column && threadIdx.x < {across}) *({vector} *)({address}) = {name}_total;",
        ]

    # Instructions

    def _name(self, number: int) -> str:
        instruction = self._instructions[number]
        if instruction.op == "Number":
            return CUDA_C.literal(instruction.attrs["number"], instruction.dtype)
        if number in self._vectors:
            return c.loaded(instruction.dtype, f"v{number}.lanes[j]")
        return f"v{number}[j]" if number in self._arrays else f"v{number}"

    def _define(self, number: int) -> list[str]:
        op, dtype, operands, attrs, buffer, index = self._instructions[number]
        x = [self._name(operand) for operand in operands]
        if op == "Number":
            return []
        if buffer is not None and index is not None:
            is_whole = Varies.COLUMN in self._variation[number]
            self._moved[buffer] += self._size if is_whole else self._tiling.rows
            if number in self._vectors:
                element = self._element(buffer, self._vectors[number], as_vector=True)
                return [f"const {self._vector_type(buffer)} v{number} = {element};"]
            text = c.loaded(dtype, self._element(buffer, index))
        elif index is not None:
            text = self._text(index)
        elif op == "Clamp":
            text = f"clamp_index({x[0]}, {attrs['size']})"
        elif op == "Reduce":
            text = f"r{number}.total<1, {self._tiling.threads_across}>()"
        else:
            text = CUDA_C.expression(op, dtype, self._instructions[operands[-1]].dtype, x, attrs)
        declaration = "" if number in self._arrays else f"const {c.value_type(dtype)} "
        return [f"{declaration}{self._name(number)} = {text};"]

    # Memory

    def _text(self, index: Index) -> str:
        return self._addressing.text(index, self._name)

    def _vector_type(self, buffer: Value) -> str:
        return f"Vector<{c.memory_type(buffer.dtype)}, {self._tiling.lanes}>"

    def _element(self, buffer: Value, index: Index, *, as_vector: bool = False) -> str:
        pointer, start = self._pointer(buffer, index.offset)
        position = self._text(Index(index.offset - start, index.terms))
        if as_vector:
            return f"*({self._vector_type(buffer)} *)({pointer} + ({position}))"
        return f"{pointer}[{position}]"

    def _pointer(self, buffer: Value, offset: int) -> tuple[str, int]:
        """A pointer's name, and the element that it starts at: near the first access, aligned."""
        if buffer not in self._pointers:
            number, element = len(self._pointers), c.memory_type(buffer.dtype)
            self._pointers[buffer] = number, offset - offset % self._tiling.lanes
            self._head.append(
                f"{element} *const p{number} = global<{element}>(pointers[{number}]);"
            )
        number, start = self._pointers[buffer]
        return f"p{number}", start
