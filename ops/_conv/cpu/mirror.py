"""At stride 1, a convolution can be run backwards, from y to x.

That turns an input gradient into a forward pass, and swaps the operands of a weight gradient.
"""

from jax import Array

from ..geometry import Map, Problem, Solver
from ..stock import mirror_kernel


def solve(problem: Problem, lhs: Array, rhs: Array, simpler: Solver) -> Array:
    mirrored, groups = problem._replace(geometry=problem.geometry.mirrored()), problem.geometry.groups
    if problem.map is Map.INPUT_GRAD:
        return simpler(mirrored.with_map(Map.FORWARD), lhs, mirror_kernel(rhs, groups))
    return mirror_kernel(simpler(mirrored, rhs, lhs), groups)
