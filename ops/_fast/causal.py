"""`causal_conv`'s other methods, and each platform's rules for them."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .. import causal, convolution
from .._core.causal_calls import Lags, Tokens
from .._core.checks import are_known, wide_dtype
from .._core.choice import use
from .._core.conv_problem import Map
from .._core.methods import Method, Rule, always, never
from . import rows, tiles

# A strip's products or running sums, over all kernel positions, should stay in the cache.
STRIP_ELEMENTS = 1 << 19
# From 32 on, XLA splits a sum among a GPU's threads.
CHUNK_TOKENS = 16
# A longer kernel is left to `conv`, whose program does not grow with it.
SHORT_KERNEL = 8


def _gathered(array: Array, time: int, steps: int, longer: int) -> Array:
    """`causal.shifted`, but with the nearest token for one that lies outside."""
    if steps == longer == 0:
        return array
    return jnp.take(array, lax.iota(np.int32, array.shape[time] + longer) - steps, time, mode="clip")


def _within_x(case: Tokens, reach: Array | None) -> Array:
    """A reach that also masks what lies before x, as `_gathered` needs."""
    farthest = causal.places_of(case.problem, case.length) + case.problem.past
    return farthest if reach is None else jnp.minimum(farthest, reach)


def _by_gathers(case: Tokens, lhs: Array, rhs: Array, reach: Array | None = None) -> Array:
    """All versions, GPU. A kernel that pads loads one element at a time, but one that gathers does not."""
    return causal.in_map(case, lhs, rhs, _within_x(case, reach), shift=_gathered)


def _in_chunks(case: Tokens, x: Array, dz: Array, reach: Array | None = None) -> Array:
    """All versions, GPU. One kernel takes at most two long float32 sums down columns, but any short ones."""
    chunks = *dz.shape[:-2], -1, CHUNK_TOKENS, dz.shape[-1]
    lagged = causal.lagged(case.problem, x, _within_x(case, reach), _gathered)
    sums = lax.optimization_barrier([(each * dz).reshape(chunks).sum(-2) for each in lagged])
    return jnp.concatenate([each.sum((-3, -2), keepdims=True) for each in sums], -3)


def _in_strips(case: Tokens, *arrays: Array) -> Array:
    """All versions, CPU. XLA stores each kernel position's products whole before it sums them."""
    if arrays[0].ndim > 3:
        return lax.map(lambda each: _in_strips(case, *each), arrays)
    return (_by_tokens if case.problem.time == -2 else _by_channels)(case.problem, *arrays)


def _by_channels(problem: Lags, x: Array, dz: Array, *reach: Array) -> Array:
    def put(strip: tiles.Tile, dw: Array) -> Array:
        return strip.put(dw, causal.weight_grad(problem, strip.get(x, 1), strip.get(dz, 1), *reach), 1)

    count, channels, length = x.shape
    dw = jnp.zeros((problem.taps, channels, 1), wide_dtype(x))
    return tiles.for_each(channels, 2 * STRIP_ELEMENTS // (problem.taps * count * length), put, dw)


def _by_tokens(problem: Lags, x: Array, dz: Array, reach: Array | None = None) -> Array:
    """Summing across rows is slow, so each of a strip's rows has running sums of its own."""
    (count, length, channels), wide = dz.shape, wide_dtype(x)
    strips = math.ceil(count * length * channels * problem.taps / STRIP_ELEMENTS)
    size = math.ceil(count * length / strips)

    def add(index: Array, sums: list[Array]) -> list[Array]:
        tokens = index * size + lax.iota(np.int32, size)
        row, (place,) = rows.unravel(tokens, (length,))
        farthest = place + problem.past
        if reach is not None:
            farthest = jnp.minimum(farthest, jnp.take(reach.ravel(), tokens, mode="clip"))
        farthest, own = jnp.where(row < count, farthest, -1), tokens + (row + 1) * problem.past
        cotangent = rows.take_clamped(rows.table(dz), tokens).astype(wide)
        lagged = (rows.take(rows.table(x), jnp.where(farthest >= lag, own - lag, -1)) for lag in problem.lags)
        return [total + each.astype(wide) * cotangent for total, each in zip(sums, lagged)]

    zeros = [jnp.zeros((size, channels), wide)] * problem.taps
    sums = tiles.repeat(math.ceil(count * length / size), add, zeros)
    return jnp.stack([total.sum(0, keepdims=True) for total in sums])


def _as_convolution(case: Tokens, lhs: Array, rhs: Array) -> Array:
    problem, is_last = case.problem, case.problem.time == -2
    options: dict[str, Any] = {
        "padding": [(problem.history - problem.past, 0)],
        "dilation": problem.dilation,
        "groups": lhs.shape[-3 - problem.time],
        "layout": "NLC" if is_last else "NCL",
        "dtype": wide_dtype(lhs),
        "precision": "highest",
    }
    axes, transposed = ("LIO", "LOI") if is_last else ("LOI", "LIO")
    with use(dataclasses.replace(case.choice, forced=None, disturb=None)):
        if problem.map is Map.WEIGHT_GRAD:
            return convolution.conv_weight_grad(lhs, rhs, problem.taps, kernel_layout=axes, **options)
        if problem.map is Map.FORWARD:
            return convolution.conv(lhs, rhs, kernel_layout=axes, **options)
        return convolution.conv_transpose(lhs, rhs, kernel_layout=transposed, **options)


def _is_numbered(case: Tokens) -> bool:
    """Whether int32 can count its tokens, and a device holds them all."""
    size = math.prod(case.types[0].shape)
    return case.site.is_local and are_known(size) and size < 1 << 30


def _fits_strips(case: Tokens) -> bool:
    return case.problem.map is Map.WEIGHT_GRAD and case.site.platform == "cpu" and _is_numbered(case)


def _has_rows(case: Tokens) -> bool:
    return case.problem.time == -2 and _is_numbered(case)


def _fits_chunks(case: Tokens) -> bool:
    return case.problem.map is Map.WEIGHT_GRAD and _has_rows(case) and case.length % CHUNK_TOKENS == 0


def _is_a_convolution(case: Tokens) -> bool:
    return not case.is_masked and case.types[0].ndim == 3 and _is_numbered(case)


def _is_long(case: Tokens) -> bool:
    """A few tokens, as in decoding, take the fewest kernels in the plain form."""
    return case.length > 2 * case.problem.history


_STRIPS, _TAPS = Method("strips", _in_strips, _fits_strips), Method("taps", _by_gathers, _has_rows)
_CHUNKS = Method("chunks", _in_chunks, _fits_chunks)
_LONG_KERNELS: Rule = (
    Method("grouped", _as_convolution, _is_a_convolution),
    lambda case: case.problem.taps > SHORT_KERNEL and _is_long(case),
)
causal.lagged_sums.offer("cpu", [_LONG_KERNELS, (_STRIPS, always)])
causal.lagged_sums.offer("gpu", [_LONG_KERNELS, (_TAPS, _is_long), (_CHUNKS, never)])
causal.lagged_sums.offer("tpu", [_LONG_KERNELS])
