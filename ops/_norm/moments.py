"""Per-channel means and variances that survive a large mean, on one device and across many."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._core import xla
from .._core.masks import count_real, keep_real
from .._core.peers import Peers

# Up to this many devices share their moments as one table. Its size grows with their number.
MAX_TABLE_ROWS = 32
# A pivot from this share of the data is within sqrt(1 / share) deviations of the mean.
PIVOT_SHARE = 8


class Moments(NamedTuple):
    """The mean is `pivot + offset`, kept in two parts because their sum would round."""

    count: Array  # type: ignore[assignment]
    pivot: Array
    offset: Array
    var: Array


def local_moments(x: Array, mask: Array | None, axes: tuple[int, ...]) -> Moments:
    """Reduces `axes` to size 1. Masked elements of `x` must be zero."""

    def total(values: Array) -> Array:
        return keep_real(mask, values).sum(axes, keepdims=True)

    count = count_real(mask, x.shape, axes, x.dtype)
    divisor = jnp.maximum(count, 1)
    if mask is None and len(axes) > 1 and 0 not in x.shape:
        sample = lax.slice_in_dim(x, 0, -(-x.shape[axes[1]] // PIVOT_SHARE), axis=axes[1])
        pivot = xla.rounded_once(sample.mean(axes, keepdims=True))
    else:
        pivot = xla.rounded_once(x.sum(axes, keepdims=True) / divisor)
    offset = total(x - xla.unshared(pivot, "mean")) / divisor
    var = jnp.maximum(total(jnp.square(x - xla.unshared(pivot, "variance"))) / divisor - offset**2, 0)
    return Moments(jnp.broadcast_to(count, var.shape), pivot, offset, var)


def pooled_moments(local: Moments, peers: Peers) -> Moments:
    if peers.size <= MAX_TABLE_ROWS:
        rows = Moments(*peers.table(jnp.stack(local)).swapaxes(0, 1))
        return _merge(rows, lambda *values: [value.sum(0) for value in values])
    return _merge(local, lambda *values: list(peers.total(jnp.stack(values))))


def _merge(parts: Moments, totals: Callable[..., list[Array]]) -> Moments:
    """Chan's formula: the pooled variance is the mean of the variances plus the variance of the means."""
    count, rough_sum = totals(parts.count, parts.count * (parts.pivot + parts.offset))
    divisor = jnp.maximum(count, 1)
    pivot = xla.rounded_once(rough_sum / divisor)
    gap = parts.pivot - lax.broadcast_to_rank(pivot, parts.pivot.ndim)
    distance = jnp.where(parts.count > 0, gap + parts.offset, 0)
    first, second = totals(parts.count * distance, parts.count * (parts.var + distance**2))
    offset = first / divisor
    return Moments(count, pivot, offset, jnp.maximum(second / divisor - offset**2, 0))
