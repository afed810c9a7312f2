"""One JAX primitive for the three maps of a convolution, lowered per platform.

Its derivatives are again the three maps, so every order of derivative runs on the tuned kernels.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from handgrad.ops import _kernels
from handgrad.ops._autodiff import hand_derived
from handgrad.ops._geometry import Map, Problem
from handgrad.ops._sharding import vary_together

_conv_p = Primitive("handgrad_conv")


def convolve(problem: Problem, lhs: Array, rhs: Array) -> Array:
    """Evaluates one map on two arrays of one dtype, in the axis order of `Geometry`."""
    return _operator(problem, *vary_together(lhs, rhs))


def _bind(problem: Problem, lhs: Array, rhs: Array) -> Array:
    return _conv_p.bind(lhs, rhs, problem=problem)


# The scalar  T(x, w, y) = sum over n, p, k, i, o of  x[n, q(p, k), i] * w[k, i, o] * y[n, p, o]
# is linear in each argument, and the three maps are its partial derivatives:
#
#     forward(x, w) = dT/dy      input_grad(y, w) = dT/dx      weight_grad(x, y) = dT/dw
#
# Pairing any map's result with a cotangent gives T again, with the cotangent in the result's place. So
# an operand's gradient is the map that yields that operand, from the other operand and the cotangent.
def _gradient(problem: Problem, operands: Sequence[Array], cotangent: Array, index: int) -> Array:
    known = {**dict(zip(problem.map.operands, operands)), problem.map.result: cotangent}
    wanted = Map.yielding(problem.map.operands[index])
    return _bind(problem._replace(map=wanted), *(known[name] for name in wanted.operands))


def _gradients(problem: Problem, operands: Sequence[Array], _: Array, cotangent: Array) -> list[Array]:
    return [_gradient(problem, operands, cotangent, index) for index in (0, 1)]


_operator = hand_derived(_bind, _gradients)


def _transpose(cotangent: Any, *operands: Any, problem: Problem) -> list[Array | None]:
    return [
        _gradient(problem, operands, cotangent, index)
        if ad.is_undefined_primal(operand) and not isinstance(cotangent, ad.Zero)
        else None
        for index, operand in enumerate(operands)
    ]


def _batch(operands: Sequence[Array], axes: Sequence[int | None], *, problem: Problem) -> tuple[Array, int]:
    """Folds the mapped axis into the batch, the channels or the groups: whichever the mapped arrays share."""
    size = next(operand.shape[axis] for operand, axis in zip(operands, axes) if axis is not None)
    unmapped = [name for name, axis in zip(problem.map.operands, axes) if axis is None]
    shared = {"w": "N", "x": "O", "y": "I"}[unmapped[0]] if unmapped else "G"
    geometry, groups = problem.geometry, problem.geometry.groups
    # Each array's axes, with its channels split into the group and the channel within it.
    spatial = "." * geometry.rank
    letters = {"x": f"N{spatial}GI", "w": f"{spatial}IGO", "y": f"N{spatial}GO"}

    def split(shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[:-1], groups, shape[-1] // groups)

    def fold(name: str, operand: Array, axis: int | None) -> Array:
        if axis is None:
            return operand
        operand, position = jnp.moveaxis(operand, axis, 0), letters[name].index(shared)
        shape = list(operand.shape[1:])
        operand = jnp.moveaxis(operand.reshape(size, *split(shape)), 0, position)
        shape[min(position, len(shape) - 1)] *= size
        return operand.reshape(shape)

    shapes = [[n for i, n in enumerate(operand.shape) if i != axis] for operand, axis in zip(operands, axes)]
    shape, position = problem.result_shape(*shapes), letters[problem.map.result].index(shared)
    if size == 0:
        return jnp.zeros_like(operands[0], shape=(0, *shape)), 0
    folded = problem._replace(geometry=geometry.with_groups(groups * size)) if shared == "G" else problem
    result = _bind(folded, *map(fold, problem.map.operands, operands, axes))
    result = result.reshape(*split(shape)[:position], size, *split(shape)[position:])
    return jnp.moveaxis(result, position, 0).reshape(size, *shape), 0


_compiled = jax.jit(_bind, static_argnums=0)


def _evaluate(lhs: Array, rhs: Array, *, problem: Problem) -> Array:
    with jax.disable_jit(False):  # the primitive has no eager form but its lowering
        return _compiled(problem, lhs, rhs)


def _result_type(lhs: Any, rhs: Any, *, problem: Problem) -> Any:
    return lhs.update(shape=problem.result_shape(lhs.shape, rhs.shape), weak_type=False)


def _lower(context: Any, lhs: Any, rhs: Any, *, problem: Problem, cpu: bool) -> Any:
    if cpu:
        kernel = functools.partial(_kernels.on_cpu, problem, may_loop=_is_local(context))
    else:
        kernel = functools.partial(_kernels.on_accelerator, problem)
    # Without their varying axes, the operands match the constants and loop carries of a kernel.
    avals_in, avals_out = (
        [aval.update(manual_axis_type=jax.sharding.ManualAxisType()) for aval in avals]
        for avals in (context.avals_in, context.avals_out)
    )
    return mlir.lower_fun(kernel, multiple_results=False)(
        context.replace(avals_in=avals_in, avals_out=avals_out), lhs, rhs
    )


def _is_local(context: Any) -> bool:
    """Whether each device sees its own arrays whole. A loop over a sharded batch would all-gather it."""
    axes = context.module_context.axis_context
    if hasattr(axes, "manual_axes"):
        return math.prod(size for name, size in axes.mesh.shape.items() if name not in axes.manual_axes) == 1
    return getattr(axes, "num_devices", 1) == 1


_conv_p.def_impl(_evaluate)
_conv_p.def_abstract_eval(_result_type)
ad.defjvp(
    _conv_p,
    lambda tangent, lhs, rhs, *, problem: _bind(problem, tangent, rhs),
    lambda tangent, lhs, rhs, *, problem: _bind(problem, lhs, tangent),
)
ad.primitive_transposes[_conv_p] = _transpose
batching.primitive_batchers[_conv_p] = _batch
mlir.register_lowering(_conv_p, functools.partial(_lower, cpu=False))
mlir.register_lowering(_conv_p, functools.partial(_lower, cpu=True), platform="cpu")
