"""Very narrow groups as a depthwise layer, with a channel for each pair of an input and an output.

The pairs are in the order of the weights: input, group, output. An operand is repeated for each of its pairs,
and a result is the sum over them.
"""

import functools

import jax.numpy as jnp
from jax import Array

from ..._core.cases import Layer
from ..._core.conv_problem import Solver
from ..._core.faults import unfused
from ..._core.methods import Rewrite

# An operand is copied for each pair.
MAX_PAIRS = 16


def _compute(layer: Layer, lhs: Array, rhs: Array, simpler: Solver) -> Array:
    groups, inputs, outputs = layer.groups, layer.inputs, layer.outputs
    pairs = inputs * groups * outputs

    def repeat_x(x: Array) -> Array:
        return jnp.repeat(x.reshape(-1, groups, inputs).swapaxes(1, 2), outputs, -1).reshape(-1, pairs)

    def repeat_y(y: Array) -> Array:
        return jnp.tile(y.reshape(-1, groups * outputs), inputs)

    def sum_x(x: Array) -> Array:
        return functools.reduce(jnp.add, jnp.unstack(x.reshape(-1, inputs, groups, outputs), axis=3)).mT

    def sum_y(y: Array) -> Array:
        return functools.reduce(jnp.add, jnp.unstack(y.reshape(-1, inputs, groups * outputs), axis=1))

    to_pairs = layer.map.arrange(
        x=lambda x: unfused(repeat_x, x).reshape(*x.shape[:-1], pairs),
        w=lambda w: w.reshape(*w.shape[:-2], 1, pairs),
        y=lambda y: y if inputs == 1 else unfused(repeat_y, y).reshape(*y.shape[:-1], pairs),
    )
    from_pairs = layer.map.arrange(
        x=lambda x: unfused(sum_x, x),
        w=lambda w: w,
        y=lambda y: y if inputs == 1 else unfused(sum_y, y),
    )
    result = simpler(layer.problem._replace(groups=pairs), to_pairs[0](lhs), to_pairs[1](rhs))
    return from_pairs[2](result).reshape(layer.result_shape)


METHOD = Rewrite(
    "pairs",
    _compute,
    lambda layer: layer.can_loop and layer.groups > 1 and 1 < layer.inputs * layer.outputs <= MAX_PAIRS,
)
