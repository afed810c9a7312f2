"""Folds an inference-mode batch norm into the convolution before it."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .._core import checks
from .._core.autodiff import hand_derived
from .._core.layout import kernel_axes, weight_rank
from .._core.sharding import vary_together
from .batch import BatchNormStats, split_stats


def fold_batch_norm(
    weight: ArrayLike,
    bias: ArrayLike | None,
    scale: ArrayLike | None,
    shift: ArrayLike | None,
    stats: BatchNormStats,
    *,
    eps: ArrayLike = 1e-5,
    transposed: bool = False,
    groups: int = 1,
    kernel_layout: str | None = None,
) -> tuple[Array, Array]:
    """Returns one convolution that equals a convolution followed by `batch_norm(training=False)`.

    Args:
        weight: The convolution's weight, as `conv` or `conv_transpose` takes it.
        bias: The convolution's bias, `(Cout,)` or `None`.
        scale: The batch norm's scale, `(Cout,)` or `None`.
        shift: The batch norm's bias, `(Cout,)` or `None`.
        stats: The batch norm's running statistics.
        eps: The batch norm's `eps`.
        transposed: Whether `weight` is for `conv_transpose`.
        groups, kernel_layout: The convolution's.

    Returns:
        A weight with `weight`'s shape and a `(Cout,)` bias, each in the dtype that it came in.

    Example:
        >>> stats = ops.BatchNormStats(mean=jnp.array([1.0]), var=jnp.array([4.0]))
        >>> weight, bias = ops.fold_batch_norm(jnp.ones((1, 1, 2)), None, None, None, stats, eps=0)
        >>> weight.round(3).tolist(), bias.round(3).tolist()
        ([[[0.5, 0.5]]], [-0.5])
    """
    weight, transposed = checks.as_float_array("weight", weight), checks.as_flag("transposed", transposed)
    axes = kernel_axes(kernel_layout, weight_rank(weight.shape), transposed)
    groups, eps = checks.as_int("groups", groups, 1), checks.as_scalar("eps", eps, 0, math.inf)
    *_, per_group, whole = (weight.shape[axis] for axis in axes)
    if whole % groups:
        raise ValueError(f"groups={groups} must divide the {whole} channels of weight {weight.shape}")
    channels = per_group * groups if transposed else whole
    hint = f"; check transposed={transposed}, groups={groups} and kernel_layout={kernel_layout!r}"

    def vector(name: str, value: ArrayLike | None, default: float | None = None) -> Array:
        if value is None and default is not None:
            return jnp.full(channels, default, weight.dtype)
        array = checks.as_real_array(name, value)
        checks.require_per_channel(name, array, channels, f"output channel of weight {weight.shape}", hint)
        return array

    mean, var = split_stats(stats)
    vectors = [vector("bias", bias, 0), vector("scale", scale, 1), vector("shift", shift, 0)]
    vectors += [vector("stats.mean", mean), vector("stats.var", var)]
    wide = checks.wide_dtype(weight, *vectors)
    old_bias, scale, shift, mean, var = (v.astype(wide) for v in vectors)
    gain = _gain(None, *vary_together(scale, var + eps.astype(wide)))

    # When transposed, an output channel is a row of the weight within its group's block of columns.
    factors = jnp.repeat(gain.reshape(groups, per_group).T, whole // groups, axis=1) if transposed else gain
    factors = lax.broadcast_to_rank(factors, weight.ndim).transpose(np.argsort(axes))
    bias_dtype = vectors[0].dtype if jnp.issubdtype(vectors[0].dtype, jnp.floating) else weight.dtype
    folded_bias = (old_bias - mean) * gain + shift
    return (weight.astype(wide) * factors).astype(weight.dtype), folded_bias.astype(bias_dtype)


# gain = scale * var^(-1/2),  so  dscale = dgain * var^(-1/2)  and  dvar = -dgain * gain / (2 var).
# The folded weight and bias are plain products with it.
_gain = hand_derived(
    lambda _, scale, var: scale * lax.rsqrt(var),
    lambda _, inputs, gain, dgain: [dgain * lax.rsqrt(inputs[1]), dgain * (-gain / (2 * inputs[1]))],
)
