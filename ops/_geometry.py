"""A convolution's shape logic, in integers only.

Along each spatial axis, output cell `p` reads input cell `q` through kernel tap `k` when

    q = p * stride + k * dilation - low

and cells outside the input count as zero. Arrays are `x (N, *input_size, C)`,
`w (*kernel_size, C / groups, O)` and `y (N, *output_size, O)`.
"""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import lax

Ints = tuple[int, ...]


class Map(enum.Enum):
    """The three bilinear maps of a convolution, each of which yields one of x, w, y from the others."""

    FORWARD = "xw", "y"
    INPUT_GRAD = "yw", "x"
    WEIGHT_GRAD = "xy", "w"

    def __init__(self, operands: str, result: str) -> None:
        self.operands, self.result = operands, result

    @classmethod
    def yielding(cls, result: str) -> "Map":
        return next(candidate for candidate in cls if candidate.result == result)


def span(kernel: int, dilation: int) -> int:
    """The number of input cells from a kernel's first tap to its last."""
    return dilation * (kernel - 1) + 1


@dataclasses.dataclass(frozen=True)
class Geometry:
    """All that is static about a convolution, one entry per spatial axis."""

    input_size: Ints
    output_size: Ints
    kernel_size: Ints
    stride: Ints
    dilation: Ints
    low: Ints
    groups: int

    @property
    def rank(self) -> int:
        return len(self.kernel_size)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel_size)

    @property
    def spans(self) -> Ints:
        return tuple(map(span, self.kernel_size, self.dilation))

    @property
    def high(self) -> Ints:
        """How far the last window reaches past the input's end; negative when it stops short."""
        axes = zip(self.input_size, self.output_size, self.stride, self.spans, self.low)
        return tuple((out - 1) * stride + span - low - size for size, out, stride, span, low in axes)

    @property
    def is_strided(self) -> bool:
        return any(stride > 1 for stride in self.stride)

    def mirrored(self) -> "Geometry":
        """At stride 1, the convolution from y back to x, whose taps run in the opposite order."""
        low = tuple(span - 1 - low for span, low in zip(self.spans, self.low))
        return dataclasses.replace(self, input_size=self.output_size, output_size=self.input_size, low=low)

    def along(self, axes: slice) -> "Geometry":
        """The convolution along some of the spatial axes alone."""
        return dataclasses.replace(self, **{name: value[axes] for name, value in self._per_axis()})

    def with_unit_axis(self) -> "Geometry":
        """The same convolution, with a first spatial axis of one cell."""
        fields: dict[str, Any] = {name: (int(name != "low"), *value) for name, value in self._per_axis()}
        return dataclasses.replace(self, **fields)

    def _per_axis(self) -> list[tuple[str, Any]]:
        return [(name, value) for name, value in vars(self).items() if name != "groups"]

    def with_groups(self, groups: int) -> "Geometry":
        return dataclasses.replace(self, groups=groups)


class Problem(NamedTuple):
    """One map of one convolution."""

    map: Map
    geometry: Geometry
    precision: tuple[lax.Precision, lax.Precision]

    def result_shape(self, lhs: Sequence[Any], rhs: Sequence[Any]) -> tuple[Any, ...]:
        """The result's shape for operands of these shapes, whose batch may be symbolic."""
        geometry = self.geometry
        if self.map is Map.FORWARD:
            return (lhs[0], *geometry.output_size, rhs[-1])
        if self.map is Map.INPUT_GRAD:
            return (lhs[0], *geometry.input_size, rhs[-2] * geometry.groups)
        return (*geometry.kernel_size, lhs[-1] // geometry.groups, rhs[-1])

    def group_channels(self, lhs: Sequence[int], rhs: Sequence[int]) -> tuple[int, int]:
        """One group's input and output channels, for operands of these shapes."""
        *_, inputs, outputs = self.result_shape(lhs, rhs) if self.map is Map.WEIGHT_GRAD else rhs
        return inputs, outputs // self.geometry.groups
