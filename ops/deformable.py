"""`deform_conv` and `deformable_attention`: layers that learn where to read.

Both are sums of weighted samples, whose gradient is derived in `sampling.py`.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from ._core import checks, faults
from ._core.checks import Ints, IntsLike
from ._core.choice import Choice, current_choice
from ._core.conv_calls import ConvCall, parse_layer
from ._core.conv_problem import Map
from ._core.images import on_whole_images
from ._core.sharding import auto_sharded, spec_of
from ._core.window import PaddingLike
from .convolution import conv
from .neighbours import Sampling
from .sampling import sample


def deform_conv(
    x: ArrayLike,
    offset: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    stride: IntsLike = 1,
    padding: PaddingLike = 0,
    dilation: IntsLike = 1,
    groups: int = 1,
    layout: str = "channels_first",
    kernel_layout: str | None = None,
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
) -> Array:
    """`conv`, with each kernel position moved by an offset: torchvision's and Paddle's `deform_conv2d`.

    It reads between pixels linearly, with zeros outside `x`, over 1, 2 or 3 spatial axes.

    Args:
        x, weight, bias: As for `conv`.
        offset: Laid out as `x` is, with the result's spatial size and `2 * G * kh * kw` channels in 2-D:
            (dy, dx) in pixels, for each kernel position of each of `G` equal runs of `x`'s channels.
        mask: The same with `G * kh * kw` channels, which multiply the samples.
        stride, padding, dilation, groups, layout, kernel_layout, precision: As for `conv`.
        dtype: The type of the samples, the products and the result. By default, the promoted type of all
            the arrays but `offset`. Places are found in at least float32.

    Returns:
        `Cout` channels in `x`'s layout, of `conv`'s size.

    Example:
        >>> x, offset = jnp.array([[[0.0, 4.0, 8.0]]]), jnp.full((1, 1, 3), 0.25)
        >>> ops.deform_conv(x, offset, jnp.ones((1, 1, 1))).tolist()
        [[[1.0, 5.0, 6.0]]]
    """
    call, x, *parameters = parse_layer(Map.FORWARD, **locals(), padding_mode="zeros", split_over=None)
    if jnp.issubdtype(call.dtype, jnp.complexfloating):
        raise TypeError(f"deform_conv takes real numbers only, got {call.dtype}")
    offset = checks.as_real_array("offset", offset)
    mask = None if mask is None else checks.as_real_array("mask", mask)
    _check_offsets(call, x, offset, mask)
    if mask is not None and dtype is None:
        call = call._replace(dtype=jnp.result_type(call.dtype, mask))
    return _convolve(call, x, offset, mask, *parameters)


def _check_offsets(call: ConvCall, x: Array, offset: Array, mask: Array | None) -> None:
    problem, layout, channels = call.problem, call.layout, call.layout.channels(x.shape)
    if not checks.are_known(*problem.input_size):
        raise ValueError(f"deform_conv needs x's spatial size while tracing, got the symbolic {x.shape}")

    def shape(count: int) -> tuple[int, ...]:
        cells = (*problem.output_size, count) if layout.channels_last else (count, *problem.output_size)
        return *x.shape[: layout.batched], *cells

    each = problem.rank * problem.taps
    sets = max(layout.channels(offset.shape) // each, 1) if offset.ndim == x.ndim else 1
    if offset.shape != shape(sets * each) or channels % sets:
        raise ValueError(
            f"offset must have shape {shape(each)}, or G times those {each} channels for a G that divides "
            f"x's {channels}, got {offset.shape}: it is laid out as x is, and has the result's size"
        )
    if mask is not None and mask.shape != shape(sets * problem.taps):
        raise ValueError(
            f"mask must have shape {shape(sets * problem.taps)}, with a channel for each of offset's "
            f"points, got {mask.shape}"
        )
    checks.require_numbered("x", (*problem.input_size, sets))


# With q(p, k) the pixel that `conv` reads, and x(g) a sample,
#
#     y[p, o] = Σ over k, i of  w[k, i, o] mask[p, k] x(q(p, k) + offset[p, k])[i].
#
# That is a 1x1 convolution of an image of samples. They are as many times larger than x as the kernel has
# positions, so the weight's gradient reads them again.
@functools.partial(jax.jit, static_argnums=0)
@functools.partial(jax.checkpoint, static_argnums=0)
def _convolve(
    call: ConvCall, x: Array, offset: Array, mask: Array | None, weight: Array, bias: Array | None = None
) -> Array:
    problem, groups = call.problem, call.problem.groups
    assert problem.kernel_axes
    images = [call.layout.to_canonical(a) for a in (x.astype(call.dtype), offset, mask) if a is not None]
    specs = [PartitionSpec(spec_of(images[0])[0])] * len(images)
    samples = on_whole_images(functools.partial(_deformed_windows, call), specs, *images)
    weight = weight.transpose(problem.kernel_axes)
    split = PartitionSpec(None, None, spec_of(weight)[-1])
    weight = auto_sharded(lambda w: lax.collapse(w, 0, w.ndim - 1)[None], split, weight)
    options: dict[str, Any] = {"groups": groups, "dtype": call.dtype, "precision": problem.precision}
    y = conv(samples, weight, bias, layout="NLC", kernel_layout="LIO", **options)
    return call.layout.from_canonical(y.reshape(y.shape[0], *problem.output_size, y.shape[-1]))


def _deformed_windows(call: ConvCall, x: Array, offset: Array, mask: Array | None = None) -> Array:
    """`(N, pixels, groups * taps * C / groups)`. Each set of channels that shares its offsets is a head."""
    problem, (batch, *_, channels) = call.problem, x.shape
    rank, taps, wide = problem.rank, problem.taps, checks.wide_dtype(x, offset)
    heads, pixels = offset.shape[-1] // (rank * taps), math.prod(problem.output_size)
    shape = batch, *problem.output_size, heads, *problem.kernel_size

    def places(axis: int, moves: Array) -> Array:
        pixel, tap = (lax.broadcasted_iota(wide, shape, at + axis) for at in (1, rank + 2))
        return pixel * problem.stride[axis] + tap * problem.dilation[axis] - problem.low[axis] + moves

    coordinates = [
        places(*each) for each in enumerate(jnp.unstack(offset.astype(wide).reshape(*shape, rank), axis=-1))
    ]
    coordinates += [] if mask is None else [mask.astype(wide).reshape(shape)]
    grid = jnp.stack(coordinates[::-1], -1).reshape(batch, pixels, heads, taps, len(coordinates))
    sampling = Sampling(
        problem.input_size, "linear", "zeros", False, False, problem.choice, "deform_conv", heads=heads
    )
    rows = x.reshape(batch, sampling.rows, channels // heads)
    samples = sample(sampling, faults.settled(lax.collapse(grid.swapaxes(2, 3), 1, 4)), rows)
    samples = samples.reshape(batch, pixels, taps, problem.groups, channels // problem.groups)
    return lax.collapse(samples.swapaxes(2, 3), 2)


def deformable_attention(values: Sequence[ArrayLike], points: ArrayLike, weights: ArrayLike) -> Array:
    """Deformable DETR's multi-scale attention: for each query and head, a weighted sum of samples.

    Args:
        values: A list of `(N, H, W, heads, D)`, one for each level.
        points: `(N, Q, heads, levels, P, 2)`, as (x, y) from 0 to 1 between a level's edges. Samples are
            linear, with zeros outside.
        weights: `(N, Q, heads, levels, P)`, used as they are: take any softmax first.

    Returns:
        `(N, Q, heads, D)`, in the promoted type of `values` and `weights`.

    Example:
        >>> values = [jnp.array([2.0, 4.0]).reshape(1, 1, 2, 1, 1)]
        >>> points = jnp.array([[0.25, 0.5], [0.5, 0.5]]).reshape(1, 1, 1, 1, 2, 2)
        >>> ops.deformable_attention(values, points, jnp.ones((1, 1, 1, 1, 2))).tolist()
        [[[[5.0]]]]
    """
    if not isinstance(values, Sequence):
        raise TypeError(
            "values must be a list with an (N, H, W, heads, D) array for each level, got "
            f"{type(values).__name__}: split a flat array by level, and reshape each part"
        )
    if not values:
        raise ValueError("values must have at least one level, got an empty list")
    levels = [checks.as_float_array(f"values[{number}]", level) for number, level in enumerate(values)]
    points, weights = checks.as_real_array("points", points), checks.as_real_array("weights", weights)
    _check_attention([level.shape for level in levels], points.shape, weights.shape)
    return _attend(current_choice(), points, weights, *levels)


def _check_attention(levels: Sequence[Ints], points: Ints, weights: Ints) -> None:
    if any(len(shape) != 5 or (shape[0], *shape[3:]) != (levels[0][0], *levels[0][3:]) for shape in levels):
        raise ValueError(f"values must each be (N, H, W, heads, D), alike but for H and W, got {levels}")
    batch, _, _, heads, _ = levels[0]
    if len(points) != 6 or points != (batch, points[1], heads, len(levels), points[4], 2):
        raise ValueError(
            f"points must have shape ({batch}, Q, {heads}, {len(levels)}, P, 2) for values of shapes "
            f"{levels}, got {points}"
        )
    if weights != points[:-1]:
        raise ValueError(f"weights must have shape {points[:-1]}, one for each point, got {weights}")
    for sizes in ((*shape[1:4], points[4]) for shape in levels):
        if not checks.are_known(*sizes) or 0 in sizes:
            raise ValueError(f"H, W, heads and P must each be at least 1, and not symbolic, got {sizes}")
        checks.require_numbered("values", sizes[:3])


# y[q, head] = Σ over levels l and points p of  weights[q, head, l, p] values[l](points[q, head, l, p])[head]
@functools.partial(jax.jit, static_argnums=0)
def _attend(choice: Choice, points: Array, weights: Array, *levels: Array) -> Array:
    wide = checks.wide_dtype(points, weights, *levels)

    def of_level(x: Array, points: Array, weights: Array) -> Array:
        heads, summed = weights.shape[2:]
        sampling = Sampling(
            x.shape[1:3], "linear", "zeros", False, False, choice, "deformable_attention", summed, heads
        )
        places = points.astype(wide) * lax.broadcast_to_rank(np.array(x.shape[2:0:-1], wide), 5) - 0.5
        grid = jnp.concatenate([weights.astype(wide)[..., None], places], -1)
        y = sample(sampling, faults.settled(lax.collapse(grid, 1, 4)), lax.collapse(x.astype(wide), 1, 4))
        return y.reshape(*weights.shape[:3], x.shape[-1])

    def compute(points: Array, weights: Array, *levels: Array) -> Array:
        terms = map(of_level, levels, jnp.unstack(points, axis=3), jnp.unstack(weights, axis=3))
        return functools.reduce(jnp.add, terms).astype(jnp.result_type(weights, *levels))

    batch, _, _, heads, _ = spec_of(levels[0])
    specs = [PartitionSpec(batch, None, heads)] * 2 + [PartitionSpec(batch, None, None, heads)] * len(levels)
    return on_whole_images(compute, specs, points, weights, *levels)
