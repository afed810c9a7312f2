"""For methods that multiply by zeros which the layer does not have, and so could carry a NaN too far."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from .. import convolution
from .._core.checks import wide_dtype
from .._core.conv_problem import Problem


def guarded(problem: Problem, compute: Callable[[Array], Array], lhs: Array, rhs: Array) -> Array:
    """`compute(lhs)`. `lax` gives the results that a NaN or an infinity reaches. No other bit moves."""

    def mended(result: Array) -> Array:
        # Only signs matter here. In float64, a CPU's grouped convolution would mix the groups.
        dtype = jnp.float32 if lhs.dtype == jnp.float64 else lhs.dtype
        marks = convolution.solve(
            problem, jnp.where(jnp.isfinite(lhs), 0, lhs).astype(dtype), jnp.sign(rhs).astype(dtype)
        )
        return jnp.where(jnp.isfinite(marks), result, marks.astype(result.dtype))

    result = compute(jnp.where(jnp.isfinite(lhs), lhs, 0))
    return lax.cond(jnp.isfinite(lhs.sum(dtype=wide_dtype(lhs))), lambda result: result, mended, result)
