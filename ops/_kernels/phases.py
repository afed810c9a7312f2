"""A strided input gradient (a transposed convolution) as a convolution of stride 1.

The input cells with one remainder modulo the stride form a phase, and only every stride-th tap reaches
them. With the phases side by side as output channels, a layer with few input channels becomes wide.
"""

import math
from collections.abc import Callable, Iterable

import jax.numpy as jnp
from jax import Array, lax

from handgrad.ops._geometry import Geometry, Map, Problem


def solve(problem: Problem, dy: Array, w: Array, inner: Callable[[Problem, Array, Array], Array]) -> Array:
    geometry = problem.geometry
    rank, stride = geometry.rank, geometry.stride
    # Zero taps in front round the padding up to `low * stride`. Then input cell `b * stride + r` meets
    # tap `j * stride + r` at output cell `b + low - j`.
    front = [-low % s for low, s in zip(geometry.low, stride)]
    low = tuple(math.ceil(low / s) for low, s in zip(geometry.low, stride))
    taps = tuple(math.ceil((f + k) / s) for f, k, s in zip(front, geometry.kernel_size, stride))
    blocks = tuple(math.ceil(n / s) for n, s in zip(geometry.input_size, stride))
    coarse = Geometry(blocks, geometry.output_size, taps, (1,) * rank, (1,) * rank, low, 1).mirrored()

    zeros = [(f, j * s - f - k, 0) for f, j, s, k in zip(front, taps, stride, geometry.kernel_size)]
    w = lax.pad(w, jnp.zeros((), w.dtype), [*zeros, (0, 0, 0), (0, 0, 0)])
    w = w.reshape(*_interleave(taps, stride), *w.shape[-2:])
    w = w.transpose(*range(0, 2 * rank, 2), -1, *range(1, 2 * rank, 2), -2)  # (*taps, O, *stride, I)
    w = jnp.flip(w.reshape(*taps, dy.shape[-1], -1), range(rank))

    dx = inner(Problem(Map.FORWARD, coarse, problem.precision), dy, w)
    dx = dx.reshape(len(dy), *blocks, *stride, -1)
    dx = dx.transpose(0, *_interleave(range(1, rank + 1), range(rank + 1, 2 * rank + 1)), -1)
    dx = dx.reshape(len(dy), *(b * s for b, s in zip(blocks, stride)), -1)
    return dx[:, *map(slice, geometry.input_size)]


def _interleave(first: Iterable[int], second: Iterable[int]) -> list[int]:
    return [item for pair in zip(first, second) for item in pair]
