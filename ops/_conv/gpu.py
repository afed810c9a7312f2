"""The GPU's convolutions, in the forms that XLA hands to cuDNN without copying them.

Only a strided layer's gradients (and so a transposed convolution) need more than `lax`'s form. XLA would
put zeros between dy's cells, store the result, and run a forward pass over it.
"""

import dataclasses
import itertools

import jax.numpy as jnp
from jax import Array, lax

from .._core import xla
from .._core.checks import wide_dtype
from . import dilated, phases, stock
from .geometry import Geometry, Map, Problem

# A sum of more products than this makes too long a kernel to compile.
MAX_FUSED_TAPS = 16


def solve(problem: Problem, lhs: Array, rhs: Array) -> Array:
    geometry = problem.geometry
    if problem.map is Map.FORWARD or not geometry.is_strided:
        return stock.solve(problem, lhs, rhs)
    is_dilated = geometry.spans != geometry.kernel_size
    if geometry.groups == 1 and is_dilated:
        return dilated.solve(problem, lhs, rhs)
    if problem.map is Map.WEIGHT_GRAD:
        return stock.solve(problem, lhs, rhs)
    if geometry.groups == 1:
        return _backward_data(problem, lhs, rhs)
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
