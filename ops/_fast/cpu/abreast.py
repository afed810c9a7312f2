"""A dense forward pass as XLA's 2-D convolution of one wide image: a tile of strips set side by side.

That convolution is quick, but JAX 0.10 shares it among threads only along the width and the output
channels. A strip is some whole rows of one image. In a 3-D layer, its depth taps are stacked as channels.
"""

import math

import jax.numpy as jnp
from jax import Array

from ..._core.conv_problem import Problem
from ..._core.methods import Method
from .. import rows, tiles
from ..kernels import by_map
from . import direct

# A tile keeps the threads busy if it is this wide, and each of its rows has this many multiplications.
MIN_WIDTH, MIN_ROW_PRODUCTS = 384, 1 << 23
# Lower strips than this repeat too many rows at their edges.
MIN_HEIGHT = 4


def forward(x: Array, w: Array, problem: Problem) -> Array:
    if problem.rank == 1:
        return forward(x[:, None], w[None], problem.with_unit_axis())[:, 0]
    depth, plane = problem.along(slice(-2)), problem.along(slice(-2, None))
    (_, width), (out_height, out_width), stride = plane.input_size, plane.output_size, plane.stride[1]
    # Each strip takes `pitch` output columns, and the zeros after it pad its right neighbour too.
    pitch = max(math.ceil((width + max(plane.low[1], plane.high[1], 0)) / stride), out_width)
    lines, planes = x.reshape(-1, width * x.shape[-1]), len(x) * math.prod(depth.output_size)
    w = jnp.moveaxis(w.reshape(depth.taps, *w.shape[-4:]), 0, 2).reshape(*plane.kernel_size, -1, w.shape[-1])
    wanted = math.ceil(max(MIN_WIDTH, MIN_ROW_PRODUCTS / w.size) / pitch)
    room = 2 * tiles.TILE_ELEMENTS // (depth.taps * plane.stride[0] * lines.shape[1] + pitch * w.shape[-1])
    height = _strip_height(out_height, min(planes * out_height, room) // wanted)
    strips = _of_strips(problem, height)

    def step(tile: tiles.Tile, y: Array) -> Array:
        length, reach = tile.length, strips.kernel_size[-1]
        sources = rows.window_rows(tile.numbers, strips).reshape(length, depth.taps, reach).transpose(2, 0, 1)
        image = rows.take(lines, sources).reshape(reach, length, depth.taps, width, -1).swapaxes(2, 3)
        image = jnp.pad(image, [(0, 0), (0, 0), (0, pitch * stride - width), (0, 0), (0, 0)])
        sizes = (reach, length * pitch * stride), (height, length * pitch)
        wide = plane._replace(input_size=sizes[0], output_size=sizes[1], low=(0, plane.low[1]))
        image = direct.forward(image.reshape(1, *wide.input_size, -1), w, wide)
        return tile.put(y, image.reshape(height, length, -1)[..., : y.shape[-1]].swapaxes(0, 1))

    y = jnp.zeros((planes * out_height // height, height, out_width * w.shape[-1]), x.dtype)
    y = tiles.for_each(len(y), max(room // height, wanted), step, y)
    return y.reshape(len(x), *problem.output_size, -1)


def _strip_height(image_height: int, most: int) -> int:
    """Output rows per strip. Taller strips repeat fewer rows at their edges."""
    return max(n for n in range(1, max(most, MIN_HEIGHT) + 1) if image_height % n == 0)


def _of_strips(problem: Problem, height: int) -> Problem:
    """The layer whose cells are the rows of x, and whose windows are the strips."""
    layer = problem.along(slice(-1))
    *_, stride = layer.stride
    return layer._replace(
        output_size=(*layer.output_size[:-1], layer.output_size[-1] // height),
        kernel_size=(*layer.kernel_size[:-1], (height - 1) * stride + layer.spans[-1]),
        stride=(*layer.stride[:-1], height * stride),
        dilation=(*layer.dilation[:-1], 1),
    )


METHOD = Method("abreast", by_map(forward), lambda layer: layer.can_loop and direct.METHOD.is_right(layer))
