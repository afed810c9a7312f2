"""Per-channel means and variances that survive a large mean, on one device and across many."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from handgrad.ops import _checks
from handgrad.ops._masks import count_real, keep_real

# Up to this many devices share their moments as one table. Its size grows with their number.
MAX_TABLE_ROWS = 32
# A pivot from this share of the data is within sqrt(1 / share) deviations of the mean.
PIVOT_SHARE = 8


class Moments(NamedTuple):
    """The mean is `pivot + offset`, kept in two parts because their sum would round."""

    count: Array  # type: ignore[assignment]
    pivot: Array
    offset: Array
    var: Array


@dataclasses.dataclass(frozen=True)
class Peers:
    """The devices that pool their batches: all along some mapped axes, or those of one's own group."""

    axis_name: tuple[Hashable, ...]
    groups: tuple[tuple[int, ...], ...]

    @classmethod
    def parse(cls, axis_name: Any, axis_index_groups: Any) -> "Peers":
        names = tuple(axis_name) if isinstance(axis_name, (tuple, list)) else (axis_name,)
        try:
            size = lax.axis_size(names)
        except NameError:
            raise ValueError(
                f"axis_name {axis_name!r} is not an axis of an enclosing pmap, shard_map or vmap: name the "
                "map's axis so, or pass axis_name=None, which is also right under a sharded jit"
            ) from None
        if axis_index_groups is None:
            return cls(names, (tuple(range(size)),))
        if _checks.is_sequence(axis_index_groups) and all(map(_checks.is_sequence, axis_index_groups)):
            groups = tuple(
                tuple(_checks.as_int("axis_index_groups", i, 0) for i in g) for g in axis_index_groups
            )
            if all(groups) and sorted(index for group in groups for index in group) == list(range(size)):
                return cls(names, groups)
        raise ValueError(
            f"axis_index_groups must be lists that hold each index from 0 to {size - 1} once, "
            f"got {axis_index_groups!r}"
        )

    @property
    def size(self) -> int:
        return sum(map(len, self.groups))

    def index(self) -> Array:
        return lax.axis_index(self.axis_name)

    def total(self, value: Array) -> Array:
        """Sums over the peers. `psum` itself lacks groups under `vmap` and `check_vma`."""
        if len(self.groups) == 1:
            return lax.psum(value, self.axis_name)
        own = self._group_numbers()[self.index()] == _rows(len(self.groups), value.ndim)
        return jnp.where(own, lax.psum(jnp.where(own, value[None], 0), self.axis_name), 0).sum(0)

    def table(self, value: Array) -> Array:
        """Every device's value, one per row, with zeros in the rows of other groups."""
        own = self.index() == _rows(self.size, value.ndim)
        table = lax.psum(jnp.where(own, value[None], 0), self.axis_name)
        if len(self.groups) == 1:
            return table
        numbers = self._group_numbers()
        return jnp.where((numbers == numbers[self.index()]).reshape(own.shape), table, 0)

    def _group_numbers(self) -> Array:
        number_of = {index: number for number, group in enumerate(self.groups) for index in group}
        return jnp.array([number_of[index] for index in range(self.size)], np.int32)


def local_moments(x: Array, mask: Array | None, axes: tuple[int, ...]) -> Moments:
    """Reduces `axes` to size 1. Masked elements of `x` must be zero."""

    def total(values: Array) -> Array:
        return keep_real(mask, values).sum(axes, keepdims=True)

    count = count_real(mask, x.shape, axes, x.dtype)
    divisor = jnp.maximum(count, 1)
    if mask is None and len(axes) > 1 and 0 not in x.shape:
        sample = lax.slice_in_dim(x, 0, -(-x.shape[axes[1]] // PIVOT_SHARE), axis=axes[1])
        pivot = pinned(sample.mean(axes, keepdims=True))
    else:
        pivot = pinned(x.sum(axes, keepdims=True) / divisor)
    offset = total(x - pinned(pivot, 1)) / divisor
    var = jnp.maximum(total(jnp.square(x - pinned(pivot, 2))) / divisor - offset**2, 0)
    return Moments(jnp.broadcast_to(count, var.shape), pivot, offset, var)


def pooled_moments(local: Moments, peers: Peers) -> Moments:
    if peers.size <= MAX_TABLE_ROWS:
        rows = Moments(*peers.table(jnp.stack(local)).swapaxes(0, 1))
        return _merge(rows, lambda *values: [value.sum(0) for value in values])
    return _merge(local, lambda *values: list(peers.total(jnp.stack(values))))


def _merge(parts: Moments, totals: Callable[..., list[Array]]) -> Moments:
    """Chan's formula: the pooled variance is the mean of the variances plus the variance of the means."""
    count, rough_sum = totals(parts.count, parts.count * (parts.pivot + parts.offset))
    divisor = jnp.maximum(count, 1)
    pivot = pinned(rough_sum / divisor)
    gap = parts.pivot - lax.broadcast_to_rank(pivot, parts.pivot.ndim)
    distance = jnp.where(parts.count > 0, gap + parts.offset, 0)
    first, second = totals(parts.count * distance, parts.count * (parts.var + distance**2))
    offset = first / divisor
    return Moments(count, pivot, offset, jnp.maximum(second / divisor - offset**2, 0))


def pinned(pivot: Array, copy: int = 0) -> Array:
    """`pivot`, as the result of an exact division that XLA can neither simplify nor fuse.

    Fused into a multiply-add, a pivot would round differently in each use. Each `copy` is distinct to XLA,
    which stores an `x - pivot` that has several uses but fuses one with a single use into the pass over x.
    """
    return pivot * 0.5**copy / lax.optimization_barrier(jnp.full(pivot.shape, 0.5**copy, pivot.dtype))


def _rows(count: int, ndim: int) -> np.ndarray:
    return np.arange(count, dtype=np.int32).reshape(count, *(1,) * ndim)
