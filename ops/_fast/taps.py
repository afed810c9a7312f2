"""Combines the cells of runs, tap by tap, in a program that grows with neither the image nor the window.

A tap reads one whole row of channels for each result. So stride, padding, dilation and rank all become
arithmetic on row numbers, and the compiler fuses several taps into one vectorised pass.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.faults import unfused
from .._core.images import rows_at
from .._core.platform import Site
from .._core.runs import Runs
from .rows import over_taps

# More taps in one pass save trips through memory, and cost compile time.
FUSED_TAPS = 16
# With fewer channels, finding a row costs more than reading it. One axis at a time has longer rows.
JOINT_CHANNELS = 8
# Up to this size, the compiler's waste costs less than keeping it from that.
SMALL_ELEMENTS = 1024


class Tap(NamedTuple):
    """A column each, with one row per result."""

    cell: Array  # past a run's end, its last cell
    inside: Array | None  # None for all true
    weight: Array | None


def passes(site: Site, runs: dict[int, Runs], channels: int) -> list["Pass"]:
    """Joins neighbouring axes while their taps fit one pass. Those that shrink x most go first."""
    groups: list[dict[int, Runs]] = []
    for axis, own in runs.items():
        taps = math.prod(other.taps for other in groups[-1].values()) * own.taps if groups else math.inf
        if taps > FUSED_TAPS or (channels < JOINT_CHANNELS and taps > 1):
            groups.append({})
        groups[-1][axis] = own
    groups.sort(key=lambda group: math.prod(own.results / own.cells for own in group.values()))
    return [Pass(group, site) for group in groups]


@dataclasses.dataclass(frozen=True)
class Pass:
    """Reads along some neighbouring axes at once."""

    runs: dict[int, Runs]
    site: Site

    @property
    def taps(self) -> int:
        return math.prod(runs.taps for runs in self.runs.values())

    def fold(
        self, term: Callable[..., Any], combine: Callable[..., Any], identity: Any, *arrays: Array
    ) -> Any:
        """Combines `term(tap, *what the tap reads of each array)` over the taps: in order if they are fused.

        `identity` is the scalar that `combine` ignores, or a tuple of them.
        """
        before, after = arrays[0].shape[: min(self.runs)], arrays[0].shape[max(self.runs) + 1 :]
        cells = math.prod(runs.cells for runs in self.runs.values())
        tables = [array.reshape(math.prod(before), cells, math.prod(after)) for array in arrays]
        listed = [runs.for_program() for runs in self.runs.values()]

        def read(number: Any) -> Any:
            tap = self._locate(listed, number, jax.tree.leaves(identity)[0].dtype)
            cells = lax.broadcast(tap.cell, tables[0].shape[:1])
            return term(tap, *(rows_at(table, cells) for table in tables))

        if self.taps <= FUSED_TAPS:
            total = functools.reduce(combine, map(read, range(self.taps)))
        elif self.site.platform == "cpu":  # which would store every tap for a reduction
            total = over_taps(read, combine, identity, self.taps, FUSED_TAPS // 2)
        else:
            total = lax.reduce(jax.vmap(read)(lax.iota(np.int32, self.taps)), identity, combine, (0,))
        size = [runs.results for runs in self.runs.values()]
        return jax.tree.map(lambda table: table.reshape(*before, *size, *after), total)

    def _locate(self, listed: list[Runs], number: Any, dtype: np.dtype) -> Tap:
        size, later = [runs.results for runs in listed], self.taps
        cells, insides, weights = [], [], []
        for axis, (runs, table) in enumerate(zip(self.runs.values(), listed)):
            later //= runs.taps
            tap, number = divmod(number, later)
            is_known = isinstance(tap, int)
            xp: Any = np if is_known and not runs.formula else jnp  # a known tap's arithmetic is done here
            first, count = table.first.astype(np.int32), table.count.astype(np.int32)
            cell = xp.maximum(first + xp.minimum(tap, count - 1) * runs.step, 0)
            cell *= math.prod(other.cells for other in listed[axis + 1 :])
            cells.append(lax.broadcast_in_dim(cell, size, (axis,)))
            if not is_known or tap >= runs.count.min():
                insides.append(lax.broadcast_in_dim(tap < count, size, (axis,)))
            if table.weights is not None:
                weights.append(lax.broadcast_in_dim(xp.asarray(table.weights, dtype)[:, tap], size, (axis,)))
        parts = (lax.add, cells), (lax.bitwise_and, insides), (lax.mul, weights)
        return Tap._make(functools.reduce(join, own).reshape(-1, 1) if own else None for join, own in parts)


def apart(site: Site, function: Callable[..., Array], *arrays: Array) -> Array:
    """For a CPU, which would compute an array anew at every tap, or store the taps that two passes share."""
    is_small = all(isinstance(array.size, int) and array.size <= SMALL_ELEMENTS for array in arrays)
    return function(*arrays) if is_small or site.platform != "cpu" else unfused(function, *arrays)
