"""The resize operator: it checks its call, and describes a filter per axis."""

import math
from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.typing import ArrayLike

from .._core import checks
from .._core.checks import Ints, IntsLike
from .._methods.context import current_choice
from .._pool.images import parse_images, run
from .._pool.runs import Stencil
from .._pool.sums import sum_runs
from .curves import parse_method
from .filters import Filter


def resize(
    x: ArrayLike,
    size: IntsLike | None = None,
    *,
    scale: float | Sequence[float] | None = None,
    method: str = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
    layout: str = "channels_first",
) -> Array:
    """Resamples 1, 2 or 3 spatial axes, as `torch.nn.functional.interpolate` does.

    Args:
        x: `(N, C, *size)`, or `(N, *size, C)` with channels last. The nearest methods take integers too.
        size: The new spatial size: an int, or one per axis.
        scale: In place of `size`: a factor, or one per axis. The size is rounded down, and the coordinates
            follow the factor.
        method: "nearest", "nearest_exact", "linear" or "cubic".
        align_corners: Whether the centres of the corner cells stay in place, or else the image's edges do.
        antialias: Whether the filter widens when it shrinks an axis, as Pillow's does.
        layout: "channels_first", "channels_last", or spelled out. One example needs that, such as "CHW".

    Returns:
        `x`'s layout and dtype, at the new size.

    Example:
        >>> ops.resize(jnp.array([[[0.0, 4.0]]]), scale=2, method="linear").tolist()
        [[[0.0, 1.0, 3.0, 4.0]]]
    """
    method = parse_method(method)
    nearest = method.startswith("nearest")
    x = checks.as_real_array("x", x) if nearest else checks.as_float_array("x", x)
    for name, flag in (("align_corners", align_corners), ("antialias", antialias)):
        if checks.as_flag(name, flag) and nearest:
            raise ValueError(f"{name}=True needs method 'linear' or 'cubic', got {method!r}")
    if (size is None) == (scale is None):
        raise ValueError(f"pass either size or scale, got size={size!r} and scale={scale!r}")
    order, given = parse_images(x, layout, *(("size", size) if scale is None else ("scale", scale)))
    factors: Sequence[float | None] = [None] * len(given)
    if scale is not None:
        factors = parsed = _parse_scale(scale, given)
        size = [math.floor(n * factor) for n, factor in zip(given, parsed)]
    axes = zip(given, checks.per_axis("size", size, len(given), 1), factors)
    filters = tuple(Filter(*axis, method, bool(align_corners), bool(antialias)) for axis in axes)
    return run(sum_runs, Stencil(filters, current_choice(), "resize"), order, x)


def _parse_scale(scale: Any, size: Ints) -> list[float]:
    checks.require_static("scale", scale)
    items = list(scale) if checks.is_sequence(scale) else [scale]
    if len(items) not in (1, len(size)):
        raise ValueError(f"scale must be a number or one per spatial axis ({len(size)} here), got {scale!r}")
    if any(isinstance(item, (bool, str, complex)) or not hasattr(item, "__float__") for item in items):
        raise TypeError(f"scale must be a number or one per spatial axis, got {scale!r}")
    factors = [float(item) for item in items] * (len(size) // len(items))
    if not all(1 <= n * factor < math.inf for n, factor in zip(size, factors)):
        raise ValueError(
            f"scale must be finite and leave at least one cell of x's size {size}, got {scale!r}"
        )
    return factors
