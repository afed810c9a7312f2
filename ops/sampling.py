"""`grid_sample`: reads an image at given points, between its pixels.

With w(g, q) the weight of pixel q at the point g (see `neighbours.py`),

    y[p, c] = Σ over q of w(g[p], q) x[q, c].

`roi_align` and the deformable layers sum weighted samples, so `sample` also takes a gain for each point,
and adds up runs of points. Inside this file an image is `(N, pixels * heads, C)`, a grid
`(N, points, coordinates)` and a result `(N, points / summed, C)`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from ._core import checks, faults
from ._core.choice import current_choice
from ._core.declare import Operator
from ._core.images import image_spec, on_whole_images, parse_images, rows_at
from ._core.layout import Layout
from ._core.masks import keep_real
from ._core.samples import IMAGE, MOVE, RESULT, Samples
from ._core.sharding import is_whole
from .neighbours import Direction, Points, Sampling
from .resizing import parse_method

_PADDINGS = ("zeros", "border", "reflection")
_ALIASES = {"replicate": "border", "reflect": "reflection"}


def grid_sample(
    x: ArrayLike,
    grid: ArrayLike,
    *,
    method: str = "linear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
    normalised: bool = True,
    layout: str = "channels_first",
) -> Array:
    """Reads `x` at the points of `grid`, over 1, 2 or 3 spatial axes, as PyTorch's `grid_sample` does.

    Args:
        x: `(N, C, *size)`, or `(N, *size, C)` with channels last. "nearest" takes integers too.
        grid: `(N, *out, rank)` in either layout, with any number of `out` axes. A point is (x, y, z): the
            image's last axis comes first.
        method: "nearest", "linear" or "cubic".
        padding_mode: What lies outside the image: "zeros", its "border" or its "reflection".
        align_corners: Whether the image ends at the centres of its corner pixels, or else at their edges.
        normalised: Whether the image runs from -1 to 1, or else `grid` holds pixel numbers.
        layout: "channels_first", "channels_last", or spelled out. One example needs that, such as "CHW".

    Returns:
        `x`'s layout and dtype, of size `out`.

    Example:
        >>> points = jnp.array([[[0.25], [1.5]]])
        >>> ops.grid_sample(jnp.array([[[0.0, 4.0]]]), points, normalised=False).tolist()
        [[[1.0, 2.0]]]
    """
    method = parse_method(method).removesuffix("_exact")
    x = checks.as_real_array("x", x) if method == "nearest" else checks.as_float_array("x", x)
    grid = checks.as_real_array("grid", grid)
    mode = checks.as_choice("padding_mode", padding_mode, [*_PADDINGS, *_ALIASES])
    order, size = parse_images(x, layout, "grid", None)
    checks.require_numbered("x", size)
    batch = x.shape[: order.batched]
    wanted = ", ".join(map(str, [*batch, "...", len(size)]))
    if grid.ndim <= len(batch) or grid.shape[: order.batched] != batch or grid.shape[-1] != len(size):
        raise ValueError(
            f"grid must have shape ({wanted}) for x of shape {x.shape} in layout {layout!r}, got "
            f"{grid.shape}: it holds each example's points, coordinates last"
        )
    flags = checks.as_flag("align_corners", align_corners), checks.as_flag("normalised", normalised)
    return _run(Sampling(size, method, _ALIASES.get(mode, mode), *flags, current_choice()), order, x, grid)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(sampling: Sampling, layout: Layout, x: Array, grid: Array) -> Array:
    def compute(x: Array, grid: Array) -> Array:
        x, grid = layout.to_canonical(x), grid if layout.batched else grid[None]
        if sampling.method == "nearest":  # it has no slope, so none is computed
            grid = lax.stop_gradient(grid)
        points, cells = (lax.collapse(array, 1, array.ndim - 1) for array in (grid, x))
        places = sampling.places(points.astype(checks.wide_dtype(x, grid)))
        y = sample(sampling, places, cells)
        return layout.from_canonical(y.reshape(*grid.shape[:-1], x.shape[-1]))

    return on_points(compute, layout, x, grid, grid.ndim, layout.channel_axis(grid.ndim))


def on_points(
    compute: Callable[..., Array], layout: Layout, x: Array, points: Array, ndim: int, channel_axis: int
) -> Array:
    """`compute(x, points)`, whose result has `ndim` axes, and its examples and channels split as x's are."""
    spec = image_spec(layout, x)
    batch, result = spec[: layout.batched], list[Any]([None] * ndim)
    result[: layout.batched], result[channel_axis] = batch, layout.channels(tuple(spec))
    return on_whole_images(compute, [spec, PartitionSpec(*batch)], x, points, result=PartitionSpec(*result))


def read(sampling: Sampling, grid: Array, x: Array, *moves: Array) -> Array:
    """The result, or its derivative as the points make each of the `moves`."""
    points = Points(sampling, grid)
    rows = neighbour_rows(sampling, points)
    cells = [keep_real(is_real[..., None], rows_at(x, row[..., None])) for row, is_real in rows]
    y = cells[0] if sampling.method == "nearest" else _weighted(points, cells, _directions(moves))
    if not moves and jnp.issubdtype(x.dtype, jnp.floating):
        y = jnp.where(points.is_nan[..., None], np.nan, keep_real(~points.is_beyond[..., None], y))
    if sampling.summed > 1:
        y = y.reshape(y.shape[0], -1, sampling.summed, y.shape[2]).sum(2)
    return y.astype(x.dtype)


def slopes(sampling: Sampling, grid: Array, x: Array, dy: Array, *moves: Array) -> Array:
    """At each point, the gradient of `read`'s product with dy."""
    points, dy = Points(sampling, grid), jnp.repeat(dy, sampling.summed, 1).astype(grid.dtype)
    rows, is_real = zip(*neighbour_rows(sampling, points))
    terms = [dy * rows_at(x, row[..., None]) for row in rows]
    # In one reduction, the neighbours share their reads of dy.
    zeros = [np.zeros((), grid.dtype)] * len(terms)
    sums = lax.reduce(terms, zeros, lambda a, b: list(map(lax.add, a, b)), (2,))
    dots = [keep_real(*each)[..., None] for each in zip(is_real, sums)]
    axes = reversed(range(grid.shape[-1]))
    total = jnp.concatenate([_weighted(points, dots, [*_directions(moves), {axis: 1}]) for axis in axes], -1)
    return keep_real(~points.is_beyond[..., None] | jnp.isfinite(total), total)


def spread(sampling: Sampling, grid: Array, dy: Array, *moves: Array) -> Array:
    """The transpose of `read`."""
    total = jnp.zeros((dy.shape[0], sampling.rows, dy.shape[-1]), grid.dtype)
    return add_spread(sampling, total, grid, dy, *moves).astype(dy.dtype)


def add_spread(sampling: Sampling, total: Array, grid: Array, dy: Array, *moves: Array) -> Array:
    numbers = lax.ScatterDimensionNumbers((2,), (1,), (1,), (0,), (0,))
    points, dy = Points(sampling, grid), jnp.repeat(dy, sampling.summed, 1)
    rows = jnp.stack([jnp.where(is_real, row, -1) for row, is_real in neighbour_rows(sampling, points)], 2)
    shares = dy[:, :, None] * jnp.stack(points.weights(_directions(moves)), 2)[..., None]
    return lax.scatter_add(
        total, lax.collapse(rows, 1, 3)[..., None], lax.collapse(shares, 1, 3), numbers, mode="drop"
    )


def neighbour_rows(sampling: Sampling, points: Points) -> list[tuple[Array, Array]]:
    """Each neighbour's row of the image, and whether it is real."""
    head = lax.broadcasted_iota(np.int32, points.is_nan.shape, 1) // sampling.summed % sampling.heads
    return [(cell * sampling.heads + head, is_real) for cell, is_real in points.neighbours()]


def _weighted(points: Points, cells: list[Array], directions: Sequence[Direction]) -> Array:
    weights = (weight[..., None] for weight in points.weights(directions))
    return functools.reduce(jnp.add, map(jnp.multiply, cells, weights))


def _directions(moves: Sequence[Array]) -> list[Direction]:
    return [dict(enumerate(reversed(jnp.unstack(move, axis=-1)))) for move in moves]


def in_slot(case: Samples, *arrays: Array) -> Array:
    return (spread, read, slopes)[min(case.problem.wanted, MOVE)](case.problem, *arrays)


# Pairing y with its cotangent gives  F(g; x, dy) = Σ over p, q, c of  dy[p, c] w(g[p], q) x[q, c].  So
#
#     dx[q, c] = Σ over p of w(g[p], q) dy[p, c],                which is `spread`, and
#     dg[p]    = Σ over q, c of ∇w(g[p], q) x[q, c] dy[p, c],    which is `slopes`.
#
# A point's gain a is one more of its coordinates: its weights are a w, whose slope along a is w. Where
# points are summed, p runs over the points, and dy[p] is that of the sum that p is part of. So the gradients
# read the image again, and no sample is kept.
#
# For higher orders, differentiate w along v₁ … vₘ. Each is a move: a small step for every point. Then
# F(g; x, dy, v₁ … vₘ) is linear in each argument after g, which we call its slots. The operator takes all
# slots but one, and gives F's gradient in that one. So any array's gradient asks for that array's slot, and
# the grid's asks for the slot of one more move.
def _gradient(sampling: Sampling, number: int, arrays: Sequence[Array], cotangent: Array) -> Array:
    grid, *slots = arrays
    slots.insert(sampling.wanted, cotangent)
    wanted = number - (number <= sampling.wanted) if number else len(slots)
    return sample.bind(sampling._replace(wanted=wanted), grid, *slots[:wanted], *slots[wanted + 1 :])


def _batch(sampling: Sampling, arrays: Sequence[Array], axes: Sequence[int | None]) -> list[Array]:
    """For `vmap`. The mapped axis joins the examples, or the points if it is whole and shares an image."""
    if sampling.wanted == IMAGE or axes[1] is not None or not is_whole(*arrays):
        mapped = jax.vmap(lambda *each: each, tuple(axes))(*arrays)  # gives every array that axis, in front
        result = sample.bind(sampling, *(lax.collapse(array, 0, 2) for array in mapped))
        return [result.reshape(*mapped[0].shape[:2], *result.shape[1:])]
    mapped = jax.vmap(lambda *each: each, (axes[0], *axes[2:]), 1)(arrays[0], *arrays[2:])
    grid, *others = (lax.collapse(array, 1, 3) for array in mapped)
    result = sample.bind(sampling, grid, arrays[1], *others)
    rows = mapped[0].shape[2] // (sampling.summed if sampling.wanted == RESULT else 1)
    return [result.reshape(*mapped[0].shape[:2], rows, result.shape[-1]).swapaxes(0, 1)]


sample: Operator = Operator(
    "sample", Samples, in_slot, _gradient, nonlinear=[0], batch=_batch, workaround=faults.result_gathered
)
