"""Winograd's minimal filtering, for wide 2-D layers with a 3x3 kernel at stride 1.

A `BLOCK x BLOCK` square of y reads a `(BLOCK + 2)²` square of x. As polynomials evaluated at `BLOCK + 2`
points per axis, their convolution is one matrix product per point:

    y = Aᵀ [(Bᵀ x) · (G w)]        dw = Gᵀ [(Bᵀ x)ᵀ · (A dy)]

That is a quarter of the multiplications, for about ten times the rounding error.
"""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from handgrad.ops._geometry import Geometry, Ints
from handgrad.ops._kernels import rows, tiles

BLOCK = 4
# The last point is at infinity. These five keep the transforms' entries, and so the rounding, small.
POINTS = (0, 1, -1, 1 / 2, -2)
# A tile has at least this many blocks, and as many as channels, so that it outweighs the weights.
TILE_BLOCKS = 128
MIN_CHANNELS = 64


def pays_off(geometry: Geometry, batch: int, channels: int) -> bool:
    """Whether the products outweigh the transforms, with this many channels on the narrower side."""
    if geometry.kernel_size != (3, 3) or geometry.is_strided or channels < MIN_CHANNELS:
        return False
    blocks = _blocks_per_image(geometry)
    return 2 * batch * blocks >= channels and math.prod(geometry.output_size) >= 0.7 * blocks * BLOCK**2


def forward(x: Array, w: Array, geometry: Geometry) -> Array:
    of_x, of_w, of_y = _transforms(x.dtype)
    count, inputs, outputs = len(x) * _blocks_per_image(geometry), *w.shape[-2:]
    weights = (of_w @ w.reshape(9, -1)).reshape(-1, inputs, outputs)

    def step(start: Array, numbers: Array, fresh: Array, y: Array) -> Array:
        products = _evaluate(of_x, x, numbers, fresh, geometry, geometry.low) @ weights
        tile = of_y.T @ products.reshape(len(of_y), -1)
        return rows.add_at(y, _square(numbers, fresh, geometry, geometry.output_size, BLOCK, (0, 0)), tile)

    y = jnp.zeros((len(x), *geometry.output_size, outputs), x.dtype)
    return tiles.for_each(count, max(TILE_BLOCKS, inputs), step, rows.table(y)).reshape(y.shape)


def weight_grad(x: Array, dy: Array, geometry: Geometry) -> Array:
    of_x, of_w, of_y = _transforms(x.dtype)

    def step(start: Array, numbers: Array, fresh: Array, sums: Array) -> Array:
        left = _evaluate(of_x, x, numbers, fresh, geometry, geometry.low)
        return sums + left.swapaxes(1, 2) @ _evaluate(of_y, dy, numbers, fresh, geometry, (0, 0))

    sums = jnp.zeros((len(of_x), x.shape[-1], dy.shape[-1]), x.dtype)
    sums = tiles.for_each(len(x) * _blocks_per_image(geometry), max(TILE_BLOCKS, x.shape[-1]), step, sums)
    return (of_w.T @ sums.reshape(len(sums), -1)).reshape(3, 3, *sums.shape[1:])


def _grid(geometry: Geometry) -> Ints:
    """Per axis, the squares that cover it and the dilation's interleaved copies of each."""
    axes = zip(geometry.output_size, geometry.dilation)
    return tuple(n for size, d in axes for n in (math.ceil(size / (BLOCK * d)), d))


def _blocks_per_image(geometry: Geometry) -> int:
    return math.prod(_grid(geometry))


def _square(numbers: Array, fresh: Array, geometry: Geometry, size: Ints, side: int, low: Ints) -> Array:
    """`(side², blocks)`: the rows of each block's square, in an image of `size`."""
    image, (row, row_phase, column, column_phase) = rows.unravel(numbers[None], _grid(geometry))
    offsets = np.indices((side, side), np.int32).reshape(2, -1, 1)
    axes = zip((row, column), (row_phase, column_phase), offsets, geometry.dilation, low)
    cells = [(block * BLOCK + offset) * d + (phase - low) for block, phase, offset, d, low in axes]
    return jnp.where(fresh, rows.ravel(image, cells, size), rows.OUTSIDE)


def _evaluate(
    transform: np.ndarray, image: Array, numbers: Array, fresh: Array, geometry: Geometry, low: Ints
) -> Array:
    """`(points, blocks, channels)`."""
    square = _square(numbers, fresh, geometry, image.shape[1:3], math.isqrt(transform.shape[1]), low)
    values = jnp.matmul(transform, rows.take_unfused(rows.table(image), square).reshape(len(square), -1))
    return values.reshape(len(transform), len(numbers), -1)


@functools.cache
def _transforms(dtype: np.dtype) -> list[Any]:
    """Bᵀ, G and A for both axes at once: as one matrix product each, they run faster than as sums."""

    def evaluation(degree: int) -> np.ndarray:
        return np.vstack([np.vander(POINTS, degree, increasing=True), np.eye(degree)[-1]])

    per_axis = np.linalg.inv(evaluation(BLOCK + 2)).T, evaluation(3), evaluation(BLOCK)
    return [np.kron(matrix, matrix).astype(dtype) for matrix in per_axis]
