"""A strided depthwise input gradient as one fused kernel, in which a block of dx reads a few cells of dy."""

import itertools

import jax.numpy as jnp
from jax import Array, lax

from ..._core.checks import wide_dtype
from .. import phases
from ..geometry import Geometry


def input_grad(dy: Array, w: Array, geometry: Geometry) -> Array:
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
