"""The gradients of a layer with both a stride and a dilation, as one of stride 1 for each phase.

A phase is the input cells with one remainder r modulo the stride. Tap k reaches it if the stride divides
`r + low - k * dilation`, so each tap belongs to one phase, and some phases have none.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._core.checks import Ints
from ..geometry import Geometry, Map, Problem
from . import cudnn


class _Phase(NamedTuple):
    remainders: Ints
    first_tap: Ints
    tap_step: Ints
    geometry: Geometry


def solve(problem: Problem, lhs: Array, rhs: Array) -> Array:
    return (_input_grad if problem.map is Map.INPUT_GRAD else _weight_grad)(problem, lhs, rhs)


def _input_grad(problem: Problem, dy: Array, w: Array) -> Array:
    geometry, blocks = problem.geometry, _blocks(problem.geometry)
    nothing = jnp.zeros((dy.shape[0], *blocks, w.shape[-2]), dy.dtype)
    by_phase = dict.fromkeys(np.ndindex(*geometry.stride), nothing)
    for phase in _phases(geometry):
        taps = lax.slice(w, (*phase.first_tap, 0, 0), w.shape, (*phase.tap_step, 1, 1))
        by_phase[phase.remainders] = cudnn.solve(problem._replace(geometry=phase.geometry), dy, taps)
    parts = list(by_phase.values())
    for axis, stride in reversed(list(enumerate(geometry.stride, 2))):
        parts = [jnp.stack(parts[i : i + stride], axis) for i in range(0, len(parts), stride)]
    dx = parts[0].reshape(dy.shape[0], *(b * s for b, s in zip(blocks, geometry.stride)), w.shape[-2])
    return dx[:, *map(slice, geometry.input_size)]


def _weight_grad(problem: Problem, x: Array, dy: Array) -> Array:
    geometry, nothing = problem.geometry, jnp.zeros((x.shape[-1], dy.shape[-1]), x.dtype)
    by_tap = dict.fromkeys(np.ndindex(*geometry.kernel_size), nothing)
    for phase in _phases(geometry):
        if all(r < size for r, size in zip(phase.remainders, geometry.input_size)):
            cells = lax.slice(x, (0, *phase.remainders, 0), x.shape, (1, *geometry.stride, 1))
            own = dataclasses.replace(phase.geometry, input_size=cells.shape[1:-1])
            dw = cudnn.solve(problem._replace(geometry=own), cells, dy)
            for tap in np.ndindex(*own.kernel_size):
                by_tap[tuple(np.multiply(tap, phase.tap_step) + phase.first_tap)] = dw[tap]
    return jnp.stack(list(by_tap.values())).reshape(problem.result_shape(x.shape, dy.shape))


def _blocks(geometry: Geometry) -> Ints:
    return tuple(math.ceil(n / s) for n, s in zip(geometry.input_size, geometry.stride))


def _phases(geometry: Geometry) -> Iterator[_Phase]:
    """Those that a tap reaches."""
    common = list(map(math.gcd, geometry.stride, geometry.dilation))
    for remainders in np.ndindex(*geometry.stride):
        axes = list(zip(remainders, geometry.low, geometry.kernel_size, geometry.dilation, geometry.stride))
        taps = [[k for k in range(size) if (r + low - k * d) % s == 0] for r, low, size, d, s in axes]
        if all(taps):
            own = dataclasses.replace(
                geometry,
                input_size=_blocks(geometry),
                kernel_size=tuple(map(len, taps)),
                stride=(1,) * geometry.rank,
                dilation=tuple(d // c for d, c in zip(geometry.dilation, common)),
                low=tuple((r + low - k[0] * d) // s for k, (r, low, _, d, s) in zip(taps, axes)),
            )
            steps = tuple(s // c for s, c in zip(geometry.stride, common))
            yield _Phase(remainders, tuple(k[0] for k in taps), steps, own)
