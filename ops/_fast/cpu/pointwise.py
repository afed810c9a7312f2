"""A dense 1x1 convolution that neither strides nor pads is one matrix product."""

import functools

import jax.numpy as jnp
from jax import Array

from ..._core.cases import Layer
from ..._core.conv_problem import Map
from ..._core.methods import Method
from .. import hints
from ..rows import table


def _compute(layer: Layer, lhs: Array, rhs: Array) -> Array:
    lhs, rhs, times = table(lhs), table(rhs), functools.partial(jnp.matmul, precision=layer.precision)
    if layer.map is Map.FORWARD:
        result = times(lhs, rhs)
    elif layer.map is Map.INPUT_GRAD:
        result = times(lhs, rhs.T)
    else:  # transposing the narrower side is twice as quick
        result = times(lhs.T, rhs) if lhs.size <= rhs.size else hints.as_written(times(rhs.T, lhs)).T
    return result.reshape(layer.result_shape)


METHOD = Method("pointwise", _compute, lambda layer: layer.is_known and layer.problem.is_pointwise)
