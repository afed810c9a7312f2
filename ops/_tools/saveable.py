"""A policy for `jax.checkpoint`."""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxprs_in_params

from .._core.checks import are_known
from ..moments import measure

# By how their names begin. A reduction's result, such as a norm's statistics, is small for what it costs.
_PRODUCTS = ("dot_general", "ragged_dot")
_REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min", measure.primitive.name)
_EXCHANGES = ("ppermute", "pbroadcast", "all_gather", "all_to_all", "ragged_all_to_all")
_COLLECTIVES = ("psum", "pmax", "pmin", "reduce_scatter", *_EXCHANGES)


def saveable(primitive: Any, /, *types: Any, **params: Any) -> bool:
    """A `jax.checkpoint` policy that keeps what is costly to make again, and recomputes the steps between.

    It keeps the results of convolutions and matrix products, norms' statistics, residual sums and all that
    crossed devices. It recomputes norms' results, activations, pools, and 1x1 convolutions that widen.

    Example:
        >>> def loss(weight, x):
        ...     return jax.nn.relu(ops.batch_norm(ops.conv(x, weight), training=True)[0]).mean()
        >>> lean = jax.checkpoint(loss, policy=ops.saveable)
        >>> jax.grad(lean)(jnp.ones((8, 3, 3, 3)), jnp.ones((2, 3, 8, 8))).shape
        (8, 3, 3, 3)
    """
    if primitive is lax.conv_general_dilated_p:
        return not _widens_cheaply(types[1].shape, **params)
    if primitive is lax.add_p:
        # Unless a residual sum is kept, it is recomputed from all the blocks before it.
        return types[0].shape == types[1].shape and jnp.issubdtype(types[0].dtype, jnp.inexact)
    return primitive.name.startswith(_PRODUCTS + _REDUCTIONS) or _crosses_devices(primitive, params)


def _widens_cheaply(kernel: tuple[Any, ...], **params: Any) -> bool:
    """Whether each result is made from one pixel, and there are at least twice as many results as inputs."""
    outputs, inputs, *size = (kernel[axis] for axis in params["dimension_numbers"].rhs_spec)
    taps, read = math.prod(size), inputs * params["feature_group_count"] * math.prod(params["window_strides"])
    return are_known(*kernel) and taps <= math.prod(params["lhs_dilation"]) and taps * outputs >= 2 * read


def _crosses_devices(primitive: Any, params: dict[str, Any]) -> bool:
    """A call with a custom derivative is kept or recomputed whole."""
    inner = (equation for jaxpr in jaxprs_in_params(params) for equation in jaxpr.eqns)
    return primitive.name.startswith(_COLLECTIVES) or any(
        _crosses_devices(equation.primitive, equation.params) for equation in inner
    )
