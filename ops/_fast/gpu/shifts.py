"""A depthwise layer as fused multiply-adds of shifted images."""

import functools
import itertools
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._core.cases import Layer
from ..._core.checks import wide_dtype
from ..._core.conv_problem import Map, Problem, padded
from ..._core.methods import Method
from .. import phases
from ..kernels import by_map

# A sum of more products than this makes too long a kernel to compile.
MAX_FUSED_TAPS = 16


def _shifted(x: Array, problem: Problem) -> Iterator[Array]:
    """For each tap, the cells that it reads."""
    x = padded(x, list(zip(problem.low, problem.high))).astype(wide_dtype(x))
    for tap in np.ndindex(*problem.kernel_size):
        axes = zip(tap, problem.dilation, problem.output_size, problem.stride)
        yield x[:, *(slice(k * d, k * d + (size - 1) * s + 1, s) for k, d, size, s in axes)]


def forward(x: Array, w: Array, problem: Problem) -> Array:
    terms = map(jnp.multiply, _shifted(x, problem), jnp.unstack(w.reshape(problem.taps, -1)))
    return functools.reduce(jnp.add, terms).astype(x.dtype)


def weight_grad(x: Array, dy: Array, problem: Problem) -> Array:
    sums = [(cells * dy).sum(range(dy.ndim - 1)) for cells in _shifted(x, problem)]
    return jnp.stack(sums).reshape(*problem.kernel_size, 1, -1).astype(x.dtype)


def input_grad(dy: Array, w: Array, problem: Problem) -> Array:
    """With a stride, a block of dx reads a few cells of dy."""
    if not problem.is_strided:
        return forward(dy, jnp.flip(w, range(problem.rank)), problem.mirrored())
    blocks, ones, wide = phases.coarse(problem), (1,) * problem.rank, wide_dtype(dy)
    weights, is_real = phases.split_taps(w, problem), phases.split_taps(jnp.ones_like(w, bool), problem)
    per_phase = (1, *phases.interleave(ones, problem.stride), -1)

    def term(tap: tuple[int, ...]) -> Array:
        axes = zip(tap, blocks.low, blocks.input_size, blocks.output_size)
        shifts = [(j - low, count - size - (j - low), 0) for j, low, count, size in axes]
        cells = lax.pad(dy, jnp.zeros((), dy.dtype), [(0, 0, 0), *shifts, (0, 0, 0)])
        cells = cells.reshape(dy.shape[0], *phases.interleave(blocks.input_size, ones), dy.shape[-1])
        product = cells.astype(wide) * weights[tap].reshape(per_phase).astype(wide)
        return jnp.where(is_real[tap].reshape(per_phase), product, 0)  # a padded tap must not carry a NaN

    first, *others = map(term, itertools.product(*map(range, blocks.kernel_size)))
    return phases.join(sum(others, first).astype(dy.dtype), problem)


def _is_right(layer: Layer) -> bool:
    if not (layer.has_known_cells and layer.inputs == layer.outputs == 1):
        return False
    if layer.map is Map.INPUT_GRAD and layer.problem.is_strided:
        return not layer.problem.is_dilated and phases.coarse(layer.problem).taps <= MAX_FUSED_TAPS
    return layer.problem.taps <= MAX_FUSED_TAPS


METHOD = Method("shifts", by_map(forward, input_grad, weight_grad), _is_right)
