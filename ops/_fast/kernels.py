"""Makes a convolution's method from a function for each map."""

from collections.abc import Callable

from jax import Array

from .._core.cases import Layer
from .._core.conv_problem import Map, Problem

Kernel = Callable[[Array, Array, Problem], Array]


def by_map(
    forward: Kernel | None = None, input_grad: Kernel | None = None, weight_grad: Kernel | None = None
) -> Callable[[Layer, Array, Array], Array]:
    """A method's `compute`, from a function for each map that it serves."""
    kernels = dict(zip(Map, (forward, input_grad, weight_grad)))

    def compute(layer: Layer, lhs: Array, rhs: Array) -> Array:
        kernel = kernels[layer.map]
        assert kernel, f"this method has no {layer.map}"
        return kernel(lhs, rhs, layer.problem._replace(precision=layer.precision))

    return compute
