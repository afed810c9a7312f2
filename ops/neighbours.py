"""The pixels around each sampled point, and their weights: PyTorch's rules."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import Polynomial

from ._core import faults
from ._core.checks import Ints
from ._core.choice import Choice
from ._core.samples import RESULT
from .resizing import RADIUS, pieces

# A vector at each point, by the image's axes and then the gain. Those along which it is zero may be left out.
Direction = dict[int, Any]


class Neighbour(NamedTuple):
    """One value per point."""

    cell: Array  # in row-major order, and always one of the image's
    is_real: Array  # or else it is padding, or the point is NaN


class Sampling(NamedTuple):
    size: Ints
    method: str
    padding_mode: str  # `grid_sample`'s, or "margin": the border for one pixel's width, and then zeros
    align_corners: bool
    normalised: bool
    choice: Choice
    operator: str = "grid_sample"
    summed: int = 1  # each result is the sum over a run of this many points
    heads: int = 1  # a pixel has a row of channels for each, and the results take them in turn
    wanted: int = RESULT  # the slot of `sampling.py`'s form whose gradient is computed

    @property
    def rows(self) -> int:
        """Of one example's image."""
        return math.prod(self.size) * self.heads

    @property
    def taps(self) -> int:
        """A point's neighbours along one axis."""
        return 1 if self.method == "nearest" else 2 * RADIUS[self.method]

    def places(self, grid: Array) -> Array:
        """The points in pixels. Every later step is exact, so all kernels find the same neighbours."""
        if self.normalised:
            rates = (np.array(self.size[::-1], grid.dtype) - self.align_corners) / 2
            rates = jnp.expand_dims(rates, range(grid.ndim - 1))
            # Along an axis of no length every point lies on the one cell, even an infinite one.
            grid = jnp.where((rates > 0) | jnp.isnan(grid), grid, 0)
            grid = (grid + 1) * rates - (0 if self.align_corners else 0.5)
        return faults.settled(grid)


class Points:
    """Places `(..., rank)` on an image. Neighbours and their weights come in the same order.

    One more coordinate, in front, is a gain that multiplies the weights.
    """

    def __init__(self, sampling: Sampling, grid: Array) -> None:
        self._axes = [_Line(sampling, n, grid[..., -1 - axis]) for axis, n in enumerate(sampling.size)]
        self._gains = [_Gain(grid[..., 0])] if grid.shape[-1] > len(self._axes) else []
        self.is_nan = functools.reduce(operator.or_, (axis.is_nan for axis in self._axes))
        self.is_beyond = functools.reduce(operator.or_, (axis.is_beyond for axis in self._axes))

    def neighbours(self) -> Iterator[Neighbour]:
        for parts in itertools.product(*(axis.neighbours() for axis in self._axes)):
            cell, is_real = parts[0]
            for part, axis in zip(parts[1:], self._axes[1:]):
                cell, is_real = cell * axis.cells + part.cell, is_real & part.is_real
            yield Neighbour(cell, is_real)

    def weights(self, directions: Sequence[Direction] = ()) -> list[Any]:
        """Or their derivatives, once along each direction. A weight has one factor for each axis."""
        axes: list[_Line | _Gain] = [*self._axes, *self._gains]
        terms = []
        for chosen in itertools.product(*directions):
            lengths = [direction[axis] for direction, axis in zip(directions, chosen)]
            factors = (axis.weights(chosen.count(number)) for number, axis in enumerate(axes))
            terms.append([math.prod([*lengths, *each]) for each in itertools.product(*factors)])
        return [sum(each) for each in zip(*terms)]


class _Gain(NamedTuple):
    value: Array

    def weights(self, order: int) -> list[Array]:
        return [jnp.full_like(self.value, order == 1) if order else self.value]


class _Line:
    def __init__(self, sampling: Sampling, cells: int, place: Array) -> None:
        self.cells, self._sampling, self.is_nan = cells, sampling, jnp.isnan(place)
        self._length = cells - sampling.align_corners  # from one end of the image to the other
        self._start = 0 if sampling.align_corners else -0.5
        # `rate` is the derivative of the place that is used by the one that was given.
        place, rate = self._nearby(jnp.where(self.is_nan, 0, place))
        # A cubic pads each of its cells instead.
        place, self._rate = (place, rate) if sampling.method == "cubic" else self._padded(place, rate)
        whole = jnp.round(place) if sampling.method == "nearest" else jnp.floor(place)
        self._whole, self._fraction = whole.astype(np.int32), place - whole
        radius = RADIUS.get(sampling.method, 1)
        self._offsets = range(1 - radius, radius + (sampling.method != "nearest"))
        # Here no cell has any weight, and zero times a NaN would be NaN.
        is_out_of_reach = (place <= -radius) | (place >= cells - 1 + radius)
        self.is_beyond = is_out_of_reach & (sampling.padding_mode in ("zeros", "margin"))

    def neighbours(self) -> Iterator[Neighbour]:
        mode = self._sampling.padding_mode if self._sampling.method == "cubic" else "zeros"
        for cell in (self._whole + offset for offset in self._offsets):
            if mode == "reflection":
                cell = cell % max(2 * self._length, 1)
                cell = jnp.minimum(cell, 2 * self._length - (not self._sampling.align_corners) - cell)
            inside = jnp.clip(cell, 0, self.cells - 1)
            yield Neighbour(inside, ~self.is_nan & ((cell == inside) | (mode != "zeros")))

    def weights(self, order: int) -> Iterator[Array]:
        """Each neighbour's weight, or that derivative of it by the place."""
        for offset in self._offsets:
            highest, *others = _coefficients(self._sampling.method, offset, order)
            weight = jnp.full_like(self._fraction, highest)
            for coefficient in others:
                weight = weight * self._fraction + coefficient
            yield weight * self._rate**order if order else weight

    def _nearby(self, place: Array) -> tuple[Array, Any]:
        """A place that reads the same pixels, and whose number fits an integer."""
        if self._sampling.padding_mode != "reflection":
            return jnp.clip(place, -3, self.cells + 2), 1
        is_finite, period = jnp.isfinite(place), np.asarray(max(2 * self._length, 1), place.dtype)
        place = jnp.where(is_finite, lax.rem(place, period), jnp.clip(place, 0, self.cells - 1))
        return place, is_finite.astype(place.dtype)

    def _padded(self, place: Array, rate: Any) -> tuple[Array, Any]:
        """Moves a place into the image. On the border, it has no slope."""
        if self._sampling.padding_mode == "zeros":
            return place, rate
        if self._sampling.padding_mode == "reflection":
            for mirror, side in ((self._start, -1), (self._start + self._length, 1), (self._start, -1)):
                is_past = side * (place - mirror) > 0
                place, rate = jnp.where(is_past, 2 * mirror - place, place), jnp.where(is_past, -rate, rate)
        is_inside = (place > 0) & (place < self.cells - 1)
        inside = jnp.clip(place, 0, self.cells - 1)
        if self._sampling.padding_mode == "margin":
            inside = jnp.where((place < -1) | (place > self.cells), -2, inside)
        return inside, rate * is_inside.astype(place.dtype)


@functools.cache
def _coefficients(method: str, offset: int, order: int) -> list[float]:
    """From the highest down, of a derivative of a neighbour's weight as a polynomial in the fraction."""
    if method == "nearest":
        return [float(order == 0)]
    distance = Polynomial([offset, -1] if offset > 0 else [-offset, 1])
    return pieces(method)[int(distance(0.5))](distance).deriv(order).coef[::-1].tolist()
