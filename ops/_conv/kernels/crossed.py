"""A narrow layer's weight gradient, with the last axis's taps taken on dy and the others on x.

At stride 1, tap k joins output p to input `q = p + k * dilation - low`. So the sum can run over q,
and read dy shifted. A 3x3 layer then gathers three copies of each operand, in place of nine of x.
"""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array

from ..._core.checks import Ints
from ..._methods.family import Method
from .. import rows, tiles
from ..geometry import Geometry, Map
from ..layer import Layer, by_map


def gathered(geometry: Geometry, inputs: int, outputs: int) -> int:
    """The elements that are gathered for one row of cells."""
    *others, last = geometry.kernel_size
    return geometry.input_size[-1] * (math.prod(others) * inputs + last * outputs)


def weight_grad(x: Array, dy: Array, geometry: Geometry) -> Array:
    cells, (*others, last) = (*geometry.output_size[:-1], geometry.input_size[-1]), geometry.kernel_size
    of_x = dataclasses.replace(
        geometry, output_size=cells, kernel_size=(*others, 1), low=(*geometry.low[:-1], 0)
    )
    of_dy = _along_last_axis(geometry.mirrored(), cells)
    count, shape = len(x) * math.prod(cells), (of_x.taps * x.shape[-1], last * dy.shape[-1])

    def step(tile: tiles.Tile, dw: Array) -> Array:
        left = rows.take_unfused(rows.table(x), rows.fresh_window_rows(tile, of_x))
        right = rows.take_unfused(rows.table(dy), rows.window_rows(tile.numbers, of_dy))
        return dw + left.reshape(tile.length, -1).T @ right.reshape(tile.length, -1)

    dw = tiles.for_each(count, tiles.length_for(sum(shape) // 2, 1), step, jnp.zeros(shape, x.dtype))
    return jnp.flip(dw.reshape(*others, x.shape[-1], last, -1), -2).swapaxes(-2, -3)


def _along_last_axis(geometry: Geometry, output_size: Ints) -> Geometry:
    ones, zeros = (1,) * (geometry.rank - 1), (0,) * (geometry.rank - 1)
    return dataclasses.replace(
        geometry,
        output_size=output_size,
        kernel_size=(*ones, geometry.kernel_size[-1]),
        stride=(*ones, 1),
        low=(*zeros, geometry.low[-1]),
    )


def _is_right(layer: Layer) -> bool:
    is_dense_weight_grad = layer.map is Map.WEIGHT_GRAD and layer.groups == 1
    return layer.can_loop and is_dense_weight_grad and layer.geometry.stride[-1] == 1


METHOD = Method("crossed", by_map(weight_grad=weight_grad), _is_right)
