"""Two sums over the same cells, such as a norm's `Σ dy` and `Σ dy c`, which a GPU takes as one."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad

from .._core.checks import Ints
from .._core.platform import PerPlatform
from .._methods.family import Family, Method, always
from .reduction import Reduced, Reduction, reduced_shape


def sum_both(reduction: Reduction, first: Array, second: Array) -> Sequence[Array]:
    """The sums of two arrays of one shape and type, with the axes reduced to size 1."""
    return _sums(reduction, first, second)


class _Summed(Reduced):
    title = "backward sums"


def _apart(case: Reduced, *arrays: Array) -> list[Array]:
    return [array.sum(case.axes, keepdims=True) for array in arrays]


def _as_one(case: Reduced, first: Array, second: Array) -> list[Array]:
    """JAX 0.12. For two sums, XLA stores a cotangent that an activation has masked. For one, it does not.

    A reduction of a pair would not do: XLA reshapes its operands apart, and so still counts two uses.
    """
    total = lax.complex(first, second).sum(case.axes, keepdims=True)
    return [total.real, total.imag]


def _spread_shape(options: tuple[Reduction, Ints], total: Any) -> Ints:
    reduction, sizes = options
    size_of = dict(zip(reduction.axes, sizes))
    return tuple(size_of.get(axis - total.ndim, size) for axis, size in enumerate(total.shape))


def _transpose_sums(cotangents: Sequence[Any], first: Any, _: Any, *, options: Reduction) -> Sequence[Array]:
    sizes = tuple(first.aval.shape[axis] for axis in options.axes)
    return _spreads((options, sizes), *map(ad.instantiate_zeros, cotangents))


_sums = Family(
    "handgrad_sums",
    lambda reduction, *types: [each.update(shape=reduced_shape(each, reduction.axes)) for each in types],
    _Summed,
    Method("plain", _apart),
    {"cpu": [], "gpu": [(Method("complex", _as_one), always)], "tpu": []},
)
# `hand_derived` transposes a rule twice. So the transpose is a primitive too, and gives `_sums` back.
_spreads = PerPlatform(
    "handgrad_spreads",
    lambda options, *types: [each.update(shape=_spread_shape(options, each)) for each in types],
    lambda _, options, *sums: [jnp.broadcast_to(total, _spread_shape(options, total)) for total in sums],
)
ad.deflinear2(_sums.primitive, _transpose_sums)
ad.deflinear2(_spreads.primitive, lambda cts, *_, options: _sums(options[0], *map(ad.instantiate_zeros, cts)))
