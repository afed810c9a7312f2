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
    merged = 1 if bands.pays(problem, inputs, outputs) else tiles.even_length(groups, about)
    block = problem.with_groups(1)

    def read(is_weight: bool, array: Array, first: Array) -> Array:
        width = array.shape[-1] // groups
        part = tiles.get(array, first * width, merged * width, axis=array.ndim - 1)
        return diagonal.spread(part, merged, merged) if is_weight else part

    def loop(lhs: Array, rhs: Array) -> Array:
        def step(first: Array, _: Array, __: Array, result: Array) -> Array:
            part = dense(block, read(False, lhs, first), read(problem.map is not Map.WEIGHT_GRAD, rhs, first))
            if problem.map is Map.WEIGHT_GRAD:
                part = diagonal.collect(part, merged, merged)
            return tiles.put(result, first * (shape[-1] // groups), part, axis=len(shape) - 1)

        return tiles.for_each(groups, merged, step, jnp.zeros(shape, lhs.dtype))

    if merged == 1 or problem.map is Map.WEIGHT_GRAD:
        return loop(lhs, rhs)
    return lax.cond(
        jnp.isfinite(lhs.sum()), loop, lambda *operands: stock.solve(problem, *operands), lhs, rhs
    )
