"""A dense layer whose windows lie side by side, as a patch embedding's do, is one matrix product."""

import jax.numpy as jnp
from jax import Array

from ..._core.cases import Layer
from ..._core.conv_problem import Map, padded
from ..._core.methods import Method
from ..phases import interleave


def _compute(layer: Layer, lhs: Array, rhs: Array) -> Array:
    problem = layer.problem
    cells, taps = "abc"[: problem.rank], "uvw"[: problem.rank]
    names = layer.map.arrange(x=f"n{''.join(map(str.__add__, cells, taps))}i", w=f"{taps}io", y=f"n{cells}o")
    padding = list(zip(problem.low, problem.high))
    if layer.map is not Map.INPUT_GRAD:
        windows = interleave(problem.output_size, problem.kernel_size)
        lhs = padded(lhs, padding).reshape(layer.batch, *windows, layer.inputs)
    result = jnp.einsum("{},{}->{}".format(*names), lhs, rhs, precision=layer.precision)
    if layer.map is not Map.INPUT_GRAD:
        return result
    size = (n * k for n, k in zip(problem.output_size, problem.kernel_size))
    return padded(result.reshape(layer.batch, *size, layer.inputs), [(-a, -b) for a, b in padding])


def _is_right(layer: Layer) -> bool:
    problem = layer.problem
    if not layer.has_known_cells or layer.groups > 1 or problem.is_dilated or problem.taps == 1:
        return False
    axes = zip(problem.kernel_size, problem.stride, problem.output_size)
    return all(kernel == stride or windows == 1 for kernel, stride, windows in axes)


METHOD = Method("disjoint", _compute, _is_right)
