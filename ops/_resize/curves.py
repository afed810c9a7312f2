"""The interpolation filters, by name and as polynomials."""

from typing import Any

from numpy.polynomial import Polynomial

from .._core import checks

_METHODS = ("nearest", "nearest_exact", "linear", "cubic")
_ALIASES = {"nearest-exact": "nearest_exact", "bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}
# How many cells a filter reaches on each side.
RADIUS = {"linear": 1, "cubic": 2}


def parse_method(method: Any) -> str:
    method = checks.as_choice("method", method, [*_METHODS, *_ALIASES])
    return _ALIASES.get(method, method)


def pieces(method: str, slope: float = -0.75) -> list[Polynomial]:
    """The weight at a distance up to 1, then up to 2: a triangle, or Keys' cubic with this slope at 1."""
    d = Polynomial([0, 1])
    if method == "linear":
        return [1 - d]
    return [((slope + 2) * d - (slope + 3)) * d**2 + 1, slope * (d - 1) * (d - 2) ** 2]
