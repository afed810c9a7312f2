"""Matrix products with a tile of patches: the general method, for any stride and rank.

A patch is the `taps * I` inputs that one output cell reads from one group. With P the patches of a
tile, `y = P w`, `dw = Pᵀ dy`, and `dy wᵀ` is added back to where P came from. So a strided input
gradient multiplies no inserted zero.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from handgrad.ops._geometry import Geometry
from handgrad.ops._kernels import rows


def forward(x: Array, w: Array, geometry: Geometry) -> Array:
    table = x.reshape(-1, w.shape[-2])
    matrices = _by_group(w.reshape(-1, w.shape[-1]), geometry)  # (G, taps * I, O)
    shape = (len(x), *geometry.output_size, w.shape[-1])
    cells = int(np.prod(shape[:-1]))

    def step(start: Array, numbers: Array, _: Array, y: Array) -> Array:
        patches = rows.take(table, _patch_rows(numbers, geometry)).reshape(geometry.groups, len(numbers), -1)
        tile = (patches @ matrices).swapaxes(0, 1).reshape(len(numbers), -1)
        return lax.dynamic_update_slice_in_dim(y, tile, start, 0, allow_negative_indices=False)

    length = rows.tile_length(cells, geometry.taps * x.shape[-1] + w.shape[-1])
    return rows.for_each_tile(cells, length, step, jnp.zeros((cells, shape[-1]), x.dtype)).reshape(shape)


def input_grad(dy: Array, w: Array, geometry: Geometry) -> Array:
    matrices = _by_group(w.reshape(-1, w.shape[-1]), geometry)
    shape = (len(dy), *geometry.input_size, w.shape[-2] * geometry.groups)
    dy = dy.reshape(-1, dy.shape[-1])

    def step(start: Array, numbers: Array, fresh: Array, dx: Array) -> Array:
        patches = jnp.einsum("gto,gko->gtk", _tile(dy, start, len(numbers), geometry), matrices)
        return rows.add_at(dx, _patch_rows(numbers, geometry, fresh), patches)

    length = rows.tile_length(len(dy), geometry.taps * shape[-1] + w.shape[-1])
    zeros = jnp.zeros(shape, dy.dtype).reshape(-1, w.shape[-2])
    return rows.for_each_tile(len(dy), length, step, zeros).reshape(shape)


def weight_grad(x: Array, dy: Array, geometry: Geometry) -> Array:
    groups, inputs, outputs = geometry.groups, x.shape[-1] // geometry.groups, dy.shape[-1]
    table, dy = x.reshape(-1, inputs), dy.reshape(-1, outputs)

    def step(start: Array, numbers: Array, fresh: Array, dw: Array) -> Array:
        patches = rows.take(table, _patch_rows(numbers, geometry, fresh)).reshape(groups, len(numbers), -1)
        return dw + jnp.einsum("gto,gtk->gok", _tile(dy, start, len(numbers), geometry), patches)

    length = rows.tile_length(len(dy), geometry.taps * x.shape[-1] + outputs)
    zeros = jnp.zeros((groups, outputs // groups, geometry.taps * inputs), x.dtype)
    dw = rows.for_each_tile(len(dy), length, step, zeros)
    return dw.reshape(outputs, -1).T.reshape(*geometry.kernel_size, inputs, outputs)


def _patch_rows(numbers: Array, geometry: Geometry, fresh: Array | None = None) -> Array:
    """`(G, cells, taps)` row numbers, in a table that has one row per cell and group."""
    window = rows.window_rows(numbers, geometry)
    if fresh is not None:
        window = jnp.where(fresh[:, None], window, rows.OUTSIDE)
    return window[None] * geometry.groups + np.arange(geometry.groups, dtype=np.int32)[:, None, None]


def _by_group(matrix: Array, geometry: Geometry) -> Array:
    """`(rows, G * O)` to `(G, rows, O)`."""
    return matrix.reshape(len(matrix), geometry.groups, -1).swapaxes(0, 1)


def _tile(dy: Array, start: Array, length: int, geometry: Geometry) -> Array:
    return _by_group(lax.dynamic_slice_in_dim(dy, start, length, allow_negative_indices=False), geometry)
