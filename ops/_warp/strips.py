"""The image's gradient on a CPU, whose scatter stores all that it adds and pays for every index.

So a loop takes the points of all examples in strips that stay in the cache, and a point's neighbours along
the last axis, which lie side by side, share one index.
"""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core import xla
from .._core.masks import keep_real
from .neighbours import Points, Sampler

STRIP_ELEMENTS, STRIP_POINTS = 1 << 17, 1 << 15


def spread_in_strips(sampler: Sampler, grid: Array, dy: Array) -> Array:
    (examples, points, channels), cells = dy.shape, math.prod(sampler.size)
    count, width = examples * points, min(sampler.taps, sampler.size[-1])
    length = min(max(STRIP_ELEMENTS // channels, 1), STRIP_POINTS, count)
    numbers = lax.ScatterDimensionNumbers((1,), (), (0,))

    def starts(line: int, coordinates: Array, example: Array) -> Array:
        return (example * cells + _line(sampler, line, width, coordinates)[0]) * channels

    def weights(line: int, coordinates: Array) -> Array:
        return _line(sampler, line, width, coordinates)[1]

    def add(strip: Array, total: Array) -> Array:
        first = jnp.minimum(strip * length, count - length).astype(np.int32)
        point = first + lax.iota(np.int32, length)
        own_grid, own_dy = (
            lax.dynamic_slice_in_dim(lax.collapse(a, 0, 2), first, length) for a in (grid, dy)
        )
        is_new = point >= strip * length  # the last strip repeats some points, which as NaN add nothing
        coordinates = xla.unfused(lambda new, own: jnp.where(new, own.T, np.nan), is_new, own_grid)
        for line in range(sampler.taps ** (len(sampler.size) - 1)):
            start = xla.unfused(
                functools.partial(starts, line), coordinates, lax.div(point, np.int32(points))
            )
            weight = xla.unfused(functools.partial(weights, line), coordinates)
            shares = xla.unfused(_shares, weight, own_dy).reshape(length, -1)
            total = lax.scatter_add(total, start[:, None], shares, numbers, mode="promise_in_bounds")
        return total

    total = lax.fori_loop(0, -(-count // length), add, jnp.zeros(examples * cells * channels, grid.dtype))
    return total.reshape(examples, cells, channels).astype(dy.dtype)


def _shares(weights: Array, dy: Array) -> Array:
    weights = weights.T[..., None]
    return keep_real(~jnp.isnan(weights), dy[:, None] * weights)


def _line(sampler: Sampler, number: int, width: int, coordinates: Array) -> tuple[Array, Array]:
    """The first of `width` cells that hold a line of neighbours, and their weights: NaN for no neighbour."""
    points, own = Points(sampler, coordinates.T), slice(number * sampler.taps, (number + 1) * sampler.taps)
    neighbours, weights = list(points.neighbours())[own], points.weights()[own]
    start = functools.reduce(jnp.minimum, (cell for cell, _ in neighbours))
    start = jnp.minimum(start, math.prod(sampler.size) - width)
    hits = [
        is_real & (cell == start + np.arange(width, dtype=np.int32)[:, None]) for cell, is_real in neighbours
    ]
    return start, jnp.where(
        functools.reduce(jnp.logical_or, hits), sum(map(keep_real, hits, weights)), np.nan
    )
