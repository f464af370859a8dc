"""Prints a loop nest as the body of a CUDA function, which one block runs on one tile.

The function takes `pointers`, `sizes` and its `block`. Offsets and the extents of loops are among
those, so the nests of different layers, time steps and parameters share their code.

If the threads hold a whole row, its values stay in registers from phase to phase. Otherwise each
phase is a loop over the columns that computes again what it needs.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import torch

from poptorch_like.compiler.backends.cuda.addressing import Varies
from poptorch_like.compiler.backends.cuda.loop_nest import LoopNest
from poptorch_like.compiler.backends.cuda.tiling import THREADS
from poptorch_like.compiler.codegen import expressions as c
from poptorch_like.compiler.codegen.index import Index
from poptorch_like.ops.ir import Value
from poptorch_like.ops.ir.builder import neutral
from poptorch_like.ops.ir.size import always, divides, hint, varies

CUDA_C = c.Dialect(infinity="__uint_as_float(0x7f800000)", nan="__uint_as_float(0x7fc00000)")


class Section(NamedTuple):
    """The blocks of a launch that run one nest."""

    code: str
    blocks: int
    pointers: list[tuple[Value, int]]
    """A buffer, and the element that the pointer starts at."""
    sizes: list[int]
    bytes_moved: int


def print_nest(nest: LoopNest) -> Section:
    return _Printer(nest).section()


def _block(head: str, lines: Iterable[str]) -> list[str]:
    return [f"{head} {{", *(f"    {line}" for line in lines), "}"]


def _reduction(op: str | None, dtype: torch.dtype) -> tuple[str, str]:
    """The type of a thread's share of a reduction, and the call that starts it."""
    start = neutral(op, dtype) if op in ("Mul", "Max", "Min") else 0
    return f"Reduction<{op}, {c.value_type(dtype)}>", f"start({CUDA_C.literal(start, dtype)});"


def _aligned(offset: int, lanes: int) -> int:
    if varies(offset):
        return offset if divides(lanes, offset) else 0
    return offset - offset % lanes


class _Printer:
    """Instruction n is `vn`, and `rn` while it reduces a row. Results are `sk`, or `ck` while they
    reduce a column. The lane is `j`."""

    def __init__(self, nest: LoopNest) -> None:
        self._nest, self._tiling, self._int = nest, nest.tiling, nest.index_type
        self._each_lane = f"EACH_LANE({nest.tiling.lanes})"
        self._arrays = nest.crossing_phases() if nest.tiling.holds_rows else set()
        self._arguments: list[str] = []
        self._pointers: dict[Value, tuple[int, int]] = {}
        self._sizes: dict[str, int] = {}
        self._numbers: dict[tuple[int, str], str] = {}
        self._elements_moved: Counter[Value] = Counter()

    def section(self) -> Section:
        nest, lines = self._nest, self._tile()
        lines += self._define(filter(nest.is_hoisted, range(len(nest.instructions))))
        for k, (member, _, _) in enumerate(nest.column_results):
            accumulator, start = _reduction(member.statement.combine, member.target.dtype)
            lines.append(f"{accumulator} c{k}[{self._tiling.lanes}];")
            lines.append(f"{self._each_lane} c{k}[j].{start}")
        each_row = [line for phase in range(nest.last_phase + 1) for line in self._phase(phase)]
        lines += self._over_rows(each_row + self._row_stores())
        for k, (member, _, _) in enumerate(nest.column_results):
            lines += self._column_store(f"c{k}", member.target)
        moved = self._elements_moved.items()
        return Section(
            code="\n".join(f"    {line}" for line in self._arguments + lines),
            blocks=self._tiling.blocks,
            pointers=[(buffer, start) for buffer, (_, start) in self._pointers.items()],
            sizes=list(self._sizes.values()),
            bytes_moved=sum(min(count, x.numel_hint) * x.dtype.itemsize for x, count in moved),
        )

    # Loops

    def _tile(self) -> list[str]:
        """Defines where the block's tile starts and ends, and the thread's first column."""
        t, size = self._tiling, self._size
        if t.rows == 1 or t.tiles_across == 1:
            down, across = ("0", "block") if t.rows == 1 else ("block", "0")
        else:
            tiles = size("tiles_across", t.tiles_across)
            down, across = f"block / {tiles}", f"block % {tiles}"
        values = {"tile_down": down, "tile_across": across}
        # A tile that one step of the threads just covers has a size that follows from the code.
        height, width = str(t.threads_down), str(t.threads_across * t.lanes)
        if t.tile_rows != t.threads_down:
            height = size("tile_rows", t.tile_rows)
        if t.tile_columns != t.threads_across * t.lanes:
            width = size("tile_columns", t.tile_columns)
        end = rows = size("batch_rows", t.batch_rows) if t.rows != 1 else f"({self._int})1"
        values["first_row"] = f"tile_down * {height}"
        if t.batch_rows != t.rows:
            tiles = size("tiles_down_a_batch", t.tiles_down_a_batch)
            values["first_row"] = f"tile_down / {tiles} * {rows} + tile_down % {tiles} * {height}"
            end = f"(tile_down / {tiles} + 1) * {rows}"
        values["end_row"] = f"smaller(first_row + {height}, {end})"
        values["first_column"] = f"tile_across * {width}"
        values["end_column"] = f"smaller(first_column + {width}, {size('columns', t.columns)})"
        values["own_column"] = f"first_column + threadIdx.x % {t.threads_across} * {t.lanes}"
        lines = [f"const {self._int} {name} = {text};" for name, text in values.items()]
        if not t.holds_rows:
            return [*lines, "const bool has_column = true;"]
        return lines + self._clamped("column")

    def _clamped(self, name: str) -> list[str]:
        """A thread past the end of a tile works on the first entry, and keeps nothing of it.

        So it loads only valid memory, and takes part in each reduction. Without any, it can leave.
        """
        lines = [f"const bool has_{name} = own_{name} < end_{name};"]
        if not self._nest.last_phase and not self._nest.column_results:
            lines.append(f"if (!has_{name}) return;")
        return [*lines, f"const {self._int} {name} = has_{name} ? own_{name} : first_{name};"]

    def _over_rows(self, lines: list[str]) -> list[str]:
        """Every thread goes round the loop equally often, since it may hold barriers."""
        t = self._tiling
        is_loop = not always(t.tile_rows, t.threads_down)
        own = f"{'top' if is_loop else 'first_row'} + threadIdx.x / {t.threads_across}"
        lines = [f"const {self._int} own_row = {own};", *self._clamped("row"), *lines]
        loop = f"for ({self._int} top = first_row; top < end_row; top += {t.threads_down})"
        return _block(loop, lines) if is_loop else lines

    def _over_columns(self, lines: list[str]) -> list[str]:
        if self._tiling.holds_rows or not lines:
            return lines
        step = self._tiling.threads_across * self._tiling.lanes
        loop = f"for ({self._int} column = own_column; column < end_column; column += {step})"
        return _block(loop, lines)

    def _phase(self, phase: int) -> list[str]:
        nest, numbers = self._nest, self._nest.in_phase(phase)
        lines = self._define(n for n in numbers if Varies.COLUMN not in nest.variation[n])
        terms = {}
        for n in nest.in_phase(phase + 1):
            if (reduction := nest.instructions[n]).op == "Reduce":
                accumulator, start = _reduction(reduction.attrs["combine"], reduction.dtype)
                lines += [f"{accumulator} r{n};", f"r{n}.{start}"]
                terms[n] = reduction.operands[0]
        if not self._tiling.holds_rows:
            stores = [r.instruction for r in nest.element_results if nest.phase_of(r) == phase]
            numbers = nest.needed_for([*terms.values(), *stores])
        numbers = [n for n in numbers if Varies.COLUMN in nest.variation[n]]
        return lines + self._over_columns(self._lanes(phase, numbers, terms))

    def _lanes(self, phase: int, numbers: list[int], terms: dict[int, int]) -> list[str]:
        """A thread's work on its lanes: all loads of vectors, a loop over the lanes, all stores."""
        nest, before, after = self._nest, [], []
        for n in sorted(self._arrays.intersection(numbers)):
            before.append(f"{c.value_type(nest.instructions[n].dtype)} v{n}[{self._tiling.lanes}];")
        before += self._define(n for n in numbers if not nest.is_in_lane_loop(n))
        inside = self._define(filter(nest.is_in_lane_loop, numbers))
        inside += [f"if (has_column) r{n}.add({self._name(term)});" for n, term in terms.items()]
        for k, result in enumerate(nest.column_results):
            if nest.phase_of(result) == phase:
                inside.append(f"if (has_row) c{k}[j].add({self._name(result.instruction)});")
        for k, result in enumerate(nest.element_results):
            if nest.phase_of(result) != phase:
                continue
            target, store = result.member.target, "if (has_row && has_column)"
            value = c.stored(target.dtype, self._name(result.instruction))
            self._elements_moved[target] += hint(result.member.domain.size)
            if start := nest.addressing.vector_start(result.position):
                before.append(f"{self._vector_type(target)} s{k};")
                inside.append(f"s{k}.lanes[j] = {value};")
                after.append(f"{store} {self._vector(target, start)} = s{k};")
            else:
                inside.append(f"{store} {self._element(target, result.position)} = {value};")
        return before + (_block(self._each_lane, inside) if inside else []) + after

    # The results of reductions

    def _row_stores(self) -> list[str]:
        """The first thread of a row stores what belongs to the row as a whole."""
        t, results, stores = self._tiling, self._nest.row_results, []
        for member, instruction, position in results:
            target = member.target
            self._elements_moved[target] += target.numel_hint
            if member.domain.tile_columns and t.tiles_across != 1:
                tiles = self._size("tiles_across", t.tiles_across)
                element = f"{self._pointer(target, 0)[0]}[row * {tiles} + tile_across]"
            else:
                element = self._element(target, position)
            stores.append(f"{element} = {c.stored(target.dtype, self._name(instruction))};")
        if not stores:
            return []
        # The other threads of the row read the old state too.
        is_in_place = any(result.member.overwrites is not None for result in results)
        first = f"if (has_row && threadIdx.x % {t.threads_across} == 0)"
        return ["__syncthreads();"] * is_in_place + _block(first, stores)

    def _column_store(self, name: str, target: Value) -> list[str]:
        across, vector = self._tiling.threads_across, self._vector_type(target)
        self._elements_moved[target] += target.numel_hint
        address = f"{self._pointer(target, 0)[0]} + tile_down * columns + column"
        return [
            f"{vector} {name}_total;",
            f"{self._each_lane} {name}_total.lanes[j] = {name}[j].total<{across}, {THREADS}>();",
            f"if (has_column && threadIdx.x < {across}) *({vector} *)({address}) = {name}_total;",
        ]

    # Instructions

    def _name(self, number: int) -> str:
        instruction = self._nest.instructions[number]
        if instruction.op == "Number":
            value = instruction.attrs["number"]
            is_size = varies(value)
            return (
                self._number(value, "int64_t")
                if is_size
                else CUDA_C.literal(value, instruction.dtype)
            )
        if number in self._nest.vector_starts:
            return c.loaded(instruction.dtype, f"v{number}.lanes[j]")
        return f"v{number}[j]" if number in self._arrays else f"v{number}"

    def _define(self, numbers: Iterable[int]) -> list[str]:
        return [self._definition(n) for n in numbers if self._nest.instructions[n].op != "Number"]

    def _definition(self, number: int) -> str:
        nest, t = self._nest, self._tiling
        op, dtype, operands, attrs, buffer, position = nest.instructions[number]
        x = [self._name(operand) for operand in operands]
        if buffer is not None and position is not None:
            is_in_each_column = Varies.COLUMN in nest.variation[number]
            self._elements_moved[buffer] += hint(t.rows * (t.columns if is_in_each_column else 1))
            if start := nest.vector_starts.get(number):
                vector = self._vector(buffer, start)
                return f"const {self._vector_type(buffer)} v{number} = {vector};"
            text = c.loaded(dtype, self._element(buffer, position))
        elif position is not None:
            text = nest.addressing.text(position, self._name, self._number)
        elif op == "Clamp":
            text = f"clamp_index({x[0]}, {self._number(attrs['size'])})"
        elif op == "Reduce":
            text = f"r{number}.total<1, {t.threads_across}>()"
        else:
            text = CUDA_C.expression(op, dtype, nest.instructions[operands[-1]].dtype, x, attrs)
        declaration = "" if number in self._arrays else f"const {c.value_type(dtype)} "
        return f"{declaration}{self._name(number)} = {text};"

    # Memory and arguments

    def _element(self, buffer: Value, position: Index) -> str:
        return "{}[{}]".format(*self._address(buffer, position))

    def _vector(self, buffer: Value, start: Index) -> str:
        pointer, offset = self._address(buffer, start)
        return f"*({self._vector_type(buffer)} *)({pointer} + ({offset}))"

    def _vector_type(self, buffer: Value) -> str:
        return f"Vector<{c.memory_type(buffer.dtype)}, {self._tiling.lanes}>"

    def _address(self, buffer: Value, position: Index) -> tuple[str, str]:
        pointer, start = self._pointer(buffer, position.offset)
        rest = Index(position.offset - start, position.terms)
        return pointer, self._nest.addressing.text(rest, self._name, self._number)

    def _pointer(self, buffer: Value, offset: int) -> tuple[str, int]:
        """A pointer's name, and the element that it starts at: near the first access, aligned."""
        if buffer not in self._pointers:
            k, element = len(self._pointers), c.memory_type(buffer.dtype)
            self._pointers[buffer] = k, _aligned(offset, self._tiling.lanes)
            self._arguments.append(f"{element} *const p{k} = global<{element}>(pointers[{k}]);")
        k, start = self._pointers[buffer]
        return f"p{k}", start

    def _number(self, size: int, c_type: str = "") -> str:
        """An int as it is. The host computes a symbolic size, and the kernel gets the result."""
        if not varies(size):
            return str(size)
        name = self._numbers.setdefault((size, c_type), f"n{len(self._numbers)}")
        return self._size(name, size, c_type)

    def _size(self, name: str, size: int, c_type: str = "") -> str:
        """The variable for an extent, which the kernel gets as an argument."""
        if name not in self._sizes:
            self._arguments.append(
                f"const {c_type or self._int} {name} = sizes[{len(self._sizes)}];"
            )
            self._sizes[name] = size
        return name
