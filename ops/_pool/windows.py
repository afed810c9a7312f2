"""The two kinds of pooling window, along one axis."""

import dataclasses
from typing import Any

import numpy as np

from .._core.checks import Ints
from .._core.window import Window, span
from .runs import Axis, Map, Runs


@dataclasses.dataclass(frozen=True)
class Sliding:
    inputs: int
    outputs: int
    kernel: int
    stride: int
    dilation: int = 1
    padding: tuple[int, int] = (0, 0)
    counts_padding: bool = False

    def runs(self) -> Runs:
        start = self._starts()
        first = np.maximum(start, start % self.dilation)
        end = np.minimum(start + span(self.kernel, self.dilation), self.inputs)
        return Runs(self.inputs, first, -((first - end) // self.dilation), self.dilation)

    def divisors(self) -> np.ndarray:
        if not self.counts_padding:
            return self.runs().count
        # What `ceil_mode` adds past the padding never counts.
        return np.minimum(self.kernel, self.inputs + self.padding[1] - self._starts())

    @property
    def overhang(self) -> tuple[int, int]:
        """How far the windows reach past each end. Negative if they leave cells out."""
        low, reach = self.padding[0], (self.outputs - 1) * self.stride + span(self.kernel, self.dilation)
        return low, reach - low - self.inputs

    def _starts(self) -> np.ndarray:
        return np.arange(self.outputs) * self.stride - self.padding[0]


@dataclasses.dataclass(frozen=True)
class Adaptive:
    """Window `p` holds every cell that touches the `p`-th of `outputs` equal parts."""

    inputs: int
    outputs: int

    def runs(self) -> Runs:
        edges = np.arange(self.outputs + 1) * self.inputs
        first = edges[:-1] // self.outputs
        return Runs(self.inputs, first, -(-edges[1:] // self.outputs) - first)

    def divisors(self) -> np.ndarray:
        return self.runs().count


def sliding(window: Window, size: Ints, ceil_mode: bool, counts_padding: bool = False) -> Map:
    pairs = window.pairs(size)
    if ceil_mode:  # one more window may hang over the end, if it starts before the input ends
        longer = tuple(
            (low, max(high, min(high + stride - 1, reach - 1)))
            for (low, high), stride, reach in zip(pairs, window.stride, window.spans)
        )
        window = dataclasses.replace(window, padding=longer)
    outputs, moves = window.output_size(size, "window"), (window.kernel_size, window.stride, window.dilation)
    axes = tuple(Sliding(*axis) for axis in zip(size, outputs, *moves, pairs, [counts_padding] * len(size)))
    if any(axis.runs().count.min() < 1 for axis in axes):
        raise ValueError(
            f"padding {pairs} leaves a window of {window.kernel_size} at dilation {window.dilation} with no "
            f"cell of x, whose spatial size is {size}: pad less"
        )
    return Map(axes)


def adaptive(inputs: int, outputs: int) -> Axis:
    length, rest = divmod(inputs, outputs)
    return Adaptive(inputs, outputs) if rest else Sliding(inputs, outputs, length, length)


def all_sliding(map: Map) -> list[Sliding]:
    """The axes if `lax`'s windows can stand for every one, else none."""
    axes = [axis for axis in map.axes if isinstance(axis, Sliding)]
    return axes if len(axes) == len(map.axes) else []


def lax_windows(axes: list[Sliding], ndim: int) -> dict[str, Any]:
    """`lax.reduce_window`'s keywords, but for the dilation."""
    padding = [(axis.padding[0], max(axis.overhang[1], axis.padding[1])) for axis in axes]
    return {
        "window_dimensions": on_all_axes([axis.kernel for axis in axes], ndim, 1),
        "window_strides": on_all_axes([axis.stride for axis in axes], ndim, 1),
        "padding": on_all_axes(padding, ndim, (0, 0)),
    }


def on_all_axes(spatial: list[Any], ndim: int, other: Any) -> tuple[Any, ...]:
    return (*[other] * (ndim - 1 - len(spatial)), *spatial, other)
