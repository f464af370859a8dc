"""Prints the addresses by which a loop nest's C function reaches memory.

The function takes `(char *const *p, int t, long n, const int64_t *s, JobQueue *queue)`.
`p` holds its pointers, `t` is the task, and `n` is the length of a lone loop. `s` has the
values of the variables in symbolic sizes. Offsets and such lengths are data, not code, so that
equal nests of different layers compile once.
"""

from collections.abc import Container
from typing import NamedTuple

from poptorch_like.compiler.backends.cpu.plan import Kernel
from poptorch_like.compiler.backends.cpu.statements import Statement
from poptorch_like.compiler.codegen import expressions as c
from poptorch_like.compiler.codegen.index import Atom, Digit, Index, Loaded, Loop
from poptorch_like.ops.ir import Value
from poptorch_like.ops.ir.size import divides, is_zero, varies


class Pointer(NamedTuple):
    """Task t gets the address of element `start + t * per_task` of `buffer`."""

    buffer: Value
    start: int
    per_task: int


class Function(NamedTuple):
    source: str
    pointers: list[Pointer]
    length: int = 0


class Addressing:
    """Splits a nest into the loops that number the tasks and those that one task runs."""

    def __init__(self, kernel: Kernel, statements: list[Statement], tasks: int) -> None:
        self.kernel, self.tasks = kernel, tasks
        self.partition = statements[0].size // tasks
        self.splits = {self.partition} | {
            split for statement in statements for split in statement.splits
        }
        self.pointers: list[Pointer] = []
        self.head: list[str] = []
        self._bases: dict[tuple[Value, int], int] = {}

    def settle(self, loops: list[Loop]) -> None:
        self.across = [loop for loop in loops if divides(self.partition, loop.stride)]
        self.loops = [loop for loop in loops if loop not in self.across]

    def locate(self, buffer: Value, index: Index, *, from_start: bool = False) -> tuple[str, Index]:
        """A pointer into `buffer`, and what is left of `index` to add to it."""
        steps = dict(index.terms)
        per_task = steps.get(self.across[-1], 0) if self.across else 0
        if all(
            is_zero(steps.get(loop, 0) * self.partition - per_task * loop.stride)
            for loop in self.across
        ):
            steps = {atom: step for atom, step in steps.items() if atom not in self.across}
        else:
            per_task = 0
        if (buffer, per_task) not in self._bases:
            number = self._bases[buffer, per_task] = len(self.pointers)
            self.pointers.append(Pointer(buffer, 0 if from_start else index.offset, per_task))
            element_type = c.memory_type(buffer.dtype)
            self.head.append(f"{element_type} *p{number} = ({element_type} *)p[{number}];")
        number = self._bases[buffer, per_task]
        return f"p{number}", Index(
            index.offset - self.pointers[number].start, frozenset(steps.items())
        )

    def text(self, index: Index, suffix: str = "L") -> str:
        terms = sorted(
            f"{self.name(atom)} * {step}{suffix * (not varies(step))}" for atom, step in index.terms
        )
        return " + ".join(terms + [str(index.offset)] * (not is_zero(index.offset) or not terms))

    def name(self, atom: Atom) -> str:
        if isinstance(atom, Digit):
            return f"(({self.text(atom.of)}) / {atom.divisor} % {atom.size})"
        if isinstance(atom, Loaded):
            return f"v{atom.instruction}"
        if atom in self.across:
            return f"(t / {atom.stride // self.partition} % {atom.size})"
        return f"i{self.loops.index(atom)}"

    def call(self, inside: Container[Atom], line: str, *located: tuple[str, Index]) -> Function:
        """A function that leaves the loops `inside` to the call in `line`, which has a `{}` for
        the start of each of `located`."""
        starts = (f"{pointer} + {self.text(at.without(inside))}" for pointer, at in located)
        outer = ((self.name(loop), loop.size) for loop in self.loops if loop not in inside)
        loops = [f"for (long {i} = 0; {i} < {size}; {i}++)" for i, size in outer]
        return Function("\n".join([*self.head, *loops, line.format(*starts)]), self.pointers)
