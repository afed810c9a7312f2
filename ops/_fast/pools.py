"""The method `taps` of pools, resizes and patches, which serves on every platform."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .. import patches
from .._core.cases import Patches, Pool
from .._core.checks import wide_dtype
from .._core.masks import keep_real
from .._core.methods import Method
from .._core.platform import Site
from .._core.pool_axes import lowest
from .._core.runs import Stencil
from ..pooling import at_winners, has_small_windows
from . import hints, taps

NO_CELL = np.int32(np.iinfo(np.int32).max)


def _add_up(site: Site, stencil: Stencil, x: Array) -> Array:
    def term(tap: taps.Tap, cells: Array) -> Array:
        cells = cells.astype(zero.dtype)
        return keep_real(tap.inside, cells if tap.weight is None else cells * tap.weight)

    zero = np.zeros((), x.dtype if stencil.copies else wide_dtype(x))
    for step in taps.passes(site, stencil.runs(), x.shape[-1]):
        x = step.fold(term, lax.add, zero, x)
    return x


def weighted_sums(pool: Pool, x: Array) -> Array:
    add_up = functools.partial(_add_up, pool.site)
    return taps.apart(pool.site, functools.partial(pool.stencil.divided, add_up), x)


def lax_has_no_sums(pool: Pool) -> bool:
    return not (pool.is_global or has_small_windows(pool))


def _rearranged(pool: Patches, x: Array) -> Array:
    return patches.rearranged(pool, x, functools.partial(_add_up, pool.site))


def _maxima(pool: Pool, x: Array) -> Array:
    def in_passes(x: Array) -> Array:
        for step in taps.passes(pool.site, pool.stencil.runs(), x.shape[-1]):
            x = _largest_in(step, x)
        return x

    return taps.apart(pool.site, in_passes, x)


def _largest_in(step: taps.Pass, x: Array) -> Array:
    return step.fold(lambda _, cells: cells, lax.max, lowest(x.dtype), x)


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


def find_winners(pool: Pool, x: Array) -> Array:
    """The number, within its image, of the cell that each window chooses."""
    site, stencil = pool.site, pool.stencil
    steps = sorted(taps.passes(site, stencil.forward().runs(), x.shape[-1]), key=lambda step: -min(step.runs))
    winners, inner = list[Array](), 1
    for step in steps:  # from the last axis, so that earlier passes give a cell's number within this one's
        winners = [taps.apart(site, functools.partial(_choose, step, inner), x, *winners)]
        x = taps.apart(site, functools.partial(_largest_in, step), x)
        inner *= math.prod(runs.cells for runs in step.runs.values())
    return winners[0]


def _choose(step: taps.Pass, inner: int, x: Array, *earlier: Array) -> Array:
    def candidate(tap: taps.Tap, value: Array, within: Any = 0) -> tuple[Array, Array]:
        return value, jnp.broadcast_to(tap.cell * inner + within, value.shape)

    better = _better_in_order if step.taps <= taps.FUSED_TAPS else _better
    return step.fold(candidate, better, (lowest(x.dtype), NO_CELL), x, *earlier)[1]


def _search(pool: Pool, values: Array, x: Array) -> Array:
    """Reads `values` at each window's winner in `x`. Transposed, it adds them to the winners."""
    site, stencil = pool.site, pool.stencil
    winners, rank = find_winners(pool, x), len(stencil.axes)
    if not stencil.transposed:
        return at_winners(values, winners, rank)

    def search(values: Array, winners: Array) -> Array:
        cells, zero = lax.iota(np.int32, math.prod(stencil.result_size))[:, None], np.zeros((), wide_dtype(x))

        def term(tap: taps.Tap, value: Array, winner: Array) -> Array:
            return keep_real(tap.inside, keep_real(winner == cells, value.astype(zero.dtype)))

        return taps.Pass(stencil.runs(), site).fold(term, lax.add, zero, values, winners).astype(x.dtype)

    # A GPU would gather inside the sums of the norm before the pool, whose threads cannot share the reads.
    return hints.as_written(taps.apart(site, search, values, winners))


SUMS, PATCHES, MAXIMA, WINNERS, ROUTES = (
    Method("taps", compute) for compute in (weighted_sums, _rearranged, _maxima, find_winners, _search)
)
