"""For methods that multiply by zeros which the layer does not have, and so could carry a NaN too far."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from .._core.checks import wide_dtype
from . import stock
from .geometry import Problem


def guarded(problem: Problem, compute: Callable[[Array], Array], lhs: Array, rhs: Array) -> Array:
    """`compute(lhs)`. `lax` gives the results that a NaN or an infinity reaches. No other bit moves."""

    def mended(result: Array) -> Array:
        exact = stock.solve(problem, lhs, rhs)
        return jnp.where(jnp.isfinite(exact), result, exact)

    result = compute(jnp.where(jnp.isfinite(lhs), lhs, 0))
    return lax.cond(jnp.isfinite(lhs.sum(dtype=wide_dtype(lhs))), lambda result: result, mended, result)
