"""A strided input gradient at stride 1, over a stored copy of dy with zeros between its cells."""

import jax.numpy as jnp
from jax import Array, lax

from ..._core.cases import Layer
from ..._core.conv_problem import Map, Solver
from ..._core.methods import Rewrite
from .. import hints


def _compute(layer: Layer, dy: Array, w: Array, simpler: Solver) -> Array:
    gaps = [(0, 0, stride - 1) for stride in (1, *layer.problem.stride, 1)]
    dy = hints.as_written(lax.pad(dy, jnp.zeros((), dy.dtype), gaps))
    unstrided = layer.problem._replace(output_size=dy.shape[1:-1], stride=(1,) * (dy.ndim - 2))
    return simpler(unstrided, dy, w)


METHOD = Rewrite(
    "spaced",
    _compute,
    lambda layer: layer.is_known and layer.map is Map.INPUT_GRAD and layer.problem.is_strided,
)
