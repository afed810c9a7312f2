"""Pooling: the maximum or the mean of each window.

Every axis is pooled on its own terms. Along one, each result reads a run of pixels (see `_core/runs.py`), and
a stencil is the runs of all the axes. Inside this file an image is `(..., *size, C)`.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from ._core import checks, faults
from ._core.cases import Maximum, Pool, Route, Winners
from ._core.checks import IntsLike, wide_dtype
from ._core.choice import current_choice
from ._core.declare import Operator
from ._core.halo import Cut, SplitLike, parse_cuts
from ._core.images import ALONG_LISTS, as_lists, parse_images, run
from ._core.layout import Layout
from ._core.masks import keep_real
from ._core.methods import Dispatcher
from ._core.pool_axes import (
    all_sliding,
    lax_windows,
    lowest,
    on_all_axes,
    parse_adaptive,
    parse_sliding,
    sliding,
)
from ._core.runs import Run, Stencil
from ._core.window import PaddingLike

OutputSize = int | Sequence[int | None] | None
# `lax` adds up a window pixel by pixel, so its rounding and a gradient's work grow with the window.
MAX_WINDOW_CELLS = 256


def max_pool(
    x: ArrayLike,
    window: IntsLike,
    *,
    stride: IntsLike | None = None,
    padding: PaddingLike = 0,
    dilation: IntsLike = 1,
    ceil_mode: bool = False,
    layout: str = "channels_first",
    split_over: SplitLike = None,
    return_indices: bool = False,
) -> Any:
    """The largest value of each window, over 1, 2 or 3 spatial axes.

    A tie's whole gradient goes to its first pixel. A window that holds a NaN gives NaN.

    Args:
        x: `(N, C, *size)`, or `(N, *size, C)` with channels last. Integers and booleans are pooled too.
        window: An int, or one per spatial axis.
        stride: Likewise. By default, the window.
        padding: As for `conv`. It never wins.
        dilation: The distance between a window's pixels.
        ceil_mode: Whether to keep a last window that hangs over the end, if it starts inside `x`.
        layout: "channels_first", "channels_last", or spelled out. One example needs that, such as "CHW".
        split_over: As for `conv`.
        return_indices: Whether to return a pair: the result, and the row-major number of each value's pixel.

    Returns:
        `x`'s layout and dtype, of size `(size + low + high - dilation*(window-1) - 1) / stride + 1`, rounded
        down, or up with `ceil_mode`.

    Example:
        >>> ops.max_pool(jnp.array([[[1.0, 3.0, 2.0, 0.0, 5.0]]]), 2, ceil_mode=True).tolist()
        [[[3.0, 2.0, 5.0]]]
    """
    x = checks.as_real_array("x", x)
    order, _ = parse_images(x, layout, "window", window)
    cuts, size = parse_cuts(split_over, x, order)
    moves = parse_sliding(window, stride, dilation, padding, len(size))
    axes = sliding(moves, size, checks.as_flag("ceil_mode", ceil_mode))
    return _maxima(Stencil(axes, current_choice(), "max_pool"), order, x, cuts, return_indices)


def avg_pool(
    x: ArrayLike,
    window: IntsLike,
    *,
    stride: IntsLike | None = None,
    padding: PaddingLike = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    layout: str = "channels_first",
    split_over: SplitLike = None,
) -> Array:
    """The mean of each window, over 1, 2 or 3 spatial axes.

    Args:
        x: `(N, C, *size)`, or `(N, *size, C)` with channels last.
        count_include_pad: Whether the padding counts as zeros, or not at all.
        window, stride, padding, ceil_mode, layout, split_over: As for `max_pool`.

    Returns:
        `x`'s layout and dtype, of `max_pool`'s size.

    Example:
        >>> ops.avg_pool(jnp.array([[[2.0, 4.0, 8.0]]]), 2, padding=1, count_include_pad=False).tolist()
        [[[2.0, 6.0]]]
    """
    x = checks.as_float_array("x", x)
    order, _ = parse_images(x, layout, "window", window)
    cuts, size = parse_cuts(split_over, x, order)
    moves = parse_sliding(window, stride, 1, padding, len(size))
    flags = checks.as_flag("ceil_mode", ceil_mode), checks.as_flag("count_include_pad", count_include_pad)
    return run(
        weighted_sums, Stencil(sliding(moves, size, *flags), current_choice(), "avg_pool"), order, x, cuts
    )


def adaptive_max_pool(
    x: ArrayLike,
    output_size: OutputSize,
    *,
    layout: str = "channels_first",
    split_over: SplitLike = None,
    return_indices: bool = False,
) -> Any:
    """`max_pool` with the windows of `adaptive_avg_pool`.

    Example:
        >>> ops.adaptive_max_pool(jnp.array([[[1.0, 2.0, 9.0, 4.0, 5.0]]]), 2).tolist()
        [[[9.0, 9.0]]]
    """
    x = checks.as_real_array("x", x)
    order, _ = parse_images(x, layout, "output_size", output_size)
    cuts, size = parse_cuts(split_over, x, order)
    stencil = Stencil(parse_adaptive(output_size, size), current_choice(), "adaptive_max_pool")
    return _maxima(stencil, order, x, cuts, return_indices)


def adaptive_avg_pool(
    x: ArrayLike, output_size: OutputSize, *, layout: str = "channels_first", split_over: SplitLike = None
) -> Array:
    """The means of windows that cover `x` and give a chosen size.

    Window `p` runs from pixel `floor(p * size / output_size)` up to `ceil((p+1) * size / output_size)`.

    Args:
        x: `(N, C, *size)`, or `(N, *size, C)` with channels last.
        output_size: An int, or one per spatial axis. A `None` keeps that axis.
        layout, split_over: As for `max_pool`.

    Returns:
        `x`'s layout and dtype, of size `output_size`.

    Example:
        >>> ops.adaptive_avg_pool(jnp.ones((8, 3, 10, 7)), (4, None)).shape
        (8, 3, 4, 7)
    """
    x = checks.as_float_array("x", x)
    order, _ = parse_images(x, layout, "output_size", output_size)
    cuts, size = parse_cuts(split_over, x, order)
    stencil = Stencil(parse_adaptive(output_size, size), current_choice(), "adaptive_avg_pool")
    return run(weighted_sums, stencil, order, x, cuts)


def _maxima(stencil: Stencil, order: Layout, x: Array, cuts: tuple[Cut, ...], return_indices: Any) -> Any:
    if not checks.as_flag("return_indices", return_indices):
        return run(largest, stencil, order, x, cuts)
    if cuts:
        raise ValueError("return_indices=True needs whole images: drop split_over")
    checks.require_numbered("x", order.spatial_size(x.shape))
    return run(largest_and_winners, stencil, order, x)


def largest(stencil: Stencil, x: Array) -> Array:
    return maxima(stencil, faults.settled(x))


def largest_and_winners(stencil: Stencil, x: Array) -> tuple[Array, Array]:
    x = faults.settled(x)
    return maxima(stencil, x), winners(stencil, lax.stop_gradient(x))[0]


def _largest(pool: Pool, x: Array) -> Array:
    if not (axes := pool.sliding):
        return _winners(pool.stencil, x)[0]

    def of_windows(x: Array) -> Array:
        dilation = on_all_axes([axis.dilation for axis in axes], x.ndim, 1)
        return lax.reduce_window(
            x, lowest(x.dtype), lax.max, **lax_windows(axes, x.ndim), window_dilation=dilation
        )

    return faults.with_nan_kept(pool.site, of_windows, x)


def _winners(stencil: Stencil, x: Array) -> tuple[Array, Array]:
    """Each window's maximum and its pixel's number: the last NaN, or else the first of the largest."""
    size = x.shape[-1 - len(stencil.axes) : -1]
    numbers = jnp.broadcast_to(jnp.arange(math.prod(size), dtype=np.int32).reshape(*size, 1), x.shape)
    for axis, runs in reversed(stencil.forward().runs().items()):  # the best of each row, then the best row
        x, numbers = runs.map(functools.partial(_best, axis), axis, x, numbers)
    return x, numbers


def _best(axis: int, _: Run, values: Array, numbers: Array) -> tuple[Array, ...]:
    is_nan = values != values
    last_nan = values.shape[axis] - 1 - jnp.flip(is_nan, axis).argmax(axis, keepdims=True)
    best = jnp.where(is_nan.any(axis, keepdims=True), last_nan, values.argmax(axis, keepdims=True))
    return tuple(
        jnp.take_along_axis(each, best, axis, mode="clip").squeeze(axis) for each in (values, numbers)
    )


# y[p] = x[winner(p)], and a small change in x moves no winner. So
#
#     dx[q] = Σ dy[p]  over the windows p whose winner is q.
def _max_gradient(stencil: Stencil, _: int, inputs: Sequence[Array], dy: Array) -> Array:
    return routed.bind(stencil.transpose(), dy, lax.stop_gradient(inputs[0]))


def _route(pool: Pool, values: Array, x: Array) -> Array:
    """Reads `values` at each window's winner in x. Transposed, it adds them to the winners."""
    rank = len(pool.stencil.axes)
    chosen = _winners(pool.stencil, x)[1]
    if not pool.stencil.transposed:
        return at_winners(values, chosen, rank)
    places, listed = as_lists(chosen, rank), as_lists(values, rank)
    zeros = as_lists(jnp.zeros(x.shape, wide_dtype(x)), rank)
    total = lax.scatter_add(zeros, places[..., None], listed.astype(zeros.dtype), ALONG_LISTS)
    return total.reshape(x.shape).astype(x.dtype)


def at_winners(values: Array, chosen: Array, rank: int) -> Array:
    return jnp.take_along_axis(as_lists(values, rank), as_lists(chosen, rank), 1, mode="clip").reshape(
        chosen.shape
    )


# Routing is linear in the values and constant in x, so its gradient routes them the other way.
def _route_gradient(stencil: Stencil, number: int, inputs: Sequence[Array], cotangent: Array) -> Array | None:
    return None if number else routed.bind(stencil.transpose(), cotangent, inputs[1])


def _weighted_sums(pool: Pool, x: Array) -> Array:
    if pool.is_global:
        return pool.stencil.divided(_sum_whole_axes, x)
    return pool.stencil.divided(_sum_windows if has_small_windows(pool) else sum_runs, x)


def has_small_windows(pool: Pool) -> bool:
    return bool(pool.sliding) and math.prod(axis.kernel for axis in pool.sliding) <= MAX_WINDOW_CELLS


def sum_runs(stencil: Stencil, x: Array) -> Array:
    """Any stencil, one axis at a time."""
    x = x if stencil.copies else x.astype(wide_dtype(x))
    for axis, runs in stencil.runs().items():
        x = runs.map(functools.partial(_weighted_sum, axis), axis, x)
    return x


def _weighted_sum(axis: int, run: Run, values: Array) -> Array:
    terms = keep_real(
        run.is_inside, values if run.weights is None else values * run.weights.astype(values.dtype)
    )
    return terms.squeeze(axis) if terms.shape[axis] == 1 else terms.sum(axis)


def _sum_windows(stencil: Stencil, x: Array) -> Array:
    axes, x = all_sliding(stencil), x.astype(wide_dtype(x))
    windows = lax_windows(axes, x.ndim)
    if stencil.transposed:  # the same windows at stride 1, over pixels that lie a stride apart
        padding = [tuple(axis.kernel - 1 - cells for cells in axis.overhang) for axis in axes]
        windows["base_dilation"] = windows.pop("window_strides")
        windows |= {"window_strides": (1,) * x.ndim, "padding": on_all_axes(padding, x.ndim, (0, 0))}
    return lax.reduce_window(x, np.zeros((), x.dtype), lax.add, **windows)


def _sum_whole_axes(stencil: Stencil, x: Array) -> Array:
    if stencil.transposed:
        return jnp.broadcast_to(x.astype(wide_dtype(x)), stencil.result_shape(x.shape))
    return x.sum(range(-1 - len(stencil.axes), -1), wide_dtype(x), keepdims=True)


# Along each axis  y[p] = Σ over q of A[p, q] x[q],  where row p of A holds the weights of one run over its
# divisor. So  dx[q] = Σ over p of A[p, q] dy[p].  Runs move on as p does, so the results that read pixel q
# are a run too: the gradient is the same kind of sum, and so is every higher derivative.
def _sum_gradient(stencil: Stencil, _: int, __: Sequence[Array], dy: Array) -> Array:
    return weighted_sums.bind(stencil.transpose(), dy)


_GATHERS: dict[str, Any] = {"workaround": faults.result_gathered}
maxima: Operator = Operator("max_pool", Maximum, _largest, _max_gradient, nonlinear=[0], **_GATHERS)
routed: Operator = Operator("route", Route, _route, _route_gradient, nonlinear=[1], **_GATHERS)
winners = Dispatcher("winners", Winners, lambda pool, x: _winners(pool.stencil, x)[1], **_GATHERS)
weighted_sums: Operator = Operator("sum_runs", Pool, _weighted_sums, _sum_gradient, **_GATHERS)
