"""Sums of samples on a GPU, which stores the neighbours and weights that a kernel is too large to compute."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._core.images import rows_at
from ..._core.masks import keep_real
from ..._core.methods import Method
from ..._core.samples import RESULT, Samples
from ...neighbours import Points, Sampling
from ...sampling import in_slot, neighbour_rows


def _from_lists(case: Samples, *arrays: Array) -> Array:
    # Or the forward pass would keep its neighbours and weights for the gradients.
    arrays = lax.optimization_barrier(arrays)
    if case.problem.wanted == RESULT and case.problem.summed > 1 and len(arrays) == 2:
        return _read_listed(case.problem, *arrays)
    return in_slot(case, *arrays)


def _read_listed(sampling: Sampling, grid: Array, x: Array) -> Array:
    """Each result is one sum over a list of rows. XLA then adds several such results in turn, not at once."""
    points = Points(sampling, grid)
    rows = [
        jnp.where(is_real & ~points.is_beyond, row, -1) for row, is_real in neighbour_rows(sampling, points)
    ]
    weights = [jnp.where(points.is_nan, np.nan, keep_real(~points.is_beyond, w)) for w in points.weights()]
    row, weight = (lax.collapse(jnp.stack(each, 2), 1)[..., None] for each in (rows, weights))
    terms = keep_real(row >= 0, rows_at(x, jnp.maximum(row, 0))) * weight
    return terms.reshape(x.shape[0], -1, sampling.summed * len(rows), x.shape[2]).sum(2).astype(x.dtype)


LISTS = Method("lists", _from_lists, lambda case: case.problem.method != "nearest")
