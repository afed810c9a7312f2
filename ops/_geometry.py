"""A convolution's shape logic, in integers only.

Along each spatial axis, output cell `p` reads input cell `q` through kernel tap `k` when

    q = p * stride + k * dilation - low

and cells outside the input count as zero. Arrays are `x (N, *input_size, C)`,
`w (*kernel_size, C / groups, O)` and `y (N, *output_size, O)`.
"""

import dataclasses
import enum
import math
from typing import Any

Ints = tuple[int, ...]


class Map(enum.Enum):
    """The three bilinear maps of a convolution, each of which yields one of x, w, y from the others."""

    FORWARD = "x, w -> y"
    INPUT_GRAD = "dy, w -> dx"
    WEIGHT_GRAD = "x, dy -> dw"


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

    def result_shape(self, which: Map, lhs: tuple[Any, ...], rhs: tuple[Any, ...]) -> tuple[Any, ...]:
        """The shape that `which` yields from operands of these shapes, whose batch may be symbolic."""
        if which is Map.FORWARD:
            return (lhs[0], *self.output_size, rhs[-1])
        if which is Map.INPUT_GRAD:
            return (lhs[0], *self.input_size, rhs[-2] * self.groups)
        return (*self.kernel_size, lhs[-1] // self.groups, rhs[-1])
