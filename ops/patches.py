"""`unfold` and `fold`: each window's pixels as channels, and back. The shuffles are their simplest cases."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ._core import checks, faults
from ._core.cases import Patches
from ._core.checks import Ints, IntsLike
from ._core.choice import current_choice
from ._core.declare import Operator
from ._core.images import image_spec, on_whole_images, parse_images, run
from ._core.layout import Layout
from ._core.pool_axes import Listed, Sliding
from ._core.runs import Stencil
from ._core.sharding import spec_of
from ._core.window import PaddingLike, Window
from .pooling import sum_runs


def unfold(
    x: ArrayLike,
    window: IntsLike,
    *,
    stride: IntsLike = 1,
    padding: PaddingLike = 0,
    dilation: IntsLike = 1,
    layout: str = "channels_first",
) -> Array:
    """An image whose pixels are the windows of `x`, over 1, 2 or 3 spatial axes.

    Args:
        x: `(N, C, *size)`, or `(N, *size, C)` with channels last. Integers and booleans are copied too.
        window: An int, or one per spatial axis.
        stride, padding, dilation: As for `conv`. The padding is zeros.
        layout: "channels_first", "channels_last", or spelled out. One example needs that, such as "CHW".

    Returns:
        `x`'s layout and dtype, of `conv`'s size. Each channel becomes one for every kernel position.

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
    stencil = Stencil(axes, current_choice(), "fold", transposed=True)
    return run(patches_of, stencil, order, _with_whole_windows(order, taps, patches))


def pixel_shuffle(x: ArrayLike, factor: IntsLike, *, layout: str = "channels_first") -> Array:
    """Moves channels into space, in PyTorch's order: `fold`, with windows that do not overlap.

    Args:
        x: `(N, C * factor**2, H, W)` in 2-D, or channels last. Integers and booleans are copied too.
        factor: How many times larger each of 1, 2 or 3 spatial axes gets: an int, or one per axis.
        layout: "channels_first", "channels_last", or spelled out. One example needs that, such as "CHW".

    Returns:
        `(N, C, H * factor, W * factor)`, in `x`'s layout and dtype.

    Example:
        >>> ops.pixel_shuffle(jnp.arange(4).reshape(1, 4, 1, 1), 2).tolist()
        [[[[0, 1], [2, 3]]]]
    """
    x = checks.as_real_array("x", x)
    order, size = parse_images(x, layout, "factor", factor)
    factors = checks.per_axis("factor", factor, len(size), 1)
    if order.channels(x.shape) % math.prod(factors):
        raise ValueError(
            f"x must have a multiple of {math.prod(factors)} channels for factor {factors}, got shape "
            f"{x.shape} as {layout!r}"
        )
    return _shuffle(factors, order, True, _with_whole_windows(order, math.prod(factors), x))


def pixel_unshuffle(x: ArrayLike, factor: IntsLike, *, layout: str = "channels_first") -> Array:
    """The inverse of `pixel_shuffle`, with the same arguments: `unfold`, with windows that do not overlap.

    Example:
        >>> ops.pixel_unshuffle(jnp.array([[[[0, 1], [2, 3]]]]), 2).tolist()
        [[[[0]], [[1]], [[2]], [[3]]]]
    """
    x = checks.as_real_array("x", x)
    order, size = parse_images(x, layout, "factor", factor)
    factors = checks.per_axis("factor", factor, len(size), 1)
    if any(n % f for n, f in zip(size, factors)):
        raise ValueError(f"factor {factors} must divide x's spatial size, got {size}: pad or crop x first")
    return _shuffle(factors, order, False, x)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _shuffle(factors: Ints, layout: Layout, into_space: bool, x: Array) -> Array:
    """One transpose, in x's own layout: XLA would not merge it with those to channels last and back."""

    def compute(x: Array) -> Array:
        # In either image, the window's axes lie inside some of the image's own.
        sizes = dict(enumerate(factors, x.ndim))
        deep = {layout.channel_axis(x.ndim): list(sizes)}
        wide = {axis: [own] for axis, own in zip(layout.spatial_size(tuple(range(x.ndim))), sizes)}
        before, after = (
            [[axis, *inside.get(axis, [])] for axis in range(x.ndim)]
            for inside in ((deep, wide) if into_space else (wide, deep))
        )
        sizes |= {axis: x.shape[axis] // math.prod(sizes[a] for a in inner) for axis, *inner in before}
        order = [a for axes in before for a in axes]
        y = x.reshape([sizes[a] for a in order]).transpose([order.index(a) for axes in after for a in axes])
        return faults.gathered(y.reshape([math.prod(sizes[a] for a in axes) for axes in after]))

    return on_whole_images(compute, [image_spec(layout, x)], x)


def _with_whole_windows(layout: Layout, taps: int, patches: Array) -> Array:
    """Channels that an Explicit mesh splits in the middle of a window are gathered."""
    sharding, spec, axis = (
        jax.typeof(patches).sharding,
        list(spec_of(patches)),
        layout.channel_axis(patches.ndim),
    )
    if spec[axis] and sharding.shard_shape(patches.shape)[axis] % taps:
        spec[axis] = None
        return jax.sharding.reshard(patches, sharding.update(spec=jax.P(*spec)))
    return patches


def _axes(size: Ints, window: Any, stride: Any, padding: Any, dilation: Any) -> tuple[Listed, ...]:
    moves = Window.parse(checks.per_axis("window", window, len(size), 1), stride, dilation, padding)
    outputs = moves.output_size(size, "window")
    axes = zip(size, outputs, moves.kernel_size, moves.stride, moves.dilation, moves.pairs(size))
    return tuple(Listed(Sliding(*axis)) for axis in axes)


def rearranged(pool: Patches, x: Array, add_up: Callable[[Stencil, Array], Array] = sum_runs) -> Array:
    """The stencil lays the windows end to end, as `(H, kH, W, kW, C)`. Patches are `(H, W, C, kH, kW)`."""
    stencil, (size, kernel) = pool.stencil, zip(*((axis.outputs, axis.kernel) for axis in pool.windows))
    batch, last, beside = x.shape[: -1 - len(size)], range(-len(size), 0), range(-2 * len(size), 0, 2)
    if stencil.transposed:
        listed = jnp.moveaxis(x.reshape(*batch, *size, -1, *kernel), last, beside)
        return add_up(stencil, listed.reshape(*batch, *np.multiply(size, kernel), -1)).astype(x.dtype)
    listed = add_up(stencil, x).reshape(*batch, *np.ravel([size, kernel], "F"), -1)
    return jnp.moveaxis(listed, beside, last).reshape(*batch, *size, -1)


# unfold copies  y[p, c, k] = x[p * stride + k * dilation - low, c].  So  dx[q, c] = Σ dy[p, c, k]  over the
# windows p and kernel positions k that read pixel q, which is fold. Each is the other's gradient.
def _gradient(stencil: Stencil, _: int, __: Sequence[Array], dy: Array) -> Array:
    return patches_of.bind(stencil.transpose(), dy)


patches_of: Operator = Operator("patches", Patches, rearranged, _gradient, workaround=faults.result_gathered)
