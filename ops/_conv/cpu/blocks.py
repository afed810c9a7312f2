"""A grouped layer as a loop over dense ones.

Narrow groups are merged into blocks with a block-diagonal weight. Multiplying its zeros costs less than
running matrix products too narrow for the vector lanes.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .. import stock
from ..geometry import Map, Problem, Solver
from . import tiles

# Groups are merged until a block has about this many channels on its narrower side, or on its wider.
NARROW_SIDE, WIDE_SIDE = 16, 32


def solve(problem: Problem, lhs: Array, rhs: Array, dense: Solver) -> Array:
    groups, shape = problem.geometry.groups, problem.result_shape(lhs.shape, rhs.shape)
    inputs, outputs = problem.group_channels(lhs.shape, rhs.shape)
    merged = tiles.even_length(
        groups, min(NARROW_SIDE // min(inputs, outputs), WIDE_SIDE // max(inputs, outputs))
    )
    diagonal = np.kron(np.eye(merged, dtype=bool), np.ones((inputs, outputs), bool))
    block = problem.with_groups(1)

    def read(is_weight: bool, array: Array, first: Array) -> Array:
        width = array.shape[-1] // groups
        part = tiles.get(array, first * width, merged * width, axis=array.ndim - 1)
        return jnp.where(diagonal, jnp.tile(part, (merged, 1)), 0) if is_weight else part

    def loop(lhs: Array, rhs: Array) -> Array:
        def step(first: Array, _: Array, __: Array, result: Array) -> Array:
            part = dense(block, read(False, lhs, first), read(problem.map is not Map.WEIGHT_GRAD, rhs, first))
            if problem.map is Map.WEIGHT_GRAD:
                part = jnp.where(diagonal, part, 0).reshape(*shape[:-2], merged, inputs, -1).sum(-3)
            return tiles.put(result, first * (shape[-1] // groups), part, axis=len(shape) - 1)

        return tiles.for_each(groups, merged, step, jnp.zeros(shape, lhs.dtype))

    if merged == 1 or problem.map is Map.WEIGHT_GRAD:
        return loop(lhs, rhs)
    # Times a zero, one group's NaN or infinity would reach the others: under vmap, other models.
    return lax.cond(
        jnp.isfinite(lhs.sum()), loop, lambda *operands: stock.solve(problem, *operands), lhs, rhs
    )
