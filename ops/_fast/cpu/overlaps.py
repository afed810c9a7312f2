"""A dense layer of stride 1 whose taps mostly meet padding: a product per tap, over the cells it meets."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._core.cases import Layer
from ..._core.checks import wide_dtype
from ..._core.conv_problem import Map, Problem
from ..._core.methods import Method
from ..rows import table

# Each tap that meets the input is compiled apart.
MAX_TAPS = 9


class Overlap(NamedTuple):
    """Along one axis, a tap that meets the input, and the cells of x and of y that it joins."""

    tap: int
    x: slice
    y: slice


def _per_axis(problem: Problem) -> list[list[Overlap]]:
    def along(inputs: int, outputs: int, taps: int, dilation: int, low: int) -> list[Overlap]:
        found = []
        for tap in range(taps):
            shift = tap * dilation - low
            start, stop = max(-shift, 0), min(inputs - shift, outputs)
            if start < stop:
                found.append(Overlap(tap, slice(start + shift, stop + shift), slice(start, stop)))
        return found

    sizes = problem.input_size, problem.output_size, problem.kernel_size
    return list(map(along, *sizes, problem.dilation, problem.low))


def relative_cost(problem: Problem) -> float:
    """This method's multiplications over the direct method's."""
    cells = math.prod(sum(y.stop - y.start for _, _, y in axis) for axis in _per_axis(problem))
    return cells / (problem.taps * math.prod(problem.output_size))


def _compute(layer: Layer, lhs: Array, rhs: Array) -> Array:
    times = functools.partial(jnp.matmul, precision=layer.precision, preferred_element_type=wide_dtype(lhs))
    result = jnp.zeros(layer.result_shape, wide_dtype(lhs))
    for tap, x_cells, y_cells in _boxes(layer.problem):
        x = table(lhs[:, *x_cells])
        if layer.map is Map.FORWARD:
            part = result[:, *y_cells]
            part += times(x, rhs[tap]).reshape(part.shape)
            result = lax.dynamic_update_slice(result, part, (0, *(cells.start for cells in y_cells), 0))
        else:
            result = result.at[tap].set(times(x.T, table(rhs[:, *y_cells])))
    return result.astype(lhs.dtype)


def _boxes(problem: Problem) -> list[tuple[Any, ...]]:
    """Overlaps along all axes at once."""
    return [tuple(zip(*axes)) for axes in itertools.product(*_per_axis(problem))]


def is_right_but_for_the_map(layer: Layer) -> bool:
    is_simple = layer.is_known and layer.groups == 1 and not layer.problem.is_strided
    return is_simple and math.prod(map(len, _per_axis(layer.problem))) <= MAX_TAPS


METHOD = Method(
    "overlaps", _compute, lambda layer: layer.map is not Map.INPUT_GRAD and is_right_but_for_the_map(layer)
)
