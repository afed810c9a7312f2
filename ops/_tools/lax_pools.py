"""Recognises lax's pooling, and its gradient, where handgrad's is faster."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import primitives

from .._core import faults
from .._core.choice import Choice
from .._core.pool_axes import Sliding
from .._core.runs import Stencil
from .._core.sharding import vary_together
from .._core.stand_in import Question, standing_in
from ..pooling import largest, routed, weighted_sums
from .call import Call

_MAX, _SUM = primitives.reduce_window_max_p, primitives.reduce_window_sum_p
_MAX_GRADIENT = primitives.select_and_scatter_add_p
# With fewer channels than this, lax's pools are as fast.
MIN_CHANNELS = 8


@dataclasses.dataclass(frozen=True)
class _Undivided(Sliding):
    @property
    def key(self) -> str:
        return f"{super().key} undivided"

    def divisors(self, xp: Any) -> np.ndarray:
        return xp.ones(self.outputs, int)


class LaxPool(NamedTuple):
    original: Question
    stencil: Stencil
    channel_axis: int


def recognise(call: Call, choice: Choice) -> LaxPool | None:
    """None if it should stay lax's."""
    primitive, params = call.primitive, call.params
    if primitive not in (_MAX, _SUM, _MAX_GRADIENT) or params.get("select_prim", lax.ge_p) is not lax.ge_p:
        return None
    types = call.types()
    x, y = types[-2], types[0 if primitive is _MAX_GRADIENT else -1]
    padding = [(int(low), int(high)) for low, high in params["padding"]] if _is_plain(x, y, params) else []
    moves = zip(x.shape, y.shape, params["window_dimensions"], params["window_strides"], padding)
    kind = _Undivided if primitive is _SUM else Sliding
    axes = [kind(n, m, int(kernel), int(stride), 1, pair) for n, m, kernel, stride, pair in moves]
    moving = [index for index, axis in enumerate(axes) if axis != kind(axis.inputs, axis.inputs, 1, 1)]
    if not moving:
        return None
    # Moving the channels last pays for a maximum, but not for a sum.
    channel_axis = x.ndim - 1 if moving[-1] < x.ndim - 1 else -1 if primitive is _SUM else moving[0] - 1
    spatial = tuple(axis for index, axis in enumerate(axes) if index >= moving[0] and index != channel_axis)
    if channel_axis < 0 or x.shape[channel_axis] < MIN_CHANNELS or len(spatial) > 3:
        return None
    if any(min(axis.padding) < 0 or axis.shortened().runs(np).count.min() < 1 for axis in spatial):
        return None
    return LaxPool(
        call.question(),
        Stencil(spatial, choice, "avg_pool" if primitive is _SUM else "max_pool"),
        channel_axis,
    )


def _is_plain(x: Any, y: Any, params: dict[str, Any]) -> bool:
    sizes = (*x.shape, *y.shape, *params["window_dimensions"], *params["window_strides"])
    return (
        jnp.issubdtype(x.dtype, jnp.floating)
        and x.dtype.itemsize > 1
        and all(isinstance(n, int | np.integer) and n > 0 for n in sizes)
        and not x.sharding.mesh.explicit_axes
        and {*params.get("base_dilation", ()), *params.get("window_dilation", ())} <= {1}
    )


@functools.partial(jax.jit, static_argnums=0)
def run(pool: LaxPool, *operands: Array) -> Array:
    *dy, x = vary_together(*(jnp.moveaxis(operand, pool.channel_axis, -1) for operand in operands))
    if pool.original.primitive is _MAX_GRADIENT:
        result = routed.bind(pool.stencil.transpose(), *dy, faults.settled(lax.stop_gradient(x)))
    else:
        result = (largest if pool.original.primitive is _MAX else weighted_sums)(pool.stencil, x)
    return standing_in(jnp.moveaxis(result, -1, pool.channel_axis), pool.original)
