"""A grouped layer as a loop over dense ones. Narrow groups are merged first, to fill the vector lanes."""

import jax.numpy as jnp
from jax import Array, lax

from .. import diagonal, stock
from ..geometry import Map, Problem, Solver
from . import bands, tiles

# Groups are merged until a block has about this many channels on its narrower side, or on its wider.
NARROW_SIDE, WIDE_SIDE = 16, 32


def solve(problem: Problem, lhs: Array, rhs: Array, dense: Solver) -> Array:
    groups, shape = problem.geometry.groups, problem.result_shape(lhs.shape, rhs.shape)
    inputs, outputs = problem.group_channels(lhs.shape, rhs.shape)
    about = min(NARROW_SIDE // min(inputs, outputs), WIDE_SIDE // max(inputs, outputs))
    about = 1 if bands.pays(problem, inputs, outputs) else about
    is_weight_grad = problem.map is Map.WEIGHT_GRAD

    def loop(lhs: Array, rhs: Array) -> Array:
        def step(tile: tiles.Tile, result: Array) -> Array:
            left, right = (tile.get(array, -1, array.shape[-1] // groups) for array in (lhs, rhs))
            right = right if is_weight_grad else diagonal.spread(right, tile.length, tile.length)
            part = dense(problem.with_groups(1), left, right)
            part = diagonal.collect(part, tile.length, tile.length) if is_weight_grad else part
            return tile.put(result, part, -1, shape[-1] // groups)

        return tiles.for_each(groups, about, step, jnp.zeros(shape, lhs.dtype))

    if about <= 1 or is_weight_grad:
        return loop(lhs, rhs)
    return lax.cond(
        jnp.isfinite(lhs.sum()), loop, lambda *operands: stock.solve(problem, *operands), lhs, rhs
    )
