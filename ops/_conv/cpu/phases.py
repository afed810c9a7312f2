"""A strided input gradient (a transposed convolution) as one of stride 1, with wider rows.

The input cells with one remainder modulo the stride form a phase, and only every stride-th tap reaches
them. With the phases side by side as channels, a layer with few input channels has fewer rows to add up.
"""

import dataclasses
import math
from collections.abc import Iterable

import jax.numpy as jnp
from jax import Array, lax

from ..geometry import Geometry, solver
from . import patches


def input_grad(dy: Array, w: Array, geometry: Geometry) -> Array:
    rank, stride = geometry.rank, geometry.stride
    # Counted from the padding's start, input cell `b * stride + r` meets tap `j * stride + r` at output
    # cell `b - j`. Blocks that are all padding are skipped.
    skipped, crop = zip(*map(divmod, geometry.low, stride))
    taps = tuple(math.ceil(k / s) for k, s in zip(geometry.kernel_size, stride))
    blocks = tuple(math.ceil((c + n) / s) for c, n, s in zip(crop, geometry.input_size, stride))
    coarse = dataclasses.replace(
        geometry, input_size=blocks, kernel_size=taps, stride=(1,) * rank, low=skipped
    )

    zeros = [(0, j * s - k, 0) for j, s, k in zip(taps, stride, geometry.kernel_size)]
    w = lax.pad(w, jnp.zeros((), w.dtype), [*zeros, (0, 0, 0), (0, 0, 0)])
    w = w.reshape(*_interleave(taps, stride), *w.shape[-2:])
    w = w.transpose(*range(0, 2 * rank, 2), *range(1, 2 * rank, 2), -2, -1)  # (*taps, *stride, I, O)

    dx = patches.input_grad(dy, w.reshape(*taps, -1, dy.shape[-1]), coarse)
    dx = dx.reshape(len(dy), *blocks, *stride, -1)
    dx = dx.transpose(0, *_interleave(range(1, rank + 1), range(rank + 1, 2 * rank + 1)), -1)
    dx = dx.reshape(len(dy), *(b * s for b, s in zip(blocks, stride)), -1)
    return dx[:, *(slice(c, c + n) for c, n in zip(crop, geometry.input_size))]


def _interleave(first: Iterable[int], second: Iterable[int]) -> list[int]:
    return [item for pair in zip(first, second) for item in pair]


solve = solver(input_grad=input_grad)
