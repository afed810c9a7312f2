"""Named layers over flat dicts: `Plan` declares their tensors, and `Layers` applies them."""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .. import ops

Tensors = dict[str, Array]
AxisName = Hashable | None
Shape = tuple[int, ...]


class Plan:
    """The names, shapes and starting values of a model's tensors, in PyTorch's axis orders."""

    def __init__(self) -> None:
        self.shapes: dict[str, Shape] = {}
        self._deviations: dict[str, float] = {}
        self._constants: dict[str, float] = {}

    def weight(self, name: str, shape: Shape, *, std: float | None = None, bias: int = 0) -> None:
        """A normal weight, at He's deviation unless `std` is given, and a zero bias of `bias` values."""
        self.shapes[f"{name}.weight"] = shape
        self._deviations[f"{name}.weight"] = math.sqrt(2 / math.prod(shape[1:])) if std is None else std
        if bias:
            self._constant(f"{name}.bias", bias, 0.0)

    def norm(self, name: str, channels: int, *, scale: float = 1.0) -> None:
        for part, value in {"weight": scale, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}.items():
            self._constant(f"{name}.{part}", channels, value)

    def draw(self, key: Array) -> tuple[Tensors, Tensors]:
        """Returns float32 `(params, state)`."""
        sizes = [math.prod(self.shapes[name]) for name in self._deviations]

        @jax.jit
        def carve(noise: Array) -> Tensors:
            pieces = zip(self._deviations.items(), jnp.split(noise, np.cumsum(sizes)[:-1]))
            return {name: std * piece.reshape(self.shapes[name]) for (name, std), piece in pieces}

        # One draw for all weights: a draw per shape would compile the generator once per shape.
        tensors = carve(jax.random.normal(key, (sum(sizes),), jnp.float32))
        for name, value in self._constants.items():
            tensors[name] = jax.device_put(np.full(self.shapes[name], value, np.float32))
        return split_state(tensors)

    def _constant(self, name: str, size: int, value: float) -> None:
        self.shapes[name], self._constants[name] = (size,), value


class Layers:
    """One forward pass, computed in its input's dtype. `state` gathers the new running statistics."""

    def __init__(
        self, params: Tensors, state: Tensors, training: bool, axis_name: AxisName, mask: ArrayLike | None
    ) -> None:
        self.params, self.state = params, dict(state)
        self.training, self.axis_name, self.mask = training, axis_name, mask

    def input(self, x: ArrayLike, *sizes: int | str) -> Array:
        """Checks `x` against `(N, *sizes)`, where a string stands for any size, and zeroes masked rows."""
        x = jnp.asarray(x)
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise TypeError(f"the input must be floating-point, not {x.dtype}: scale the pixels first")
        if x.ndim != len(sizes) + 1 or any(isinstance(n, int) and n != m for n, m in zip(sizes, x.shape[1:])):
            expected = ", ".join(map(str, ("N", *sizes)))
            raise ValueError(
                f"the input has shape {x.shape}, but these weights take ({expected}), channels last"
            )
        if self.mask is not None and np.shape(self.mask) != x.shape[:1]:
            raise ValueError(f"mask has shape {np.shape(self.mask)}, but the batch needs {x.shape[:1]}")
        return zero_masked(x, self.mask)

    def conv(self, name: str, x: Array, **options: Any) -> Array:
        """Pads by half the kernel on both sides, unless told otherwise."""
        weight, bias = self._weight_and_bias(name)
        return ops.conv(x, weight, bias, **_conv_options(x, weight) | options)

    def conv_norm(self, name: str, x: Array, stride: int = 1, dilation: int = 1) -> Array:
        """A convolution and its batch norm. One that has a bias has had its norm folded in."""
        weight = self.params[f"{name}.weight"]
        options = _conv_options(x, weight, dilation) | {"stride": stride, "dilation": dilation}
        if f"{name}.bias" in self.params:
            return self.conv(name, x, **options)
        return self._normalise(norm_after(name), ops.conv_batch_norm, x, weight, **options)

    def conv_transpose(self, name: str, x: Array, **options: Any) -> Array:
        weight, bias = self._weight_and_bias(name)
        return ops.conv_transpose(x, weight, bias, layout="channels_last", dtype=x.dtype, **options)

    def norm(self, name: str, x: Array) -> Array:
        return self._normalise(name, ops.sync_batch_norm, x, layout="channels_last")

    def _normalise(self, name: str, operator: Callable[..., Any], *operands: Array, **options: Any) -> Array:
        mean, var = f"{name}.running_mean", f"{name}.running_var"
        y, stats = operator(
            *operands,
            *self._weight_and_bias(name),
            ops.BatchNormStats(self.state[mean], self.state[var]),
            axis_name=self.axis_name,
            training=self.training,
            unbiased=True,
            mask=self.mask,
            **options,
        )
        self.state[mean], self.state[var] = stats
        return y

    def dense(self, name: str, x: Array) -> Array:
        return at_least_float32(x) @ self.params[f"{name}.weight"].T + self.params[f"{name}.bias"]

    def _weight_and_bias(self, name: str) -> tuple[Array, Array | None]:
        return self.params[f"{name}.weight"], self.params.get(f"{name}.bias")


def norm_after(conv: str) -> str:
    """Every model names a convolution's batch norm in this way."""
    return conv.replace("conv", "bn").replace("downsample.0", "downsample.1")


def fold_norms(params: Tensors, state: Tensors, transposed: bool = False) -> Tensors:
    """`params` with each batch norm folded into the weight of its convolution, and a new bias."""
    folded = dict(params)
    for conv in (name.removesuffix(".weight") for name in params if name.endswith(".weight")):
        if (norm := norm_after(conv)) != conv and f"{norm}.weight" in params:
            scale, shift = folded.pop(f"{norm}.weight"), folded.pop(f"{norm}.bias")
            stats = ops.BatchNormStats(state[f"{norm}.running_mean"], state[f"{norm}.running_var"])
            folded[f"{conv}.weight"], folded[f"{conv}.bias"] = ops.fold_batch_norm(
                params[f"{conv}.weight"], None, scale, shift, stats, transposed=transposed
            )
    return folded


def _conv_options(x: Array, weight: Array, dilation: int = 1) -> dict[str, Any]:
    padding, groups = [size // 2 * dilation for size in weight.shape[2:]], x.shape[-1] // weight.shape[1]
    return {"padding": padding, "groups": groups, "layout": "channels_last", "dtype": x.dtype}


def zero_masked(x: Array, mask: ArrayLike | None) -> Array:
    return x if mask is None else jnp.where(jnp.expand_dims(mask, tuple(range(1, x.ndim))), x, 0)


def at_least_float32(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def split_state(tensors: Mapping[str, Array]) -> tuple[Tensors, Tensors]:
    """Parts trained parameters from running statistics."""
    state = {name: x for name, x in tensors.items() if name.endswith((".running_mean", ".running_var"))}
    return {name: x for name, x in tensors.items() if name not in state}, state


def require_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int | np.integer) or size < 1:
            raise ValueError(f"{name} must be a positive integer, not {size!r}")
