"""Turns arguments, as people type them, into plain values or into an error that names the cause."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Ints = tuple[int, ...]
IntsLike = int | Sequence[int]


def as_array(name: str, value: Any) -> Array:
    refuse_taylor_mode(value)
    try:
        if value is not None:
            return jnp.asarray(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{name} must be a numeric array, got {type(value).__name__}: {error}") from None
    raise TypeError(f"{name} must be a numeric array, got None")


def as_real_array(name: str, value: Any) -> Array:
    array = as_array(name, value)
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"{name} must be real, got {array.dtype}: only the convolutions take complex numbers")
    return array


def as_float_array(name: str, value: Any) -> Array:
    array = as_real_array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"{name} must be floating-point, got {array.dtype}: convert it with .astype(float)")
    return array


def as_int(name: str, value: Any, minimum: int) -> int:
    require_static(name, value)
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(f"{name} must be an int, got {value!r}")
    if number < minimum:
        raise ValueError(
            f"{name} must be {f'at least {minimum}' if minimum else 'non-negative'}, got {number}"
        )
    return number


def as_flag(name: str, value: Any) -> bool:
    require_static(name, value)
    if not isinstance(value, (int, np.bool_, np.integer)) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def as_scalar(name: str, value: Any, low: float, high: float) -> Array:
    """A number that may be traced; its range is checked when it is not."""
    scalar = as_real_array(name, value)
    if scalar.ndim:
        raise ValueError(f"{name} must be a scalar, got shape {scalar.shape}")
    if not is_traced(value) and not low <= float(value) <= high:
        raise ValueError(f"{name} must lie between {low} and {high}, got {value}")
    return scalar


def as_choice(name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value.lower()


def per_axis(name: str, value: Any, rank: int, minimum: int) -> Ints:
    """One int per spatial axis. A single int, or a sequence of one, repeats."""
    values = list(value) if is_sequence(value) else [value]
    if len(values) not in (1, rank):
        raise ValueError(f"{name} must be an int or one per spatial axis ({rank} here), got {value!r}")
    return tuple(as_int(name, item, minimum) for item in values) * (rank // len(values))


def require_per_channel(name: str, array: Array, channels: int, owner: str, hint: str = "") -> None:
    if array.shape != (channels,):
        hint = hint or (": flatten it with .ravel()" if array.size == channels else "")
        raise ValueError(
            f"{name} must have shape ({channels},), one value per {owner}, got shape {array.shape}{hint}"
        )


def wide_dtype(*arrays: Any) -> np.dtype:
    """The promoted type of some arrays or dtypes, and at least float32."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*arrays, jnp.float32)


def broadcasts_to(shape: tuple[Any, ...], target: tuple[Any, ...]) -> bool:
    return len(shape) <= len(target) and all(a == 1 or a == b for a, b in zip(shape[::-1], target[::-1]))


def is_sequence(value: Any) -> bool:
    return (isinstance(value, Sequence) and not isinstance(value, str)) or getattr(value, "ndim", 0) > 0


def is_traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def refuse_taylor_mode(*values: Any) -> None:
    if any(type(value).__module__ == "jax.experimental.jet" for value in values):
        raise TypeError(
            "jax.experimental.jet cannot pass through a hand-derived gradient: nest jax.jvp for higher "
            "forward derivatives"
        )


def require_static(name: str, value: Any) -> None:
    if is_traced(value):
        raise TypeError(f"{name} must be known while tracing, got a traced value: list it in static_argnames")


def are_known(*sizes: Any) -> bool:
    """Whether none is symbolic, as under `jax.export`."""
    return not any(map(jax.export.is_symbolic_dim, sizes))


def require_numbered(name: str, size: Ints) -> None:
    """For operators that number an image's cells in int32."""
    if math.prod(size) > np.iinfo(np.int32).max:
        raise ValueError(f"{name} must have fewer than 2**31 cells in a channel, got spatial size {size}")
