"""Which cells each result reads. Pooling and resizing treat every axis on its own, so this is per axis."""

import dataclasses
from typing import Any, Protocol

import numpy as np

from .._core.checks import Ints


@dataclasses.dataclass(frozen=True)
class Runs:
    """Result `p` reads `count[p]` of an axis's `cells`, from `first[p]` on and `step` apart."""

    cells: int
    first: np.ndarray
    count: np.ndarray
    step: int = 1
    weights: np.ndarray | None = None  # (results, taps), or all 1

    @property
    def taps(self) -> int:
        return int(self.count.max())

    def transposed(self) -> "Runs":
        """For each cell, the run of results that spans all those that read it, with the same weights."""
        last, cells = self.first + (self.count - 1) * self.step, np.arange(self.cells)
        # With a step, runs that the border cuts start and end out of order.
        first = np.searchsorted(np.maximum.accumulate(last), cells)
        count = np.searchsorted(np.minimum.accumulate(self.first[::-1])[::-1], cells, "right") - first
        weights = self.weights
        if weights is not None:
            results = np.minimum(first[:, None] + np.arange(count.max()), len(last) - 1)
            weights = weights[results, np.clip(cells[:, None] - self.first[results], 0, self.taps - 1)]
        return Runs(len(last), first, count, weights=weights)


class Axis(Protocol):
    """A hashable recipe for one axis's runs."""

    @property
    def inputs(self) -> int: ...

    @property
    def outputs(self) -> int: ...

    def runs(self) -> Runs: ...

    def divisors(self) -> np.ndarray:
        """What each result's sum is divided by."""


@dataclasses.dataclass(frozen=True)
class Map:
    """From an array `(..., *inputs, C)` to one `(..., *outputs, C)`, or back if `transposed`."""

    axes: tuple[Axis, ...]
    transposed: bool = False

    def transpose(self) -> "Map":
        return Map(self.axes, not self.transposed)

    @property
    def result_size(self) -> Ints:
        return tuple(axis.inputs if self.transposed else axis.outputs for axis in self.axes)

    def result_shape(self, shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*shape[: -1 - len(self.axes)], *self.result_size, shape[-1])

    def runs(self) -> dict[int, Runs]:
        """By the array's axis, counted from its end."""
        return {
            position: axis.runs().transposed() if self.transposed else axis.runs()
            for position, axis in enumerate(self.axes, -1 - len(self.axes))
        }
