"""A weight gradient by Winograd's minimal filtering, which trades multiplications for small transforms.

Along one axis, a block of m outputs reads m + r - 1 inputs through r taps. As polynomials evaluated at that
many points, their convolution is one product per point. With X = Bᵀ x and Y = A dy,  dw = Gᵀ (Xᵀ Y).

A longer or strided kernel is cut into pieces of r taps, `stride` apart, which are stacked as channels. A 3x3
layer takes a quarter of the multiplications, for about ten times the rounding error.

The cells of a block mix, and cancel only up to rounding. A weight gradient sums over all of them anyway, but
in a forward pass or an input gradient a result would depend on cells outside its window.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._core.cases import Layer
from ..._core.conv_problem import Map, Problem
from ..._core.methods import Method
from .. import rows, tiles
from ..kernels import by_map

# Taken in this order, with infinity last, they keep the transforms' entries and so the rounding small.
POINTS = (0, 1, -1, 1 / 2, -2, 2, -1 / 2)
# Rounding multiplies across axes, so each of two gets fewer points than one alone.
MAX_POINTS = {1: 8, 2: 6}
# Fewer points make smaller blocks, and fewer transformed weights.
POINT_LIMITS = (8, 4, 3)
# Making and reading one of those takes as long as this many multiplications.
WEIGHT_COST = 20
# The transformed weights are large, so a layer needs this many blocks to repay them, and a tile wants more.
MIN_BLOCKS, MIN_TILE_BLOCKS = 48, 128
# With this many weights to a point, a tile wants twice as many.
LARGE_MATRIX = 1 << 15


class _Pieces(NamedTuple):
    block: int  # outputs per block, `dilation` apart
    taps: int  # per piece, `stride` apart
    starts: tuple[int, ...]  # each piece's first tap
    grid: tuple[int, int]  # the blocks that cover the axis, and the dilation's interleaved copies of each

    @property
    def points(self) -> int:
        return self.block + self.taps - 1


class _Blocking(NamedTuple):
    """How a layer is cut into blocks."""

    problem: Problem
    axes: tuple[_Pieces, ...]
    blocks: int
    cost: float  # multiplications, transforms included, over the direct method's
    tile: int  # blocks per step


def blocking(problem: Problem, batch: int, inputs: int, outputs: int) -> _Blocking:
    """The cheapest. Large blocks save the most multiplications, but few blocks do not repay the weights."""

    def with_axes(axes: tuple[_Pieces, ...]) -> _Blocking:
        blocks = batch * math.prod(n for axis in axes for n in axis.grid)
        points, stacked = math.prod(a.points for a in axes), inputs * math.prod(len(a.starts) for a in axes)
        per_point = points * stacked + stacked * outputs + outputs * math.prod(a.block for a in axes)
        direct = batch * math.prod(problem.output_size) * problem.taps * inputs * outputs
        repays = blocks >= max(MIN_BLOCKS, (stacked + outputs) / 8)
        wanted = MIN_TILE_BLOCKS * (2 if stacked * outputs >= LARGE_MATRIX else 1)
        tile = tiles.length_for(points * (stacked + outputs), wanted)
        more_weights = (points * stacked - problem.taps * inputs) * outputs
        cost = (blocks * points * per_point + WEIGHT_COST * more_weights) / direct if repays else math.inf
        return _Blocking(problem, axes, blocks, cost, tile)

    return min((with_axes(_axes(problem, points)) for points in POINT_LIMITS), key=lambda each: each.cost)


def weight_grad(x: Array, dy: Array, problem: Problem) -> Array:
    cut = blocking(problem, len(x), x.shape[-1], dy.shape[-1])
    (of_x, of_w, of_y), taps = _transforms(cut.axes, x.dtype), _taps(cut)

    def step(tile: tiles.Tile, sums: Array) -> Array:
        x_rows, y_rows = _rows(tile, cut)
        return sums + _evaluate(x, of_x, x_rows).mT @ _evaluate(dy, of_y, y_rows)

    sums = jnp.zeros((len(of_x), taps.shape[1] * x.shape[-1], dy.shape[-1]), x.dtype)
    sums = tiles.for_each(cut.blocks, cut.tile, step, sums)
    dw = of_w.T @ sums.reshape(len(sums), -1)
    if not _is_one_piece(cut):
        dw = rows.add_at(jnp.zeros((problem.taps, x.shape[-1] * dy.shape[-1]), x.dtype), taps, dw)
    return dw.reshape(*problem.kernel_size, x.shape[-1], -1)


def _evaluate(source: Array, transform: np.ndarray, numbers: Array) -> Array:
    """Transforms the rows `numbers (cells, blocks, ...)` into `(points, blocks, channels)`."""
    values = jnp.matmul(transform, rows.take_unfused(rows.table(source), numbers).reshape(len(numbers), -1))
    return values.reshape(len(transform), numbers.shape[1], -1)


def _is_one_piece(cut: _Blocking) -> bool:
    """If so, the weights are in order, and need no copy."""
    return all(len(axis.starts) == 1 and axis.taps == k for axis, k in zip(cut.axes, cut.problem.kernel_size))


@functools.lru_cache
def _axes(problem: Problem, most_points: int) -> tuple[_Pieces, ...]:
    """Per axis, the blocks and pieces with the fewest products. At most two axes are transformed."""
    axes = list(zip(problem.output_size, problem.kernel_size, problem.stride, problem.dilation))
    transformed = [index for index, (_, k, stride, _) in enumerate(axes) if k > stride][-2:]

    def best(size: int, k: int, stride: int, dilation: int, points: int) -> _Pieces:
        choices = []
        for taps in range(1, points + 1):
            starts = tuple(tap for tap in range(k) if tap // stride % taps == 0)
            for block in range(1, points - taps + 2):
                choices.append(_Pieces(block, taps, starts, (math.ceil(size / (block * dilation)), dilation)))
        return min(choices, key=lambda axis: axis.points * len(axis.starts) * axis.grid[0])

    points = min(most_points, MAX_POINTS.get(len(transformed), 1))
    return tuple(best(*axis, points if index in transformed else 1) for index, axis in enumerate(axes))


def _rows(tile: tiles.Tile, cut: _Blocking) -> tuple[Array, Array]:
    """The rows of x `(points, blocks, pieces)` and of y `(cells, blocks, 1)` that these blocks touch."""
    problem, axes = cut.problem, cut.axes
    image, place = rows.unravel(tile.numbers[None, :, None], tuple(n for axis in axes for n in axis.grid))

    def cells(sides: Iterable[int]) -> list[Array]:
        parts = zip(axes, place[::2], place[1::2], _grid(map(range, sides)), problem.dilation)
        return [(block * axis.block + i[:, None, None]) * d + copy for axis, block, copy, i, d in parts]

    starts = list(_grid(axis.starts for axis in axes)[:, None, None])
    x_rows = rows.source_row(image, cells(axis.points for axis in axes), starts, problem)
    y_rows = rows.ravel(image, cells(axis.block for axis in axes), problem.output_size)
    fresh = tile.fresh[None, :, None]
    return jnp.where(fresh, x_rows, rows.OUTSIDE), jnp.where(fresh, y_rows, rows.OUTSIDE)


def _taps(cut: _Blocking) -> Array:
    """`(taps of a piece, pieces)`: their numbers in the kernel."""
    problem, axes = cut.problem, cut.axes
    parts = zip(_grid(range(a.taps) for a in axes), _grid(a.starts for a in axes), problem.stride)
    taps = [jnp.asarray(j[:, None] * stride + start) for j, start, stride in parts]
    return rows.ravel(jnp.int32(0), taps, problem.kernel_size)


def _grid(values: Iterable[Iterable[int]]) -> np.ndarray:
    """`(axes, combinations)`."""
    return np.array(list(itertools.product(*values)), np.int32).T


@functools.lru_cache
def _transforms(axes: tuple[_Pieces, ...], dtype: np.dtype) -> list[Any]:
    """Bᵀ, G and A for all axes at once: as one matrix product each, they run faster than as sums."""

    def matrices(axis: _Pieces) -> tuple[np.ndarray, ...]:
        def evaluation(terms: int) -> np.ndarray:
            return np.vstack(
                [np.vander(POINTS[: axis.points - 1], terms, increasing=True), np.eye(terms)[-1]]
            )

        return np.linalg.inv(evaluation(axis.points)).T, evaluation(axis.taps), evaluation(axis.block)

    return [functools.reduce(np.kron, each).astype(dtype) for each in zip(*map(matrices, axes))]


def _is_right(layer: Layer) -> bool:
    problem = layer.problem
    overlaps = any(map(operator.gt, problem.kernel_size, problem.stride))
    may_round = set(layer.problem.precision) == {lax.Precision.DEFAULT}
    is_dense_gradient = layer.map is Map.WEIGHT_GRAD and layer.groups == 1
    return layer.can_loop and is_dense_gradient and may_round and overlaps and problem.reads_every_cell


METHOD = Method("winograd", by_map(weight_grad=weight_grad), _is_right)
