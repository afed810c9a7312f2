"""A case is a problem with its sizes and its site: all that a method, a rule, a plan or `explain` may ask."""

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from .checks import Ints, are_known
from .choice import Choice
from .conv_problem import Map, Problem
from .platform import Site
from .pool_axes import Sliding, all_sliding
from .runs import Stencil
from .words import by, listed

ProblemType = TypeVar("ProblemType")
# To order layers by their cost: between a CPU's and a GPU's multiplications in the time of moving one cell.
PRODUCTS_PER_CELL = 50

# What the three maps, in their order, are to each operator.
_PARTS = {
    "conv": ("forward", "input gradient", "weight gradient"),
    "conv_transpose": ("input gradient", "forward", "weight gradient"),
    "conv_weight_grad": ("dy gradient", "input gradient", "forward"),
}


@dataclasses.dataclass(frozen=True)
class Case(abc.ABC, Generic[ProblemType]):
    """A problem as a device meets it. The problem is a named tuple, with a `choice` and an `operator`."""

    problem: ProblemType
    types: tuple[ShapeDtypeStruct, ...]  # of the operands
    site: Site
    within: tuple[str, ...] = ()  # the rewrites that left it
    summed: ClassVar[Ints] = (0,)  # the operands with which its results round, which `tune` disturbs

    @staticmethod
    def result_types(problem: Any, *types: Any) -> Sequence[Any]:
        """From the operands' abstract values, the results'. By default, one that is like the first."""
        return [types[0].update(weak_type=False)]

    @property
    def choice(self) -> Choice:
        return self.problem.choice  # type: ignore[attr-defined]

    @property
    def operator(self) -> str:
        return self.problem.operator  # type: ignore[attr-defined]

    @property
    @abc.abstractmethod
    def part(self) -> str:
        """What it is to the operator that was called, such as "forward"."""

    @property
    @abc.abstractmethod
    def shapes(self) -> str:
        """For people to read."""

    @property
    @abc.abstractmethod
    def key(self) -> str:
        """All that decides which methods are right. Saved plans hold it, so its form must not change."""

    @property
    def work(self) -> float:
        """Roughly, in elements that are moved."""
        return sum(math.prod(each.shape) for each in self.types)

    def changed(self, **fields: Any) -> Self:
        """With these fields of its problem replaced."""
        problem: Any = self.problem
        return dataclasses.replace(self, problem=problem._replace(**fields))

    def alone(self) -> Self:
        """Without what it knows of the program around it."""
        return self

    def operands(self, draw: Callable[[ShapeDtypeStruct], np.ndarray]) -> list[np.ndarray]:
        """Arrays to try the methods on."""
        return list(map(draw, self.types))

    def comparable(self, results: Sequence[Array]) -> Sequence[Array]:
        """What all methods must agree on."""
        return results


class Layer(Case[Problem]):
    """Of a convolution."""

    @staticmethod
    def result_types(problem: Problem, *types: Any) -> list[Any]:
        return [types[0].update(shape=problem.result_shape(*(each.shape for each in types)), weak_type=False)]

    @property
    def map(self) -> Map:
        return self.problem.map

    @property
    def groups(self) -> int:
        return self.problem.groups

    @property
    def batch(self) -> int:
        return self.types[0].shape[0]

    @property
    def inputs(self) -> int:
        """One group's channels."""
        return self._weight_shape[-2]

    @property
    def outputs(self) -> int:
        return self._weight_shape[-1] // self.groups

    @property
    def result_shape(self) -> Ints:
        return self.problem.result_shape(*(each.shape for each in self.types))

    @property
    def precision(self) -> tuple[lax.Precision, lax.Precision]:
        """For a method's own products. A CPU has only the highest."""
        return (lax.Precision.DEFAULT,) * 2 if self.site.platform == "cpu" else self.problem.precision

    @property
    def has_known_cells(self) -> bool:
        """Whether no size is symbolic, but perhaps the batch."""
        return are_known(*self.problem.input_size, *self.problem.output_size, *self._weight_shape)

    @property
    def is_known(self) -> bool:
        return self.has_known_cells and are_known(self.batch)

    @property
    def can_loop(self) -> bool:
        """Whether the CPU's tiles can serve. They count rows in int32, and would gather a sharded batch."""
        shapes = *(each.shape for each in self.types), self.result_shape
        return (
            self.site == Site("cpu", devices=1)
            and jnp.issubdtype(self.types[0].dtype, jnp.floating)
            and self.is_known
            and max(map(math.prod, shapes)) < 2**31
        )

    @property
    def part(self) -> str:
        return dict(zip(Map, _PARTS[self.operator]))[self.map]

    @property
    def shapes(self) -> str:
        problem, channels = self.problem, (self.inputs * self.groups, self.outputs * self.groups)
        images = [
            by(self.batch, *size, n) for size, n in zip((problem.input_size, problem.output_size), channels)
        ]
        source, result = reversed(images) if self.operator == "conv_transpose" else images
        words = [f"{self.types[0].dtype} {source} to {result}", f"kernel {by(*problem.kernel_size)}"]
        words += [f"stride {by(*problem.stride)}"] * problem.is_strided
        words += [f"dilation {by(*problem.dilation)}"] * problem.is_dilated
        return ", ".join(words + [f"{self.groups} groups"] * (self.groups > 1))

    @property
    def key(self) -> str:
        problem = self.problem
        return listed(
            f"conv {self.map.name.lower()} {self.types[0].dtype}",
            x=(self.batch, *problem.input_size, self.inputs * self.groups),
            w=self._weight_shape,
            y=problem.output_size,
            stride=problem.stride,
            dilation=problem.dilation,
            low=problem.low,
            precision=tuple(each.name.lower() for each in self.problem.precision),
            sharded=not self.site.is_local,
        )

    @property
    def work(self) -> float:
        products = self.batch * math.prod(self.problem.output_size) * math.prod(self._weight_shape)
        return super().work + math.prod(self.result_shape) + products / PRODUCTS_PER_CELL

    def alone(self) -> Self:
        return self.changed(kernel_axes=None, gradient_of=None)

    @property
    def _weight_shape(self) -> Ints:
        return self.result_shape if self.map is Map.WEIGHT_GRAD else self.types[1].shape


class Pool(Case[Stencil]):
    """Of weighted sums, as in an average or a resize. Its first operand is what the stencil reads."""

    title: ClassVar[str] = "sum"

    @staticmethod
    def result_types(problem: Stencil, *types: Any) -> list[Any]:
        return [types[0].update(shape=problem.result_shape(types[0].shape), weak_type=False)]

    @property
    def stencil(self) -> Stencil:
        return self.problem

    @property
    def sliding(self) -> list[Sliding]:
        return all_sliding(self.stencil)

    @property
    def is_global(self) -> bool:
        return bool(self.sliding) and all(
            axis.outputs == 1 and min(axis.overhang) >= 0 for axis in self.sliding
        )

    @property
    def is_gradient(self) -> bool:
        return self.stencil.transposed

    @property
    def part(self) -> str:
        return "input gradient" if self.is_gradient else "forward"

    @property
    def shapes(self) -> str:
        source = self.types[0]
        images = [by(*shape) for shape in (source.shape, self.result_types(self.stencil, source)[0].shape)]
        x, y = reversed(images) if self.is_gradient else images
        window = f", window {by(*(axis.kernel for axis in self.sliding))}" if self.sliding else ""
        return f"{source.dtype} {x} to {y}{window}"

    @property
    def key(self) -> str:
        source, axes = self.types[0], "".join(f" ({axis.key})" for axis in self.stencil.axes)
        flags = {"transposed": self.stencil.transposed, "sharded": not self.site.is_local}
        return listed(f"{self.title} {source.dtype}", of=source.shape, **flags) + axes


class Maximum(Pool):
    title, summed = "max", ()


class _Choosing(Pool):
    """Of a choice among each window's pixels, which are those of its last operand."""

    def operands(self, draw: Callable[[ShapeDtypeStruct], np.ndarray]) -> list[np.ndarray]:
        """With no two equal pixels in a window, since methods may settle a tie differently."""
        *others, x = super().operands(draw)
        # Pixels are numbered within blocks that are as large as a window, so a window has each number once.
        numbers, count = np.zeros((1,) * x.ndim, int), 1
        for axis, runs in self.stencil.forward().runs().items():
            span = (runs.taps - 1) * runs.step + 1
            numbers = numbers * span + np.arange(x.shape[axis]).reshape(-1, *[1] * (-1 - axis)) % span
            count *= span
        # Neighbouring bit patterns are distinct values in any type, as far as it has them.
        bits = np.dtype(f"u{x.itemsize}")
        room = min(1 << (8 * x.itemsize - 3), count)
        random = np.random.default_rng(0)
        # Each channel has winners of its own, as in a real image.
        numbers = (numbers + random.integers(count, size=x.shape[-1])) % count
        shuffled = random.permutation(count)[numbers] % room
        patterns = np.ones((), x.dtype).view(bits) + shuffled.astype(bits)
        return [*others, np.broadcast_to(patterns.view(x.dtype), x.shape)]


class Route(_Choosing):
    title = "route"

    @property
    def part(self) -> str:
        return "input gradient" if self.stencil.transposed else "tangent"


class Winners(_Choosing):
    title, part, summed = "winners", "indices", ()

    @staticmethod
    def result_types(problem: Stencil, *types: Any) -> list[Any]:
        return [Pool.result_types(problem, *types)[0].update(dtype=np.dtype(np.int32))]


class Patches(Pool):
    title = "patches"

    @staticmethod
    def result_types(problem: Any, *types: Any) -> list[Any]:
        *outer, channels = types[0].shape
        windows = [axis.windows for axis in problem.axes]
        taps, size = math.prod(axis.kernel for axis in windows), [axis.outputs for axis in windows]
        image = (*problem.result_size, channels // taps) if problem.transposed else (*size, channels * taps)
        return [types[0].update(shape=(*outer[: -len(windows)], *image), weak_type=False)]

    @property
    def windows(self) -> list[Sliding]:
        return [axis.windows for axis in self.stencil.axes]  # type: ignore[attr-defined]

    @property
    def is_gradient(self) -> bool:
        return self.stencil.transposed != (self.operator == "fold")


class Reduction(NamedTuple):
    """The problem of adding up along some axes."""

    axes: Ints  # counted from the end, so that `vmap` may add one in front
    choice: Choice
    operator: str  # the one that was called

    def result_shape(self, shape: Ints) -> Ints:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(shape, -len(shape)))


class Sums(Case[Reduction]):
    """Of one sum for each operand."""

    part, summed = "backward sums", (0, 1)

    @staticmethod
    def result_types(problem: Reduction, *types: Any) -> list[Any]:
        return [each.update(shape=problem.result_shape(each.shape)) for each in types]

    @property
    def axes(self) -> Ints:
        return self.problem.axes

    @property
    def shapes(self) -> str:
        x = self.types[0]
        return f"{x.dtype} {by(*x.shape)} to {by(*self.problem.result_shape(x.shape))}"

    @property
    def key(self) -> str:
        operands = " ".join(f"{each.dtype}[{by(*each.shape)}]" for each in self.types)
        return listed(f"{self.part} {operands}", axes=self.axes, sharded=not self.site.is_local)


class Measurement(Sums):
    """Of a mean and a variance. Its operands are x, the count and perhaps a mask."""

    part = "moments"

    @staticmethod
    def result_types(problem: Reduction, *types: Any) -> list[Any]:
        return [types[1].update(shape=problem.result_shape(types[0].shape), weak_type=False)] * 3

    def operands(self, draw: Callable[[ShapeDtypeStruct], np.ndarray]) -> list[np.ndarray]:
        x, count, *masks = self.types
        cells = np.full(count.shape, math.prod(x.shape[axis] for axis in self.axes), count.dtype)
        return [draw(x) + x.dtype.type(1), cells, *(np.ones(mask.shape, bool) for mask in masks)]

    def comparable(self, results: Sequence[Array]) -> Sequence[Array]:
        pivot, offset, var = results
        return [jnp.stack([pivot + offset, var])]
