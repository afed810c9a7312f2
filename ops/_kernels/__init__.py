"""Chooses the method that computes a map, from the platform and the geometry alone."""

import math
from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
from jax import Array, lax

from handgrad.ops._geometry import Geometry, Map, Problem
from handgrad.ops._kernels import depthwise, patches, pointwise, stock


def on_accelerator(problem: Problem, lhs: Array, rhs: Array) -> Array:
    if 0 in lhs.shape or 0 in rhs.shape:
        return jnp.zeros(problem.result_shape(lhs.shape, rhs.shape), lhs.dtype)
    return _function(stock, problem.map)(lhs, rhs, problem.geometry, problem.precision)


def on_cpu(problem: Problem, lhs: Array, rhs: Array, *, may_loop: bool) -> Array:
    dtype, wide = lhs.dtype, jnp.promote_types(lhs.dtype, jnp.float32)
    lhs, rhs = lhs.astype(wide), rhs.astype(wide)
    shapes = lhs.shape, rhs.shape, problem.result_shape(lhs.shape, rhs.shape)
    # Row numbers are int32, and a loop needs a known length.
    countable = all(isinstance(size, int) and 0 < size < 2**31 for size in map(math.prod, shapes))
    if not (may_loop and countable and jnp.issubdtype(wide, jnp.floating)):
        return on_accelerator(problem, lhs, rhs).astype(dtype)
    with jax.default_matmul_precision(None), jax.numpy_rank_promotion("allow"):
        return _tuned(problem, lhs, rhs).astype(dtype)


def _tuned(problem: Problem, lhs: Array, rhs: Array) -> Array:
    geometry = problem.geometry
    if problem.map is Map.INPUT_GRAD and not geometry.is_strided:
        mirrored = Problem(Map.FORWARD, geometry.mirrored(), problem.precision)
        return _tuned(mirrored, lhs, stock.mirror_kernel(rhs, geometry.groups))
    w = problem.result_shape(lhs.shape, rhs.shape) if problem.map is Map.WEIGHT_GRAD else rhs.shape
    method = choose(problem, len(lhs), w[-2], w[-1] // geometry.groups)
    return _function(method, problem.map)(lhs, rhs, geometry)


def choose(problem: Problem, batch: int, inputs: int, outputs: int) -> ModuleType:
    """The CPU's method for a layer with this many input and output channels per group."""
    geometry = problem.geometry
    if pointwise.applies(geometry):
        return pointwise
    if inputs == 1 and geometry.groups > 1:
        return depthwise
    if problem.map is Map.FORWARD and geometry.rank == 2 and geometry.groups == 1 and geometry.taps > 1 and max(inputs, outputs) > 16:
        return stock
    return patches


def _function(method: ModuleType, which: Map) -> Callable[..., Array]:
    return getattr(method, which.name.lower())
