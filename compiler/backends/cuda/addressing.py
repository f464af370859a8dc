"""Prints the positions in a CUDA loop nest, in terms of a thread's `row`, `column` and lane `j`."""

import enum
from collections.abc import Callable, Sequence

from poptorch_like.compiler.backends.cuda.tiling import Tiling
from poptorch_like.compiler.codegen.index import Atom, Digit, Index, Loaded, Loop
from poptorch_like.ops.ir.size import divides, is_zero, varies

Number = Callable[[int], str]
"""Spells a size: an int as it is, and a symbolic one by the argument that holds it."""


class Varies(enum.Flag):
    """The coordinates of a thread that a value depends on."""

    NEVER = 0
    ROW = enum.auto()
    COLUMN = enum.auto()
    LANE = enum.auto()


class Addressing:
    """`variation` has an entry for each instruction so far, which an index may refer to.

    Strides are compared by division, which needs no guard on a symbolic one.
    """

    def __init__(
        self, tiling: Tiling, loops: Sequence[Loop], variation: Sequence[Varies], index_type: str
    ) -> None:
        self._lanes, self._variation, self._index_type = tiling.lanes, variation, index_type
        rows = [loop for loop in loops if divides(tiling.columns, loop.stride)]
        lanes = [loop for loop in loops if not divides(tiling.lanes, loop.stride)]
        self._lane_terms = {(loop, loop.stride) for loop in lanes}
        # Each coordinate's loops, outermost first, and the elements that one unit of it passes.
        self._coordinates = {
            "row": (rows, tiling.columns),
            "column": ([loop for loop in loops if loop not in rows + lanes], 1),
            "j": (lanes, 1),
        }

    def varies(self, index: Index) -> Varies:
        found = Varies.NEVER
        for atom, _ in self._simplified(index).terms:
            if isinstance(atom, Digit):
                found |= self.varies(atom.of)
            elif isinstance(atom, Loaded):
                found |= self._variation[atom.instruction]
            elif atom in self._coordinates["row"][0]:
                found |= Varies.ROW
            else:
                is_lane = atom in self._coordinates["j"][0]
                found |= Varies.COLUMN | (Varies.LANE if is_lane else Varies.NEVER)
        return found

    def vector_start(self, index: Index) -> Index | None:
        """The position of lane 0, if the lanes are neighbours in memory and start aligned."""
        index = self._simplified(index)
        start = Index(index.offset, index.terms - self._lane_terms)
        steps = (start.offset, *(step for _, step in start.terms))
        if not self._lane_terms <= index.terms or not all(divides(self._lanes, x) for x in steps):
            return None
        return None if Varies.LANE in self.varies(start) else start

    def text(self, index: Index, name_of: Callable[[int], str], number: Number) -> str:
        """`name_of` gives the variable that holds an instruction's result."""
        index = self._simplified(index)
        steps, terms = dict(index.terms), []
        for name, (loops, unit) in self._coordinates.items():
            # Where the loops of a coordinate go on as one, the coordinate itself will do.
            whole, stride = (steps.get(loops[0], 0) * unit, loops[0].stride) if loops else (0, 1)
            factor = whole // stride if divides(stride, whole) else 0
            is_one = (is_zero(steps.get(x, 0) * unit - factor * x.stride) for x in loops)
            if not is_zero(factor) and all(is_one):
                steps = {atom: step for atom, step in steps.items() if atom not in loops}
                terms.append(self._times(name, factor, number))
        terms += sorted(
            self._times(self._name(atom, name_of, number), step, number)
            for atom, step in steps.items()
        )
        return " + ".join(terms + [number(index.offset)] * (not is_zero(index.offset) or not terms))

    def _name(self, atom: Atom, name_of: Callable[[int], str], number: Number) -> str:
        if isinstance(atom, Digit):
            inner = self.text(atom.of, name_of, number)
            return (
                f"digit(({self._index_type})({inner}), {number(atom.divisor)}, {number(atom.size)})"
            )
        if isinstance(atom, Loaded):
            return f"({self._index_type}){name_of(atom.instruction)}"
        name, (loops, unit) = next(item for item in self._coordinates.items() if atom in item[1][0])
        # The outermost loop's size is left out, so nests that differ only in it share their code.
        if atom == loops[0]:
            return f"quotient({name}, {number(atom.stride // unit)})"
        return f"digit({name}, {number(atom.stride // unit)}, {number(atom.size)})"

    def _simplified(self, index: Index) -> Index:
        """The index with the lanes taken out of each `Digit` that they cannot carry into."""
        lanes, parts = self._lanes, []
        for atom, step in index.terms:
            part = Index.of(atom)
            start = self.vector_start(atom.of) if isinstance(atom, Digit) and lanes > 1 else None
            if isinstance(atom, Digit) and start is not None:
                if divides(lanes, atom.divisor):
                    part = Index.of(atom._replace(of=start))
                elif atom.divisor == 1 and divides(lanes, atom.size):
                    vector = Digit(start, lanes, atom.size // lanes)
                    part = Index(0, frozenset({(vector, lanes), *self._lane_terms}))
            parts.append((part, step))
        return Index.sum(index.offset, parts)

    def _times(self, name: str, factor: int, number: Number) -> str:
        # A lane is an `int` even where positions are not.
        is_long = self._index_type != "int" and not varies(factor)
        return name if factor == 1 else f"{name} * {number(factor)}{'LL' * is_long}"
