"""Sampling on a CPU, whose scatter stores all that it adds and pays for every index.

So for the image's gradient, a loop takes the points of all examples in strips that stay in the cache, and a
point's neighbours along the last axis, which lie side by side, share one index. Sums of samples go slice
by slice, since a CPU also stores all that it sums.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._core.checks import are_known
from ..._core.faults import unfused
from ..._core.masks import keep_real
from ..._core.methods import Method
from ..._core.samples import IMAGE, RESULT, Samples
from ...neighbours import Points, Sampling
from ...sampling import add_spread, in_slot
from .. import tiles

STRIP_ELEMENTS, STRIP_POINTS = 1 << 17, 1 << 15


def _spread_in_strips(case: Samples, grid: Array, dy: Array) -> Array:
    sampling = case.problem
    (examples, points, channels), cells = dy.shape, math.prod(sampling.size)
    count, width = examples * points, min(sampling.taps, sampling.size[-1])
    numbers = lax.ScatterDimensionNumbers((1,), (), (0,))

    def starts(line: int, coordinates: Array, example: Array) -> Array:
        return (example * cells + _line(sampling, line, width, coordinates)[0]) * channels

    def weights(line: int, coordinates: Array) -> Array:
        return _line(sampling, line, width, coordinates)[1]

    def add(strip: tiles.Tile, total: Array) -> Array:
        own_grid, own_dy = (strip.get(lax.collapse(array, 0, 2)) for array in (grid, dy))
        # The last strip repeats some points, which as NaN add nothing.
        coordinates = unfused(lambda new, own: jnp.where(new, own.T, np.nan), strip.fresh, own_grid)
        for line in range(sampling.taps ** (len(sampling.size) - 1)):
            start = unfused(
                functools.partial(starts, line), coordinates, lax.div(strip.numbers, np.int32(points))
            )
            weight = unfused(functools.partial(weights, line), coordinates)
            shares = unfused(_shares, weight, own_dy).reshape(strip.length, -1)
            total = lax.scatter_add(total, start[:, None], shares, numbers, mode="promise_in_bounds")
        return total

    total = jnp.zeros(examples * cells * channels, grid.dtype)
    total = tiles.for_each(count, min(STRIP_ELEMENTS // channels, STRIP_POINTS), add, total)
    return total.reshape(examples, cells, channels).astype(dy.dtype)


def _shares(weights: Array, dy: Array) -> Array:
    weights = weights.T[..., None]
    return keep_real(~jnp.isnan(weights), dy[:, None] * weights)


def _line(sampling: Sampling, number: int, width: int, coordinates: Array) -> tuple[Array, Array]:
    """The first of `width` cells that hold a line of neighbours, and their weights: NaN for no neighbour."""
    points, own = Points(sampling, coordinates.T), slice(number * sampling.taps, (number + 1) * sampling.taps)
    neighbours, weights = list(points.neighbours())[own], points.weights()[own]
    start = functools.reduce(jnp.minimum, (cell for cell, _ in neighbours))
    start = jnp.minimum(start, math.prod(sampling.size) - width)
    hits = [
        is_real & (cell == start + np.arange(width, dtype=np.int32)[:, None]) for cell, is_real in neighbours
    ]
    return start, jnp.where(
        functools.reduce(jnp.logical_or, hits), sum(map(keep_real, hits, weights)), np.nan
    )


def _in_slices(case: Samples, grid: Array, *slots: Array) -> Array:
    """The plain method on a few results of every example at a time, with all their heads."""
    sampling, (like,) = case.problem, case.result_types(case.problem, *map(jax.typeof, (grid, *slots)))
    (examples, _, channels), points = slots[0].shape, sampling.summed * sampling.heads
    count, images = grid.shape[1] // points, int(sampling.wanted != IMAGE)

    def step(tile: tiles.Tile, result: Array) -> Array:
        own_grid, *others = (tile.get(a, 1, a.shape[1] // count) for a in (grid, *slots[images:]))
        if sampling.wanted == IMAGE:  # the last slice repeats some points, which as NaN add nothing
            own_grid = jnp.where(jnp.repeat(tile.fresh, points)[:, None], own_grid, np.nan)
            return add_spread(sampling, result, own_grid, *others)
        own = _apart(case, own_grid, slots[0], *others)
        return tile.put(result, own, 1, sampling.heads if sampling.wanted == RESULT else points)

    result = jnp.zeros(like.shape, grid.dtype if sampling.wanted == IMAGE else like.dtype)
    length = tiles.TILE_ELEMENTS // (examples * points * channels)
    return tiles.for_each(count, length, step, result).astype(like.dtype)


def _apart(case: Samples, *arrays: Array) -> Array:
    """Or a CPU stores the neighbours that two slots share. It would copy an operand with an axis of 1."""

    def of_squeezed(*squeezed: Array) -> Array:
        return _squeezed(in_slot(case, *(a.reshape(own.shape) for a, own in zip(squeezed, arrays))))

    (like,) = case.result_types(case.problem, *map(jax.typeof, arrays))
    return unfused(of_squeezed, *map(_squeezed, arrays)).reshape(like.shape)


def _squeezed(array: Array) -> Array:
    """`jnp.squeeze` refuses a symbolic shape."""
    return array.reshape([size for size in array.shape if size != 1])


def _fits_strips(case: Samples) -> bool:
    _, dy, *moves = case.types
    sizes = dy.size, dy.shape[0] * math.prod(case.problem.size) * dy.shape[2]
    return (
        case.is_warp
        and case.problem.wanted == IMAGE
        and not moves
        and are_known(*sizes)
        and max(sizes) < 1 << 30
    )


def _fits_slices(case: Samples) -> bool:
    return not case.is_warp and are_known(*(each.size for each in case.types))


SLICES = Method("slices", _in_slices, _fits_slices)
STRIPS, TAPS = Method("strips", _spread_in_strips, _fits_strips), Method("taps", _apart)
