"""A norm's mean and variance, in a way that survives a large mean, an outlier and a wide range.

`mean(x²) - mean(x)²` loses every digit when the mean is large. So deviations are measured from a pivot near
the mean, and each term is weighted before it is summed, against overflow. They are constants to JAX:
`normalisation.py` derives what they add to the gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ._core.cases import Measurement, Reduction
from ._core.checks import Ints
from ._core.masks import count_real, keep_real
from ._core.methods import Dispatcher
from ._core.peers import Peers
from ._core.sharding import vary_together

# Up to this many devices share their moments as one table. Its size grows with their number.
MAX_TABLE_ROWS = 32
# The mean of this share of the data is within sqrt(SAMPLE_SHARE) deviations of the whole's.
SAMPLE_SHARE = 8


class Moments(NamedTuple):
    """The mean is `pivot + offset`, kept in two parts because their sum would round."""

    count: Array  # type: ignore[assignment]
    pivot: Array
    offset: Array
    var: Array


def local_moments(reduction: Reduction, x: Array, mask: Array | None, dtype: np.dtype) -> Moments:
    """Constants of `dtype`, with the axes reduced to size 1. Masked elements of `x` must be zero."""
    count = count_real(mask, x.shape, reduction.axes, dtype)
    arrays = vary_together(lax.stop_gradient(x), count, *([] if mask is None else [mask]))
    pivot, offset, var = measure(reduction, *arrays)
    return Moments(jnp.broadcast_to(count, var.shape), pivot, offset, var)


def about_a_pivot(
    case: Measurement, x: Array, count: Array, mask: Array | None = None, gaps_of: Any = jnp.subtract
) -> list[Array]:
    share = 1 / jnp.maximum(count, 1)

    def mean_about(pivot: Array, squared: bool) -> Array:
        gaps = gaps_of(x, pivot)
        return keep_real(mask, (gaps * gaps if squared else gaps) * share).sum(case.axes, keepdims=True)

    return from_rough_mean(sample_mean(case.axes, mask is None, x, share), mean_about)


measure = Dispatcher("moments", Measurement, about_a_pivot)


def sample_mean(axes: Ints, is_unmasked: bool, x: Array, share: Array) -> Array:
    """A rough mean. `share` is one over the count of the whole."""
    if is_unmasked and len(axes) > 1:
        x = lax.slice_in_dim(x, 0, -(-x.shape[axes[1]] // SAMPLE_SHARE), axis=axes[1])
        share = 1 / count_real(None, x.shape, axes, share.dtype)
    return (x.astype(share.dtype) * share).sum(axes, keepdims=True)


def from_rough_mean(rough: Array, mean_about: Callable[[Array, bool], Array]) -> list[Array]:
    """Corrects the mean, then measures the variance. `mean_about(p, squared)` is of x - p, or its square."""
    largest = jnp.finfo(rough.dtype).max
    rough = jnp.clip(rough, -largest, largest)
    correction = mean_about(rough, False)
    pivot = rough + correction  # of equal values, exactly that value
    square = mean_about(pivot, True)
    limit = jnp.sqrt(square)  # no offset is larger; this leaves equal values none
    offset = jnp.clip((rough - pivot) + correction, -limit, limit)
    return [pivot, offset, jnp.maximum(square - offset**2, 0)]


def pooled_moments(local: Moments, peers: Peers, add_up: Callable[[Array], Array]) -> Moments:
    """Those of all the peers' batches. `add_up` sums an array over the peers."""
    if peers.size <= MAX_TABLE_ROWS:
        rows = peers.table(jnp.stack(local))
        rows = jnp.pad(
            rows, [(0, 2 ** (len(rows) - 1).bit_length() - len(rows))] + [(0, 0)] * (rows.ndim - 1)
        )
        parts = Moments(*jnp.unstack(rows, axis=1))
        while half := len(parts.count) // 2:
            parts = merge([part[:half] for part in parts], [part[half:] for part in parts])
        return Moments(*(part[0] for part in parts))
    return pooled_by(add_up, local)


def pooled_by(add_up: Callable[[Array], Array], local: Moments) -> Moments:
    """Pools parts that can only be summed: `add_up` gives each part the total of them all."""
    shrink = 2.0**-40  # stands in for the weights, which are not known yet
    count, total = add_up(jnp.stack([local.count, local.pivot * shrink * local.count]))
    count_or_1 = jnp.maximum(count, 1)

    def mean_about(pivot: Array, squared: bool) -> Array:
        gap = (local.pivot - pivot) + local.offset
        values = local.var + gap**2 if squared else gap
        return add_up(jnp.where(local.count > 0, values * (local.count / count_or_1), 0))

    return Moments(count, *from_rough_mean(total / count_or_1 / shrink, mean_about))


def merge(first: Sequence[Array], second: Sequence[Array]) -> Moments:
    """Chan's formula: the pooled variance is the mean of the variances plus the variance of the means."""
    # The larger part is corrected by the smaller, so that a long run of merges does not drift.
    in_order = first[0] >= second[0]
    large = Moments(*(jnp.where(in_order, a, b) for a, b in zip(first, second)))
    small = Moments(*(jnp.where(in_order, b, a) for a, b in zip(first, second)))
    count, gap = large.count + small.count, (small.pivot - large.pivot) + (small.offset - large.offset)
    weight = small.count / jnp.maximum(count, 1)
    step = weight * gap
    var = large.var + (weight * (small.var - large.var) + step * (gap - step))
    return Moments(count, large.pivot, large.offset + step, var)
