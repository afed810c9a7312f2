"""The GPU's convolutions, in the forms that XLA hands to cuDNN without copying them.

Only a strided input gradient (a transposed convolution) needs more than `lax`'s form. For that, XLA would
put zeros between dy's cells, store the result, and run a forward pass over it.
"""

import dataclasses
import itertools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core import xla
from .._core.checks import wide_dtype
from . import phases, stock
from .geometry import Geometry, Map, Problem

# A sum of more products than this makes too long a kernel to compile.
MAX_FUSED_TAPS = 16


def solve(problem: Problem, lhs: Array, rhs: Array) -> Array:
    geometry = problem.geometry
    if problem.map is not Map.INPUT_GRAD or not geometry.is_strided:
        return stock.solve(problem, lhs, rhs)
    is_dilated = geometry.spans != geometry.kernel_size
    if geometry.groups == 1:
        return _by_dilated_phases(problem, lhs, rhs) if is_dilated else _backward_data(problem, lhs, rhs)
    is_depthwise = problem.group_channels(lhs.shape, rhs.shape) == (1, 1)
    if is_depthwise and not is_dilated and phases.coarse(geometry).taps <= MAX_FUSED_TAPS:
        return _depthwise_phases(lhs, rhs, geometry)
    return stock.solve(problem, lhs, rhs)


def _backward_data(problem: Problem, dy: Array, w: Array) -> Array:
    """cuDNN's own input gradient. XLA calls it if the kernel is reversed last, and reaches every cell."""
    geometry = problem.geometry
    before = [max(-low, 0) for low in geometry.low]
    after = [max(-high, 0) if high <= -s else 0 for high, s in zip(geometry.high, geometry.stride)]
    reached = dataclasses.replace(
        geometry,
        input_size=tuple(n - b - a for n, b, a in zip(geometry.input_size, before, after)),
        low=tuple(max(low, 0) for low in geometry.low),
        dilation=(1,) * geometry.rank,
    )
    if min(reached.input_size) < 1:
        return stock.solve(problem, dy, w)
    dx = stock.input_grad(dy, xla.as_written(w), reached, problem.precision)
    return jnp.pad(dx, [(0, 0), *zip(before, after), (0, 0)])


def _by_dilated_phases(problem: Problem, dy: Array, w: Array) -> Array:
    """One convolution of stride 1 for each phase of the input that any tap reaches."""
    geometry, shape = problem.geometry, problem.result_shape(dy.shape, w.shape)
    blocks = tuple(math.ceil(n / s) for n, s in zip(geometry.input_size, geometry.stride))
    common = list(map(math.gcd, geometry.stride, geometry.dilation))

    def phase(remainders: tuple[int, ...]) -> Array:
        # Tap k reaches cells of remainder r if r + low - k * dilation is a multiple of the stride.
        axes = list(zip(remainders, geometry.low, geometry.kernel_size, geometry.dilation, geometry.stride))
        taps = [[k for k in range(size) if (r + low - k * d) % s == 0] for r, low, size, d, s in axes]
        if not all(taps):
            return jnp.zeros((shape[0], *blocks, shape[-1]), dy.dtype)
        part = dataclasses.replace(
            geometry,
            input_size=blocks,
            kernel_size=tuple(map(len, taps)),
            stride=(1,) * geometry.rank,
            dilation=tuple(d // c for d, c in zip(geometry.dilation, common)),
            low=tuple((r + low - own[0] * d) // s for own, (r, low, _, d, s) in zip(taps, axes)),
        )
        own_taps = w[*(slice(own[0], None, s // c) for own, s, c in zip(taps, geometry.stride, common))]
        return stock.input_grad(dy, own_taps, part, problem.precision)

    parts = [phase(remainders) for remainders in np.ndindex(*geometry.stride)]
    for axis in reversed(range(1, geometry.rank + 1)):
        stride = geometry.stride[axis - 1]
        parts = [jnp.stack(parts[i : i + stride], axis + 1) for i in range(0, len(parts), stride)]
    dx = parts[0].reshape(shape[0], *(b * s for b, s in zip(blocks, geometry.stride)), shape[-1])
    return dx[:, *map(slice, geometry.input_size)]


def _depthwise_phases(dy: Array, w: Array, geometry: Geometry) -> Array:
    """One fused kernel of multiply-adds, in which each block of dx reads a few shifted cells of dy."""
    blocks, ones, wide = phases.coarse(geometry), (1,) * geometry.rank, wide_dtype(dy)
    weights, is_real = phases.split_taps(w, geometry), phases.split_taps(jnp.ones_like(w, bool), geometry)
    per_phase = (1, *phases.interleave(ones, geometry.stride), -1)

    def term(tap: tuple[int, ...]) -> Array:
        axes = zip(tap, blocks.low, blocks.input_size, blocks.output_size)
        shifts = [(j - low, count - size - (j - low), 0) for j, low, count, size in axes]
        cells = lax.pad(dy, jnp.zeros((), dy.dtype), [(0, 0, 0), *shifts, (0, 0, 0)])
        cells = cells.reshape(dy.shape[0], *phases.interleave(blocks.input_size, ones), dy.shape[-1])
        product = cells.astype(wide) * weights[tap].reshape(per_phase).astype(wide)
        return jnp.where(is_real[tap].reshape(per_phase), product, 0)  # a padded tap must not carry a NaN

    first, *others = map(term, itertools.product(*map(range, blocks.kernel_size)))
    return phases.join(sum(others, first).astype(dy.dtype), geometry)
