"""At stride 1, a convolution can be run backwards, from y to x.

That turns an input gradient into a forward pass, and swaps the operands of a weight gradient.
"""

from jax import Array

from ..._core.cases import Layer
from ..._core.conv_problem import Map, Solver, mirror_kernel
from ..._core.methods import Rewrite


def _compute(layer: Layer, lhs: Array, rhs: Array, simpler: Solver) -> Array:
    mirrored, groups = layer.problem.mirrored(), layer.groups
    if layer.map is Map.INPUT_GRAD:
        return simpler(mirrored._replace(map=Map.FORWARD), lhs, mirror_kernel(rhs, groups))
    return mirror_kernel(simpler(mirrored, rhs, lhs), groups)


METHOD = Rewrite(
    "mirror",
    _compute,
    lambda layer: layer.is_known and layer.map is not Map.FORWARD and not layer.problem.is_strided,
)
