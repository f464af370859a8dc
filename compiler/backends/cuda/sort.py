"""Lowers TopK to a stable sort: by the kernels of `sort.cuh`, or by a network of standard ops.

ONNX Runtime's own CUDA kernels mix up ties, and return indices out of range beside an infinity.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from poptorch_like.compiler.backends.cuda.kernels import HAND_WRITTEN, kernel_source
from poptorch_like.compiler.backends.cuda.tiling import (
    THREADS,
    ceil_div,
    next_power_of_two,
    word_type,
)
from poptorch_like.compiler.codegen.expressions import value_type
from poptorch_like.compiler.passes.manager import rewritten
from poptorch_like.ops.ir import Builder, Graph, Node, TensorType, Value
from poptorch_like.ops.ir.builder import neutral
from poptorch_like.ops.ir.size import hint, varies

_SORT = Path(__file__).with_name("sort.cuh").read_text()
_FEWEST_SLOTS, _MOST_SLOTS = 2 * THREADS, 2048
"""The entries that one block sorts in shared memory."""

RowSort = Callable[[Builder, Value, int, bool], Sequence[Value]]
"""From keys `[rows, length]`, a count and whether to descend, to the first keys and indices."""


def call_sorts(graph: Graph) -> Graph:
    """Afterwards each TopK is a few calls of `sort.cuh`."""
    return _with_row_sort(graph, _merge_sort)


def sort_by_network(graph: Graph) -> Graph:
    """Afterwards each TopK is a bitonic network of comparisons."""
    return _with_row_sort(graph, bitonic_sort)


def _with_row_sort(graph: Graph, sort: RowSort) -> Graph:
    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Sequence[Value]:
        last = inputs[0].rank - 1
        axis = node.attrs.get("axis", last) % (last + 1)
        keys, count = g.move_axis(inputs[0], axis, last), node.outputs[0].shape[axis]
        rows = g.reshape(keys, (-1, keys.shape[last]))
        rows = g.cast(rows, word_type(rows.dtype))
        results = sort(g, rows, count, bool(node.attrs.get("largest", 1)))
        shaped = (g.move_axis(g.reshape(x, (*keys.shape[:-1], count)), last, axis) for x in results)
        return [g.cast(new, old.dtype) for new, old in zip(shaped, node.outputs, strict=True)]

    return rewritten(graph, {"TopK"}, rewrite)


def _merge_sort(g: Builder, keys: Value, count: int, descending: bool) -> Sequence[Value]:
    def launch(
        function: str, inputs: Sequence[Value], run: int, blocks: int, *sizes: int, total: int = 0
    ) -> Sequence[Value]:
        """The call that sorts runs of `run` entries, and keeps up to `count` of each."""
        length, kept = inputs[0].shape[1], min(run, count)
        total = total or length // run * kept + min(length % run, kept)
        types = [TensorType(dtype, (rows, total)) for dtype in (keys.dtype, torch.int64)]
        elements = [value_type(x.dtype) for x in (*map(TensorType.of, inputs), *types)]
        pointers = [f"global<{element}>(a.pointers[{i}])" for i, element in enumerate(elements)]
        call = f"    {function}<{str(descending).lower()}>({', '.join(pointers)}, a.sizes);"
        sizes = (rows, length, total, kept, *sizes)
        name, source = kernel_source(_SORT, call, len(pointers), len(sizes))
        grid = {"blocks": blocks, "threads": THREADS}
        return g.emit(HAND_WRITTEN, inputs, types, name=name, source=source, sizes=sizes, **grid)

    rows, length = keys.shape
    # A guard holds a length that varies to one run, so that has room to spare.
    room = max(8 * hint(length), _FEWEST_SLOTS) if varies(length) else length
    width = min(next_power_of_two(room), _MOST_SLOTS)
    if varies(length) and length <= width:
        return launch("sort_runs", [keys], width, rows, width, width, total=count)
    slots = max(width, _FEWEST_SLOTS)
    blocks = ceil_div(rows * ceil_div(length, width) * width, slots)
    entries = launch("sort_runs", [keys], width, blocks, width, slots)
    width = min(width, count)
    while entries[0].shape[1] > count or width < count:
        entries = launch(
            "merge_runs", entries, 2 * width, ceil_div(entries[0].numel, THREADS), width
        )
        width = min(2 * width, count)
    return entries


def bitonic_sort(g: Builder, keys: Value, count: int, descending: bool) -> Sequence[Value]:
    """A `RowSort` for keys without NaN. Once runs hold `count` entries, a merge keeps only half."""
    rows, length = keys.shape
    width, kept = next_power_of_two(length), next_power_of_two(count)
    # Padding ties with the worst key at most, and then loses by its index.
    worst = neutral("Max" if descending else "Min", keys.dtype)
    keys = g.concat([keys, g.full((rows, width - length), worst, keys.dtype)], 1)
    entries = [keys, g.expand(g.iota(width), (rows, width))]
    run = 1
    while run < width:
        entries, apart = _exchanged(g, entries, run, descending, mirrored=True), run // 2
        if run == kept:
            entries, width = [g.slice(x, 1, 0, 1) for x in entries], width // 2
        else:
            run *= 2
        while apart:
            entries, apart = _exchanged(g, entries, apart, descending), apart // 2
    return [g.slice(g.reshape(x, (rows, kept)), 1, 0, count) for x in entries]


def _exchanged(
    g: Builder, entries: Sequence[Value], run: int, descending: bool, mirrored: bool = False
) -> list[Value]:
    """Each entry meets one of the neighbouring run, and the first of the two goes to the left."""
    shape = (-1, 2, run)
    own = key, index = [g.reshape(x, shape) for x in entries]
    flipped = (g.flip(g.reshape(x, (-1, 2 * run)) if mirrored else x, [1]) for x in own)
    others = other_key, other_index = [g.reshape(x, shape) for x in flipped]
    beats = key > other_key if descending else key < other_key
    is_first = beats | (key.eq(other_key) & (index < other_index))
    stays = is_first ^ g.iota(2, trailing=1).eq(1)
    return [g.where(stays, a, b) for a, b in zip(own, others, strict=True)]
