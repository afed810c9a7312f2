"""What surrounds a convolution's method when it runs on a CPU: its types, and hints that save memory."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
from jax import Array

from .._core import faults
from .._core.cases import Layer
from .._core.checks import Ints, wide_dtype
from .._core.conv_problem import Map, Solver
from .._core.faults import unfused
from .._core.methods import Method, Rule
from . import hints, rows

# glibc maps a larger block afresh in every call, so a lone layer would pay for a copy in page faults.
MAX_COPY_BYTES = 1 << 25


class Widening(Method):
    """One that is bound by memory, and so takes 16-bit arrays and widens them row by row."""


def framed(rules: Sequence[Rule]) -> list[Rule]:
    """The same rules, with the frame around each method that is the first of its chain."""

    def compute(method: Method, layer: Layer, lhs: Array, rhs: Array, *simpler: Solver) -> Array:
        def in_float32(lhs: Array, rhs: Array) -> Array:
            dtype = lhs.dtype if isinstance(method, Widening) else wide_dtype(lhs)
            return method.compute(layer, lhs.astype(dtype), rhs.astype(dtype), *simpler).astype(lhs.dtype)

        if layer.within or layer.site.platform != "cpu":
            return method.compute(layer, lhs, rhs, *simpler)
        return (
            _apart(layer, in_float32, lhs, rhs) if layer.can_loop else faults.gathered(in_float32(lhs, rhs))
        )

    return [(dataclasses.replace(m, compute=functools.partial(compute, m)), pays) for m, pays in rules]


def _apart(layer: Layer, solve: Callable[[Array, Array], Array], lhs: Array, rhs: Array) -> Array:
    problem, shapes = layer.problem, (lhs.shape, rhs.shape)
    # Outside the call, the weight or its gradient is in the caller's order, so their transposes cancel.
    # Inside, it is transposed just in time, and not kept.
    to_ours = problem.kernel_axes or tuple(range(lhs.ndim))
    to_theirs, is_weight_grad = tuple(map(int, np.argsort(to_ours))), problem.map is Map.WEIGHT_GRAD

    def compute(lhs: Array, rhs: Array) -> Array:
        rhs = rhs.reshape(shapes[1]) if is_weight_grad else _transposed(rhs, to_ours)
        result = solve(lhs.reshape(shapes[0]), rhs)
        return _transposed(result, to_theirs) if is_weight_grad else result

    operands = _images(layer, lhs, rhs) + ([] if is_weight_grad else [rhs.transpose(to_theirs)])
    result = compute(*operands) if problem.is_pointwise else unfused(compute, *operands)
    return result.transpose(to_ours) if is_weight_grad else result


def _images(layer: Layer, lhs: Array, rhs: Array) -> list[Array]:
    """The operands that are not weights, in the form that XLA stores best."""
    images = [lhs, rhs] if layer.map is Map.WEIGHT_GRAD else [lhs]
    # As tables, transposed images are copied once, not by each map. Grouped methods copy as they slice.
    if layer.groups == 1 or layer.inputs == layer.outputs == 1:
        images = list(map(rows.table, images))
    # In a backward pass, one of a weight gradient's images was kept from the forward pass.
    saved = {Map.FORWARD: 0, Map.INPUT_GRAD: 1}.get(layer.problem.gradient_of or Map.WEIGHT_GRAD)
    if layer.map is Map.WEIGHT_GRAD and saved is not None and images[saved].nbytes < MAX_COPY_BYTES:
        images[saved] = hints.afresh(images[saved], images[1 - saved])
    return images


def _transposed(w: Array, axes: Ints) -> Array:
    long, shape = [axis for axis in axes if w.shape[axis] > 1], [w.shape[axis] for axis in axes]
    if long == sorted(long):
        return w.reshape(shape)
    if len(long) == 2:  # a product takes a transposed matrix as it is
        return w.squeeze().T.reshape(shape)
    return hints.transposed_alone(w, axes)
