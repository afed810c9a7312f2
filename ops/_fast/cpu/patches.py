"""Matrix products with a tile of patches: the general method, for any stride and rank.

A patch is the `taps * I` inputs that one output cell reads. With P the patches of a
tile, `y = P w`, `dw = Pᵀ dy`, and `dy wᵀ` is added back to where P came from. So a strided input
gradient multiplies no inserted zero.
"""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from ..._core.conv_problem import Problem
from ..._core.methods import Method
from .. import hints, rows, tiles
from ..kernels import by_map

# With fewer rows than this, a matrix product spends its time repacking the weights.
MIN_TILE_ROWS = 512
# With more channels, one cell is long enough to gather quickly.
MAX_RUN_CHANNELS = 4


def forward(x: Array, w: Array, problem: Problem) -> Array:
    shape, patches_at = (len(x), *problem.output_size, w.shape[-1]), _gatherer(x, problem)

    def step(tile: tiles.Tile, y: Array) -> Array:
        return tile.put(y, patches_at(tile.numbers) @ rows.table(w))

    y = rows.table(jnp.zeros(shape, x.dtype))
    return tiles.for_each(len(y), _tile_rows(*rows.table(w).shape), step, y).reshape(shape)


def input_grad(dy: Array, w: Array, problem: Problem) -> Array:
    shape = (len(dy), *problem.input_size, w.shape[-2])
    dy, w = rows.table(dy), rows.table(w)

    def step(tile: tiles.Tile, dx: Array) -> Array:
        return rows.add_at(dx, rows.fresh_window_rows(tile, problem), tile.get(dy) @ w.T)

    dx = rows.table(jnp.zeros(shape, dy.dtype))
    return tiles.for_each(len(dy), _tile_rows(*w.shape), step, dx).reshape(shape)


def weight_grad(x: Array, dy: Array, problem: Problem) -> Array:
    patches_at, dy = _gatherer(x, problem), rows.table(dy)
    shape = problem.taps * x.shape[-1], dy.shape[1]
    # XLA copies whatever is transposed: either the patches, or dy and then dw.
    transposed = len(dy) > 2 * dy.shape[1]

    def step(tile: tiles.Tile, dw: Array) -> Array:
        patches, part = patches_at(tile.numbers), jnp.where(tile.fresh[:, None], tile.get(dy), 0)
        if not transposed:
            return dw + patches.T @ part
        # A wide product repays a real transpose, which gets it XLA's quicker kernel.
        return dw + (hints.as_written(part.T) if dy.shape[1] >= 128 else part.T) @ patches

    dw = jnp.zeros(shape[::-1] if transposed else shape, x.dtype)
    dw = tiles.for_each(len(dy), _tile_rows(*shape), step, dw)
    return (dw.T if transposed else dw).reshape(*problem.kernel_size, x.shape[-1], dy.shape[1])


def _gatherer(x: Array, problem: Problem) -> Callable[[Array], Array]:
    """From cell numbers to their patches. With few channels, a window's row is one run of a padded x."""
    *others, run = problem.kernel_size
    padding = [(low, high, 0) for low, high in zip(problem.low, problem.high)]
    size = tuple(n + low + high for n, (low, high, _) in zip(problem.input_size, padding))
    is_small = math.prod(size) <= 2 * math.prod(problem.input_size) and x.size < 2**30
    take: Callable[[Array, Array], Array] = rows.take_unfused
    if x.shape[-1] <= MAX_RUN_CHANNELS and run > 1 and problem.dilation[-1] == 1 and is_small:
        x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *padding, (0, 0, 0)])
        problem = problem._replace(input_size=size, kernel_size=(*others, 1), low=(0,) * len(size))
        take = functools.partial(rows.take_runs, length=run)
    return lambda cells: take(rows.table(x), rows.window_rows(cells, problem)).reshape(len(cells), -1)


def _tile_rows(*widths: int) -> int:
    return tiles.length_for(sum(widths), MIN_TILE_ROWS)


METHOD = Method(
    "patches", by_map(forward, input_grad, weight_grad), lambda layer: layer.can_loop and layer.groups == 1
)
