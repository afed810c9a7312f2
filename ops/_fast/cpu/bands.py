"""A layer of very few channels as a wider one: along the last axis, a block of cells becomes one cell.

A block of `b` outputs starts `b * stride` inputs after the last, so with that many inputs to a block, the
wider layer has stride 1. Its input `q` reaches output `p` through tap `k` where
`q = p * stride + k * dilation`, which makes its weights a banded (Toeplitz) matrix. The zeros around the band
cost less than short rows do.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._core.cases import Layer
from ..._core.conv_problem import Map, Problem, Solver
from ..._core.methods import Rewrite
from .. import finite

# A block has about this many channels on its wider side. A weight gradient is quicker with half of them.
BLOCK_CHANNELS = 32
# With more channels to a side, weights to a tap or groups, the other methods fill the vector lanes.
MAX_CHANNELS, MAX_WEIGHTS, MAX_GROUPS = 8, 16, 4
# Beside so few channels on one side, a forward pass gains with twice as many on the other.
FEW_CHANNELS = 3
# A stride or a dilation adds zeros in proportion, and a short axis leaves nothing to make blocks of.
MAX_STRIDE, MAX_DILATION, MIN_WIDTH = 8, 4, 16
# So few products per cell do not repay padding the arrays, except in a weight gradient.
FEW_PRODUCTS = 9


def suits(layer: Layer) -> bool:
    """Whether this method pays for the layer or, one by one, for its groups."""
    problem, inputs, outputs = layer.problem, layer.inputs, layer.outputs
    weights = inputs * outputs
    narrow = max(inputs, outputs) <= MAX_CHANNELS and weights <= MAX_WEIGHTS and problem.groups <= MAX_GROUPS
    if layer.map is Map.FORWARD and problem.groups == 1 and not problem.is_strided:
        narrow |= max(inputs, outputs) <= 2 * MAX_CHANNELS and min(inputs, outputs) <= FEW_CHANNELS
    repays = problem.taps * weights > FEW_PRODUCTS or layer.map is Map.WEIGHT_GRAD
    return narrow and _has_a_full_band(problem) and repays and problem.output_size[-1] >= MIN_WIDTH


def _has_a_full_band(problem: Problem) -> bool:
    overlaps = problem.stride[-1] <= min(problem.kernel_size[-1], MAX_STRIDE)
    return overlaps and problem.dilation[-1] <= MAX_DILATION and problem.taps > 1


def _is_right(layer: Layer) -> bool:
    fits_a_block = layer.groups == 1 and max(layer.inputs, layer.outputs) <= BLOCK_CHANNELS // 2
    return layer.can_loop and fits_a_block and _has_a_full_band(layer.problem)


def _compute(layer: Layer, lhs: Array, rhs: Array, simpler: Solver) -> Array:
    return finite.guarded(layer.problem, lambda lhs: _in_blocks(layer, lhs, rhs, simpler), lhs, rhs)


def _in_blocks(layer: Layer, lhs: Array, rhs: Array, simpler: Solver) -> Array:
    problem, inputs, outputs = layer.problem, layer.inputs, layer.outputs
    length = _block_length(layer)
    wider, step = _wider(problem, length), length * problem.stride[-1]
    before = problem.low[-1]
    x_padding = before, wider.input_size[-1] * step - before - problem.input_size[-1]
    y_padding = 0, wider.output_size[-1] * length - problem.output_size[-1]
    cells = wider.kernel_size[-1] * step
    # Output p's taps start p * stride cells in. Rows that are read a stride short shift by that much each.
    pitch = cells + problem.stride[-1]
    w_padding = 0, pitch - problem.spans[-1], problem.dilation[-1] - 1
    others = problem.kernel_size[:-1]

    def spread(w: Array) -> Array:
        w = _pad(w.reshape(-1, 1, problem.kernel_size[-1], inputs * outputs), *w_padding)
        w = jnp.tile(w, (1, 1, length, 1))[:, :, : length * cells].reshape(-1, length, cells, inputs, outputs)
        return jnp.moveaxis(w, 1, -2).reshape(*wider.kernel_size, step * inputs, length * outputs)

    def collect(dw: Array) -> Array:
        dw = jnp.moveaxis(dw.reshape(-1, cells, inputs, length, outputs), -2, 1)
        dw = _pad(dw.reshape(len(dw), length * cells, -1), 0, length * (pitch - cells))
        dw = dw.reshape(*others, length, pitch, inputs, outputs).sum(-4)
        return dw[..., : problem.spans[-1] : problem.dilation[-1], :, :]

    fold = layer.map.arrange(
        x=lambda x: _pad(x, *x_padding).reshape(len(x), *wider.input_size, -1),
        w=spread,
        y=lambda y: _pad(y, *y_padding).reshape(len(y), *wider.output_size, -1),
    )
    unfold = layer.map.arrange(
        x=lambda x: _pad(x.reshape(*x.shape[:-2], -1, inputs), *np.negative(x_padding)),
        w=collect,
        y=lambda y: _pad(y.reshape(*y.shape[:-2], -1, outputs), *np.negative(y_padding)),
    )
    return unfold[2](simpler(wider, fold[0](lhs), fold[1](rhs)))


def _block_length(layer: Layer) -> int:
    """Outputs per block."""
    channels = BLOCK_CHANNELS // 2 if layer.map is Map.WEIGHT_GRAD else BLOCK_CHANNELS
    return min(channels // max(layer.inputs, layer.outputs), layer.problem.output_size[-1])


def _wider(problem: Problem, length: int) -> Problem:
    """The convolution of blocks, whose last axis is padded beforehand."""
    stride, blocks = problem.stride[-1], math.ceil(problem.output_size[-1] / length)
    taps = math.ceil(((length - 1) * stride + problem.spans[-1]) / (length * stride))
    return problem._replace(
        input_size=(*problem.input_size[:-1], blocks + taps - 1),
        output_size=(*problem.output_size[:-1], blocks),
        kernel_size=(*problem.kernel_size[:-1], taps),
        stride=(*problem.stride[:-1], 1),
        dilation=(*problem.dilation[:-1], 1),
        low=(*problem.low[:-1], 0),
    )


def _pad(array: Array, low: int, high: int, between: int = 0) -> Array:
    """Pads or crops the axis before the channels."""
    widths = [(0, 0, 0)] * (array.ndim - 2) + [(low, high, between), (0, 0, 0)]
    return lax.pad(array, jnp.zeros((), array.dtype), widths)


METHOD = Rewrite("bands", _compute, _is_right)
