"""The largest cell of each window, and the way back to it."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core.primitives import select_and_scatter_p

from .._core.autodiff import hand_derived
from .._core.checks import wide_dtype
from .._core.masks import keep_real
from . import taps
from .linear import linear_map, per_platform
from .runs import Map
from .windows import all_sliding, lax_windows, on_all_axes

# On a CPU, a cell that more windows than this could choose is quicker to write to than to search from.
SEARCHED_WINDOWS = 4
_NO_CELL = np.int32(np.iinfo(np.int32).max)


def lowest(dtype: np.dtype) -> np.ndarray:
    if jnp.issubdtype(dtype, jnp.floating):
        return np.array(-np.inf, dtype)
    return np.array(False if dtype == np.bool_ else jnp.iinfo(dtype).min, dtype)


def _largest_in(step: taps.Pass, x: Array) -> Array:
    return step.fold(lambda _, cells: cells, lax.max, lowest(x.dtype), x)


def _largest_by_taps(map: Map, x: Array, on_cpu: bool) -> Array:
    for step in taps.passes(map.runs(), x.shape[-1], on_cpu):
        x = _largest_in(step, x)
    return x


def _largest_by_windows(map: Map, x: Array) -> Array:
    if not (axes := all_sliding(map)):
        return _largest_by_taps(map, x, on_cpu=False)
    dilation = on_all_axes([axis.dilation for axis in axes], x.ndim, 1)
    return lax.reduce_window(
        x, lowest(x.dtype), lax.max, **lax_windows(axes, x.ndim), window_dilation=dilation
    )


def _better(one: Sequence[Array], other: Sequence[Array]) -> tuple[Array, Array]:
    """Of two (value, cell) pairs, PyTorch's choice: the last NaN, or else the first of the largest."""
    (a, i), (b, j) = one, other
    keep = jnp.where(a != a, (b == b) | (i > j), (a > b) | ((a == b) & (i < j)))
    return jnp.where(keep, a, b), jnp.where(keep, i, j)


def _better_in_order(earlier: Sequence[Array], later: Sequence[Array]) -> tuple[Array, Array]:
    """The same with less work, if the taps come in the order of their cells."""
    (a, i), (b, j) = earlier, later
    replace = (b > a) | (b != b)
    return jnp.where(replace, b, a), jnp.where(replace, j, i)


def _winners(map: Map, x: Array, on_cpu: bool) -> Array:
    """The number, within its image, of the cell that each window chooses."""
    steps = sorted(taps.passes(Map(map.axes).runs(), x.shape[-1], on_cpu), key=lambda step: -min(step.runs))
    call = taps.apart if on_cpu else operator.call
    winners, inner = list[Array](), 1
    for step in steps:  # from the last axis, so that earlier passes give a cell's number within this one's
        winners = [call(functools.partial(_choose, step, inner), x, *winners)]
        x = call(functools.partial(_largest_in, step), x)
        inner *= math.prod(runs.cells for runs in step.runs.values())
    return winners[0]


def _choose(step: taps.Pass, inner: int, x: Array, *earlier: Array) -> Array:
    def candidate(tap: taps.Tap, value: Array, within: Any = 0) -> tuple[Array, Array]:
        return value, jnp.broadcast_to(tap.cell * inner + within, value.shape)

    better = _better_in_order if step.taps <= taps.FUSED_TAPS else _better
    return step.fold(candidate, better, (lowest(x.dtype), _NO_CELL), x, *earlier)[1]


def _route(map: Map, values: Array, x: Array, on_cpu: bool = False) -> Array:
    """Reads `values` at each window's winner in `x`. Transposed, it adds them to the winners."""
    winners, rank = _winners(map, x, on_cpu), len(map.axes)
    if not map.transposed:
        tables = (lax.collapse(array, x.ndim - 1 - rank, x.ndim - 1) for array in (values, winners))
        return jnp.take_along_axis(next(tables), next(tables), -2, mode="clip").reshape(winners.shape)

    def search(values: Array, winners: Array) -> Array:
        cells, zero = lax.iota(np.int32, math.prod(map.result_size))[:, None], np.zeros((), wide_dtype(x))

        def term(tap: taps.Tap, value: Array, winner: Array) -> Array:
            return keep_real(tap.inside, keep_real(winner == cells, value.astype(zero.dtype)))

        return taps.Pass(map.runs(), on_cpu).fold(term, lax.add, zero, values, winners).astype(x.dtype)

    return taps.apart(search, values, winners) if on_cpu else search(values, winners)


def _route_on_cpu(map: Map, values: Array, x: Array) -> Array:
    few = taps.Pass(map.runs(), on_cpu=True).taps <= SEARCHED_WINDOWS
    if not map.transposed or few or not isinstance(x.size, int) or x.size > _NO_CELL:
        return _route(map, values, x, on_cpu=True)
    cells, channels = math.prod(map.result_size), x.shape[-1]
    winners = _winners(map, x, on_cpu=True).reshape(x.size // (cells * channels), -1, channels)
    image, _, channel = jnp.indices(winners.shape, np.int32, sparse=True)
    places = ((image * cells + winners) * channels + channel).reshape(-1, 1)
    numbers = lax.ScatterDimensionNumbers((1,), (), (0,))  # XLA's own form; it copies any other into it
    zeros = jnp.zeros(x.size, wide_dtype(x))
    total = lax.scatter_add(
        zeros, places, values.astype(zeros.dtype).reshape(-1, 1), numbers, mode="promise_in_bounds"
    )
    return total.reshape(x.shape).astype(x.dtype)


def _route_on_tpu(map: Map, values: Array, x: Array) -> Array:
    # XLA's own operation breaks ties in the order of its visits, which can change if the axes differ.
    axes = all_sliding(map)
    moves = {(axis.kernel, axis.stride) for axis in axes if axis.kernel > 1}
    if not map.transposed or len(moves) != 1 or any(axis.dilation > 1 for axis in axes):
        return _route(map, values, x)
    zero = jnp.zeros((), x.dtype)
    bodies: dict[str, Any] = {
        "select_jaxpr": jax.make_jaxpr(lambda a, b: (a >= b) | ((a != a) & (b == b)))(zero, zero).jaxpr,
        "scatter_jaxpr": jax.make_jaxpr(lax.add)(zero, zero).jaxpr,
    }
    windows = lax_windows(axes, x.ndim)
    return select_and_scatter_p.bind(
        x, values, zero, select_consts=(), scatter_consts=(), **bodies, **windows
    )


_largest = per_platform(
    "handgrad_max_pool",
    cpu=lambda map, x: taps.apart(functools.partial(_largest_by_taps, map, on_cpu=True), x),
    gpu=_largest_by_windows,
    tpu=_largest_by_windows,
)
routed = linear_map(
    "handgrad_route",
    cpu=_route_on_cpu,
    sharded_cpu=functools.partial(_route, on_cpu=True),
    gpu=_route,
    tpu=_route_on_tpu,
)


# y[p] = x[winner(p)], and a small change in x moves no winner. So
#
#     dx[q] = Σ dy[p]  over the windows p whose winner is q,
#
# which is linear in dy and constant in x. Its transpose reads the winners again.
def _gradients(map: Map, inputs: Sequence[Array], _: Array, dy: Array) -> list[Array]:
    return [routed(map.transpose(), dy, lax.stop_gradient(inputs[0]))]


largest = hand_derived(lambda map, x: _largest(map, x)[0], _gradients)
