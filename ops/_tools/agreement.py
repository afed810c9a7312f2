"""Whether a function gives the same results under two choices of methods, but for rounding.

A whole step can magnify rounding without bound: a ReLU flips, or Adam scales up a gradient that is all noise.
It can also hide a wrong gradient in the last digits of a weight. So no fixed tolerance serves. The function
is run once more with each method's terms slightly disturbed, which shows how far its results may move.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.cases import Case, Measurement
from .._core.checks import wide_dtype
from .._core.choice import Choice

# The disturbance, as a share of each element. It is well above a method's rounding, which is rougher in 16
# bits and in an accelerator's products.
FINE, ROUGH = 1e-4, 8e-3
# A result may differ by this many times as much as it moves.
MOVES = 3


class Expected:
    """The results under a trusted choice, kept on the host. `run(choice)` calls the function."""

    def __init__(self, choice: Choice, results: list[Array], run: Callable[[Choice], list[Array]]) -> None:
        self._choice, self._run, self._results = choice, run, list(map(_on_host, results))

    def check(self, results: list[Array]) -> None:
        for number, (result, expected) in enumerate(zip(results, self._results)):
            found, size = _on_host(result), _distance(expected, 0)
            unequal = (found != expected) & ~(np.isnan(found) & np.isnan(expected))
            distance = (
                _distance(found, expected)
                if np.isfinite([found[unequal], expected[unequal]]).all()
                else np.inf
            )
            last_digit = (
                float(jnp.finfo(result.dtype).eps) if jnp.issubdtype(result.dtype, jnp.inexact) else 0
            )
            if (excess := distance - last_digit * size) > 0 and excess > MOVES * self._moves[number]:
                raise ValueError(
                    f"its result of shape {result.shape} differs from that under {self._choice.default!r} by "
                    f"{distance / (size or 1):.1e}"
                )

    @functools.cached_property
    def _moves(self) -> list[float]:
        moved = self._run(dataclasses.replace(self._choice, disturb=_disturbed))
        return list(map(_distance, map(_on_host, moved), self._results))


def _disturbed(case: Case[Any], compute: Callable[..., Any], *arrays: Array) -> Any:
    """A sum rounds in proportion to its terms, and moments in proportion to the deviation."""
    share = ROUGH if case.types[0].dtype.itemsize < 4 or case.site.platform != "cpu" else FINE

    def error(array: Array) -> Array:
        places = (lax.broadcasted_iota(np.float32, array.shape, axis) for axis in range(array.ndim))
        noise = sum((place + 1) * (axis + 3) ** 0.7 for axis, place in enumerate(places)) % 1
        return array.astype(wide_dtype(array)) * share * (noise + 1) / 2

    if isinstance(case, Measurement):
        pivot, offset, var = compute(*arrays)
        return [pivot, offset + error(jnp.sqrt(var)), var - error(var)]
    rounding = [n for n, a in enumerate(arrays) if n in case.summed and jnp.issubdtype(a.dtype, jnp.inexact)]
    return compute(*((a - error(a)).astype(a.dtype) if n in rounding else a for n, a in enumerate(arrays)))


def _on_host(result: Array) -> np.ndarray:
    if jnp.issubdtype(result.dtype, jax.dtypes.prng_key):
        result = jax.random.key_data(result)
    return np.array(result, np.float32 if result.dtype.itemsize < 4 else None)


def _distance(found: np.ndarray, expected: Any) -> float:
    """A root mean square over the finite elements, so that a few flipped ones count little."""
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.abs(found.astype(np.result_type(found, float)) - expected)
    return float(np.linalg.norm(gaps[np.isfinite(gaps)]) / max(gaps.size, 1) ** 0.5)
