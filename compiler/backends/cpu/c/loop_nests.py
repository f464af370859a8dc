"""Prints statements that share one loop nest as a C function."""

import math
from collections.abc import Hashable

import torch

from poptorch_like.compiler.backends.cpu.c.addressing import Addressing, Function, Pointer
from poptorch_like.compiler.backends.cpu.c.calls import clearing_call, matmul_call, transposing_call
from poptorch_like.compiler.backends.cpu.plan import Kernel
from poptorch_like.compiler.backends.cpu.statements import Clear, MatMul, Statement
from poptorch_like.compiler.codegen import expressions as c
from poptorch_like.compiler.codegen.body import Body, Instruction
from poptorch_like.compiler.codegen.index import Atom, Digit, Index, Loaded, Loop, with_splits
from poptorch_like.ops.ir import Value
from poptorch_like.ops.ir.builder import neutral
from poptorch_like.ops.ir.size import always, hint, may_exceed, varies

_C = c.Dialect(
    infinity="__builtin_inff()",
    nan='__builtin_nanf("")',
    library_prefix="__builtin_",
    own_functions=frozenset({"Exp", "Log", "Tanh", "Erf"}),
    rounds_to_half=True,
)
_IN_REGISTERS = 128
"""Sums this few are kept in a local array while they grow."""
_MOST_UNROLLED, _LEAST_VECTOR = 160, 8
"""The instructions of an unrolled reduction, and the length of the loop around it."""
_CLAUSES = {"Add": "+", "Mul": "*", "Max": "max", "Min": "min"}


class NestPrinter:
    """Prints each loop nest once, however many layers run it on their own tensors."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[Function, dict[Value, int]]] = {}

    def function(self, kernel: Kernel, statements: list[Statement], tasks: int) -> Function:
        numbers: dict[Value, int] = {}
        uses = [numbers.setdefault(x, len(numbers)) for s in statements for x in s.values]
        forms = [(statement.form, statement.target in kernel.stored) for statement in statements]
        if (key := (tasks, *forms, *uses)) not in self._known:
            self._known[key] = _printed(kernel, statements, tasks), numbers
        (function, first_numbers), values = self._known[key], list(numbers)
        pointers = [Pointer(values[first_numbers[x]], *rest) for x, *rest in function.pointers]
        return function._replace(pointers=pointers)


def _printed(kernel: Kernel, statements: list[Statement], tasks: int) -> Function:
    if isinstance(statements[0], MatMul):
        return matmul_call(Addressing(kernel, statements, tasks), statements[0])
    if isinstance(statements[0], Clear):
        return clearing_call(statements[0])
    return _LoopNest(kernel, statements, tasks).function(statements)


class _LoopNest(Addressing):
    """Each line goes in the outermost loop that it can. Level 0 is outside all of them."""

    def function(self, statements: list[Statement]) -> Function:
        def attempt(position: Index) -> tuple[Body, list[tuple[int, Index]]]:
            body = Body(self.kernel.materialized)
            return body, [statement.evaluate(body, position) for statement in statements]

        _, loops, (body, stores) = with_splits(self.splits, attempt)
        self.settle(loops)
        if len(body.instructions) == len(statements) == 1 and statements[0].combine is None:
            call = transposing_call(self, body, self.locate(statements[0].target, stores[0][1]))
            if call is not None:
                return call
        self._unrolled = self._short_reductions(statements, body, stores[0][1])
        self.loops = [loop for loop in self.loops if loop not in self._unrolled] + self._unrolled
        self._before: list[list[str]] = [[] for _ in range(len(self.loops) + 1)]
        self._after: list[list[str]] = [[] for _ in self._before]
        self._copies_out: list[str] = []
        self._clauses: list[str] = []
        self._independent = True
        self._names: list[str] = []
        self._levels: list[int] = []
        for instruction in body.instructions:
            self._define(instruction, body)
        # All loads come before all stores, because an output may share an input's memory.
        for statement, (result, index) in zip(statements, stores, strict=True):
            if statement.target in self.kernel.stored:
                self._store(statement, self._names[result], index)
        return self._assemble()

    def _short_reductions(
        self, statements: list[Statement], body: Body, store: Index
    ) -> list[Loop]:
        """The loops of a reduction, such as a window's, to unroll inside the vectorised loop.

        The sum then grows in a register, in the same order as it would have in memory.
        """
        steps, (statement, *others) = dict(store.terms), statements
        if (
            others
            or not statement.combine
            or not self.loops
            or not set(steps) <= {*self.across, *self.loops}
        ):
            return []
        if steps.get(self.loops[-1]) != 1 or hint(self.loops[-1].size) < _LEAST_VECTOR:
            return []
        found: list[Loop] = []
        instructions = len(body.instructions)
        for loop in reversed([loop for loop in self.loops if loop not in steps]):
            instructions *= loop.size
            if varies(instructions) or instructions > _MOST_UNROLLED:
                break
            found.insert(0, loop)
        return found

    def _assemble(self) -> Function:
        lone = len(self.loops) == 1 and not always(self.loops[0].size, 64)
        lines = self.head + self._before[0]
        for level, loop in enumerate(self.loops, start=1):
            if loop in self._unrolled:
                lines.append(f"#pragma GCC unroll {loop.size}")
            elif level == len(self.loops) - len(self._unrolled) and self._independent:
                clauses = [] if self._unrolled else self._clauses
                lines.append(" ".join(["#pragma omp simd", *clauses]))
            c_type, i = "long" if may_exceed(loop.size, 2**31 - 1) else "int", self.name(loop)
            lines.append(
                f"for ({c_type} {i} = 0; {i} < {f'({c_type})n' if lone else loop.size}; {i}++) {{"
            )
            lines += self._before[level]
        for level in range(len(self.loops), 0, -1):
            lines += [*self._after[level], "}"]
        return Function(
            "\n".join(lines + self._after[0] + self._copies_out),
            self.pointers,
            self.loops[0].size if lone else 0,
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
            name, text = _C.literal(attrs["number"], dtype), ""
        elif buffer is not None and index is not None:
            pointer, rest = self.locate(buffer, index)
            text = c.loaded(dtype, f"{pointer}[{self.text(rest)}]")
        elif index is not None:
            text = self.text(index, "L" if dtype == torch.int64 else "")
        elif op == "Clamp":
            text = f"clamp_index({x[0]}, {attrs['size']})"
        else:
            text = _C.expression(op, dtype, body.instructions[operands[-1]].dtype, x, attrs)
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
            # A variable of a half type is rounded already.
            is_bfloat16 = target.dtype == torch.bfloat16
            stored = f"bits_of({value}) >> 16" if is_bfloat16 else c.stored(target.dtype, value)
            self._before[deepest].append(f"{pointer}[{self.text(rest)}] = {stored};")
            return
        if level < deepest:
            value = self._accumulate(op, target.dtype, value, level)
        count = target.numel // self.tasks
        visits = math.prod(loop.size for loop in self.loops[:level])
        # A reduction along rows finishes each element in one visit, so it needs no start value.
        in_one_visit = statement.fresh and visits == count and not target.made_by("Fold")
        if statement.fresh and not in_one_visit:
            pointer = self._start_fresh(op, target.dtype, pointer, count)
        element = f"{pointer}[{self.text(rest)}]"
        if not in_one_visit:
            value = _C.expression(op, target.dtype, target.dtype, [element, value], {})
        self._after[level].append(f"{element} = {value};")

    def _start_fresh(self, op: str, dtype: torch.dtype, pointer: str, count: int) -> str:
        """Fill a task's share of the target with the neutral element; return where it grows."""
        home, each = pointer, f"for (long j = 0; j < {count}; j++)"
        if always(count, _IN_REGISTERS):
            pointer = f"local_{home}"
            self.head.append(f"{c.value_type(dtype)} {pointer}[{count}];")
            self._copies_out.append(f"{each} {home}[j] = {pointer}[j];")
        self.head.append(f"{each} {pointer}[j] = {_C.literal(neutral(op, dtype), dtype)};")
        return pointer

    def _accumulate(self, op: str, dtype: torch.dtype, value: str, level: int) -> str:
        """Combine `value` over the loops inside `level`, in a register; return the result."""
        name, inner = f"a{len(self._clauses)}", self._before[-1]
        self._before[level].append(
            f"{c.value_type(dtype)} {name} = {_C.literal(neutral(op, dtype), dtype)};"
        )
        self._clauses.append(f"reduction({_CLAUSES[op]}:{name})")
        if op in ("Add", "Mul") or not dtype.is_floating_point:
            inner.append(f"{name} = {_C.expression(op, dtype, dtype, [name, value], {})};")
            return name
        # A vector maximum drops NaN, so a flag remembers it.
        self._before[level].append(f"int {name}_nan = 0;")
        self._clauses.append(f"reduction(|:{name}_nan)")
        inner.append(f"{name} = {value} {'>' if op == 'Max' else '<'} {name} ? {value} : {name};")
        inner.append(f"{name}_nan |= {value} != {value};")
        return f"({name}_nan ? {_C.literal(math.nan, dtype)} : {name})"
