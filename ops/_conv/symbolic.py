"""Convolution over an image whose size is symbolic, as under `jax.export`.

`lax` takes only known padding, and JAX must be able to prove that no size is negative.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from .._core.window import Pairs
from . import stock
from .geometry import Problem


def solve(problem: Problem, lhs: Array, rhs: Array) -> Array:
    """Pads x by hand, for one window too many, since the true number could be none."""
    geometry, rank = problem.geometry, problem.geometry.rank
    longer = dataclasses.replace(geometry, output_size=tuple(n + 1 for n in geometry.output_size))
    padding = list(zip(longer.low, longer.high))
    size = tuple(n + low + high for n, (low, high) in zip(geometry.input_size, padding))
    unpadded = problem.with_geometry(dataclasses.replace(longer, input_size=size, low=(0,) * rank))
    extra = problem.map.arrange(x=padding, w=[], y=[(0, 1)] * rank)
    result = stock.solve(unpadded, stock.padded(lhs, extra[0]), stock.padded(rhs, extra[1]))
    return stock.padded(result, [(-before, -after) for before, after in extra[2]])


def pad(image: Array, pairs: Pairs, mode: str) -> Array:
    """`jnp.pad` along the spatial axes, with no need to know that they are longer than the padding."""
    shape, image = image.shape, stock.padded(image, [(0, 1)] * len(pairs))  # `take` refuses what may be empty
    for axis, (low, high) in enumerate(pairs, 1):
        size = jnp.int32(shape[axis])
        cells = lax.iota(size.dtype, shape[axis] + low + high) - jnp.int32(low)
        if mode == "reflect":
            cells = size - 1 - abs(cells % jnp.maximum(2 * size - 2, 1) - (size - 1))
        image = jnp.take(
            image, cells % size if mode == "wrap" else cells.clip(0, size - 1), axis, mode="clip"
        )
    return image
