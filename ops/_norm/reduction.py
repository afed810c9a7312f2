"""The problem that a norm's moments and its backward sums share: adding up along some axes."""

from typing import Any, ClassVar, NamedTuple

from jax import Array

from .._core.checks import Ints
from .._methods.choice import Choice
from .._methods.family import Case
from .._methods.words import by, listed


class Reduction(NamedTuple):
    axes: Ints  # counted from the end, so that `vmap` may add one in front
    choice: Choice
    operator: str  # the one that was called

    @classmethod
    def over(cls, axes: Ints, x: Array, choice: Choice, operator: str) -> "Reduction":
        return cls(tuple(axis - x.ndim for axis in axes), choice, operator)


class Reduced(Case[Reduction]):
    title: ClassVar[str]

    @property
    def axes(self) -> Ints:
        return self.problem.axes

    @property
    def part(self) -> str:
        return self.title

    @property
    def shapes(self) -> str:
        x = self.types[0]
        return f"{x.dtype} {by(*x.shape)} to {by(*reduced_shape(x, self.axes))}"

    @property
    def key(self) -> str:
        operands = " ".join(f"{each.dtype}[{by(*each.shape)}]" for each in self.types)
        return listed(f"{self.title} {operands}", axes=self.axes, sharded=not self.site.is_local)


def reduced_shape(x: Any, axes: Ints) -> tuple[Any, ...]:
    return tuple(1 if axis - x.ndim in axes else size for axis, size in enumerate(x.shape))
