"""Pooling an image that is split among devices."""

import dataclasses
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from .._core.checks import wide_dtype
from .._core.halo import Cut
from .._core.peers import Peers
from .maxima import largest, lowest
from .runs import Map
from .windows import Sliding

Operator = Callable[[Map, Array], Array]


def is_global(map: Map, cuts: Sequence[Cut]) -> bool:
    """Whether one window spans all the parts."""
    axes = [map.axes[cut.axis] for cut in cuts]
    return bool(cuts) and all(axis == Sliding(axis.inputs, 1, axis.inputs, axis.inputs) for axis in axes)


def pool_part(operator: Operator, map: Map, cuts: Sequence[Cut], x: Array) -> Array:
    """This device's part of the result, from its part `(N, *size, C)` of the input."""
    axes, corrections = list(map.axes), []
    for cut in cuts:
        whole = map.axes[cut.axis]
        if not isinstance(whole, Sliding):
            raise ValueError(
                f"{cut}, but output_size {whole.outputs} does not divide its {whole.inputs} cells"
            )
        _, results = cut.part_sizes(whole.inputs, whole.outputs, whole.stride)
        if operator is not largest:
            x = cut.extend(x, whole.overhang)
            if (whole.divisors() != whole.kernel).any():  # a part divides every window by all its cells
                factors = (whole.kernel / whole.divisors()).astype(wide_dtype(x)).reshape(cut.parts, results)
                own = jnp.asarray(factors)[lax.axis_index(cut.name)]
                corrections.append(jnp.expand_dims(own, [a for a in range(x.ndim) if a != cut.axis + 1]))
        else:  # a copy of the end cell hands its gradient on, even where it ties at -inf
            x = cut.extend(x, whole.overhang, "edge" if whole.dilation == 1 else None, lowest(x.dtype))
        axes[cut.axis] = dataclasses.replace(
            whole, inputs=x.shape[cut.axis + 1], outputs=results, padding=(0, 0)
        )
    y = operator(Map(tuple(axes)), x)
    for factors in corrections:
        y = (y.astype(factors.dtype) * factors).astype(x.dtype)
    return y


def pool_whole(operator: Operator, map: Map, cuts: Sequence[Cut], x: Array) -> Array:
    """Pools each part to one cell, then pools those cells on every device."""
    axes = list(map.axes)
    for cut in cuts:
        cells = x.shape[cut.axis + 1]
        axes[cut.axis] = Sliding(cells, 1, cells, cells)
    y = operator(Map(tuple(axes)), x)
    for cut in reversed(cuts):
        table = Peers.parse(cut.name, None).table(y.squeeze(cut.axis + 1)).astype(y.dtype)
        axes = [Sliding(n, n, 1, 1) for n in y.shape[1:-1]]
        axes[cut.axis] = Sliding(cut.parts, 1, cut.parts, cut.parts)
        y = operator(Map(tuple(axes)), jnp.moveaxis(table, 0, cut.axis + 1))
    return y
