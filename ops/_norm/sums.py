"""Two sums over the same cells, such as a norm's `Σ dy` and `Σ dy c`, which a GPU takes as one."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from .._core.checks import Ints
from .._core.platform import PerPlatform
from .._methods.family import Family, Method, Rule, always, never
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


def _as_one_word(case: Reduced, *arrays: Array) -> list[Array]:
    """Also one sum, of two floats' bits side by side. A GPU loads no vectors for a complex one."""

    def packed(first: Array, second: Array) -> Array:
        high, low = (lax.bitcast_convert_type(each, "uint32").astype("uint64") for each in (first, second))
        return high << np.uint64(32) | low

    def unpacked(word: Array) -> list[Array]:
        halves = word >> np.uint64(32), word
        return [lax.bitcast_convert_type(half.astype("uint32"), "float32") for half in halves]

    def add(left: Array, right: Array) -> Array:
        return packed(*map(jnp.add, unpacked(left), unpacked(right)))

    with jax.enable_x64():
        words = packed(*arrays)
        total = lax.reduce(words, np.uint64(0), add, [axis % words.ndim for axis in case.axes])
        return unpacked(total.reshape(reduced_shape(words, case.axes)))


def _fits_a_word(case: Reduced) -> bool:
    """Devices cannot add such words up between them."""
    return case.types[0].dtype == np.float32 and case.site.is_local


def _spread_shape(options: tuple[Reduction, Ints], total: Any) -> Ints:
    reduction, sizes = options
    size_of = dict(zip(reduction.axes, sizes))
    return tuple(size_of.get(axis - total.ndim, size) for axis, size in enumerate(total.shape))


def _transpose_sums(cotangents: Sequence[Any], first: Any, _: Any, *, options: Reduction) -> Sequence[Array]:
    sizes = tuple(first.aval.shape[axis] for axis in options.axes)
    return _spreads((options, sizes), *map(ad.instantiate_zeros, cotangents))


_GPU_RULES: list[Rule] = [
    (Method("complex", _as_one), always),
    (Method("packed", _as_one_word, _fits_a_word), never),
]
_sums = Family(
    "handgrad_sums",
    lambda reduction, *types: [each.update(shape=reduced_shape(each, reduction.axes)) for each in types],
    _Summed,
    Method("plain", _apart),
    {"cpu": [], "gpu": _GPU_RULES, "tpu": []},
)
# `hand_derived` transposes a rule twice. So the transpose is a primitive too, and gives `_sums` back.
_spreads = PerPlatform(
    "handgrad_spreads",
    lambda options, *types: [each.update(shape=_spread_shape(options, each)) for each in types],
    lambda _, options, *sums: [jnp.broadcast_to(total, _spread_shape(options, total)) for total in sums],
)
ad.deflinear2(_sums.primitive, _transpose_sums)
ad.deflinear2(_spreads.primitive, lambda cts, *_, options: _sums(options[0], *map(ad.instantiate_zeros, cts)))
