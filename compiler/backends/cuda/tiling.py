"""How the elements of a loop nest are shared out among blocks and threads.

A nest is a matrix of rows and columns. A block takes one tile of it. Its threads form a smaller
matrix that steps over the tile, and each thread takes a few neighbouring columns, its lanes, so
that it can load and store 16 bytes at once. Nothing here depends on the device, so every GPU adds
up a sum in the same order.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from poptorch_like.ops.ir.size import always, hint, varies

THREADS = 256
"""The threads of every block, so that any two nests can share a launch."""
WARP = 32
FULL_GRID = 1024
"""Blocks that keep the multiprocessors of a large GPU busy."""
SMALL_GRID = 256
"""Blocks that give each multiprocessor of a large GPU some work."""
NARROW_TILE = 64
"""The columns of a tile that is tall. In half precision they make up a cache line."""
MOST_LANES = 16
_LEAST_LIKELY = 32


def ceil_div(a: int, b: int) -> int:
    """Unlike `ceiling_divide`, this gives exactly 1 for any symbolic size divided by itself."""
    return -(-a // b)


def next_power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def word_type(dtype: torch.dtype) -> torch.dtype:
    """The dtype of 32 bits or more in which kernels combine and shuffle elements of `dtype`."""
    if dtype.itemsize >= 4:
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int32


def likely(size: int) -> int:
    """The size that heuristics plan for. One that varies may grow far beyond a small hint."""
    return max(hint(size), _LEAST_LIKELY) if varies(size) else size


def lanes_to_hold(columns: int) -> int | None:
    """The fewest lanes with which a block's threads hold a whole row, if there are any such."""
    if varies(columns):
        return None
    lanes = next_power_of_two(ceil_div(columns, THREADS))
    return lanes if lanes <= MOST_LANES and columns % lanes == 0 else None


class Domain(NamedTuple):
    """The elements of a nest, and what its reductions ask of the tiles. A 0 asks for nothing."""

    size: int
    columns: int = 0
    tile_columns: int = 0
    """The columns that one result of a reduction along the rows covers."""
    tile_rows: int = 0
    """The rows that one result of a reduction down the columns covers."""
    batch_rows: int = 0
    """No tile crosses a multiple of this many rows."""

    @property
    def reduces_whole_rows(self) -> bool:
        return self.tile_columns == self.columns and bool(self.columns)

    def joined(self, other: Domain) -> Domain | None:
        """The domain of a nest that does the work of both, if there can be one."""
        if any(a and b and a != b for a, b in zip(self, other, strict=True)):
            return None
        both = Domain(*(a or b for a, b in zip(self, other, strict=True)))
        # To reduce both ways, a thread must keep to the same columns in each row.
        if both.tile_columns and both.tile_rows:
            return both if both.reduces_whole_rows and lanes_to_hold(both.columns) else None
        return both


class Tiling(NamedTuple):
    rows: int
    columns: int
    batch_rows: int
    tile_rows: int
    tile_columns: int
    lanes: int
    threads_across: int
    """The threads that share a row."""

    @classmethod
    def of(cls, domain: Domain, lanes: int) -> Tiling:
        """The tiling for `lanes`, which divides the columns."""
        size, columns, tile_columns, tile_rows, batch_rows = domain
        if not columns:
            return cls(1, size, 1, 1, THREADS * lanes, lanes, THREADS)
        width = likely(tile_columns) or min(likely(columns), NARROW_TILE)
        across = next_power_of_two(ceil_div(width, lanes))
        if tile_rows and not tile_columns:  # A flat tile leaves threads over to make it wider.
            spare = THREADS // next_power_of_two(likely(tile_rows))
            across = max(across, min(spare, next_power_of_two(ceil_div(likely(columns), lanes))))
        if not (tile_rows or tile_columns):  # A transposing copy needs several rows in each warp.
            across = min(across, max(16 // lanes, 4))
        rows = size // columns
        across = THREADS if rows == 1 else min(across, THREADS)
        tile_rows, tile_columns = tile_rows or THREADS // across, tile_columns or across * lanes
        return cls(rows, columns, batch_rows or rows, tile_rows, tile_columns, lanes, across)

    @property
    def threads_down(self) -> int:
        return THREADS // self.threads_across

    @property
    def holds_rows(self) -> bool:
        """Whether one step of the threads covers a tile's width, so values stay in registers."""
        return always(self.tile_columns, self.threads_across * self.lanes)

    @property
    def tiles_across(self) -> int:
        return ceil_div(self.columns, self.tile_columns)

    @property
    def tiles_down_a_batch(self) -> int:
        return ceil_div(self.batch_rows, self.tile_rows)

    @property
    def blocks(self) -> int:
        batches = self.rows // self.batch_rows
        return math.prod((batches, self.tiles_down_a_batch, self.tiles_across))
