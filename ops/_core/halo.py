"""Images that are split among devices along spatial axes. Each device borrows a halo from its neighbours."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from .checks import Ints
from .layout import Layout
from .sharding import mesh_of, on_each_device, spec_of

SplitLike = Hashable | Sequence[Hashable | None] | None


@dataclasses.dataclass(frozen=True)
class Cut:
    """One spatial axis, in equal parts along a named axis of devices."""

    axis: int
    name: Hashable
    parts: int
    is_mapped: bool  # so that x is one part already. On a mesh, x is the whole.

    def __str__(self) -> str:
        return f"split_over {self.name!r} cuts spatial axis {self.axis} into {self.parts} parts"

    def part_sizes(self, cells: int, results: int, stride: int) -> tuple[int, int]:
        """From the whole's. Every device runs one program, so the windows must fall alike on every part."""
        if cells % (step := self.parts * stride):
            raise ValueError(f"{self}, so at stride {stride} its {cells} cells must divide by {step}: pad x")
        if results * stride != cells:
            raise ValueError(
                f"{self}, so at stride {stride} its {cells} cells must pair with {cells // stride} windows, "
                f"got {results}: use padding='same'"
            )
        return cells // self.parts, results // self.parts

    def extend(self, x: Array, halo: tuple[int, int], mode: str | None = None, fill: Any = 0) -> Array:
        """Adds its neighbours' cells to a part `(N, *size, C)`. The ends get `jnp.pad`'s mode, or `fill`."""
        axis, (before, after) = self.axis + 1, halo
        if max(halo) > (cells := x.shape[axis]) - (mode == "reflect"):
            raise ValueError(f"{self} of {cells} cells, too few for a halo of {max(halo)}: use fewer devices")

        def borrowed(start: int, count: int, shift: int) -> list[Array]:
            if count <= 0:
                return []
            ring = [(index, (index + shift) % self.parts) for index in range(self.parts)]
            slab = lax.ppermute(lax.slice_in_dim(x, start, start + count, axis=axis), self.name, ring)
            if mode == "wrap":
                return [slab]
            is_end = lax.axis_index(self.name) == (0 if shift > 0 else self.parts - 1)
            if mode is None:
                return [jnp.where(is_end, jnp.asarray(fill, x.dtype), slab)]
            inward = jnp.arange(1, count + 1) * int(mode == "reflect")
            own = jnp.take(x, inward[::-1] if shift > 0 else cells - 1 - inward, axis, mode="clip")
            return [jnp.where(is_end, own, slab)]

        return jnp.concatenate([*borrowed(cells - before, before, 1), x, *borrowed(0, after, -1)], axis)


def parse_cuts(split_over: Any, x: Array, layout: Layout) -> tuple[tuple[Cut, ...], Ints]:
    """The cuts, and the whole image's spatial size."""
    size = list(layout.spatial_size(x.shape))
    names = split_over if isinstance(split_over, (tuple, list)) else [split_over, *[None] * (len(size) - 1)]
    named = [name for name in names if name is not None]
    if len(names) != len(size) or len(set(named)) < len(named):
        raise ValueError(
            f"split_over must be an axis name, or a different one or None per spatial axis ({len(size)} "
            f"here), got {split_over!r}"
        )
    cuts = tuple(_parse_cut(axis, name, x) for axis, name in enumerate(names) if name is not None)
    for cut in cuts:
        size[cut.axis] *= cut.parts if cut.is_mapped else 1
        if size[cut.axis] % cut.parts:
            raise ValueError(f"{cut}, so its {size[cut.axis]} cells must divide by {cut.parts}: pad x")
    return cuts, tuple(size)


def _parse_cut(axis: int, name: Hashable, x: Array) -> Cut:
    try:
        return Cut(axis, name, lax.axis_size(name), is_mapped=True)
    except NameError:
        if name in (mesh := mesh_of(x)).axis_names:
            return Cut(axis, name, mesh.shape[name], is_mapped=False)
    raise ValueError(
        f"split_over {name!r} is neither an axis of x's mesh nor of an enclosing pmap, shard_map or vmap"
    )


def on_parts(
    function: Callable[..., Array],
    cuts: Sequence[Cut],
    layout: Layout,
    x: Array,
    *shared: Array,
    joins: bool = False,
) -> Array:
    """Calls `function` on each device's examples and part of the image, with all of the `shared` arrays.

    Its result is split as x is. With `joins`, it is the same on every part.
    """
    spec: list[Any] = [None] * x.ndim
    spec[: layout.batched] = spec_of(x)[: layout.batched]
    joined, spatial = PartitionSpec(*spec), layout.spatial_size(tuple(range(x.ndim)))
    for cut in cuts:
        spec[spatial[cut.axis]] = None if cut.is_mapped else cut.name
    if not any(spec):
        return function(x, *shared)
    in_specs = [PartitionSpec(*spec), *[PartitionSpec()] * len(shared)]
    return on_each_device(function, in_specs, joined if joins else in_specs[0], x, *shared)
