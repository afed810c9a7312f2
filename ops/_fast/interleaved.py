"""`unfold` and `fold` by slices, one axis at a time. Unlike a gather, a slice copies whole vectors."""

import functools
import itertools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.cases import Patches
from .._core.checks import wide_dtype
from .._core.methods import Method
from .._core.pool_axes import Sliding
from . import taps
from .hints import interleave

# It writes out a choice for each tap along an axis.
MAX_TAPS = 16


def _interleaved(pool: Patches, x: Array) -> Array:
    windows = dict(enumerate(pool.windows, x.ndim - 1 - len(pool.stencil.axes)))
    if pool.stencil.transposed:
        total = x.astype(wide_dtype(x))
        for axis, window in reversed(windows.items()):
            total = _added_along(axis, window, total)
        return total.astype(x.dtype)
    x = jnp.pad(x, [windows[axis].padding if axis in windows else (0, 0) for axis in range(x.ndim)])
    for axis, window in windows.items():
        x = lax.collapse(taps.apart(pool.site, functools.partial(_sliced_along, axis, window), x), -2)
    return x


def _sliced_along(axis: int, window: Sliding, padded: Array) -> Array:
    reach = (window.outputs - 1) * window.stride + 1
    starts = range(0, window.kernel * window.dilation, window.dilation)
    return interleave([lax.slice_in_dim(padded, at, at + reach, window.stride, axis) for at in starts])


def _added_along(axis: int, window: Sliding, patches: Array) -> Array:
    def placed(tap: int, cells: Array) -> Array:
        before, widths = tap * window.dilation - window.padding[0], [(0, 0, 0)] * cells.ndim
        after = window.inputs - before - (window.outputs - 1) * window.stride - 1
        widths[axis] = before, after, window.stride - 1
        return lax.pad(cells, np.zeros((), cells.dtype), widths)

    taps = jnp.unstack(patches.reshape(*patches.shape[:-1], -1, window.kernel), axis=-1)
    return functools.reduce(jnp.add, itertools.starmap(placed, enumerate(taps)))


METHOD = Method(
    "interleaved", _interleaved, lambda pool: all(axis.kernel <= MAX_TAPS for axis in pool.windows)
)
