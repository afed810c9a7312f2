"""Moments by plain sums, which a TPU takes while it makes x, and by two passes if those lose digits."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from ..._core import xla
from ..._core.checks import Ints
from .plain import about_a_pivot

# About zero, a variance loses the factor mean² / var.
MAX_PLAIN_LOSS = 32


def about_zero(axes: Ints, x: Array, count: Array, *mask: Array) -> list[Array]:
    wide, share = x.astype(count.dtype), 1 / jnp.maximum(count, 1)
    mean = wide.sum(axes, keepdims=True) * share
    var = (wide * wide).sum(axes, keepdims=True) * share - mean**2
    is_exact = jnp.all(jnp.isfinite(var) & (var >= mean**2 / MAX_PLAIN_LOSS))
    slowly = functools.partial(about_a_pivot, axes, x, count, *mask, widened_for=xla.widened_for)
    return lax.cond(is_exact, lambda: [mean, jnp.zeros_like(mean), var], slowly)
