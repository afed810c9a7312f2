"""A dense 1x1 convolution that neither strides nor pads is one matrix product."""

from jax import Array

from handgrad.ops._geometry import Geometry


def applies(geometry: Geometry) -> bool:
    keeps_cells = geometry.input_size == geometry.output_size and not any(geometry.low)
    return geometry.taps == 1 and geometry.groups == 1 and keeps_cells and not geometry.is_strided


def forward(x: Array, w: Array, geometry: Geometry) -> Array:
    return (_matrix(x) @ _matrix(w)).reshape(*x.shape[:-1], -1)


def input_grad(dy: Array, w: Array, geometry: Geometry) -> Array:
    return (_matrix(dy) @ _matrix(w).T).reshape(*dy.shape[:-1], -1)


def weight_grad(x: Array, dy: Array, geometry: Geometry) -> Array:
    return (_matrix(x).T @ _matrix(dy)).reshape(*geometry.kernel_size, x.shape[-1], dy.shape[-1])


def _matrix(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])
