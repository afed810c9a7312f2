"""`jax.lax.conv_general_dilated`, recognised as a forward pass or as one of its gradients."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from .._core import checks
from .._core.checks import Ints
from .._core.choice import Choice, current_choice
from .._core.conv_calls import parse_precision
from .._core.conv_problem import Map, Problem, mirror_kernel, swap_channels
from .._core.stand_in import Question, standing_in
from .._core.window import span
from ..convolution import convolve
from .call import Call


def conv_general_dilated(
    lhs: Array,
    rhs: Array,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
) -> Array:
    """`jax.lax.conv_general_dilated`, with the same arguments, results and errors, on handgrad's kernels.

    Calls that they do not cover, such as integer ones or those with four spatial axes, run on `lax`.

    Args:
        lhs: By default `(N, Cin, *size)`.
        rhs: By default `(Cout, Cin / feature_group_count, *kernel)`.

    Returns:
        By default `(N, Cout, *output_size)`.

    Example:
        >>> lhs, rhs = jnp.ones((8, 3, 32, 32)), jnp.ones((16, 3, 3, 3))
        >>> ops.conv_general_dilated(lhs, rhs, (2, 2), "SAME").shape
        (8, 16, 16, 16)
    """

    def stock(lhs: Array, rhs: Array) -> Array:
        return lax.conv_general_dilated(
            *(lhs, rhs, window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers),
            *(feature_group_count, batch_group_count, precision, preferred_element_type),
            **({} if out_sharding is None else {"out_sharding": out_sharding}),
        )

    checks.refuse_taylor_mode(lhs, rhs)
    # Tracing lets lax check the call and spell out its defaults.
    equations = jax.make_jaxpr(stock)(lhs, rhs).eqns
    layer = recognise(Call.of(equations[-1]), current_choice()) if out_sharding is None else None
    return run(layer, lhs, rhs) if layer else stock(lhs, rhs)


class LaxConvolution(NamedTuple):
    """How to compute one lax convolution: transpose each operand, run a map, and transpose its result."""

    original: Question
    problem: Problem
    lhs_axes: Ints
    rhs_axes: Ints
    result_axes: Ints
    swapped: bool  # a weight gradient whose lhs is dy, and whose result is therefore mirrored


def recognise(call: Call, choice: Choice) -> LaxConvolution | None:
    """None if it is not a convolution that handgrad covers."""
    if call.primitive is not lax.conv_general_dilated_p or _unfit_types(avals := call.types()):
        return None
    numbers = call.params["dimension_numbers"]
    sizes = [tuple(aval.shape[axis] for axis in spec[2:]) for aval, spec in zip(avals, numbers)]
    return _match(call, sizes, choice)


def why_on_lax(call: Call) -> str:
    """For one of lax's convolutions that is left in a program."""
    if recognise(call, Choice()):
        return "accelerate does not wrap it, or cannot reach it"
    return _unfit_types(call.types()) or "it has an input dilation together with a stride or batch groups"


def _unfit_types(avals: Sequence[Any]) -> str | None:
    lhs, rhs, out = avals
    if not 1 <= lhs.ndim - 2 <= 3:
        return f"it has {lhs.ndim - 2} spatial axes"
    if not all(jnp.issubdtype(aval.dtype, jnp.inexact) and aval.dtype.itemsize > 1 for aval in avals):
        return "it has an integer or 8-bit type"
    if not all(isinstance(n, int) and n > 0 for aval in avals for n in aval.shape):
        return "it has an empty or symbolic shape"
    if any(aval.sharding.mesh.explicit_axes for aval in avals):
        return "it lies on Explicit mesh axes"
    if jnp.promote_types(lhs.dtype, rhs.dtype) != lhs.dtype or out.dtype != lhs.dtype:
        return "its types differ"  # lax keeps such a call on a chip's 16-bit units
    return None


# lax's output cell j reads lhs cell i through rhs cell k when
#
#     i * lhs_dilation = j * stride + k * rhs_dilation - low
#
# Solved for an index whose factor is 1, that is `Problem`'s relation. Solving for j or k negates the
# taps, so they count from the other end.
def _match(call: Call, sizes: Sequence[Ints], choice: Choice) -> LaxConvolution | None:
    params, (lhs, rhs, out) = call.params, sizes
    stride, lhs_dilation, rhs_dilation = (
        tuple(map(int, params[name])) for name in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    low, ones = tuple(int(low) for low, _ in params["padding"]), (1,) * len(lhs)
    groups, batch_groups = int(params["feature_group_count"]), int(params["batch_group_count"])
    (n, c, *lhs_axes), (o, i, *rhs_axes), (out_n, out_c, *out_axes) = params["dimension_numbers"]
    precision = parse_precision(params["precision"] or "default")

    def problem_of(
        which: Map, *, x: Ints, w: Ints, y: Ints, stride: Ints, dilation: Ints, mirrored: bool = False
    ) -> Problem:
        """From the spatial sizes of the arrays in each role."""
        mirrored_low = tuple(span(k, d) - 1 - before for k, d, before in zip(w, dilation, low))
        moves = stride, dilation, mirrored_low if mirrored else low
        return Problem(which, x, y, w, *moves, groups * batch_groups, precision, choice, "conv")

    # lax's own weight gradients contract the leading axis, and have the taps as their output.
    if batch_groups > 1 or (groups == 1 and c < n and math.prod(out) < math.prod(rhs)):
        which, axes = Map.WEIGHT_GRAD, ((c, *lhs_axes, n), (i, *rhs_axes, o), (*out_axes, out_n, out_c))
        if lhs_dilation == ones:
            found = problem_of(which, x=lhs, y=rhs, w=out, stride=rhs_dilation, dilation=stride)
        elif rhs_dilation == ones:
            found = problem_of(
                which, x=rhs, y=lhs, w=out, stride=lhs_dilation, dilation=stride, mirrored=True
            )
        else:
            return None
    else:
        axes = (n, *lhs_axes, c), (*rhs_axes, i, o), (out_n, *out_axes, out_c)
        if lhs_dilation == ones:
            which = Map.FORWARD
            found = problem_of(which, x=lhs, w=rhs, y=out, stride=stride, dilation=rhs_dilation)
        elif stride == ones:
            which = Map.INPUT_GRAD
            found = problem_of(
                which, y=lhs, w=rhs, x=out, stride=lhs_dilation, dilation=rhs_dilation, mirrored=True
            )
        else:
            return None
    swapped = which is Map.WEIGHT_GRAD and lhs_dilation != ones
    problem = found._replace(kernel_axes=axes[1] if which is Map.FORWARD else None)
    return LaxConvolution(call.question(), problem, *axes, swapped)


@functools.partial(jax.jit, static_argnums=0)
def run(layer: LaxConvolution, lhs: Array, rhs: Array) -> Array:
    problem, groups = layer.problem, layer.problem.groups
    if problem.map is Map.INPUT_GRAD:  # before the transpose, it cancels a flip of the caller's
        rhs = jnp.flip(rhs, layer.rhs_axes[:-2])
    lhs, rhs = lhs.transpose(layer.lhs_axes), rhs.astype(lhs.dtype).transpose(layer.rhs_axes)
    if layer.swapped:
        result = mirror_kernel(convolve(problem, rhs, lhs), groups)
    else:
        result = convolve(problem, lhs, swap_channels(rhs, groups) if problem.map is Map.INPUT_GRAD else rhs)
    return standing_in(result.transpose(np.argsort(layer.result_axes)), layer.original)
