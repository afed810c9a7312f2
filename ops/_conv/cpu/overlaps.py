"""A dense layer of stride 1 whose taps mostly meet padding: a product per tap, over the cells it meets."""

import itertools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..geometry import Geometry, solver
from .rows import table


class Overlap(NamedTuple):
    """Along one axis, a tap that meets the input, and the cells of x and of y that it joins."""

    tap: int
    x: slice
    y: slice


def per_axis(geometry: Geometry) -> list[list[Overlap]]:
    def along(inputs: int, outputs: int, taps: int, dilation: int, low: int) -> list[Overlap]:
        found = []
        for tap in range(taps):
            shift = tap * dilation - low
            start, stop = max(-shift, 0), min(inputs - shift, outputs)
            if start < stop:
                found.append(Overlap(tap, slice(start + shift, stop + shift), slice(start, stop)))
        return found

    sizes = geometry.input_size, geometry.output_size, geometry.kernel_size
    return list(map(along, *sizes, geometry.dilation, geometry.low))


def relative_cost(geometry: Geometry) -> float:
    """This method's multiplications over the direct method's."""
    cells = math.prod(sum(y.stop - y.start for _, _, y in axis) for axis in per_axis(geometry))
    return cells / (geometry.taps * math.prod(geometry.output_size))


def forward(x: Array, w: Array, geometry: Geometry) -> Array:
    y = jnp.zeros((len(x), *geometry.output_size, w.shape[-1]), x.dtype)
    for tap, x_cells, y_cells in _boxes(geometry):
        part = y[:, *y_cells]
        part += (table(x[:, *x_cells]) @ w[tap]).reshape(part.shape)
        y = lax.dynamic_update_slice(y, part, (0, *(cells.start for cells in y_cells), 0))
    return y


def weight_grad(x: Array, dy: Array, geometry: Geometry) -> Array:
    dw = jnp.zeros((*geometry.kernel_size, x.shape[-1], dy.shape[-1]), x.dtype)
    for tap, x_cells, y_cells in _boxes(geometry):
        dw = dw.at[tap].set(table(x[:, *x_cells]).T @ table(dy[:, *y_cells]))
    return dw


def _boxes(geometry: Geometry) -> list[tuple[Any, ...]]:
    """Overlaps along all axes at once."""
    return [tuple(zip(*axes)) for axes in itertools.product(*per_axis(geometry))]


solve = solver(forward, weight_grad=weight_grad)
