"""The one convolution that `lax` and its autodiff would write."""

from jax import Array

from ..._core.checks import are_known
from ..._methods.family import Method
from .. import stock, symbolic
from ..layer import Layer


def _compute(layer: Layer, lhs: Array, rhs: Array) -> Array:
    solve = stock.solve if are_known(*layer.geometry.low, *layer.geometry.high) else symbolic.solve
    return solve(layer.problem, lhs, rhs)


METHOD = Method("plain", _compute)
