"""Merges narrow groups into wider ones, whose weights are block-diagonal.

Multiplying the zeros can cost less than products too narrow for the hardware. But times a zero, one group's
NaN or infinity would reach the others (under `vmap`, other models), so callers must check for those.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array


def spread(w: Array, groups: int, merged: int) -> Array:
    """`(*k, I, groups * O)` to `(*k, merged * I, groups * O)`: the weight for `groups / merged` groups."""
    *_, inputs, columns = w.shape
    return jnp.where(_on_diagonal(inputs, columns, groups, merged), jnp.tile(w, (merged, 1)), 0)


def collect(dw: Array, groups: int, merged: int) -> Array:
    """The adjoint of `spread`. No zero is multiplied here, so a weight gradient needs no check."""
    *kernel_size, rows, columns = dw.shape
    kept = jnp.where(_on_diagonal(rows // merged, columns, groups, merged), dw, 0)
    return kept.reshape(*kernel_size, merged, -1, columns).sum(-3, dtype=dw.dtype)


def _on_diagonal(inputs: int, columns: int, groups: int, merged: int) -> Array:
    row, column = jnp.arange(merged * inputs, dtype=np.int32), jnp.arange(columns, dtype=np.int32)
    return (row // inputs)[:, None] == column // (columns // groups) % merged
