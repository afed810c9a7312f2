"""Means and variances that survive a large mean, an outlier and a wide range, on one device or many.

Each platform has its own cheapest way to be exact. Against overflow, the CPU weighs each term before it sums
them, the GPU sums only short chunks of bfloat16, and the TPU checks its sums.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._core.checks import Ints
from ..._core.masks import count_real
from ..._core.platform import PerPlatform
from ..._core.sharding import vary_together
from .cpu import in_two_passes
from .gpu import in_chunks
from .pooling import Moments, reduced_shape
from .tpu import about_zero


def local_moments(x: Array, mask: Array | None, axes: Ints, dtype: np.dtype) -> Moments:
    """Constants of `dtype`, with `axes` reduced to size 1. Masked elements of `x` must be zero."""
    count = count_real(mask, x.shape, axes, dtype)
    arrays = vary_together(lax.stop_gradient(x), count, *([] if mask is None else [mask]))
    pivot, offset, var = _of_array(tuple(axis - x.ndim for axis in axes), *arrays)
    return Moments(jnp.broadcast_to(count, var.shape), pivot, offset, var)


def _result_types(axes: Ints, x: Any, count: Any, *_: Any) -> list[Any]:
    return [count.update(shape=reduced_shape(x, axes), weak_type=False)] * 3


# The axes count from the end, so that `vmap` may add one in front.
_of_array = PerPlatform("handgrad_moments", _result_types, cpu=in_two_passes, gpu=in_chunks, tpu=about_zero)
