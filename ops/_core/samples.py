"""The cases of the operators in `sampling.py` and `regions.py`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .cases import Case
from .words import by, listed

# The slots of `sampling.py`'s form.
IMAGE, RESULT, MOVE = range(3)
# The axes of the slots of `regions.py`'s form: the rows' weights, the columns', the image and the result.
LATTICE_SLOTS = "nkph", "nkqw", "nhwc", "nkpqc"


class Samples(Case[Any]):
    """Of sums of samples. Its operands are the grid and the other slots, in order."""

    summed = (1,)

    @staticmethod
    def result_types(problem: Any, *types: Any) -> list[Any]:
        grid, array, *_ = types
        if problem.wanted >= MOVE:
            return [grid.update(weak_type=False)]
        rows = problem.rows if problem.wanted == IMAGE else grid.shape[1] // problem.summed
        return [array.update(shape=(array.shape[0], rows, array.shape[2]), weak_type=False)]

    @property
    def is_warp(self) -> bool:
        """Whether each result is one sample of a whole pixel, with no gain."""
        problem = self.problem
        return problem.summed == problem.heads == 1 and self.types[0].shape[-1] == len(problem.size)

    @property
    def part(self) -> str:
        name = ("input gradient", "forward", "grid gradient")[min(self.problem.wanted, MOVE)]
        moves = len(self.types) - 2 - (self.problem.wanted >= MOVE)
        return f"{name}, derivative {moves} in the grid" if moves else name

    @property
    def shapes(self) -> str:
        grid, array, *_ = self.types
        image = by(array.shape[0], *self.problem.size, self.problem.heads * array.shape[-1])
        return f"{array.dtype} {image} at {grid.shape[1]} points, {self.problem.method}"

    @property
    def key(self) -> str:
        grid, array, *others = self.types
        names = "size", "method", "padding_mode", "align_corners", "normalised"
        slots = {"wanted": self.problem.wanted, "of": len(others) + 2, "sharded": not self.site.is_local}
        options = {name: getattr(self.problem, name) for name in names}
        options |= {name: n for name in ("summed", "heads") if (n := getattr(self.problem, name)) > 1}
        options |= {"grid": grid.shape, "channels": array.shape[-1]} | slots
        return listed(f"sample {array.dtype} by {grid.dtype}", **options)

    def operands(self, draw: Callable[[Any], np.ndarray]) -> list[np.ndarray]:
        """With the points all over the image."""
        grid, *others = super().operands(draw)
        halves = np.array((1, *self.problem.size[::-1])[-grid.shape[-1] :], grid.dtype) / 2
        return [(np.tanh(grid) + 1) * halves, *others]


class Lattices(Case[Any]):
    """Of RoI align's adaptive count. Its operands are the other slots, in order."""

    @staticmethod
    def result_types(problem: Any, *types: Any) -> list[Any]:
        sizes = dict(zip("nkpqhwc", (*types[0].shape[:2], *problem.bins, *problem.size, types[2].shape[-1])))
        return [types[0].update(shape=tuple(map(sizes.get, LATTICE_SLOTS[problem.wanted])), weak_type=False)]

    @property
    def part(self) -> str:
        return ("row weights' gradient", "column weights' gradient", "input gradient", "forward")[
            self.problem.wanted
        ]

    @property
    def shapes(self) -> str:
        weights, _, last = self.types
        image = by(last.shape[0], *self.problem.size, last.shape[-1])
        return f"{last.dtype} {image} in {weights.shape[1]} boxes of {by(*self.problem.bins)}"

    @property
    def key(self) -> str:
        return listed(f"lattice {self.shapes}", wanted=self.problem.wanted)
