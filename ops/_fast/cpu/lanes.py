"""A forward pass of many narrow groups, side by side in the vector lanes, so that no zero is multiplied.

XLA has no matrix product per lane, so each output is one fused sum over the taps and the group's inputs.
"""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._core.cases import Layer
from ..._core.conv_problem import Map, Problem
from ..._core.faults import unfused
from ..._core.methods import Method
from .. import tiles
from ..kernels import by_map

LANES = 8
# Each term of a sum is compiled apart.
MAX_TERMS = 72
# Independent running sums, which hide the time that each multiply-add takes.
CHAINS = 4
# Every step makes only three passes, so it needs more than a usual tile to repay waking the threads.
TILE_ELEMENTS = 1 << 20


def forward(x: Array, w: Array, problem: Problem) -> Array:
    groups = problem.groups

    def to_lanes(padding: list[tuple[int, int]], array: Array) -> Array:
        """`(..., groups * n)` to `(..., n, lanes)`, with zeros in the lanes that no group needs."""
        per_group = array.reshape(*array.shape[:-1], groups, -1).swapaxes(-1, -2)
        widths = [(*pair, 0) for pair in [(0, 0), *padding, (0, 0), (0, -groups % LANES)]]
        return lax.pad(per_group, jnp.zeros((), array.dtype), widths)

    def from_lanes(y: Array) -> Array:
        return y[..., :groups].swapaxes(-1, -2).reshape(*y.shape[:-2], -1)

    def products(x: Array, w: Array) -> Array:
        terms: list[Array] = []
        for tap in np.ndindex(*problem.kernel_size):
            axes = zip(tap, problem.dilation, problem.output_size, problem.stride)
            cells = x[:, *(slice(k * d, k * d + (size - 1) * s + 1, s) for k, d, size, s in axes)]
            terms += map(jnp.multiply, jnp.split(cells, w.shape[-3], -2), jnp.unstack(w[tap]))
        chains = (functools.reduce(jnp.add, terms[first::CHAINS]) for first in range(min(CHAINS, len(terms))))
        return functools.reduce(jnp.add, chains)

    def step(tile: tiles.Tile, y: Array) -> Array:
        pad = functools.partial(to_lanes, list(zip(problem.low, problem.high)))
        images = unfused(lambda x, start: pad(tile._replace(start=start).get(x)), x, tile.start)
        return tile.put(y, unfused(from_lanes, unfused(products, images, weights)))

    weights = unfused(functools.partial(to_lanes, [(0, 0)] * problem.rank), w)
    y = jnp.zeros((len(x), *problem.output_size, w.shape[-1]), x.dtype)
    return tiles.for_each(len(x), TILE_ELEMENTS // math.prod(x.shape[1:]), step, y)


def _is_right(layer: Layer) -> bool:
    is_grouped_forward = layer.map is Map.FORWARD and layer.groups > 1
    return layer.can_loop and is_grouped_forward and layer.problem.taps * layer.inputs <= MAX_TERMS


METHOD = Method("lanes", by_map(forward), _is_right)
