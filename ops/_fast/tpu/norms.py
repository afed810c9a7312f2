"""Moments by plain sums, which a TPU takes while it makes x, and by two passes if those lose digits."""

import jax.numpy as jnp
from jax import Array, lax

from ..._core.cases import Measurement
from ..._core.methods import Method
from ...moments import about_a_pivot
from .. import hints

# About zero, a variance loses the factor mean² / var.
MAX_PLAIN_LOSS = 32


def _about_zero(case: Measurement, x: Array, count: Array, mask: Array | None = None) -> list[Array]:
    axes, wide, share = case.axes, x.astype(count.dtype), 1 / jnp.maximum(count, 1)
    mean = wide.sum(axes, keepdims=True) * share
    var = (wide * wide).sum(axes, keepdims=True) * share - mean**2
    is_exact = jnp.all(jnp.isfinite(var) & (var >= mean**2 / MAX_PLAIN_LOSS))

    def gaps_of(x: Array, pivot: Array) -> Array:
        return hints.widened_for(pivot, x) - pivot

    return lax.cond(
        is_exact,
        lambda: [mean, jnp.zeros_like(mean), var],
        lambda: about_a_pivot(case, x, count, mask, gaps_of),
    )


CHECKED = Method("checked", _about_zero)
