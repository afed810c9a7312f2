"""Matrix products with a tile of patches: the general method, for any stride and rank.

A patch is the `taps * I` inputs that one output cell reads. With P the patches of a
tile, `y = P w`, `dw = Pᵀ dy`, and `dy wᵀ` is added back to where P came from. So a strided input
gradient multiplies no inserted zero.
"""

import jax.numpy as jnp
from jax import Array

from ..._core import xla
from ..geometry import Geometry, solver
from . import rows, tiles

# With fewer rows than this, a matrix product spends its time repacking the weights.
MIN_TILE_ROWS = 512


def forward(x: Array, w: Array, geometry: Geometry) -> Array:
    shape = (len(x), *geometry.output_size, w.shape[-1])

    def step(start: Array, numbers: Array, _: Array, y: Array) -> Array:
        patches = rows.take_unfused(rows.table(x), rows.window_rows(numbers, geometry))
        return tiles.put(y, start, patches.reshape(len(numbers), -1) @ rows.table(w))

    y = rows.table(jnp.zeros(shape, x.dtype))
    return tiles.for_each(len(y), _tile_rows(*rows.table(w).shape), step, y).reshape(shape)


def input_grad(dy: Array, w: Array, geometry: Geometry) -> Array:
    shape = (len(dy), *geometry.input_size, w.shape[-2])
    dy, w = rows.table(dy), rows.table(w)

    def step(start: Array, numbers: Array, fresh: Array, dx: Array) -> Array:
        return rows.add_at(
            dx, _fresh_rows(numbers, fresh, geometry), tiles.get(dy, start, len(numbers)) @ w.T
        )

    dx = rows.table(jnp.zeros(shape, dy.dtype))
    return tiles.for_each(len(dy), _tile_rows(*w.shape), step, dx).reshape(shape)


def weight_grad(x: Array, dy: Array, geometry: Geometry) -> Array:
    x, dy = rows.table(x), rows.table(dy)
    shape = geometry.taps * x.shape[1], dy.shape[1]
    # XLA copies whatever is transposed: either the patches, or dy and then dw.
    transposed = len(dy) > 2 * dy.shape[1]

    def step(start: Array, numbers: Array, fresh: Array, dw: Array) -> Array:
        patches = rows.take_unfused(x, _fresh_rows(numbers, fresh, geometry)).reshape(len(numbers), -1)
        tile = tiles.get(dy, start, len(numbers))
        if not transposed:
            return dw + patches.T @ tile
        # A wide product repays a real transpose, which gets it XLA's quicker kernel.
        return dw + (xla.as_written(tile.T) if dy.shape[1] >= 128 else tile.T) @ patches

    dw = jnp.zeros(shape[::-1] if transposed else shape, x.dtype)
    dw = tiles.for_each(len(dy), _tile_rows(*shape), step, dw)
    return (dw.T if transposed else dw).reshape(*geometry.kernel_size, x.shape[1], dy.shape[1])


def _tile_rows(*widths: int) -> int:
    return tiles.length_for(sum(widths), MIN_TILE_ROWS)


def _fresh_rows(numbers: Array, fresh: Array, geometry: Geometry) -> Array:
    return jnp.where(fresh[:, None], rows.window_rows(numbers, geometry), rows.OUTSIDE)


solve = solver(forward, input_grad, weight_grad)
