"""The step that every norm shares: from x and its moments to y, and its gradients."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._core import xla
from .._core.autodiff import hand_derived
from .._core.peers import Peers
from .._core.sharding import vary_together
from .._methods.choice import Choice
from .moments.pooling import Moments
from .reduction import Reduction
from .sums import sum_both


class Source(NamedTuple):
    """Where the moments came from."""

    choice: Choice
    operator: str
    measured: bool  # on this x, so that gradients pass through them
    peers: Peers | None  # whose x count too
    group_total: Callable[[Array], Array] | None = None  # sums over the channels that share their moments
    stores_cotangent: bool = False  # see `xla.stored_once`


def normalise(source: Source, x: Array, scale: Array, bias: Array, moments: Moments, eps: Array) -> Array:
    """`(x - mean) / sqrt(var + eps) * scale + bias`. All have x's rank, and `bias` has `scale`'s shape."""
    r = lax.rsqrt(jnp.where(moments.count > 0, moments.var + eps.astype(moments.var.dtype), 1))
    inputs: Sequence[Array] = x, scale, bias, moments.pivot, moments.offset, r, moments.count
    # A result differs between peers even where their x does not.
    inputs = vary_together(*inputs, source.peers.index())[:-1] if source.peers else vary_together(*inputs)
    return _operator(source, *inputs)[0]


class Centred(NamedTuple):
    """`c = x - mean`, which is never stored: each use takes it afresh from x."""

    x: Array
    pivot: Array
    offset: Array

    def affine(self, gain: Array, shift: Array) -> Array:
        """c * gain + shift"""
        return self._about(self.pivot) * gain + (shift - self.offset * gain)

    def sums(self, dy: Array, reduction: Reduction) -> tuple[Array, Array]:
        """Σ dy and Σ dy c"""
        pivot = xla.unshared(self.pivot) if reduction.choice.allows_hints else self.pivot
        dy_sum, about_pivot = sum_both(reduction, dy, dy * self._about(pivot))
        return dy_sum, about_pivot - dy_sum * self.offset

    def unit_affine(self, r: Array, slope: Array, shift: Array) -> Array:
        """(c r) * slope + shift, in that order: for widely spread data, r * slope underflows"""
        return self._about(self.pivot) * r * slope + (shift - self.offset * r * slope)

    def _about(self, pivot: Array) -> Array:
        return self.x.astype(pivot.dtype) - lax.stop_gradient(pivot)


def _forward(
    _: Source, x: Array, scale: Array, bias: Array, pivot: Array, offset: Array, r: Array, count: Array
) -> tuple[Array, Array, Array]:
    """Returns `offset` and `r` too: as outputs they depend on x, which higher derivatives need."""
    return Centred(x, pivot, offset).affine(scale * r, bias).astype(x.dtype), offset, r


# With c = x - mean and r = (var + eps)^(-1/2),  y = c r scale + bias.  Summing over what each is shared by,
#
#     dbias = Σ dy                   dmean = -Σ dy r scale
#     dscale = Σ dy c r              dr = Σ dy c scale
#
# and dx = dy r scale. If they were measured on x, then mean = Σ x / n and r also pass their gradients on.
# As ∂r/∂x = -r³ c / n,
#
#     dx += (dmean - (c r) r² dr) / n            r³ on its own would underflow for widely spread data
#
# Each peer holds a copy of the pooled mean and r, so dmean and dr are first summed over the peers.
# So does each channel of a group.
def _gradients(
    source: Source, inputs: Sequence[Array], outputs: Sequence[Array], cotangents: Sequence[Array]
) -> list[Array | None]:
    (x, scale, _, pivot, _, _, count), (_, offset, r), (dy, dmean, dr) = inputs, outputs, cotangents
    c, dy = Centred(x, pivot, offset), dy.astype(r.dtype)
    shared = tuple(axis for axis in range(x.ndim) if scale.shape[axis] == 1 and r.shape[axis] == 1)
    dy_sum, dy_dot_c = c.sums(dy, Reduction.over(shared, x, source.choice, source.operator))
    dbias, dscale = _sum_like(scale, dy_sum), _sum_like(scale, dy_dot_c * r)
    dmean, dr = dmean - _sum_like(r, dy_sum * (scale * r)), dr + _sum_like(r, dy_dot_c * scale)
    dx = (xla.stored_once(cotangents[0]).astype(r.dtype) if source.stores_cotangent else dy) * (scale * r)
    if source.measured:
        pooled = map(source.group_total, (dmean, dr)) if source.group_total else (dmean, dr)
        dx += c.unit_affine(r, *_through_moments(source.peers, count, r, *pooled))
    return [dx.astype(x.dtype), dscale, dbias, None, dmean, dr, None]


def _through_moments(
    peers: Peers | None, count: Array, r: Array, dmean: Array, dr: Array
) -> tuple[Array, Array]:
    """The `slope` and `shift` of what the moments add to dx, which is `(c r) * slope + shift`."""
    if peers:
        dmean, dr = peers.total(jnp.stack([dmean, dr]))
    share = 1 / jnp.maximum(count, 1)
    return dr * r * r * -share, dmean * share


def _sum_like(target: Array, array: Array) -> Array:
    return array.sum([axis for axis, size in enumerate(target.shape) if size == 1], keepdims=True)


_operator = hand_derived(_forward, _gradients)
