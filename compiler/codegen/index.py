"""Index expressions: positions in a tensor, written as sums of loop variables.

A loop nest starts as one flat loop over its elements. Where a view needs a quotient or a remainder
of that position, the loop is split in two instead, so that nearly every address is affine.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple, TypeVar

from poptorch_like.ops.ir import Node, Shape
from poptorch_like.ops.ir.graph import contiguous_strides
from poptorch_like.ops.ir.size import always, by_magnitude, divides, is_zero

T = TypeVar("T")


class Loop(NamedTuple):
    """A loop variable. One iteration of it passes `stride` elements of the nest."""

    stride: int
    size: int


class Digit(NamedTuple):
    """`of // divisor % size`, where no split could avoid it."""

    of: Index
    divisor: int
    size: int


class Loaded(NamedTuple):
    """An index that comes from data: the result of an instruction, clamped to `size`."""

    instruction: int
    size: int
    tag: None = None
    """Keeps it from comparing equal to a `Loop`."""


Atom = Loop | Digit | Loaded


class Split(Exception):
    """The nest needs a loop of this stride; split it there and start again."""

    def __init__(self, stride: int) -> None:
        self.stride = stride


class Index(NamedTuple):
    offset: int
    terms: frozenset[tuple[Atom, int]]

    @classmethod
    def sum(cls, offset: int, parts: Iterable[tuple[Index, int]]) -> Index:
        """`offset` plus each index times its factor."""
        terms: dict[Atom, int] = {}
        for index, factor in parts:
            offset += index.offset * factor
            for atom, step in index.terms:
                terms[atom] = terms.get(atom, 0) + step * factor
        return cls(offset, frozenset(term for term in terms.items() if not is_zero(term[1])))

    @classmethod
    def of(cls, atom: Atom) -> Index:
        return cls(0, frozenset({(atom, 1)}))

    def bounds(self) -> tuple[int, int]:
        low = high = self.offset
        for atom, step in self.terms:
            low += min(step, 0) * (atom.size - 1)
            high += max(step, 0) * (atom.size - 1)
        return low, high

    def without(self, loops: Container[Atom]) -> Index:
        return Index(self.offset, frozenset(term for term in self.terms if term[0] not in loops))

    def split(self, size: int) -> tuple[Index, Index]:
        """The quotient and the remainder by `size`."""
        whole = frozenset((atom, step // size) for atom, step in self.terms if divides(size, step))
        rest = Index(
            self.offset, frozenset(term for term in self.terms if not divides(size, term[1]))
        )
        low, high = rest.bounds()
        carry = low // size
        if always(high + 1, (carry + 1) * size):
            return Index(carry, whole), Index(self.offset - carry * size, rest.terms)
        for atom, step in rest.terms:
            if isinstance(atom, Loop) and divides(step, size):
                inner = size // abs(step)
                if inner != atom.size and divides(inner, atom.size):
                    raise Split(atom.stride * inner)
        rest = Index(self.offset - carry * size, rest.terms)
        quotient = Digit(rest, size, high // size - carry + 1)
        return Index(carry, whole | {(quotient, 1)}), Index.of(Digit(rest, 1, size))

    def partitions(self, loops: Sequence[Loop], total: int) -> int:
        """Into how many equal parts the nest and a buffer of `total` elements both divide,
        so that each part of the nest stays within its own part of the buffer."""
        steps, parts = dict(self.terms), 1
        for loop in loops:
            step = steps.pop(loop, 0)
            low, high = Index(self.offset, frozenset(steps.items())).bounds()
            if step * loop.size != total or not (always(0, low) and always(high + 1, step)):
                break
            parts, total = parts * loop.size, step
        return parts


ZERO = Index(0, frozenset())


def loops_of(splits: Iterable[int]) -> list[Loop]:
    """The loops between these strides, outermost first. They include 1 and the nest's size."""
    pairs = itertools.pairwise(sorted(splits, key=by_magnitude, reverse=True))
    return [Loop(inner, outer // inner) for outer, inner in pairs]


def flat_position(loops: Sequence[Loop]) -> Index:
    return Index(0, frozenset((loop, loop.stride) for loop in loops))


def with_splits(
    splits: set[int], attempt: Callable[[Index], T]
) -> tuple[frozenset[int], list[Loop], T]:
    """Run `attempt` on the nest's position, splitting loops until it needs no more splits."""
    while True:
        loops = loops_of(splits)
        try:
            return frozenset(splits), loops, attempt(flat_position(loops))
        except Split as split:
            splits = splits | {split.stride}


def nested(splits: Iterable[int]) -> bool:
    """Whether one nest can have all these splits."""
    return all(itertools.starmap(divides, itertools.pairwise(sorted(splits, key=by_magnitude))))


class View(NamedTuple):
    """Maps a row-major position to `offset` plus each coordinate times its stride."""

    dims: tuple[tuple[int, int], ...]
    offset: int = 0

    @classmethod
    def of(cls, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> View:
        dims: list[tuple[int, int]] = []
        for size, stride in zip(shape, strides, strict=True):
            if dims and dims[-1][1] == size * stride:
                dims[-1] = (dims[-1][0] * size, stride)
            elif size != 1:
                dims.append((size, stride))
        return cls(tuple(dims), offset)

    def at(self, position: Index) -> Index:
        return _mapped(self, position)


@functools.lru_cache(4096)
def _mapped(view: View, position: Index) -> Index:
    parts = []
    for size, stride in view.dims[:0:-1]:
        position, coordinate = position.split(size)
        parts.append((coordinate, stride))
    return Index.sum(view.offset, parts + [(position, stride) for _, stride in view.dims[:1]])


@functools.lru_cache(4096)
def broadcasting(source: Shape, shape: Shape) -> View:
    """From a position in `shape` to the one in `source` that broadcasts to it."""
    strides = [0 if n == 1 else s for n, s in zip(source, contiguous_strides(source), strict=True)]
    return View.of(shape, [0] * (len(shape) - len(source)) + strides)


def source_position(node: Node, position: Index) -> Index:
    """Where a view node's element lies in its input."""
    source, shape, attrs = node.inputs[0].shape, node.output.shape, node.attrs
    strides = list(contiguous_strides(source))
    match node.op:
        case "Reshape":
            return position
        case "Expand":
            view = broadcasting(source, shape)
        case "Transpose":
            view = View.of(shape, [strides[axis] for axis in attrs["perm"]])
        case "Slice":
            offset = strides[attrs["axis"]] * attrs["start"]
            strides[attrs["axis"]] *= attrs["step"]
            view = View.of(shape, strides, offset)
        case _:
            view = View.of(shape, attrs["strides"], attrs["offset"])
    return view.at(position)
