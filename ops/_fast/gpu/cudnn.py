"""Each map as one call of cuDNN, which pads both sides of an axis alike.

XLA hands a convolution to cuDNN as it is only in certain forms. For the others it stores a padded copy of an
image, or one with zeros between its cells, and runs a forward pass over that.

Other padding costs a copy of x or of y, whichever is smaller: x can be given the odd cells, or the padding
can grow by whole strides, which gives y some cells too many.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ... import convolution
from ..._core.cases import Layer
from ..._core.conv_faults import lax_mixes_groups
from ..._core.conv_problem import Map, Problem, mirror_kernel, padded, swap_channels
from ..._core.methods import Method
from .. import hints


class _EvenPadding(NamedTuple):
    """An even padding, and the cells that x and y then have more of, before and after."""

    padding: int
    x: tuple[int, int] = (0, 0)
    y: tuple[int, int] = (0, 0)


def _compute(layer: Layer, lhs: Array, rhs: Array) -> Array:
    problem = layer.problem
    x_size = layer.inputs * math.prod(problem.input_size)
    # More windows could reach cells that none of the caller's reads, and carry their NaN into a weight.
    is_harmless = layer.map is not Map.WEIGHT_GRAD or (
        problem.reads_every_cell and "dilated" not in layer.within
    )
    pads_y = layer.outputs * math.prod(problem.output_size) < x_size and is_harmless
    axes = [_even(problem.along(slice(i, i + 1)), pads_y) for i in range(problem.rank)]
    even = problem._replace(
        input_size=tuple(n + sum(axis.x) for n, axis in zip(problem.input_size, axes)),
        output_size=tuple(n + sum(axis.y) for n, axis in zip(problem.output_size, axes)),
        dilation=tuple(d if k > 1 else 1 for k, d in zip(problem.kernel_size, problem.dilation)),
        low=tuple(axis.padding for axis in axes),
    )
    extra = problem.map.arrange(x=[axis.x for axis in axes], w=[], y=[axis.y for axis in axes])
    lhs, rhs = _padded_apart(lhs, extra[0]), _padded_apart(rhs, extra[1])
    result = _call(even, lhs, rhs)
    if layer.map is Map.WEIGHT_GRAD:
        return _in_the_callers_order(layer, result)
    return padded(result, [(-before, -after) for before, after in extra[2]])


def _in_the_callers_order(layer: Layer, dw: Array) -> Array:
    """Or XLA takes the optimiser's step in cuDNN's order, and transposes each of its arrays there and back.

    If the channels come last, it fuses those transposes well.
    """
    axes = layer.problem.kernel_axes
    if not axes or dw.ndim - 1 in axes[-2:] or layer.problem.taps == 1 or not layer.site.is_local:
        return dw
    theirs = dw.transpose(np.argsort(axes))
    return hints.as_written(theirs.ravel()).reshape(theirs.shape).transpose(axes)


def _call(problem: Problem, lhs: Array, rhs: Array) -> Array:
    """Writes a map in the form that XLA makes best."""
    axes = problem.kernel_axes
    grows = math.prod(problem.output_size) > math.prod(problem.input_size)
    if problem.map is Map.WEIGHT_GRAD and not problem.is_strided and grows:
        # XLA would swap the operands itself, and then no longer know the call for a weight gradient.
        mirrored = convolution.solve(problem.mirrored(), rhs, lhs)
        return mirror_kernel(mirrored, problem.groups)
    is_tiny = math.prod(problem.output_size) < problem.taps  # then XLA takes no call for a gradient
    if problem.map is Map.INPUT_GRAD and problem.is_strided and not is_tiny:
        # XLA knows the call by a kernel that is reversed last. In cuDNN's order, the forward pass shares it.
        rhs = jnp.moveaxis(hints.as_written(jnp.moveaxis(rhs, -1, 0)), 0, -1)
    elif problem.map is Map.INPUT_GRAD and problem.is_dilated and not problem.is_strided and axes:
        # This becomes a forward pass. Reversed as the caller stores it, the kernel is copied only once.
        flipped = jnp.flip(rhs.transpose(np.argsort(axes)), axes[:-2]).transpose(axes)
        kernel = swap_channels(flipped, problem.groups)
        return convolution.forward(lhs, kernel, problem.mirrored())
    return convolution.solve(problem, lhs, rhs)


def _even(line: Problem, pads_y: bool) -> _EvenPadding:
    (low,), (high,), (stride,), (span,) = line.low, line.high, line.stride, line.spans
    if 0 <= low < span and 0 <= low - high < stride:
        return _EvenPadding(low)
    before = max(math.ceil((high - low) / stride), 0)
    if pads_y and 0 <= low <= (padding := low + before * stride) < span:
        return _EvenPadding(padding, y=(before, (padding - high) // stride))
    padding = max(min(low, high + stride - 1, span - 1), 0)
    return _EvenPadding(padding, x=(low - padding, 0 if 0 <= padding - high < stride else high - padding))


def _padded_apart(image: Array, pairs: Sequence[tuple[int, int]]) -> Array:
    """XLA would fold the padding back into the convolution."""
    return hints.as_written(padded(image, pairs)) if any(map(any, pairs)) else image


METHOD = Method("cudnn", _compute, lambda layer: layer.has_known_cells and not lax_mixes_groups(layer))
