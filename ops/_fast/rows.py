"""Reads and writes an image as a table of rows, one row of channels per cell.

Padding, stride, dilation and rank all become arithmetic on row numbers. No padded copy is made, a
tile is any run of cells, and a program's size depends on neither the batch nor the tap count.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.checks import Ints
from .._core.conv_problem import Problem
from .._core.faults import unfused
from .._core.images import rows_at
from .tiles import Tile, repeat

OUTSIDE = -1
# A running sum's rounding grows with its length, so a loop has at most this many steps, and loops nest.
MAX_STEPS = 16


def table(image: Array) -> Array:
    return image.reshape(-1, image.shape[-1])


def unravel(cells: Array, size: Ints) -> tuple[Array, list[Array]]:
    """Splits row numbers into the image's number and one coordinate per axis."""
    coordinates: list[Array] = []
    for extent in reversed(size):
        outer = lax.div(cells, np.int32(extent))
        coordinates.insert(0, cells - outer * extent)
        cells = outer
    return cells, coordinates


def ravel(image: Array, coordinates: Sequence[Array], size: Ints) -> Array:
    """Row numbers, with `OUTSIDE` for coordinates that lie in the padding."""
    row, inside = image, jnp.bool_(True)
    for coordinate, extent in zip(coordinates, size):
        row = row * extent + coordinate
        inside &= coordinate.astype(np.uint32) < extent  # a negative coordinate wraps to a huge one
    return jnp.where(inside, row, OUTSIDE)


def source_row(image: Array, cell: Sequence[Array], tap: Sequence[Any], problem: Problem) -> Array:
    """The input row that an output cell reads through a tap, both given by their coordinates."""
    axes = zip(cell, tap, problem.stride, problem.dilation, problem.low)
    source = [p * stride + (k * dilation - low) for p, k, stride, dilation, low in axes]
    return ravel(image, source, problem.input_size)


def window_rows(cells: Array, problem: Problem) -> Array:
    """`(cells, taps)`: all the input rows that these output cells read."""
    taps = np.indices(problem.kernel_size, np.int32).reshape(problem.rank, 1, problem.taps)
    return source_row(*unravel(cells[:, None], problem.output_size), list(taps), problem)


def fresh_window_rows(tile: Tile, problem: Problem) -> Array:
    return jnp.where(tile.fresh[:, None], window_rows(tile.numbers, problem), OUTSIDE)


def take_clamped(table: Array, rows: Array) -> Array:
    """`table[rows]`, with the nearest row for a number that is out of range."""
    return rows_at(table, rows[..., None], "clip")


def take(table: Array, rows: Array) -> Array:
    """`table[rows]`, with zeros for negative row numbers."""
    return jnp.where(rows[..., None] >= 0, take_clamped(table, rows), 0)


def add_at(table: Array, rows: Array, values: Array) -> Array:
    """Adds `values` to `table[rows]` in order, and drops those with negative row numbers."""
    numbers = lax.ScatterDimensionNumbers((1, 2), (), (0,))  # XLA's own form; it copies any other into it
    return lax.scatter_add(table, rows.reshape(-1, 1), values.reshape(rows.size, 1, -1), numbers, mode="drop")


def take_unfused(table: Array, rows: Array) -> Array:
    """`take`, for a result that is reshaped next: fused with that, it would divide at every element."""
    return unfused(take, table, rows.ravel())


def take_runs(table: Array, rows: Array, length: int) -> Array:
    """As `take_unfused`, but `length` rows from each of `rows` on, which must all be in the table."""
    numbers, width = lax.GatherDimensionNumbers((1,), (), (0,)), table.shape[1]

    def runs(table: Array, rows: Array) -> Array:
        return lax.gather(table.ravel(), rows[:, None] * width, numbers, (length * width,), mode="clip")

    return unfused(runs, table, rows.ravel())


def over_taps(
    read: Callable[[Array], Any], combine: Callable[..., Any], identity: Any, count: int, most: int
) -> Any:
    """Combines `read(tap)` for `count` taps, in passes that each fuse at `most` so many.

    The last passes may read past `count`, where `read` must give the scalar `identity`, or a tuple of them.
    """
    read, passes = jax.jit(read, inline=True), math.ceil(count / most)
    fused, depth = math.ceil(count / passes), next(n for n in itertools.count(1) if MAX_STEPS**n >= passes)
    steps = next(n for n in itertools.count(1) if n**depth >= passes)
    like = jax.eval_shape(read, np.int32(0))

    def loop(depth: int, outer: Any) -> Any:
        def add(step: Array, total: Any) -> Any:
            index = outer * steps + step
            terms = [loop(depth - 1, index)] if depth > 1 else [read(index * fused + n) for n in range(fused)]
            return functools.reduce(combine, terms, total)

        return repeat(steps, add, jax.tree.map(lambda value, a: jnp.full(a.shape, value), identity, like))

    return loop(depth, 0)
