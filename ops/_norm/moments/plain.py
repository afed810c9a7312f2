"""Moments about a pivot: a rough mean, a pass that corrects it, and a pass for the variance."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from ..._core.checks import Ints
from ..._core.masks import keep_real
from .pooling import from_rough_mean, sample_mean


def about_a_pivot(
    axes: Ints,
    x: Array,
    count: Array,
    mask: Array | None = None,
    *,
    widened_for: Callable[[Array, Array], Array] = lambda pivot, x: x.astype(pivot.dtype),
) -> list[Array]:
    share = 1 / jnp.maximum(count, 1)

    def mean_about(pivot: Array, squared: bool) -> Array:
        gaps = widened_for(pivot, x) - pivot
        return keep_real(mask, (gaps * gaps if squared else gaps) * share).sum(axes, keepdims=True)

    return from_rough_mean(sample_mean(axes, mask is None, x, share), mean_about)
