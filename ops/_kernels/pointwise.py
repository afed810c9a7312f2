"""A dense 1x1 convolution that neither strides nor pads is one matrix product."""

from jax import Array, lax

from handgrad.ops._geometry import Geometry
from handgrad.ops._kernels.rows import table


def applies(geometry: Geometry) -> bool:
    keeps_cells = geometry.input_size == geometry.output_size and not any(geometry.low)
    return geometry.taps == 1 and geometry.groups == 1 and keeps_cells and not geometry.is_strided


def forward(x: Array, w: Array, geometry: Geometry) -> Array:
    return (table(x) @ table(w)).reshape(*x.shape[:-1], -1)


def input_grad(dy: Array, w: Array, geometry: Geometry) -> Array:
    return (table(dy) @ table(w).T).reshape(*dy.shape[:-1], -1)


def weight_grad(x: Array, dy: Array, geometry: Geometry) -> Array:
    x, dy = table(x), table(dy)
    # Transposing the narrower side is twice as quick. The barrier stops XLA from swapping them back.
    dw = x.T @ dy if x.size <= dy.size else lax.optimization_barrier(dy.T @ x).T
    return dw.reshape(*geometry.kernel_size, *dw.shape)
