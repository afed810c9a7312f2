"""A dense forward pass as XLA's own convolution."""

import jax.numpy as jnp
from jax import Array

from ... import convolution
from ..._core.conv_problem import Map, Problem
from ..._core.methods import Method
from .. import hints
from ..kernels import by_map

# With AVX-512, an odd number of inputs makes XLA's weak convolution up to fourteen times slower, if the
# outputs leave their last block at most half full. That outweighs a copy of x only with few inputs.
OUTPUT_BLOCK, FEW_CHANNELS = 64, 16


def forward(x: Array, w: Array, problem: Problem) -> Array:
    if problem.rank == 1:  # XLA's quick convolution is 2-D
        return forward(x[:, None], w[None], problem.with_unit_axis())[:, 0]
    inputs, outputs = w.shape[-2:]
    half_full = outputs > FEW_CHANNELS and 0 < outputs % OUTPUT_BLOCK <= OUTPUT_BLOCK // 2
    if hints.CPU_CONVOLUTION_IS_WEAK and half_full and inputs % 2 and 1 < inputs < FEW_CHANNELS:
        x, w = _with_one_more(x, -1), _with_one_more(w, -2)
    return convolution.forward(x, w, problem)


def _with_one_more(array: Array, axis: int) -> Array:
    return jnp.pad(array, [(0, int(each == axis)) for each in range(-array.ndim, 0)])


METHOD = Method(
    "direct",
    by_map(forward),
    lambda layer: layer.is_known and layer.map is Map.FORWARD and layer.groups == 1,
)
