"""A convolution's sizes, in integers only. Arrays are laid out as `convolution.py` says."""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .checks import Ints
from .choice import Choice
from .window import span


class Map(enum.Enum):
    """The three maps of a convolution: each yields one of x, w and y, and is linear in the other two."""

    FORWARD = enum.auto()
    INPUT_GRAD = enum.auto()
    WEIGHT_GRAD = enum.auto()

    def arrange(self, *, x: Any, w: Any, y: Any) -> tuple[Any, Any, Any]:
        """Something about each array, in this map's order: left operand, right operand, result."""
        return {Map.FORWARD: (x, w, y), Map.INPUT_GRAD: (y, w, x), Map.WEIGHT_GRAD: (x, y, w)}[self]


_PER_AXIS = "input_size", "output_size", "kernel_size", "stride", "dilation", "low"


class Problem(NamedTuple):
    """One map of one convolution."""

    map: Map
    input_size: Ints
    output_size: Ints
    kernel_size: Ints
    stride: Ints
    dilation: Ints
    low: Ints
    groups: int
    precision: tuple[lax.Precision, lax.Precision]
    choice: Choice
    operator: str  # the one that was called
    kernel_axes: Ints | None = None  # the transpose that takes the caller's weight to w
    gradient_of: Map | None = None  # the map whose gradient this is
    split_by_vmaps: frozenset[Any] = frozenset()  # Explicit mesh axes, by all the `vmap`s around the call

    @property
    def rank(self) -> int:
        return len(self.kernel_size)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel_size)

    @property
    def spans(self) -> Ints:
        return tuple(span(*axis) for axis in zip(self.kernel_size, self.dilation))

    @property
    def high(self) -> Ints:
        """How far the last window reaches past the input's end; negative when it stops short."""
        axes = zip(self.input_size, self.output_size, self.stride, self.spans, self.low)
        return tuple((out - 1) * stride + span - low - size for size, out, stride, span, low in axes)

    @property
    def padding(self) -> list[tuple[int, int]]:
        """Pairs that give these windows. They are even where they can be, as cuDNN copies x for any other."""
        axes = zip(self.low, self.high, self.stride)
        return [
            (low, next((n for n in (low, 0) if 0 <= n - high < stride), high)) for low, high, stride in axes
        ]

    @property
    def is_strided(self) -> bool:
        return any(stride > 1 for stride in self.stride)

    @property
    def is_dilated(self) -> bool:
        return self.spans != self.kernel_size

    @property
    def reads_every_cell(self) -> bool:
        """If not, a method that pads dy with zeros could multiply one by a NaN that no window reads."""
        axes = zip(self.stride, self.dilation, self.kernel_size, self.output_size, self.high)
        return all(high >= 0 and (s <= k if d == 1 else s == 1 and d <= n) for s, d, k, n, high in axes)

    @property
    def is_pointwise(self) -> bool:
        """Whether this is a dense 1x1 layer that neither strides nor pads: one matrix product."""
        keeps_cells = self.input_size == self.output_size and not any(self.low)
        return self.taps == 1 and self.groups == 1 and keeps_cells and not self.is_strided

    @property
    def is_fully_connected(self) -> bool:
        """Whether this is a dense layer whose one window is the whole input, as at each end of a GAN."""
        is_whole = self.input_size == self.kernel_size == self.spans and not any(self.low)
        return is_whole and self.groups == 1 and math.prod(self.output_size) == 1

    def mirrored(self) -> "Problem":
        """At stride 1, the convolution from y back to x, whose taps run in the opposite order."""
        low = tuple(span - 1 - low for span, low in zip(self.spans, self.low))
        return self._replace(input_size=self.output_size, output_size=self.input_size, low=low)

    def along(self, axes: slice) -> "Problem":
        """The convolution along some of the spatial axes alone."""
        return self._replace(**{name: getattr(self, name)[axes] for name in _PER_AXIS})

    def with_unit_axis(self) -> "Problem":
        """The same convolution, with a first spatial axis of one cell."""
        fields: dict[str, Any] = {name: (int(name != "low"), *getattr(self, name)) for name in _PER_AXIS}
        return self._replace(**fields)

    def result_shape(self, lhs: Sequence[Any], rhs: Sequence[Any]) -> tuple[Any, ...]:
        """The result's shape for operands of these shapes, whose batch may be symbolic."""
        if self.map is Map.FORWARD:
            return (lhs[0], *self.output_size, rhs[-1])
        if self.map is Map.INPUT_GRAD:
            return (lhs[0], *self.input_size, rhs[-2] * self.groups)
        return (*self.kernel_size, lhs[-1] // self.groups, rhs[-1])


Solver = Callable[[Problem, Array, Array], Array]


def swap_channels(w: Array, groups: int) -> Array:
    """`(*k, I, groups * O)` to `(*k, O, groups * I)`: transposes each group's matrix."""
    *kernel_size, inputs, outputs = w.shape
    per_group = w.reshape(*kernel_size, inputs, groups, outputs // groups)
    return per_group.swapaxes(-1, -3).reshape(*kernel_size, outputs // groups, groups * inputs)


def mirror_kernel(w: Array, groups: int) -> Array:
    """The kernel that runs a convolution backwards. Mirroring twice restores `w`."""
    return swap_channels(jnp.flip(w, range(w.ndim - 2)), groups)


def padded(image: Array, pairs: Sequence[tuple[int, int]]) -> Array:
    """Along the first spatial axes. Negative padding crops."""
    edges = [(0, 0), *pairs] + [(0, 0)] * (image.ndim - 1 - len(pairs))
    return lax.pad(image, jnp.zeros((), image.dtype), [(*pair, 0) for pair in edges])
