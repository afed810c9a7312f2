"""The gradients of a layer with both a stride and a dilation, from a layer that has only one of the two.

If the stride and the dilation have a common factor, the layer reads only the input cells that lie that far
apart. On those cells it is a thinner layer, with both divided by the factor.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._core.cases import Layer
from ..._core.checks import Ints
from ..._core.conv_problem import Map, Problem, Solver
from ..._core.methods import Rewrite

# An H100 makes about this many multiplications, in bfloat16 or TF32, while it moves one cell.
PRODUCTS_PER_CELL = 300


def _compute(layer: Layer, lhs: Array, rhs: Array, simpler: Solver) -> Array:
    thin, firsts, factors = _thinner(layer.problem)
    if layer.map is Map.INPUT_GRAD:
        dx = simpler(thin, lhs, rhs)
        for axis, (first, factor) in enumerate(zip(firsts, factors), 1):
            is_read = jnp.expand_dims(np.arange(factor) == first, range(1, dx.ndim - axis))
            dx = lax.collapse(jnp.where(is_read, jnp.expand_dims(dx, axis + 1), 0), axis, axis + 2)
        return dx[:, *map(slice, layer.problem.input_size)]
    x = lax.slice(lhs, (0, *firsts, 0), lhs.shape, (1, *factors, 1))
    thin = thin._replace(input_size=x.shape[1:-1])
    if not _has_both(thin):
        return simpler(thin, x, rhs)
    # A kernel with a tap in each cell of the span has no dilation. Its idle taps are then dropped.
    dw = simpler(thin._replace(kernel_size=thin.spans, dilation=(1,) * thin.rank), x, rhs)
    return lax.slice(dw, (0,) * dw.ndim, dw.shape, (*thin.dilation, 1, 1))


def _thinner(problem: Problem) -> tuple[Problem, Ints, Ints]:
    """That layer, the first cell that it reads along each axis, and the common factors."""
    factors = tuple(map(math.gcd, problem.stride, problem.dilation))
    firsts = tuple(-low % factor for low, factor in zip(problem.low, factors))

    def divided(values: Ints) -> Ints:
        return tuple(-(-value // factor) for value, factor in zip(values, factors))

    thin = problem._replace(input_size=divided(problem.input_size), low=divided(problem.low))
    return thin._replace(stride=divided(problem.stride), dilation=divided(problem.dilation)), firsts, factors


def _has_both(problem: Problem) -> bool:
    return problem.is_strided and problem.is_dilated


def _is_right(layer: Layer) -> bool:
    problem, is_dense_gradient = layer.problem, layer.map is not Map.FORWARD and layer.groups == 1
    if not (layer.has_known_cells and is_dense_gradient and _has_both(problem)):
        return False
    thin, firsts, _ = _thinner(problem)
    reads_a_cell = all(first < size for first, size in zip(firsts, problem.input_size))
    return reads_a_cell and (layer.map is Map.WEIGHT_GRAD or not _has_both(thin))


def pays(layer: Layer) -> bool:
    """Idle products must take less time than the copies that they spare."""
    thin = _thinner(layer.problem)[0]
    phases = math.prod(map(min, thin.kernel_size, thin.stride))
    idle = (math.prod(thin.spans) - thin.taps) * layer.inputs * layer.outputs
    spared = (3 * phases - math.prod(thin.stride)) * layer.inputs + (phases - 1) * layer.outputs
    return not _has_both(thin) or idle < spared * PRODUCTS_PER_CELL


METHOD = Rewrite("dilated", _compute, _is_right)
