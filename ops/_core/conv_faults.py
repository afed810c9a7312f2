"""Ways around the compiler's wrong convolutions. `tests/ops/test_faults.py` shows the faults."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from .cases import Layer
from .checks import are_known, wide_dtype
from .conv_problem import Map, Problem, Solver, padded
from .sharding import auto_sharded, spec_of

Padding = list[tuple[int, int]]


def split_safely(layer: Layer, compute: Callable[[Array, Array], Array], lhs: Array, rhs: Array) -> Array:
    """Keeps the spatial axes whole. With groups, it also gives each device examples of its own.

    Before JAX 0.12.2, all platforms. A convolution that the compiler splits among devices gives wrong numbers
    if it has groups and its channels are split. If several devices hold the same part, as on a mesh of two
    axes, so does one whose spatial axes are split, and a grouped one's weight gradient.
    """
    if layer.site.is_local or jax.__version_info__ >= (0, 12, 2):
        return compute(lhs, rhs)
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.explicit_axes:  # as under a `vmap` along such an axis
        safely = functools.partial(split_safely, layer, compute)
        return auto_sharded(safely, PartitionSpec(*spec_of(lhs)), lhs, rhs)
    if not mesh.auto_axes:  # a program need not name its mesh, and any other of that size serves as well
        mesh = AbstractMesh((layer.site.devices,), ("devices",), (AxisType.Auto,))

    def split_as(array: Array, spec: list[Any]) -> Array:
        return lax.with_sharding_constraint(array, NamedSharding(mesh, PartitionSpec(*spec)))

    whole, free = [None] * layer.problem.rank, PartitionSpec.UNCONSTRAINED
    image, weight = (
        ([mesh.auto_axes], []) if layer.groups > 1 else ([free, *whole, free], [*whole, free, free])
    )
    of_lhs, of_rhs, of_result = layer.map.arrange(x=image, w=weight, y=image)
    return split_as(compute(split_as(lhs, of_lhs), split_as(rhs, of_rhs)), of_result)


def on_lax(solve: Solver, layer: Layer, lhs: Array, rhs: Array) -> Array:
    """`solve(layer.problem, lhs, rhs)`, for a `solve` that is one of `lax`'s convolutions."""

    def solved(problem: Problem, lhs: Array, rhs: Array) -> Array:
        is_known = are_known(*problem.low, *problem.high)
        return solve(problem, lhs, rhs) if is_known else _padded_by_hand(solve, problem, lhs, rhs)

    dtype = wide_dtype(lhs) if layer.site.platform == "cpu" else lhs.dtype  # a CPU would sum in 16 bits
    operands, groups = [lhs.astype(dtype), rhs.astype(dtype)], layer.groups
    if not lax_mixes_groups(layer):
        return solved(layer.problem, *operands).astype(lhs.dtype)
    # The last axis of x, of w and of y runs over the groups.
    parts = [jnp.moveaxis(a.reshape(*a.shape[:-1], groups, a.shape[-1] // groups), -2, 0) for a in operands]
    results = lax.map(lambda pair: solved(layer.problem._replace(groups=1), *pair), parts)
    return lax.collapse(jnp.moveaxis(results, 0, -2), -2).astype(lhs.dtype)


def lax_mixes_groups(layer: Layer) -> bool:
    """All versions, CPU. XLA then multiplies one group by zeros for the others, which carry a NaN to them."""
    has_a_kernel = layer.map is not Map.WEIGHT_GRAD and wide_dtype(layer.types[0].dtype) == jnp.float32
    return layer.site.platform == "cpu" and layer.groups > 1 and not has_a_kernel


def shifted_first(image: Array, padding: Padding) -> tuple[Array, Padding]:
    """A channels-last image and a convolution's padding, with any that shifts an axis done beforehand.

    JAX 0.10, CPU. With a padding such as (-1, 1), XLA reads past the axis's end, and gives wrong numbers.
    """
    shifts = [(low, high) if low < 0 < high else (0, 0) for low, high in padding]
    if not any(map(any, shifts)):
        return image, padding
    rest = [(0, 0) if any(shift) else pair for shift, pair in zip(shifts, padding)]
    return lax.optimization_barrier(padded(image, shifts)), rest


def cells_against_an_abort(problem: Problem, padding: Sequence[tuple[int, int]]) -> list[int]:
    """XLA takes an unpadded axis of kernel and stride 2 for groups, and aborts if it swaps the operands."""
    size = problem.output_size
    may_swap = are_known(*size) and any(map(operator.lt, size, problem.kernel_size))
    axes = zip(problem.kernel_size, problem.stride, padding)
    return [int(may_swap and axis == (2, 2, (0, 0))) for axis in axes]


def _padded_by_hand(solve: Solver, problem: Problem, lhs: Array, rhs: Array) -> Array:
    """For a symbolic size: `lax` takes only known padding, and JAX must be able to prove no size negative.

    So x is padded for one window too many, since the true number could be none.
    """
    rank = problem.rank
    longer = problem._replace(output_size=tuple(n + 1 for n in problem.output_size))
    padding = list(zip(longer.low, longer.high))
    size = tuple(n + low + high for n, (low, high) in zip(problem.input_size, padding))
    unpadded = longer._replace(input_size=size, low=(0,) * rank)
    extra = problem.map.arrange(x=padding, w=[], y=[(0, 1)] * rank)
    result = solve(unpadded, padded(lhs, extra[0]), padded(rhs, extra[1]))
    return padded(result, [(-before, -after) for before, after in extra[2]])
