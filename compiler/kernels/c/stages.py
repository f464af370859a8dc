"""A stage as the body of a C function `(char *const *p, int t, long n)`.

`p` holds its pointers, `t` is the task, and `n` is the length of a lone loop. Offsets and such
lengths are data, not code, so that equal stages of different layers compile once.
"""

import math
from typing import NamedTuple

import torch

from poptorch_like.compiler.kernels.body import Body, Instruction
from poptorch_like.compiler.kernels.c import expressions as c
from poptorch_like.compiler.kernels.index import (
    Atom,
    Digit,
    Index,
    Loaded,
    Loop,
    flat_position,
    loops_of,
)
from poptorch_like.compiler.kernels.plan import Kernel
from poptorch_like.compiler.kernels.statements import Product, Statement, with_cuts
from poptorch_like.ops.ir import Value
from poptorch_like.ops.ir.builder import neutral

_IN_REGISTERS = 128
"""Sums this few are kept in a local array while they grow."""
_LONG_SUM = 1 << 15
"""Longer float sums accumulate in double."""
_CLAUSES = {"Add": "+", "Mul": "*", "Max": "max", "Min": "min"}


class Pointer(NamedTuple):
    """Task t gets the address of element `start + t * per_task` of `buffer`."""

    buffer: Value
    start: int
    per_task: int


class Function(NamedTuple):
    source: str
    pointers: list[Pointer]
    length: int = 0


def stage_function(kernel: Kernel, stage: list[Statement]) -> Function:
    if isinstance(stage[0], Product):
        return _ProductCall(kernel, stage).function(stage[0])
    return _LoopNest(kernel, stage).function(stage)


class _Addressing:
    """Splits a nest into the loops that number the tasks and those that one task runs."""

    def __init__(self, kernel: Kernel, stage: list[Statement]) -> None:
        self.kernel = kernel
        self.share = stage[0].size // kernel.tasks
        self.cuts = {self.share} | {cut for statement in stage for cut in statement.cuts}
        self.pointers: list[Pointer] = []
        self.head: list[str] = []
        self._bases: dict[tuple[Value, int], int] = {}

    def settle(self, loops: list[Loop]) -> None:
        self.across = [loop for loop in loops if loop.weight >= self.share]
        self.loops = [loop for loop in loops if loop.weight < self.share]

    def locate(self, buffer: Value, index: Index, *, from_start: bool = False) -> tuple[str, Index]:
        """A pointer into `buffer`, and what is left of `index` to add to it."""
        steps = dict(index.terms)
        per_task = steps.get(self.across[-1], 0) if self.across else 0
        if all(steps.get(loop, 0) * self.share == per_task * loop.weight for loop in self.across):
            steps = {atom: step for atom, step in steps.items() if atom not in self.across}
        else:
            per_task = 0
        if (buffer, per_task) not in self._bases:
            number = self._bases[buffer, per_task] = len(self.pointers)
            self.pointers.append(Pointer(buffer, 0 if from_start else index.offset, per_task))
            kind = c.memory_type(buffer.dtype)
            self.head.append(f"{kind} *p{number} = ({kind} *)p[{number}];")
        number = self._bases[buffer, per_task]
        return f"p{number}", Index(
            index.offset - self.pointers[number].start, frozenset(steps.items())
        )

    def text(self, index: Index, suffix: str = "L") -> str:
        terms = sorted(f"{self.name(atom)} * {step}{suffix}" for atom, step in index.terms)
        return " + ".join(terms + [str(index.offset)] * (index.offset != 0 or not terms))

    def name(self, atom: Atom) -> str:
        if isinstance(atom, Digit):
            return f"(({self.text(atom.of)}) / {atom.divisor} % {atom.size})"
        if isinstance(atom, Loaded):
            return f"v{atom.instruction}"
        if atom in self.across:
            return f"(t / {atom.weight // self.share} % {atom.size})"
        return f"i{self.loops.index(atom)}"


class _ProductCall(_Addressing):
    def function(self, product: Product) -> Function:
        self.settle(loops_of(self.cuts))
        position = flat_position(self.across + self.loops)
        left, right, result = product.operands(Body(self.kernel.stored), position)
        located = [self.locate(*left), self.locate(*right), self.locate(product.target, result)]
        a, b, out = (dict(index.terms) for _, index in located)
        _, rows, panels, depth = product.dims

        def between(low: int, high: int) -> list[Loop]:
            return [loop for loop in self.loops if low <= loop.weight < high]

        def walk(loops: list[Loop]) -> str:
            dims = ", ".join(f"{{{loop.size}, {a.get(loop, 0)}}}" for loop in loops[::-1])
            count = math.prod(loop.size for loop in loops)
            return f"{{{count}, {len(loops)}, {{{dims or '{1, 0}'}}}}}"

        inner, across = between(1, depth), between(depth, depth * panels)
        steps = [b.get(loops[-1], 0) if loops else 0 for loops in (inner, across)]
        down = between(depth * panels, depth * panels * rows)
        shape = f"{walk(down)}, {walk(inner)}, {product.target.shape[-1]}, {steps[0]}, {steps[1]}"
        lines = [*self.head, f"static const Product shape = {{{shape}}};"]
        batch = between(depth * panels * rows, product.size)
        lines += [
            f"for (int {self.name(x)} = 0; {self.name(x)} < {x.size}; {self.name(x)}++)"
            for x in batch
        ]
        inside = {*inner, *across, *down}
        starts = (
            f"{pointer} + {self.text(Index(at.offset, frozenset(t for t in at.terms if t[0] not in inside)))}"
            for pointer, at in located
        )
        return Function(
            "\n".join([*lines, f"multiply(&shape, {', '.join(starts)});"]), self.pointers
        )


class _LoopNest(_Addressing):
    """Each line goes in the outermost loop that it can. Level 0 is outside all of them."""

    def function(self, stage: list[Statement]) -> Function:
        def attempt(position: Index) -> tuple[Body, list[tuple[int, Index]]]:
            body = Body(self.kernel.stored)
            return body, [statement.evaluate(body, position) for statement in stage]

        _, loops, (body, stores) = with_cuts(self.cuts, attempt)
        self.settle(loops)
        self._before: list[list[str]] = [[] for _ in range(len(self.loops) + 1)]
        self._after: list[list[str]] = [[] for _ in self._before]
        self._clauses: list[str] = []
        self._independent = True
        self._names: list[str] = []
        self._levels: list[int] = []
        for instruction in body.instructions:
            self._define(instruction, body)
        # All loads come before all stores, because an output may share an input's memory.
        for statement, (result, index) in zip(stage, stores, strict=True):
            if statement.target in self.kernel.scratch or statement.target in self.kernel.outputs:
                self._store(statement, self._names[result], index)
        return self._assemble()

    def _assemble(self) -> Function:
        lone = len(self.loops) == 1 and self.loops[0].size > 64
        lines = self.head + self._before[0]
        for level, loop in enumerate(self.loops, start=1):
            if level == len(self.loops) and self._independent:
                lines.append(" ".join(["#pragma omp simd", *self._clauses]))
            kind, i = "int" if loop.size < 2**31 else "long", self.name(loop)
            lines.append(
                f"for ({kind} {i} = 0; {i} < {f'({kind})n' if lone else loop.size}; {i}++) {{"
            )
            lines += self._before[level]
        for level in range(len(self.loops), 0, -1):
            lines += [*self._after[level], "}"]
        return Function(
            "\n".join(lines + self._after[0]), self.pointers, self.loops[0].size if lone else 0
        )

    def _level(self, index: Index) -> int:
        return max((self._atom_level(atom) for atom, _ in index.terms), default=0)

    def _atom_level(self, atom: Atom) -> int:
        if isinstance(atom, Digit):
            return self._level(atom.of)
        if isinstance(atom, Loaded):
            return self._levels[atom.instruction]
        return self.loops.index(atom) + 1 if atom in self.loops else 0

    def _define(self, instruction: Instruction, body: Body) -> None:
        op, dtype, operands, attrs, buffer, index = instruction
        name, x = f"v{len(self._names)}", [self._names[i] for i in operands]
        level = (
            max((self._levels[i] for i in operands), default=0)
            if index is None
            else self._level(index)
        )
        if op == "Number":
            name, text = c.literal(attrs["number"], dtype), ""
        elif buffer is not None and index is not None:
            pointer, rest = self.locate(buffer, index)
            text = c.loaded(dtype, f"{pointer}[{self.text(rest)}]")
        elif index is not None:
            text = self.text(index, "L" if dtype == torch.int64 else "")
        elif op == "Clamp":
            text = f"clamp_index({x[0]}, {attrs['size']})"
        else:
            text = c.expression(op, dtype, body.instructions[operands[-1]].dtype, x, attrs)
        if text:
            self._before[level].append(f"const {c.value_type(dtype)} {name} = {text};")
        self._names.append(name)
        self._levels.append(level)

    def _store(self, statement: Statement, value: str, index: Index) -> None:
        target, op, deepest = statement.target, statement.combine, len(self.loops)
        pointer, rest = self.locate(target, index, from_start=statement.fresh)
        chosen = [self._atom_level(atom) for atom, _ in rest.terms if not isinstance(atom, Loop)]
        self._independent &= deepest not in chosen
        level = self._level(rest)
        if op is None:
            self._independent &= level == deepest
            self._before[deepest].append(
                f"{pointer}[{self.text(rest)}] = {c.stored(target.dtype, value)};"
            )
            return
        if level < deepest:
            value = self._accumulate(op, target.dtype, value, level)
        count, visits = (
            target.numel // self.kernel.tasks,
            math.prod(x.size for x in self.loops[:level]),
        )
        is_fold = target.made_by("Fold") is not None
        if statement.fresh and (visits != count or is_fold):
            pointer = self._start_fresh(op, target.dtype, pointer, count)
        element = f"{pointer}[{self.text(rest)}]"
        if not statement.fresh or visits != count or is_fold:
            value = c.expression(op, target.dtype, target.dtype, [element, value], {})
        self._after[level].insert(self._accumulated_lines(level), f"{element} = {value};")

    def _accumulated_lines(self, level: int) -> int:
        """Where a store goes: at level 0, ahead of the copies out of local arrays."""
        return sum(not line.startswith("for") for line in self._after[level])

    def _start_fresh(self, op: str, dtype: torch.dtype, pointer: str, count: int) -> str:
        """Fill a task's share of the target with the neutral element; return where it grows."""
        home, each = pointer, f"for (long j = 0; j < {count}; j++)"
        if count <= _IN_REGISTERS:
            pointer = f"local_{home}"
            self.head.append(f"{c.value_type(dtype)} {pointer}[{count}];")
            self._after[0].append(f"{each} {home}[j] = {pointer}[j];")
        self.head.append(f"{each} {pointer}[j] = {c.literal(neutral(op, dtype), dtype)};")
        return pointer

    def _accumulate(self, op: str, dtype: torch.dtype, value: str, level: int) -> str:
        """Combine `value` over the loops inside `level`, in a register; return the result."""
        name, inner = f"a{len(self._clauses)}", self._before[-1]
        is_long = math.prod(loop.size for loop in self.loops[level:]) > _LONG_SUM
        wide = torch.float64 if dtype == torch.float32 and op == "Add" and is_long else dtype
        self._before[level].append(
            f"{c.value_type(wide)} {name} = {c.literal(neutral(op, wide), wide)};"
        )
        self._clauses.append(f"reduction({_CLAUSES[op]}:{name})")
        if op in ("Add", "Mul") or not dtype.is_floating_point:
            inner.append(f"{name} = {c.expression(op, wide, wide, [name, value], {})};")
            return name
        # A vector maximum drops NaN, so a flag remembers it.
        self._before[level].append(f"int {name}_nan = 0;")
        self._clauses.append(f"reduction(|:{name}_nan)")
        inner.append(f"{name} = {value} {'>' if op == 'Max' else '<'} {name} ? {value} : {name};")
        inner.append(f"{name}_nan |= {value} != {value};")
        return f"({name}_nan ? {c.literal(math.nan, dtype)} : {name})"
