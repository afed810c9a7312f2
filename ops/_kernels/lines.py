"""Dense layers of any rank, as 2-D convolutions of a tile of lines.

A line is all the cells along the last spatial axis, which are contiguous and so quick to copy. For each
output line, a tile holds the input lines that it reads. XLA's 2-D convolution then slides along them
at the speed of a matrix product, without storing patches.
"""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array, lax

from handgrad.ops._geometry import Geometry
from handgrad.ops._kernels import rows

# The weight gradient reads a tile of dy many times, so that should stay in a core's own cache.
DY_ELEMENTS = 1 << 17
# XLA's quick convolution wants about this many output channels.
MIN_OUTPUTS = 24


def forward(x: Array, w: Array, geometry: Geometry) -> Array:
    count, kernel = len(x) * math.prod(geometry.output_size[:-1]), w.reshape(-1, *w.shape[-3:])
    options = geometry.stride[-1], geometry.dilation[-1], geometry.low[-1], geometry.high[-1]
    shape = (len(x), *geometry.output_size, w.shape[-1])
    if geometry.rank == 1:
        return _slide(x[:, None], kernel, *options).reshape(shape)

    def step(start: Array, numbers: Array, _: Array, y: Array) -> Array:
        tile = rows.take(_flat(x), _source_lines(numbers, geometry)).reshape(len(numbers), -1, *x.shape[-2:])
        return rows.put(y, start, _slide(tile, kernel, *options))

    per_line = len(kernel) * math.prod(x.shape[-2:]) + math.prod(shape[-2:])
    y = jnp.zeros((count, 1, *shape[-2:]), x.dtype)
    return rows.for_each_tile(count, rows.TILE_ELEMENTS // per_line, step, y).reshape(shape)


def weight_grad(x: Array, dy: Array, geometry: Geometry) -> Array:
    """Slides dy over flat lines of x, where a window's `span * inputs` numbers lie side by side."""
    (width, outputs), inputs, stride, span = (
        dy.shape[-2:],
        x.shape[-1],
        geometry.stride[-1],
        geometry.spans[-1],
    )
    # A narrow dy is widened for free, by reading several cells as one.
    merged = min(math.ceil(MIN_OUTPUTS / outputs), width)
    filler, dy = -width % merged, _flat(dy)
    low, high = geometry.low[-1] * inputs, (geometry.high[-1] + filler * stride) * inputs

    def step(start: Array, numbers: Array, fresh: Array, sums: Array) -> Array:
        tile = rows.take(_flat(x), jnp.where(fresh, _source_lines(numbers, geometry).T, rows.OUTSIDE))
        kernel = jnp.pad(rows.get(dy, start, len(numbers)), [(0, 0), (0, filler * outputs)])
        kernel = kernel.reshape(len(numbers), -1, 1, merged * outputs)
        return sums + _slide(tile[..., None], kernel, 1, merged * stride * inputs, low, high)

    taps, reach = math.prod(geometry.kernel_size[:-1]), span + (merged - 1) * stride
    sums = jnp.zeros((taps, 1, reach * inputs, merged * outputs), x.dtype)
    about = min(DY_ELEMENTS // dy.shape[1], 2 * rows.TILE_ELEMENTS // (taps * _flat(x).shape[1]))
    sums = rows.for_each_tile(len(dy), about, step, sums).reshape(taps, reach, inputs, merged, outputs)
    parts = [sums[:, n * stride : n * stride + span : geometry.dilation[-1], :, n] for n in range(merged)]
    return sum(parts[1:], parts[0]).reshape(*geometry.kernel_size, inputs, outputs)


def _flat(image: Array) -> Array:
    return image.reshape(-1, math.prod(image.shape[-2:]))


def _source_lines(numbers: Array, geometry: Geometry) -> Array:
    """`(lines, taps)`, for the taps along all axes but the last."""
    leading = {name: value[:-1] for name, value in vars(geometry).items() if name != "groups"}
    return rows.window_rows(numbers, dataclasses.replace(geometry, **leading))


def _slide(image: Array, kernel: Array, stride: int, dilation: int, low: int, high: int) -> Array:
    return lax.conv_general_dilated(
        image, kernel, (1, stride), [(0, 0), (low, high)], None, (1, dilation), ("NHWC", "HWIO", "NHWC")
    )
