"""A grouped layer as a loop over dense ones.

Narrow groups are merged into blocks with a block-diagonal weight. Multiplying its zeros costs less than
running matrix products too narrow for the vector lanes.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from handgrad.ops._geometry import Map, Problem
from handgrad.ops._kernels import stock, tiles

# Groups are merged until a block has about this many channels on its narrower side, or on its wider.
NARROW_SIDE, WIDE_SIDE = 16, 32


def solve(problem: Problem, lhs: Array, rhs: Array, dense: Callable[[Problem, Array, Array], Array]) -> Array:
    groups, shape = problem.geometry.groups, problem.result_shape(lhs.shape, rhs.shape)
    inputs, outputs = problem.group_channels(lhs.shape, rhs.shape)
    merged = tiles.even_length(
        groups, min(NARROW_SIDE // min(inputs, outputs), WIDE_SIDE // max(inputs, outputs))
    )
    diagonal = np.kron(np.eye(merged, dtype=bool), np.ones((inputs, outputs), bool))
    block = problem._replace(geometry=problem.geometry.with_groups(1))

    def read(name: str, array: Array, first: Array) -> Array:
        width = array.shape[-1] // groups
        part = tiles.get(array, first * width, merged * width, axis=array.ndim - 1)
        return jnp.where(diagonal, jnp.tile(part, (merged, 1)), 0) if name == "w" else part

    def loop(lhs: Array, rhs: Array) -> Array:
        def step(first: Array, _: Array, __: Array, result: Array) -> Array:
            part = dense(block, *(read(*pair, first) for pair in zip(problem.map.operands, (lhs, rhs))))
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
