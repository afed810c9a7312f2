"""A dense 1x1 convolution that neither strides nor pads is one matrix product."""

from jax import Array

from ..._core import xla
from ..geometry import Geometry, solver
from .rows import table


def forward(x: Array, w: Array, geometry: Geometry) -> Array:
    return (table(x) @ table(w)).reshape(*x.shape[:-1], -1)


def input_grad(dy: Array, w: Array, geometry: Geometry) -> Array:
    return (table(dy) @ table(w).T).reshape(*dy.shape[:-1], -1)


def weight_grad(x: Array, dy: Array, geometry: Geometry) -> Array:
    x, dy = table(x), table(dy)
    # Transposing the narrower side is twice as quick.
    dw = x.T @ dy if x.size <= dy.size else xla.as_written(dy.T @ x).T
    return dw.reshape(*geometry.kernel_size, *dw.shape)


solve = solver(forward, input_grad, weight_grad)
