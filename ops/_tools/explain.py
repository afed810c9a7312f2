"""Tells which method each of a function's problems gets."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from .._core import checks
from .._core.platform import PLATFORMS
from .survey import of_arrays, survey
from .table import Row, Table


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation(Table):
    rows: tuple[Row, ...]
    platform: str

    def _caption(self) -> str:
        if not self.rows:
            return "The function's results need no convolution, and no norm, pool or resize of handgrad's."
        return f"The methods on a {self.platform.upper()}, with the largest share of the work first."

    def _cells(self) -> list[dict[str, str]]:
        def others(row: Row) -> str:
            names = ", ".join(name for name in row.candidates if name != row.method)
            return "; ".join(filter(None, [names, row.note]))

        return [row.cells() | {"other candidates, or a note": others(row)} for row in self.rows]


def explain(fn: Callable[..., Any], /, *args: Any, platform: str | None = None, **kwargs: Any) -> Explanation:
    """Tells which method each layer of `jax.jit(fn)(*args, **kwargs)` gets. Nothing is compiled or run.

    Args:
        args, kwargs: Arrays may be `jax.ShapeDtypeStruct`s. Their shardings count.
        platform: "cpu", "gpu" or "tpu". By default, JAX's own.

    Returns:
        A table, with `.rows`: one for each distinct problem, with the largest share of the work first.

    Example:
        >>> x, weight = jnp.ones((8, 32, 14, 14)), jnp.ones((32, 1, 3, 3))
        >>> (row,) = ops.explain(ops.conv, x, weight, groups=32, platform="cpu").rows
        >>> row.operator, row.part, row.method
        ('conv', 'forward', 'depthwise')
    """
    platform = own_platform() if platform is None else checks.as_choice("platform", platform, PLATFORMS)
    found = survey(*of_arrays(fn, args, kwargs), platform)
    rows = sorted([*(problem.row() for problem in found.problems), *found.on_lax], key=lambda row: -row.share)
    return Explanation(tuple(rows), platform)


def own_platform() -> str:
    return name if (name := jax.default_backend()) in PLATFORMS else "gpu"
