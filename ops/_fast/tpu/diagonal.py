"""Merges narrow groups into wider ones, whose weights are block-diagonal.

Multiplying the zeros can cost less than products too narrow for the hardware. But times a zero, one group's
NaN or infinity would reach the others (under `vmap`, other models), so a branch checks for those.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._core.cases import Layer
from ..._core.conv_problem import Map, Solver
from ..._core.methods import Rewrite
from .. import finite

# The side of a TPU's matrix unit. A narrower group takes as long as one of this width.
UNIT_WIDTH = 128
# Up to this width, one dense layer costs less than three blocks. If it fills the unit and a stride leaves it
# few products, it also costs less than rearranging the image for two.
DENSE_WIDTH = 2 * UNIT_WIDTH


def _compute(layer: Layer, lhs: Array, rhs: Array, simpler: Solver) -> Array:
    groups, merged = layer.groups, _merged(layer)
    wider = layer.problem._replace(groups=groups // merged, kernel_axes=None)
    if layer.map is Map.WEIGHT_GRAD:
        return collect(simpler(wider, lhs, rhs), groups, merged)
    weight = spread(rhs, groups, merged)
    return finite.guarded(layer.problem, lambda lhs: simpler(wider, lhs, weight), lhs, rhs)


def _merged(layer: Layer) -> int:
    """How many groups make a block."""
    groups, side = layer.groups, max(layer.inputs, layer.outputs)
    fitting, width = UNIT_WIDTH // side, groups * side
    merged = max((n for n in range(1, fitting + 1) if groups % n == 0), default=1)
    beats_blocks = groups > 2 * merged or (width == DENSE_WIDTH and layer.problem.is_strided)
    return groups if fitting > 2 and width <= DENSE_WIDTH and beats_blocks else merged


def spread(w: Array, groups: int, merged: int) -> Array:
    """`(*k, I, groups * O)` to `(*k, merged * I, groups * O)`: the weight for `groups / merged` groups."""
    *_, inputs, columns = w.shape
    return jnp.where(_on_diagonal(inputs, columns, groups, merged), jnp.tile(w, (merged, 1)), 0)


def collect(dw: Array, groups: int, merged: int) -> Array:
    """The adjoint of `spread`. No zero is multiplied here, so a weight gradient needs no check."""
    *kernel_size, rows, columns = dw.shape
    kept = jnp.where(_on_diagonal(rows // merged, columns, groups, merged), dw, 0)
    return kept.reshape(*kernel_size, merged, -1, columns).sum(-3, dtype=dw.dtype)


def _on_diagonal(inputs: int, columns: int, groups: int, merged: int) -> Array:
    row, column = jnp.arange(merged * inputs, dtype=np.int32), jnp.arange(columns, dtype=np.int32)
    return (row // inputs)[:, None] == column // (columns // groups) % merged


METHOD = Rewrite("diagonal", _compute, lambda layer: layer.has_known_cells and _merged(layer) > 1)
