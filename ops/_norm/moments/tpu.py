"""The TPU's moments: plain sums, which it takes while it makes x, and two passes if those lose digits."""

import jax.numpy as jnp
from jax import Array, lax

from ..._core import xla
from ..._core.checks import Ints
from ..._core.masks import keep_real
from .pooling import from_rough_mean, sample_mean

# About zero, a variance loses the factor mean² / var.
MAX_PLAIN_LOSS = 32


def about_zero(axes: Ints, x: Array, count: Array, *mask: Array) -> list[Array]:
    wide, share = x.astype(count.dtype), 1 / jnp.maximum(count, 1)
    mean = wide.sum(axes, keepdims=True) * share
    var = (wide * wide).sum(axes, keepdims=True) * share - mean**2
    is_exact = jnp.all(jnp.isfinite(var) & (var >= mean**2 / MAX_PLAIN_LOSS))
    return lax.cond(
        is_exact, lambda: [mean, jnp.zeros_like(mean), var], lambda: _in_two_passes(axes, x, count, *mask)
    )


def _in_two_passes(axes: Ints, x: Array, count: Array, mask: Array | None = None) -> list[Array]:
    share = 1 / jnp.maximum(count, 1)

    def mean_about(pivot: Array, squared: bool) -> Array:
        gaps = xla.widened_for(pivot, x) - pivot
        return keep_real(mask, (gaps * gaps if squared else gaps) * share).sum(axes, keepdims=True)

    return from_rough_mean(sample_mean(axes, mask is None, x, share), mean_about)
