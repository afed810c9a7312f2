"""`roi_align`: cuts each box of an image into bins, and averages the samples in each bin.

Along one axis, with n samples to a bin, sample i of bin p lies at

    g[p, i] = start + length (p n + i + 1/2) / (bins n).

That is linear in the box, and `sampling.py` has the gradient of the samples' sum. Inside this file the
channels are last.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from ._core import checks, faults
from ._core.checks import Ints, IntsLike
from ._core.choice import Choice, current_choice
from ._core.declare import Operator
from ._core.images import parse_images
from ._core.layout import Layout
from ._core.masks import keep_real
from ._core.samples import IMAGE, LATTICE_SLOTS, Lattices
from ._core.sharding import is_whole
from .neighbours import Sampling
from .sampling import on_points, sample

FAR = 1e15  # in pixels. No product of two such numbers overflows.


class Bins(NamedTuple):
    size: Ints
    samples: int | None  # along each axis of a bin
    aligned: bool
    scale: float
    choice: Choice

    def sampling(self, size: Ints, summed: int) -> Sampling:
        return Sampling(size, "linear", "margin", False, False, self.choice, "roi_align", summed)


class Lattice(NamedTuple):
    size: Ints
    bins: Ints
    choice: Choice
    operator: str = "roi_align"
    wanted: int = 3  # the slot whose gradient is computed: by default, the result's


def roi_align(
    x: ArrayLike,
    boxes: ArrayLike,
    output_size: IntsLike,
    *,
    aligned: bool,
    sampling_ratio: int | None,
    spatial_scale: float = 1.0,
    layout: str = "channels_first",
) -> Array:
    """Pools each box of each image to one size, as torchvision's `roi_align` does. Boxes have a gradient too.

    Args:
        x: `(N, C, H, W)`, or `(N, H, W, C)` with channels last.
        boxes: `(N, K, 4)`, as (x1, y1, x2, y2). Without the N for one example.
        output_size: The number of bins: an int, or `(rows, columns)`.
        aligned: Whether a pixel's centre lies at its number plus a half, as in Detectron2. Otherwise it lies
            at its number, and a box is at least one pixel wide and high, as in torchvision's detectors.
        sampling_ratio: A bin's samples along each axis. `None` takes `ceil(box / output_size)` for each box,
            and costs in proportion to the whole image.
        spatial_scale: Turns the boxes' units into `x`'s pixels: 1/16 for a map of stride 16.
        layout: "channels_first", "channels_last", or spelled out. One example needs that, such as "CHW".

    Returns:
        `(N, K, C, *output_size)`, or `(N, K, *output_size, C)` with channels last, in `x`'s dtype.

    Example:
        >>> x, boxes = jnp.arange(16.0).reshape(1, 1, 4, 4), jnp.array([[[0.0, 0.0, 4.0, 2.0]]])
        >>> ops.roi_align(x, boxes, (1, 2), aligned=True, sampling_ratio=2).tolist()
        [[[[[2.5, 4.5]]]]]
    """
    x, boxes = checks.as_float_array("x", x), checks.as_real_array("boxes", boxes)
    order, size = parse_images(x, layout, "output_size", output_size)
    if len(size) != 2:
        raise ValueError(
            f"x must have 2 spatial axes, got shape {x.shape} as {layout!r}: one example needs a spelled-out "
            "layout, such as 'CHW' or 'HWC'"
        )
    checks.require_numbered("x", size)
    batch = x.shape[: order.batched]
    if boxes.ndim != len(batch) + 2 or boxes.shape[:-2] != batch or boxes.shape[-1] != 4:
        raise ValueError(
            f"boxes must have shape ({', '.join(map(str, [*batch, 'K', 4]))}) for x of shape {x.shape}, got "
            f"{boxes.shape}: each example has K rows of (x1, y1, x2, y2), with no column for its number"
        )
    checks.require_static("sampling_ratio", sampling_ratio)
    if isinstance(sampling_ratio, int | np.integer) and sampling_ratio <= 0:
        raise ValueError(
            f"sampling_ratio must be at least 1, or None to adapt to each box, got {sampling_ratio}"
        )
    checks.require_static("spatial_scale", spatial_scale)
    checks.as_scalar("spatial_scale", spatial_scale, -math.inf, math.inf)
    if not 0 < spatial_scale < math.inf:
        raise ValueError(f"spatial_scale must be positive and finite, got {spatial_scale}")
    bins = Bins(
        checks.per_axis("output_size", output_size, 2, 1),
        None if sampling_ratio is None else checks.as_int("sampling_ratio", sampling_ratio, 1),
        checks.as_flag("aligned", aligned),
        float(spatial_scale),
        current_choice(),
    )
    return _run(bins, order, x, boxes)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(bins: Bins, layout: Layout, x: Array, boxes: Array) -> Array:
    def compute(x: Array, boxes: Array) -> Array:
        x, boxes = layout.to_canonical(x), boxes if layout.batched else boxes[None]
        corners = (boxes.astype(checks.wide_dtype(x, boxes)) * bins.scale - bins.aligned / 2).clip(-FAR, FAR)
        starts, lengths = corners[..., :2], corners[..., 2:] - corners[..., :2]
        lengths = lengths if bins.aligned else jnp.where(lengths < 1, 1, lengths)
        y = (_fixed if bins.samples else _adaptive)(bins, x, starts, lengths)
        y = y.astype(x.dtype).reshape(*boxes.shape[:2], *bins.size, x.shape[-1])
        return jnp.moveaxis(y if layout.batched else y[0], -1, channel_axis)

    channel_axis = -1 if layout.channels_last else -3
    return on_points(compute, layout, x, boxes, x.ndim + 1, channel_axis)


def _places(start: Array, length: Array, number: ArrayLike, total: ArrayLike) -> Array:
    """XLA's division is not exact, so it gets the fraction alone: a sample on the margin stays on it."""
    scaled = start * total + length * (number + 0.5)
    whole = faults.settled(jnp.round(lax.stop_gradient(scaled / total)))
    return whole + (scaled - whole * total) / total


def _fixed(bins: Bins, x: Array, starts: Array, lengths: Array) -> Array:
    """Each bin is a sum of n² points, whose gains are 1 / n²."""
    n = bins.samples or 1
    row, column, down, across = np.indices((*bins.size, n, n), starts.dtype).reshape(4, 1, 1, -1)
    numbers = np.stack([column * n + across, row * n + down], -1)
    totals = n * np.array([[[bins.size[::-1]]]], starts.dtype)
    places = lax.collapse(_places(starts[:, :, None], lengths[:, :, None], numbers, totals), 1, 3)
    grid = jnp.concatenate([jnp.full_like(places[..., :1], 1 / n**2), places], -1)
    return sample(bins.sampling(x.shape[1:3], n**2), faults.settled(grid), lax.collapse(x, 1, 3))


# The number of samples now depends on the data, and one bin may cover the image. But a bin's samples form a
# lattice, so its weights are a product: with one matrix for each axis,
#
#     y[k, p, q, c] = Σ over h, w of  rows[k, p, h] columns[k, q, w] x[h, w, c].
def _adaptive(bins: Bins, x: Array, starts: Array, lengths: Array) -> Array:
    rows, columns = (
        _bin_weights(bins, x.shape[1 + axis], bins.size[axis], starts[..., 1 - axis], lengths[..., 1 - axis])
        for axis in range(2)
    )
    y = product(Lattice(x.shape[1:3], bins.size, bins.choice), rows, columns, x.astype(rows.dtype))
    is_nan = (jnp.isnan(starts) | jnp.isnan(lengths)).any(-1)[..., None, None, None]
    return jnp.where(is_nan, np.nan, y)


def _bin_weights(bins: Bins, pixels: int, count: int, start: Array, length: Array) -> Array:
    """Along one axis, `(N, K, count, pixels)`: the weight of each pixel in each bin's average."""
    start, length = (faults.settled(jnp.nan_to_num(a))[..., None, None] for a in (start, length))
    # That is ceil(length / count), however the division rounds.
    samples = jnp.ceil((jnp.ceil(length) - 0.5) / count)
    n, p = jnp.maximum(samples, 1), lax.broadcasted_iota(start.dtype, (1, 1, count, 1), 2)
    # Several samples lie over half a pixel apart, so only the few after these can be in the image's margin.
    skipped = faults.settled(
        jnp.floor((-2 - start) * n * count / jnp.maximum(length, 1) - p * n).clip(0, n - 1)
    )
    i = skipped + lax.broadcasted_iota(start.dtype, (1, 1, 1, 2 * pixels + 8), 3)
    places = jnp.where(i < samples, _places(start, length, p * n + i, n * count), -np.inf)
    # A bin's weights are the image's gradient of its average.
    grid = lax.collapse(faults.settled(places), 0, 3)[..., None]
    shares = lax.collapse(jnp.broadcast_to(1 / n[..., 0], skipped.shape[:3]), 0)[:, None, None]
    spread = bins.sampling((pixels,), grid.shape[1])._replace(wanted=IMAGE)
    return sample(spread, grid, shares)[..., 0].reshape(*start.shape[:2], count, pixels)


def _in_slot(case: Lattices, *arrays: Array) -> Array:
    """Most weights are zero. So a NaN or an infinity in x or dy gives NaN only where no factor is zero."""
    slots = list(LATTICE_SLOTS)
    result = slots.pop(case.problem.wanted)
    contract = functools.partial(jnp.einsum, f"{','.join(slots)}->{result}")

    def count(*marks: Array) -> Array:
        if "c" not in result:  # then one channel can stand for all
            marks = marks[0], *(each.any(-1, keepdims=True) for each in marks[1:])
        return contract(*(each.astype(arrays[0].dtype) for each in marks))

    finite, is_spoilt = list(arrays), jnp.array(False)
    for number in (number for number, axes in enumerate(slots) if "c" in axes):
        is_finite = jnp.isfinite(arrays[number])
        finite[number] = keep_real(is_finite, arrays[number])
        is_spoilt |= count(*(~is_finite if n == number else a != 0 for n, a in enumerate(arrays))) > 0
    return jnp.where(is_spoilt, np.nan, contract(*finite, precision="highest"))


# Pairing y with its cotangent gives  F = Σ rows[k, p, h] columns[k, q, w] x[h, w, c] dy[k, p, q, c],  which
# is linear in each of its four slots. So the gradient in one slot is the product of the other three.
def _gradient(lattice: Lattice, number: int, arrays: Sequence[Array], cotangent: Array) -> Array:
    slots = [*arrays[: lattice.wanted], cotangent, *arrays[lattice.wanted :]]
    wanted = number + (number >= lattice.wanted)
    return product.bind(lattice._replace(wanted=wanted), *slots[:wanted], *slots[wanted + 1 :])


def _batch(lattice: Lattice, arrays: Sequence[Array], axes: Sequence[int | None]) -> list[Array]:
    """For `vmap`. The mapped axis joins the examples, or the boxes if it is whole and shares an image."""
    slots = [each for number, each in enumerate(LATTICE_SLOTS) if number != lattice.wanted]
    at = int("nhwc" in slots and axes[slots.index("nhwc")] is None and is_whole(*arrays))
    places = tuple(None if at and each == "nhwc" else at for each in slots)
    mapped = jax.vmap(lambda *each: each, tuple(axes), places)(*arrays)
    joined = (a if place is None else lax.collapse(a, at, at + 2) for a, place in zip(mapped, places))
    result = product.bind(lattice, *joined)
    return [jnp.moveaxis(result.reshape(*mapped[0].shape[: at + 2], *result.shape[at + 1 :]), at, 0)]


product: Operator = Operator("lattice", Lattices, _in_slot, _gradient, batch=_batch)
