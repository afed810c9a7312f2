"""A depthwise input gradient as one fused kernel, in which a block of dx reads a few cells of dy."""

import itertools

import jax.numpy as jnp
from jax import Array, lax

from ..._core.checks import wide_dtype
from ..._methods.family import Method
from .. import phases
from ..geometry import Geometry, Map
from ..layer import Layer, by_map

# A sum of more products than this makes too long a kernel to compile.
MAX_FUSED_TAPS = 16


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


def _is_right(layer: Layer) -> bool:
    is_depthwise_input_grad = layer.map is Map.INPUT_GRAD and layer.inputs == layer.outputs == 1
    if not (layer.has_known_cells and is_depthwise_input_grad) or layer.geometry.is_dilated:
        return False
    return phases.coarse(layer.geometry).taps <= MAX_FUSED_TAPS


METHOD = Method("shifts", by_map(input_grad=input_grad), _is_right)
