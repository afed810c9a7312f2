"""The way in and out for an operator that maps each channel of each image on its own."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import PartitionSpec

from . import checks
from .checks import Ints
from .halo import Cut, on_parts
from .layout import Layout
from .pool_parts import Pooler, is_global, pool_part, pool_whole
from .runs import Stencil
from .sharding import auto_sharded, on_each_device, spec_of
from .window import require_cells


def parse_images(x: Array, layout: Any, name: str, option: Any) -> tuple[Layout, Ints]:
    """The layout and the spatial size. `option` is the one that tells how many axes the caller means."""
    order = Layout.parse(layout, x.shape, batched=True)
    size = order.spatial_size(x.shape)
    hint = "one example needs a spelled-out layout, such as 'CHW' or 'HWC'"
    if not 1 <= len(size) <= 3:
        raise ValueError(
            f"x must have a batch, channels and 1, 2 or 3 spatial axes, got shape {x.shape}: {hint}"
        )
    if order.batched and checks.is_sequence(option) and len(option) == len(size) + 1:
        raise ValueError(
            f"{name} {option!r} names {len(option)} spatial axes, but x of shape {x.shape} has {len(size)} "
            f"beside its batch and channels: {hint}"
        )
    if not checks.are_known(*size):
        raise ValueError(
            f"this operator needs x's spatial size while tracing, got the symbolic {size}: export each size "
            "on its own, or take a global pool as x.mean or x.max"
        )
    require_cells(size)
    return order, size


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 4))
def run(operator: Pooler, stencil: Stencil, layout: Layout, x: Array, cuts: tuple[Cut, ...] = ()) -> Array:
    joins = is_global(stencil, cuts)

    def compute(x: Array) -> Array:
        pool = pool_whole if joins else pool_part
        return jax.tree.map(layout.from_canonical, pool(operator, stencil, cuts, layout.to_canonical(x)))

    if cuts:
        return on_parts(compute, cuts, layout, x, joins=joins)
    return on_whole_images(compute, [image_spec(layout, x)], x)


def image_spec(layout: Layout, x: Array) -> PartitionSpec:
    """The Explicit mesh axes that split x's examples and channels."""
    whole = layout.spatial_size(tuple(range(x.ndim)))
    return PartitionSpec(*(None if axis in whole else names for axis, names in enumerate(spec_of(x))))


def on_whole_images(
    compute: Callable[..., Array],
    specs: Sequence[PartitionSpec],
    *arrays: Array,
    result: PartitionSpec | None = None,
) -> Array:
    """The result is split as the first array is, unless `result` says otherwise."""
    result = specs[0] if result is None else result
    if any(specs[0]):
        return on_each_device(compute, list(specs), result, *arrays)
    return auto_sharded(compute, result, *arrays)


def rows_at(table: Array, cells: Array, mode: str = "promise_in_bounds") -> Array:
    """The rows `cells (..., 1)` of a table, or of each example's. XLA would transpose a plain batch axis."""
    batch = tuple(range(table.ndim - 2))
    numbers = lax.GatherDimensionNumbers((cells.ndim - 1,), (len(batch),), (len(batch),), batch, batch)
    return lax.gather(table, cells, numbers, (1,) * (table.ndim - 1) + table.shape[-1:], mode=mode)


def as_lists(images: Array, rank: int) -> Array:
    """`(..., *size, C)` to `(examples, cells, C)`."""
    outer, size = images.shape[: -1 - rank], images.shape[-1 - rank : -1]
    return images.reshape(math.prod(outer), math.prod(size), images.shape[-1])


# Scatters each element of such lists to a cell of its own example and channel.
ALONG_LISTS = lax.ScatterDimensionNumbers((), (1,), (1,), (0, 2), (0, 2))
