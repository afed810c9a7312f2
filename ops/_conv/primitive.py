"""Convolution as one JAX primitive, with its gradients and its `vmap` rule.

Why both a primitive and a `custom_vjp`? The `custom_vjp` carries the gradients, as for every operator.
But a method's loops and gathers must not be transformed, and are not known until the platform is. The
primitive stands for them until then: forward mode and `vmap` turn it into itself, so that every order of
derivative runs on the tuned methods.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from .._core.autodiff import hand_derived
from .._core.sharding import vary_together
from .._methods.family import Family
from .frame import frame
from .geometry import Map, Problem
from .kernels import plain
from .layer import Layer
from .rules import cpu, gpu, tpu


def convolve(problem: Problem, lhs: Array, rhs: Array) -> Array:
    """Solves `problem` for two arrays of one dtype, in the axis order of `Geometry`."""
    return _operator(problem, *vary_together(lhs, rhs))


FAMILY = Family(
    "handgrad_conv",
    lambda problem, lhs, rhs: [lhs.update(shape=problem.result_shape(lhs.shape, rhs.shape), weak_type=False)],
    Layer,
    plain.METHOD,
    {"cpu": cpu.RULES, "gpu": gpu.RULES, "tpu": tpu.RULES},
    frame,
)


def _bind(problem: Problem, lhs: Array, rhs: Array) -> Array:
    return FAMILY(problem, lhs, rhs)[0]


# The scalar  T(x, w, y) = sum over n, p, k, i, o of  x[n, q(p, k), i] * w[k, i, o] * y[n, p, o]
# is linear in each argument, and each `Map` is one of its partial derivatives:
#
#     forward(x, w) = dT/dy      input_grad(y, w) = dT/dx      weight_grad(x, y) = dT/dw
#
# Pairing a result with its cotangent gives T again, with the cotangent in the result's place. So an
# operand's gradient is the map that yields that operand, from the other operand and the cotangent.
def _lhs_gradient(problem: Problem, rhs: Array, cotangent: Array) -> Array:
    match problem.map:
        case Map.FORWARD:
            return _bind(problem.with_map(Map.INPUT_GRAD), cotangent, rhs)
        case Map.INPUT_GRAD:
            return _bind(problem.with_map(Map.FORWARD), cotangent, rhs)
        case Map.WEIGHT_GRAD:
            return _bind(problem.with_map(Map.INPUT_GRAD), rhs, cotangent)


def _rhs_gradient(problem: Problem, lhs: Array, cotangent: Array) -> Array:
    match problem.map:
        case Map.FORWARD:
            return _bind(problem.with_map(Map.WEIGHT_GRAD, saved=0), lhs, cotangent)
        case Map.INPUT_GRAD:
            return _bind(problem.with_map(Map.WEIGHT_GRAD, saved=1), cotangent, lhs)
        case Map.WEIGHT_GRAD:
            return _bind(problem.with_map(Map.FORWARD), lhs, cotangent)


def _gradients(problem: Problem, operands: Sequence[Array], _: Array, cotangent: Array) -> list[Array]:
    lhs, rhs = operands
    return [_lhs_gradient(problem, rhs, cotangent), _rhs_gradient(problem, lhs, cotangent)]


_operator = hand_derived(_bind, _gradients, linear=True)


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], *, options: Problem) -> Any:
    (lhs, rhs), (lhs_dot, rhs_dot) = operands, tangents
    pairs = [pair for pair in ((lhs_dot, rhs), (lhs, rhs_dot)) if ad.Zero not in map(type, pair)]
    first, *others = (_bind(options, *pair) for pair in pairs)
    return [_bind(options, lhs, rhs)], [sum(others, first)]


def _transpose(cotangents: Sequence[Any], lhs: Any, rhs: Any, *, options: Problem) -> list[Array | None]:
    (cotangent,) = cotangents
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    if ad.is_undefined_primal(lhs):
        return [_lhs_gradient(options, rhs, cotangent), None]
    return [None, _rhs_gradient(options, lhs, cotangent)]


class _Slot(NamedTuple):
    """Where an array takes in a mapped axis: along `axis`, at the front of each of its `blocks`."""

    axis: int
    blocks: int = 1

    def merge(self, mapped: Array) -> Array:
        size, *shape = mapped.shape
        axis = self.axis % len(shape)
        before, length, after = shape[:axis], shape[axis], shape[axis + 1 :]
        split = mapped.reshape(size, *before, self.blocks, length // self.blocks, *after)
        return jnp.moveaxis(split, 0, axis + 1).reshape(*before, size * length, *after)

    def split(self, merged: Array, size: int) -> Array:
        axis = self.axis % merged.ndim
        before, length, after = merged.shape[:axis], merged.shape[axis] // size, merged.shape[axis + 1 :]
        split = merged.reshape(*before, self.blocks, size, length // self.blocks, *after)
        return jnp.moveaxis(split, axis + 1, 0).reshape(size, *before, length, *after)


def _batch(problem: Problem, operands: Sequence[Array], axes: Sequence[int | None]) -> list[Array]:
    """Many convolutions are one larger one. What grows depends on the array that they share."""
    size = next(operand.shape[axis] for operand, axis in zip(operands, axes) if axis is not None)
    if size == 0:
        shapes = [[n for i, n in enumerate(a.shape) if i != axis] for a, axis in zip(operands, axes)]
        return [jnp.zeros_like(operands[0], shape=(0, *problem.result_shape(*shapes)))]

    arrange, groups = problem.map.arrange, problem.geometry.groups
    examples, all_channels, each_group = _Slot(0), _Slot(-1), _Slot(-1, groups)
    match next((name for name, axis in zip(arrange(x="x", w="w", y="y"), axes) if axis is None), None):
        case "w":  # more examples
            slots = arrange(x=examples, w=None, y=examples)
        case "x":  # more output channels
            slots = arrange(x=None, w=each_group, y=each_group)
        case "y":  # more input channels
            slots = arrange(x=each_group, w=_Slot(-2), y=None)
        case _:  # nothing is shared: more groups
            slots, problem = (all_channels,) * 3, problem.with_groups(groups * size)

    if slots[0] is not examples:  # the weight grows, so it is no longer as the caller stores it
        problem = problem._replace(kernel_axes=None)
    lhs, rhs = (
        operand if axis is None else slot.merge(jnp.moveaxis(operand, axis, 0))
        for operand, axis, slot in zip(operands, axes, slots)
    )
    return [slots[2].split(_bind(problem, lhs, rhs), size)]


ad.primitive_jvps[FAMILY.primitive] = _jvp
ad.primitive_transposes[FAMILY.primitive] = _transpose
FAMILY.batch = _batch
