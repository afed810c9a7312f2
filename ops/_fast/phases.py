"""How a strided input gradient (a transposed convolution) splits into layers of stride 1.

The input cells with one remainder modulo the stride form a phase, and only every stride-th tap reaches
them. Counted from the padding's start, input cell `b * stride + r` meets tap `j * stride + r` at output cell
`b - j`. So with the phases side by side as channels, blocks `b` and taps `j` make a convolution of their own.
"""

import math
from collections.abc import Iterable

import jax.numpy as jnp
from jax import Array

from .._core.conv_problem import Problem


def coarse(problem: Problem) -> Problem:
    """The convolution of whole blocks. Those that are all padding are skipped."""
    stride = problem.stride
    skipped, crop = zip(*map(divmod, problem.low, stride))
    taps = tuple(math.ceil(k / s) for k, s in zip(problem.kernel_size, stride))
    blocks = tuple(math.ceil((c + n) / s) for c, n, s in zip(crop, problem.input_size, stride))
    return problem._replace(input_size=blocks, kernel_size=taps, stride=(1,) * len(taps), low=skipped)


def split_taps(w: Array, problem: Problem) -> Array:
    """`(*kernel_size, I, O)` to `(*taps, *stride, I, O)`."""
    rank, taps = problem.rank, coarse(problem).kernel_size
    zeros = [(0, j * s - k) for j, s, k in zip(taps, problem.stride, problem.kernel_size)]
    w = jnp.pad(w, [*zeros, (0, 0), (0, 0)]).reshape(*interleave(taps, problem.stride), *w.shape[-2:])
    return w.transpose(*range(0, 2 * rank, 2), *range(1, 2 * rank, 2), -2, -1)


def join(dx: Array, problem: Problem) -> Array:
    """From `(N, block, phase, block, phase, ..., channels)` to the image."""
    sizes = (b * s for b, s in zip(coarse(problem).input_size, problem.stride))
    crops = (
        slice(low % s, low % s + n) for low, s, n in zip(problem.low, problem.stride, problem.input_size)
    )
    return dx.reshape(dx.shape[0], *sizes, dx.shape[-1])[:, *crops]


def interleave(first: Iterable[int], second: Iterable[int]) -> list[int]:
    return [item for pair in zip(first, second) for item in pair]
