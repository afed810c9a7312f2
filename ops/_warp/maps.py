"""The three computations of sampling. An image is `(N, cells, C)`, and a result `(N, points, C)`."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.masks import keep_real
from .._pool.taps import rows_at
from .neighbours import Direction, Points, Sampler


def read(sampler: Sampler, grid: Array, x: Array, *moves: Array) -> Array:
    """The result, or its derivative as the points make each of the `moves`."""
    points = Points(sampler, grid)
    cells = _cells(points, x)
    y = cells[0] if sampler.method == "nearest" else _weighted(points, cells, _directions(moves))
    if moves or not jnp.issubdtype(x.dtype, jnp.floating):
        return y.astype(x.dtype)
    return jnp.where(points.is_nan[..., None], np.nan, keep_real(~points.is_beyond[..., None], y)).astype(
        x.dtype
    )


def slopes(sampler: Sampler, grid: Array, x: Array, dy: Array, *moves: Array) -> Array:
    """At each point, the gradient of `read`'s product with dy."""
    points, axes = Points(sampler, grid), reversed(range(len(sampler.size)))
    cells = _cells(points, x)
    terms = [dy * _weighted(points, cells, [*_directions(moves), {axis: 1}]) for axis in axes]
    zeros = [np.zeros((), grid.dtype)] * len(terms)
    if len(terms) == 1:
        sums = [terms[0].sum(-1)]
    else:  # in one reduction, the axes share their reads of x
        sums = lax.reduce(terms, zeros, lambda a, b: list(map(lax.add, a, b)), (2,))
    total = jnp.stack(sums, -1)
    return keep_real(~points.is_beyond[..., None] | jnp.isfinite(total), total)


def spread(sampler: Sampler, grid: Array, dy: Array, *moves: Array) -> Array:
    """The transpose of `read`."""
    total = jnp.zeros((dy.shape[0], math.prod(sampler.size), dy.shape[-1]), grid.dtype)
    numbers = lax.ScatterDimensionNumbers((2,), (1,), (1,), (0,), (0,))
    points = Points(sampler, grid)
    rows = jnp.stack([jnp.where(is_real, cell, -1) for cell, is_real in points.neighbours()], 2)
    shares = dy[:, :, None] * jnp.stack(points.weights(_directions(moves)), 2)[..., None]
    total = lax.scatter_add(
        total, lax.collapse(rows, 1, 3)[..., None], lax.collapse(shares, 1, 3), numbers, mode="drop"
    )
    return total.astype(dy.dtype)


def _cells(points: Points, x: Array) -> list[Array]:
    return [
        keep_real(is_real[..., None], rows_at(x, cell[..., None])) for cell, is_real in points.neighbours()
    ]


def _weighted(points: Points, cells: list[Array], directions: Sequence[Direction]) -> Array:
    weights = (weight[..., None] for weight in points.weights(directions))
    return functools.reduce(jnp.add, map(jnp.multiply, cells, weights))


def _directions(moves: Sequence[Array]) -> list[Direction]:
    return [dict(enumerate(reversed(jnp.unstack(move, axis=-1)))) for move in moves]
