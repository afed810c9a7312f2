"""Hints that steer the compiler. None changes a result.

Each says what goes wrong without it, and on which versions. "All" is 0.10 to 0.12.
"""

import os
import re
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core.faults import unfused

# JAX 0.10, CPU. A narrow 2-D convolution runs on one thread, and one without padding is slow.
CPU_CONVOLUTION_IS_WEAK = jax.__version_info__ < (0, 11)


def fuses_convolutions() -> bool:
    """Which of its two pipelines XLA uses for a GPU. The newer one takes more forms to cuDNN as they are."""
    flags = re.findall(r"--xla_gpu_experimental_enable_conv_fusion\b=?(\w*)", os.environ.get("XLA_FLAGS", ""))
    return flags[-1].lower() not in ("false", "0") if flags else jax.__version_info__ >= (0, 12, 2)


def as_written(array: Array) -> Array:
    """Keeps the operation that made `array` from being merged with the one that uses it.

    All versions. XLA folds a transpose into a product, padding into a convolution or a reversal into
    another, also where it has a quicker kernel for the form that was written.
    """
    return lax.optimization_barrier(array)


def transposed_alone(array: Array, axes: Sequence[int]) -> Array:
    """A transposed copy, made by a kernel of its own.

    All versions, CPU. Fused with anything, even a reshape, a transpose takes up to three times as long.
    """
    transposed = array.transpose(axes)
    return unfused(jnp.ravel, transposed).reshape(transposed.shape)


def interleave(arrays: Sequence[Array]) -> Array:
    """`jnp.stack(arrays, -1)`.

    All versions, CPU. A concatenation runs on one thread, and computes each of its parts on its own.
    """
    result, *others = (array[..., None] for array in arrays)
    for number, array in enumerate(others, 1):
        result = jnp.where(lax.iota("int32", len(arrays)) == number, array, result)
    return result


def afresh(saved: Array, cotangent: Array) -> Array:
    """A copy of `saved` that cannot be made before `cotangent`.

    All versions, CPU. If `saved` is a cheap function of one stored array, such as a norm and an activation,
    XLA makes the copy from that array, and need not keep `saved` for the backward pass.
    """
    always = lax.optimization_barrier(True) | jnp.isnan(cotangent[(0,) * cotangent.ndim])  # but XLA must look
    return jnp.where(always, saved, 0)


def widened_for(user: Array, array: Array) -> Array:
    """`array` in the dtype of `user`, converted for that use alone.

    All versions, TPU. Inside a branch, XLA stores a converted array that has several uses.
    """
    return (
        array if array.dtype == user.dtype else lax.optimization_barrier((array, user))[0].astype(user.dtype)
    )
