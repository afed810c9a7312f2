"""Weighted sums over runs of cells: average pooling and every kind of resizing."""

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.autodiff import hand_derived
from .._core.checks import wide_dtype
from .._core.masks import keep_real
from . import taps
from .linear import linear_map
from .runs import Map, Runs
from .windows import all_sliding, lax_windows, on_all_axes

# A matrix has a column for every cell, so along a longer axis it costs more than the taps.
MAX_MATRIX_CELLS = 1024


def _by_taps(map: Map, x: Array, on_cpu: bool) -> Array:
    def term(tap: taps.Tap, cells: Array) -> Array:
        cells = cells.astype(zero.dtype)
        return keep_real(tap.inside, cells if tap.weight is None else cells * tap.weight)

    zero = np.zeros((), x.dtype if _copies(map) else wide_dtype(x))
    for step in taps.passes(map.runs(), x.shape[-1], on_cpu):
        x = step.fold(term, lax.add, zero, x)
    return x


def _by_windows(map: Map, x: Array) -> Array:
    axes, x = all_sliding(map), x.astype(wide_dtype(x))
    windows = lax_windows(axes, x.ndim)
    if map.transposed:  # the same windows at stride 1, over cells that lie a stride apart
        padding = [tuple(axis.kernel - 1 - cells for cells in axis.overhang) for axis in axes]
        windows["base_dilation"] = windows.pop("window_strides")
        windows |= {"window_strides": (1,) * x.ndim, "padding": on_all_axes(padding, x.ndim, (0, 0))}
    return lax.reduce_window(x, np.zeros((), x.dtype), lax.add, **windows)


def _by_copies(map: Map, x: Array) -> Array:
    """For runs of one cell: reads that cell, or adds to it."""
    steps = [(axis % x.ndim, runs) for axis, runs in Map(map.axes).runs().items()]
    for axis, runs in reversed(steps) if map.transposed else steps:
        cells = (*[slice(None)] * axis, runs.first)
        if map.transposed:
            zeros = jnp.zeros((*x.shape[:axis], runs.cells, *x.shape[axis + 1 :]), wide_dtype(x))
            x = zeros.at[cells].add(x, indices_are_sorted=True)
        else:
            x = x.at[cells].get(indices_are_sorted=True)
    return x


def _copies(map: Map) -> bool:
    return all(runs.taps == 1 and runs.weights is None for runs in map.runs().values())


def _by_matrices(map: Map, x: Array) -> Array:
    """Wrong if x is not finite: a matrix's zeros carry a NaN to every result of that example and channel."""
    for axis, runs in sorted(map.runs().items(), key=lambda item: len(item[1].first) / item[1].cells):
        matrix = _matrix(runs, wide_dtype(x))
        product = jnp.tensordot(x, matrix, (axis, 1), precision=lax.Precision.HIGHEST)
        x = jnp.moveaxis(product, -1, axis)
    return x


def _matrix(runs: Runs, dtype: np.dtype) -> np.ndarray:
    results, tap = np.nonzero(np.arange(runs.taps) < runs.count[:, None])
    matrix = np.zeros((len(runs.first), runs.cells), dtype)
    matrix[results, runs.first[results] + tap] = 1 if runs.weights is None else runs.weights[results, tap]
    return matrix


def _by_whole_axes(map: Map, x: Array) -> Array:
    if map.transposed:
        return jnp.broadcast_to(x.astype(wide_dtype(x)), map.result_shape(x.shape))
    return x.sum(range(-1 - len(map.axes), -1), wide_dtype(x), keepdims=True)


def _divided(add_up: Callable[[Map, Array], Array], map: Map, x: Array) -> Array:
    divisors = [axis.divisors() for axis in map.axes]
    if all(own.min() == own.max() for own in divisors):  # one divisor can wait until after the sum
        divisor = math.prod(int(own[0]) for own in divisors)
        return (add_up(map, x) if divisor == 1 else add_up(map, x) / divisor).astype(x.dtype)
    grid = jnp.expand_dims(math.prod(jnp.ix_(*(own.astype(wide_dtype(x)) for own in divisors))), -1)
    return (add_up(map, x / grid) if map.transposed else add_up(map, x) / grid).astype(x.dtype)


def _is_global(map: Map) -> bool:
    axes = all_sliding(map)
    return bool(axes) and all(axis.outputs == 1 and min(axis.overhang) >= 0 for axis in axes)


def _cpu(map: Map, x: Array) -> Array:
    if _is_global(map):
        return _divided(_by_whole_axes, map, x)
    return taps.apart(functools.partial(_divided, functools.partial(_by_taps, on_cpu=True), map), x)


def _gpu(map: Map, x: Array) -> Array:
    axes = all_sliding(map)
    if _is_global(map):
        return _divided(_by_whole_axes, map, x)
    if axes and not (map.transposed and all(axis.kernel <= axis.stride for axis in axes)):
        return _divided(_by_windows, map, x)
    return _divided(functools.partial(_by_taps, on_cpu=False), map, x)


def _tpu(map: Map, x: Array) -> Array:
    if all_sliding(map):
        return _divided(_by_whole_axes if _is_global(map) else _by_windows, map, x)
    if _copies(Map(map.axes)):
        return _divided(_by_copies, map, x)
    if any(max(axis.inputs, axis.outputs) > MAX_MATRIX_CELLS for axis in map.axes):
        return _gpu(map, x)
    y = _divided(_by_matrices, map, x)
    finite = jnp.isfinite(y[..., *[0] * len(map.axes), :]).all()
    return lax.cond(finite, lambda: y, lambda: _gpu(map, x))


_sum = linear_map("handgrad_sum_runs", cpu=_cpu, gpu=_gpu, tpu=_tpu)


# Along each axis  y[p] = Σ over q of A[p, q] x[q],  where row p of A holds the weights of one run over its
# divisor. So  dx[q] = Σ over p of A[p, q] dy[p].  Runs move on as p does, so the results that read cell q
# are a run too: the gradient is the same kind of sum, and so is every higher derivative.
def _gradients(map: Map, _: Sequence[Array], __: Array, dy: Array) -> list[Array]:
    return [_sum(map.transpose(), dy)]


sum_runs = hand_derived(_sum, _gradients, linear=True)
