"""`unfold` and `fold`: each window's cells as channels, and back."""

import math
from typing import Any

import jax
from jax import Array
from jax.typing import ArrayLike

from .._core import checks
from .._core.checks import Ints, IntsLike
from .._core.window import PaddingLike, Window
from .._methods.context import current_choice
from .._pool.images import parse_images, run
from .._pool.runs import Stencil
from .._pool.windows import Sliding
from .patches import Listed, patches_of


def unfold(
    x: ArrayLike,
    window: IntsLike,
    *,
    stride: IntsLike = 1,
    padding: PaddingLike = 0,
    dilation: IntsLike = 1,
    layout: str = "channels_first",
) -> Array:
    """An image whose cells are the windows of `x`, over 1, 2 or 3 spatial axes.

    Args:
        x: `(N, C, *size)`, or `(N, *size, C)` with channels last. Integers and booleans are copied too.
        window: An int, or one per spatial axis.
        stride, padding, dilation: As for `conv`. The padding is zeros.
        layout: "channels_first", "channels_last", or spelled out. One example needs that, such as "CHW".

    Returns:
        `x`'s layout and dtype, of `conv`'s size. It has `C * taps` channels, with the taps innermost.

    Example:
        >>> ops.unfold(jnp.array([[[1], [2], [3]]]), 2, layout="NLC").tolist()
        [[[1, 2], [2, 3]]]
    """
    x = checks.as_real_array("x", x)
    order, size = parse_images(x, layout, "window", window)
    axes = _axes(size, window, stride, padding, dilation)
    return run(patches_of, Stencil(axes, current_choice(), "unfold"), order, x)


def fold(
    patches: ArrayLike,
    output_size: IntsLike,
    window: IntsLike,
    *,
    stride: IntsLike = 1,
    padding: PaddingLike = 0,
    dilation: IntsLike = 1,
    layout: str = "channels_first",
) -> Array:
    """The adjoint of `unfold`: puts each window back, and sums where they overlap.

    Args:
        patches: An image of windows, as `unfold` gives it.
        output_size: The spatial size of the image that the windows lie on: an int, or one per axis.
        window, stride, padding, dilation, layout: As for `unfold`.

    Returns:
        The layout and dtype of `patches`, of size `output_size`.

    Example:
        >>> ops.fold(jnp.array([[[1.0, 2.0], [2.0, 3.0]]]), 3, 2, layout="NLC").tolist()
        [[[1.0], [4.0], [3.0]]]
    """
    patches = checks.as_float_array("patches", patches)
    order, size = parse_images(patches, layout, "output_size", None)
    hint = (
        "patches must be an image of windows, so reshape a flat list of them, and spell out a single "
        "example's layout, such as 'CHW'; output_size is spatial only"
    )
    if len(size) < max(len(jax.tree.leaves(option)) for option in (output_size, window)):
        raise ValueError(
            f"output_size or window names more axes than patches of shape {patches.shape} have: {hint}"
        )
    axes = _axes(checks.per_axis("output_size", output_size, len(size), 1), window, stride, padding, dilation)
    windows = tuple(axis.windows.outputs for axis in axes)
    taps = math.prod(axis.windows.kernel for axis in axes)
    if size != windows or order.channels(patches.shape) % taps:
        raise ValueError(
            f"patches must have spatial size {windows} and a multiple of {taps} channels for output_size "
            f"{output_size!r} and window {window!r}, got shape {patches.shape} as {layout!r}: {hint}"
        )
    return run(patches_of, Stencil(axes, current_choice(), "fold", transposed=True), order, patches)


def _axes(size: Ints, window: Any, stride: Any, padding: Any, dilation: Any) -> tuple[Listed, ...]:
    moves = Window.parse(checks.per_axis("window", window, len(size), 1), stride, dilation, padding)
    outputs = moves.output_size(size, "window")
    axes = zip(size, outputs, moves.kernel_size, moves.stride, moves.dilation, moves.pairs(size))
    return tuple(Listed(Sliding(*axis)) for axis in axes)
