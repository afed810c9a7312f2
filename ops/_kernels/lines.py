"""A dense weight gradient that slides dy over flat lines of x, without storing patches.

A line is all the cells along the last spatial axis. In a flat line, the `span * inputs` numbers under one
window lie side by side, so they can be the width of a 2-D convolution's output, with dy as its kernel.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from handgrad.ops._geometry import Geometry
from handgrad.ops._kernels import rows

# A tile of dy is read many times, so it should stay in a core's own cache.
DY_ELEMENTS = 1 << 16
# XLA's quick convolution wants about this many output channels.
MIN_OUTPUTS = 24


def weight_grad(x: Array, dy: Array, geometry: Geometry) -> Array:
    inputs, (width, outputs) = x.shape[-1], dy.shape[-2:]
    leading, stride, span = geometry.along(slice(-1)), geometry.stride[-1], geometry.spans[-1]
    x, dy = x.reshape(-1, math.prod(x.shape[-2:])), dy.reshape(-1, width * outputs)
    # A narrow dy is widened for free, by reading several cells as one.
    merged = min(math.ceil(MIN_OUTPUTS / outputs), width)
    filler = -width % merged
    padding = [(0, 0), (geometry.low[-1] * inputs, (geometry.high[-1] + filler * stride) * inputs)]

    def step(start: Array, numbers: Array, fresh: Array, sums: Array) -> Array:
        tile = rows.take(x, jnp.where(fresh, rows.window_rows(numbers, leading).T, rows.OUTSIDE))
        kernel = jnp.pad(rows.get(dy, start, len(numbers)), [(0, 0), (0, filler * outputs)])
        return sums + lax.conv_general_dilated(
            tile[..., None],
            kernel.reshape(len(numbers), -1, 1, merged * outputs),
            (1, 1),
            padding,
            rhs_dilation=(1, merged * stride * inputs),
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )

    reach = span + (merged - 1) * stride
    sums = jnp.zeros((leading.taps, 1, reach * inputs, merged * outputs), x.dtype)
    about = min(DY_ELEMENTS // dy.shape[1], 2 * rows.TILE_ELEMENTS // (leading.taps * x.shape[1]))
    sums = rows.for_each_tile(len(dy), about, step, sums).reshape(-1, reach, inputs, merged, outputs)
    parts = [sums[:, n * stride : n * stride + span : geometry.dilation[-1], :, n] for n in range(merged)]
    return sum(parts[1:], parts[0]).reshape(*geometry.kernel_size, inputs, outputs)
