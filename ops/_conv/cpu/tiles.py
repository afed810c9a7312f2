"""Loops over cache-sized tiles, whose programs grow with neither the batch nor the image."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# A tile's scratch should stay in the last-level cache, yet outweigh the cost of waking the threads.
TILE_ELEMENTS = 1 << 19
MAX_TILE_ELEMENTS = 1 << 23


def get(array: Array, start: Array, length: int, axis: int = 0) -> Array:
    return lax.dynamic_slice_in_dim(array, start, length, axis, allow_negative_indices=False)


def put(array: Array, start: Array, tile: Array, axis: int = 0) -> Array:
    return lax.dynamic_update_slice_in_dim(array, tile, start, axis, allow_negative_indices=False)


def length_for(width: int, wanted: int) -> int:
    """How many rows of `width` fill a tile. It grows to the `wanted` number, within a limit."""
    return min(max(TILE_ELEMENTS // width, wanted), MAX_TILE_ELEMENTS // width)


def even_length(count: int, about: int) -> int:
    """The length near `about` that splits `count` most evenly."""
    return math.ceil(count / max(round(count / max(about, 1)), 1))


def for_each(cells: int, about: int, step: Callable[[Array, Array, Array, Any], Any], state: Any) -> Any:
    """Folds `step(start, cell numbers, fresh, state)` over tiles of one length near `about`.

    The last tile moves back so that it fits; `fresh` is false for the cells that it repeats.
    """
    length = even_length(cells, about)

    def body(index: Array, state: Any) -> Any:
        start = jnp.minimum(index * length, cells - length)
        numbers = start + lax.iota(np.int32, length)
        fresh = numbers >= index * length if cells % length else jnp.ones(length, bool)
        return step(start, numbers, fresh, state)

    return repeat(math.ceil(cells / length), body, state)


def repeat(count: int, body: Callable[[Array, Any], Any], state: Any) -> Any:
    """`lax.fori_loop` with an int32 index, and with no loop around a single step."""
    if count == 1:
        return body(jnp.int32(0), state)
    return lax.fori_loop(0, count, lambda index, state: body(jnp.int32(index), state), state)
