"""A grouped layer as a loop over dense ones. Narrow groups are merged first, to fill the vector lanes."""

import jax.numpy as jnp
from jax import Array

from ..._core.cases import Layer
from ..._core.conv_problem import Map, Solver
from ..._core.methods import Rewrite
from .. import finite, tiles
from ..tpu import diagonal
from . import bands

# Groups are merged until a block has about this many channels on its narrower side, or on its wider.
NARROW_SIDE, WIDE_SIDE = 16, 32


def _compute(layer: Layer, lhs: Array, rhs: Array, simpler: Solver) -> Array:
    groups, shape, sides = layer.groups, layer.result_shape, (layer.inputs, layer.outputs)
    about = 1 if bands.suits(layer) else min(NARROW_SIDE // min(sides), WIDE_SIDE // max(sides))
    is_weight_grad = layer.map is Map.WEIGHT_GRAD

    def loop(lhs: Array) -> Array:
        def step(tile: tiles.Tile, result: Array) -> Array:
            left, right = (tile.get(array, -1, array.shape[-1] // groups) for array in (lhs, rhs))
            right = right if is_weight_grad else diagonal.spread(right, tile.length, tile.length)
            part = simpler(layer.problem._replace(groups=1), left, right)
            part = diagonal.collect(part, tile.length, tile.length) if is_weight_grad else part
            return tile.put(result, part, -1, shape[-1] // groups)

        return tiles.for_each(groups, about, step, jnp.zeros(shape, lhs.dtype))

    return loop(lhs) if about <= 1 or is_weight_grad else finite.guarded(layer.problem, loop, lhs, rhs)


METHOD = Rewrite("blocks", _compute, lambda layer: layer.can_loop and layer.groups > 1)
