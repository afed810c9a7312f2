"""Fused multiply-adds of whole rows, for layers with one channel per group.

Such a layer has no matrix to multiply: each result is a sum of elementwise products, with the channels
across the vector lanes.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._core.checks import Ints, wide_dtype
from ..._core.conv_problem import Problem
from .. import rows, tiles
from ..frame import Widening
from ..kernels import by_map

# Terms that one fused loop sums. More of them save passes over the result, and cost compile time.
FUSED_TAPS = 10
FUSED_CELLS = 4
# The weight gradient's running sums should stay in the cores' own caches.
PARTIAL_SUMS = 1 << 17

# (image number, cell's coordinates, term's coordinates) -> (row of the source, row of the weights)
Locate = Callable[[Array, list[Array], list[Array]], tuple[Array, Array]]


def forward(x: Array, w: Array, problem: Problem) -> Array:
    def locate(image: Array, cell: list[Array], tap: list[Array]) -> tuple[Array, Array]:
        return rows.source_row(image, cell, tap, problem), rows.ravel(jnp.int32(0), tap, problem.kernel_size)

    return _sum_products(x, w, locate, problem.kernel_size, problem.output_size)


def input_grad(dy: Array, w: Array, problem: Problem) -> Array:
    # Without dilation, only every stride-th tap can reach a given input cell.
    steps = [stride if dilation == 1 else 1 for stride, dilation in zip(problem.stride, problem.dilation)]

    def locate(image: Array, cell: list[Array], choices: list[Array]) -> tuple[Array, Array]:
        source, tap = [], []
        for axis, (q, choice, step) in enumerate(zip(cell, choices, steps)):
            stride, low = np.int32(problem.stride[axis]), problem.low[axis]
            k = choice if step == 1 else choice * step + lax.rem(q + low % step, stride)
            distance = q + (low - k * problem.dilation[axis])
            p = lax.div(distance, stride)
            source.append(jnp.where((p * stride == distance) & (k < problem.kernel_size[axis]), p, -1))
            tap.append(k)
        return rows.ravel(image, source, problem.output_size), rows.ravel(
            jnp.int32(0), tap, problem.kernel_size
        )

    terms = tuple(math.ceil(size / step) for size, step in zip(problem.kernel_size, steps))
    return _sum_products(dy, w, locate, terms, problem.input_size)


def weight_grad(x: Array, dy: Array, problem: Problem) -> Array:
    cells, channels = math.prod(dy.shape[:-1]), dy.shape[-1]
    x, dy = rows.table(x), rows.table(dy)
    # Summing across rows is slow, so `slots` sums are kept apart and added up at the end.
    slots = max(min(PARTIAL_SUMS // (problem.taps * channels), cells // (2 * FUSED_CELLS)), 1)

    @functools.partial(jax.jit, inline=True)
    def product(x: Array, dy: Array, first: Array) -> Array:
        numbers = first + lax.iota(np.int32, slots)
        window = jnp.where((numbers < cells)[:, None], rows.window_rows(numbers, problem), rows.OUTSIDE)
        # Repeating the row number, not the row, keeps the gather inside the fused loop.
        return _times(rows.take(x, window.ravel()), rows.take_clamped(dy, jnp.repeat(numbers, problem.taps)))

    def add(index: Array, sums: Array) -> Array:
        return sum((product(x, dy, (index * FUSED_CELLS + n) * slots) for n in range(FUSED_CELLS)), sums)

    zeros = jnp.zeros((slots * problem.taps, channels), wide_dtype(x))
    sums = tiles.repeat(math.ceil(cells / (slots * FUSED_CELLS)), add, zeros)
    return sums.reshape(slots, -1).sum(0).reshape(*problem.kernel_size, 1, channels)


def _sum_products(source: Array, w: Array, locate: Locate, terms: Ints, size: Ints) -> Array:
    """For each cell of an image of `size`, sums a grid of `terms` products of a source and a weight row."""
    image, cell = rows.unravel(lax.iota(np.int32, len(source) * math.prod(size)), size)

    def product(number: Array) -> Array:
        row, w_row = locate(image, cell, rows.unravel(number, terms)[1])
        if count > FUSED_TAPS:
            row = jnp.where(number < count, row, rows.OUTSIDE)
        return _times(rows.take(rows.table(source), row), rows.take_clamped(rows.table(w), w_row.reshape(-1)))

    count, zero = math.prod(terms), np.zeros((), wide_dtype(w))
    return rows.over_taps(product, lax.add, zero, count, FUSED_TAPS).reshape(len(source), *size, -1)


def _times(a: Array, b: Array) -> Array:
    return a.astype(wide_dtype(a)) * b.astype(wide_dtype(b))


METHOD = Widening(
    "depthwise",
    by_map(forward, input_grad, weight_grad),
    lambda layer: layer.can_loop and layer.inputs == layer.outputs == 1,
)
