"""Chooses the method that computes a map, from the platform and the geometry alone."""

import math
from types import ModuleType

import jax
import jax.numpy as jnp
from jax import Array, lax

from handgrad.ops._checks import wide_dtype
from handgrad.ops._geometry import Map, Problem
from handgrad.ops._kernels import (
    abreast,
    blocks,
    depthwise,
    patches,
    phases,
    pointwise,
    rows,
    stock,
    tiles,
    winograd,
)

# JAX 0.10's 2-D convolution runs a narrow layer on one thread, and is slow without padding.
OLD_XLA = jax.__version_info__ < (0, 11)

on_accelerator = stock.solve


def on_cpu(problem: Problem, lhs: Array, rhs: Array, *, may_loop: bool) -> Array:
    dtype, wide = lhs.dtype, wide_dtype(lhs)
    shapes = lhs.shape, rhs.shape, problem.result_shape(lhs.shape, rhs.shape)
    # Row numbers are int32, and a loop needs a known length.
    countable = all(isinstance(size, int) and 0 < size < 2**31 for size in map(math.prod, shapes))
    if not (may_loop and countable and jnp.issubdtype(wide, jnp.floating)):
        return stock.solve(problem, lhs.astype(wide), rhs.astype(wide)).astype(dtype)

    def solve(*operands: Array) -> Array:
        return _solve(problem, *map(jnp.reshape, operands, shapes)).astype(dtype)

    with (
        jax.default_matmul_precision(None),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        if pointwise.applies(problem.geometry):
            return solve(lhs, rhs)
        # As tables, transposed operands are copied once, not by each map. `blocks` copies as it slices.
        if problem.geometry.groups == 1 or problem.group_channels(lhs.shape, rhs.shape) == (1, 1):
            lhs, rhs = rows.table(lhs), rows.table(rhs)
        return tiles.unfused(solve, lhs, rhs)


def choose(problem: Problem, batch: int, inputs: int, outputs: int) -> ModuleType | None:
    """The CPU's method for a layer with these channels per group, or None to mirror it.

    At stride 1 a convolution can be run backwards. That turns an input gradient into a forward pass, and
    lets a weight gradient copy the narrower of x and dy.
    """
    which, geometry, precision = problem
    if pointwise.applies(geometry):
        return pointwise
    cells = math.prod(geometry.output_size)
    mostly_weight = batch * cells <= 2 * outputs and inputs >= 64
    mostly_kernel = not geometry.is_strided and 2 * cells < math.prod(geometry.input_size)
    if geometry.groups == 1 and (geometry.taps == 1 or mostly_weight or mostly_kernel):
        return patches
    better_backwards = which is Map.INPUT_GRAD or (which is Map.WEIGHT_GRAD and inputs > outputs)
    if better_backwards and not geometry.is_strided:
        return None
    if geometry.groups > 1:
        return depthwise if inputs == outputs == 1 else blocks
    # Winograd's method must save most where it competes with XLA's own kernels, and its products share
    # threads badly in JAX 0.10.
    worthwhile = 0.7 if which is Map.WEIGHT_GRAD else 0.51 if OLD_XLA else 0.62
    may_round = set(precision) == {lax.Precision.DEFAULT}
    if may_round and winograd.relative_cost(geometry, batch, inputs, outputs) < worthwhile:
        return winograd
    if which is Map.INPUT_GRAD:
        overlaps = geometry.taps > math.prod(geometry.stride) and max(geometry.dilation) == 1
        return phases if overlaps and inputs <= 8 else patches
    if which is Map.WEIGHT_GRAD:
        return patches
    if geometry.rank < 3 and not OLD_XLA:
        return stock
    if geometry.is_strided and (inputs >= 16 or (inputs > 1 and outputs <= 32)):
        return patches
    one_thread = batch > 1 and geometry.output_size[-1] < 100 and outputs <= 128 and inputs > 16
    unpadded = max(geometry.low[-1], geometry.high[-1]) <= 0 and geometry.spans[-1] > geometry.stride[-1]
    return abreast if geometry.rank == 3 or one_thread or unpadded else stock


def _solve(problem: Problem, lhs: Array, rhs: Array) -> Array:
    which, geometry, _ = problem
    method = choose(problem, len(lhs), *problem.group_channels(lhs.shape, rhs.shape))
    if method is not depthwise:  # which is bound by memory, and so widens row by row
        lhs, rhs = lhs.astype(wide_dtype(lhs)), rhs.astype(wide_dtype(rhs))
    if geometry.rank == 1 and method in (stock, abreast):  # XLA's quick convolution is 2-D
        return _solve(problem._replace(geometry=geometry.with_unit_axis()), lhs[:, None], rhs[None])[:, 0]
    if method is blocks:
        return blocks.solve(problem, lhs, rhs, _solve)
    if method:
        return getattr(method, which.name.lower())(lhs, rhs, geometry)
    mirrored = problem._replace(geometry=geometry.mirrored())
    if which is Map.INPUT_GRAD:
        return _solve(mirrored._replace(map=Map.FORWARD), lhs, stock.mirror_kernel(rhs, geometry.groups))
    return stock.mirror_kernel(_solve(mirrored, rhs, lhs), geometry.groups)
