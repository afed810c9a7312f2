"""A dense forward pass as XLA's 2-D convolution of one wide image: a tile of planes set side by side.

That convolution is quick, but JAX 0.10 shares it among threads only along the width and the output
channels. A 3-D layer has one plane per output depth, with the depth taps stacked as channels.
"""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array

from .. import stock
from ..geometry import Geometry, solver
from . import rows, tiles

# A tile at least this wide keeps the threads busy.
MIN_WIDTH = 384


def forward(x: Array, w: Array, geometry: Geometry) -> Array:
    depth, plane = geometry.along(slice(-2)), geometry.along(slice(-2, None))
    (height, width), (out_height, out_width), stride = plane.input_size, plane.output_size, plane.stride[1]
    # Each plane takes `pitch` output columns, and the zeros after it pad its right neighbour too.
    pitch = max(math.ceil((width + max(plane.low[1], plane.high[1], 0)) / stride), out_width)
    planes, count = x.reshape(-1, height * width * x.shape[-1]), len(x) * math.prod(depth.output_size)
    w = jnp.moveaxis(w.reshape(depth.taps, *w.shape[-4:]), 0, 2).reshape(*plane.kernel_size, -1, w.shape[-1])

    def step(start: Array, numbers: Array, _: Array, y: Array) -> Array:
        length = len(numbers)
        tile = (
            rows.take(planes, rows.window_rows(numbers, depth))
            if depth.rank
            else tiles.get(planes, start, length)
        )
        tile = tile.reshape(length, depth.taps, height, width, -1).transpose(2, 0, 3, 1, 4)
        tile = jnp.pad(tile, [(0, 0), (0, 0), (0, pitch * stride - width), (0, 0), (0, 0)])
        sizes = (height, length * pitch * stride), (out_height, length * pitch)
        wide = dataclasses.replace(plane, input_size=sizes[0], output_size=sizes[1])
        tile = stock.forward(tile.reshape(1, *wide.input_size, -1), w, wide)
        return tiles.put(y, start, tile.reshape(out_height, length, -1)[..., : y.shape[-1]].swapaxes(0, 1))

    about = max(tiles.TILE_ELEMENTS // (depth.taps * planes.shape[1]), math.ceil(MIN_WIDTH / pitch))
    y = jnp.zeros((count, out_height, out_width * w.shape[-1]), x.dtype)
    return tiles.for_each(count, about, step, y).reshape(len(x), *geometry.output_size, -1)


solve = solver(forward)
