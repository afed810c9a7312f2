"""Everything that steers the compiler, or works around JAX. None of it changes the mathematics.

Each entry says what goes wrong without it, and on which versions. "All" is 0.10 to 0.12.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad

from .platform import PerPlatform

Function = Callable[..., Any]

_BEFORE_0_11 = jax.__version_info__ < (0, 11)

# JAX 0.10, CPU. A narrow 2-D convolution runs on one thread, and one without padding is slow.
CPU_CONVOLUTION_IS_WEAK = _BEFORE_0_11
# JAX 0.10, CPU. A batch of small matrix products shares the threads badly.
CPU_BATCHED_PRODUCT_IS_WEAK = _BEFORE_0_11


def lasting(add_jvp: Callable[[Function], Function], function: Function) -> Function:
    """`add_jvp(function)`, with a `custom_jvp` that outlasts a `scan`. The first argument is static.

    JAX 0.10 and 0.11. Differentiating a `scan` strips each `custom_jvp` in its body, so the next forward
    derivative would meet a bare `custom_vjp`. A second copy is safe inside a checkpoint.
    """
    if jax.__version_info__ >= (0, 12):
        return add_jvp(function)
    return add_jvp(jax.checkpoint(add_jvp(function), prevent_cse=False, static_argnums=0))


def as_written(array: Array) -> Array:
    """Keeps the operation that made `array` from being merged with the one that uses it.

    All versions. XLA folds a transpose into a product, padding into a convolution or a reversal into
    another, also where it has a quicker kernel for the form that was written.
    """
    return lax.optimization_barrier(array)


def unfused(function: Callable[..., Array], *operands: Any) -> Array:
    """Calls `function` apart from the code around it.

    All versions, CPU. XLA recomputes an operand at every tap that reads it, and holds each loop's buffers
    from the program's start. Optimization barriers are gone by the time JAX 0.10's compiler fuses, but a
    branch that it cannot decide is not.
    """
    function = jax.jit(function, inline=True)  # traced once, for the shape and for the branch
    result = function.eval_shape(*operands)
    always = lax.optimization_barrier(True)
    return lax.cond(always, function, lambda *_: jnp.zeros(result.shape, result.dtype), *operands)


def widened_for(user: Array, array: Array) -> Array:
    """`array` in the dtype of `user`, converted for that use alone.

    All versions, TPU. Inside a branch, XLA stores a converted array that has several uses.
    """
    return (
        array if array.dtype == user.dtype else lax.optimization_barrier((array, user))[0].astype(user.dtype)
    )


def widened_as_stored(array: Array, dtype: Any) -> Array:
    """`array` in a wider dtype, with the values that it would have had in memory.

    All versions. Inside a fusion, XLA may skip the rounding to a narrow type.
    """
    narrow = jnp.finfo(array.dtype)
    return (
        array
        if array.dtype == dtype
        else lax.reduce_precision(array.astype(dtype), narrow.nexp, narrow.nmant)
    )


def per_element_of(array: Array, value: Array) -> Array:
    """`value` in the shape of `array`, and NaN where that is.

    All versions, CPU. If a known scalar multiplies a large array twice, XLA stores it at that size.
    """
    return jnp.where(jnp.isnan(array), array, value)


def summed_apart(dy: Array) -> Array:
    """A cotangent whose plain sum is to have a kernel of its own.

    JAX 0.12, GPU. XLA stores a 16-bit cotangent that an activation has masked. It takes `Σ dy x` while it
    does so, and saves a pass over x, but only if that sum has not been paired with `Σ dy`.
    """
    return _barrier_on_gpu(None, dy)[0] if dy.dtype.itemsize < 4 else dy


def unshared(value: Array, use: str) -> Array:
    """`value`, as a constant that XLA takes for another one in each of `_USES`.

    All versions, CPU. XLA stores a large `x - value` that has several uses, but fuses one with a single use
    into its pass over x. It may also compute `value` anew there, with another rounding. It can do neither
    through a division by a number that it does not know. A GPU and a TPU get `value` itself.
    """
    return _opaque_division(0.5 ** _USES.index(use), lax.stop_gradient(value))[0]


_USES = ("moments", "forward", "dot", "gradient")
_opaque_division = PerPlatform(
    "handgrad_opaque_division",
    lambda _, value: [value],
    cpu=lambda by, value: [value * by / lax.optimization_barrier(jnp.full(value.shape, by, value.dtype))],
    gpu=lambda _, value: [value],
    tpu=lambda _, value: [value],
)
_barrier_on_gpu = PerPlatform(
    "handgrad_barrier_on_gpu",
    lambda _, value: [value],
    cpu=lambda _, value: [value],
    gpu=lambda _, value: [lax.optimization_barrier(value)],
    tpu=lambda _, value: [value],
)
ad.deflinear2(
    _barrier_on_gpu.primitive,
    lambda cts, _, options: _barrier_on_gpu(options, *map(ad.instantiate_zeros, cts)),
)
