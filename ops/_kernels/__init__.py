"""Chooses the method that computes a map, from the platform and the geometry alone."""

import math
from types import ModuleType

import jax
import jax.numpy as jnp
from jax import Array

from handgrad.ops._checks import wide_dtype
from handgrad.ops._geometry import Map, Problem
from handgrad.ops._kernels import blocks, depthwise, lines, patches, phases, pointwise, stock

on_accelerator = stock.solve


def on_cpu(problem: Problem, lhs: Array, rhs: Array, *, may_loop: bool) -> Array:
    dtype, wide = lhs.dtype, wide_dtype(lhs)
    lhs, rhs = lhs.astype(wide), rhs.astype(wide)
    shapes = lhs.shape, rhs.shape, problem.result_shape(lhs.shape, rhs.shape)
    # Row numbers are int32, and a loop needs a known length.
    countable = all(isinstance(size, int) and 0 < size < 2**31 for size in map(math.prod, shapes))
    if not (may_loop and countable and jnp.issubdtype(wide, jnp.floating)):
        return stock.solve(problem, lhs, rhs).astype(dtype)
    with jax.default_matmul_precision(None), jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return _solve(problem, lhs, rhs).astype(dtype)


def _solve(problem: Problem, lhs: Array, rhs: Array) -> Array:
    which, geometry, _ = problem
    *_, inputs, outputs = (
        problem.result_shape(lhs.shape, rhs.shape) if which is Map.WEIGHT_GRAD else rhs.shape
    )
    outputs //= geometry.groups
    # At stride 1 a convolution can be run backwards, so that a kernel gathers from the better side.
    if not geometry.is_strided:
        mirrored = problem._replace(geometry=geometry.mirrored())
        if which is Map.INPUT_GRAD:
            return _solve(mirrored._replace(map=Map.FORWARD), lhs, stock.mirror_kernel(rhs, geometry.groups))
        if which is Map.WEIGHT_GRAD and inputs > outputs:
            return stock.mirror_kernel(_solve(mirrored, rhs, lhs), geometry.groups)
    method = choose(problem, len(lhs), inputs, outputs)
    if method in (blocks, phases):
        return method.solve(problem, lhs, rhs, _solve)
    return getattr(method, which.name.lower())(lhs, rhs, geometry)


def choose(problem: Problem, batch: int, inputs: int, outputs: int) -> ModuleType:
    """The CPU's method for a layer with this many input and output channels per group."""
    which, geometry, _ = problem
    if geometry.groups > 1:
        return depthwise if inputs == outputs == 1 else blocks
    if pointwise.applies(geometry):
        return pointwise
    if geometry.taps == 1:
        return patches
    if which is Map.FORWARD:
        if geometry.is_strided and 1 < inputs < 4 and outputs <= 32:  # a cliff in JAX 0.10's convolution
            return patches
        return stock if geometry.rank == 2 else lines
    if which is Map.INPUT_GRAD:
        overlaps = geometry.taps > math.prod(geometry.stride) and set(geometry.dilation) == {1}
        return phases if overlaps and inputs <= 8 else patches
    return lines if inputs < 96 and geometry.dilation[-1] == 1 else patches
