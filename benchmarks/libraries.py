"""The layers of `networks.py` in handgrad, plain JAX, Flax and PyTorch, over one list of weights.

Weights are float32, made in call order, as Flax holds them: `(*kernel, in / groups, out)`. Channels-first
libraries get them in PyTorch's order. A layer computes in its input's dtype.
"""

import importlib.util
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks import pytorch
from benchmarks.timing import normal
from handgrad import ops

HAS_FLAX = importlib.util.find_spec("flax") is not None


class Library:
    relu: Any = staticmethod(jax.nn.relu)
    relu6: Any = staticmethod(jax.nn.relu6)
    silu: Any = staticmethod(jax.nn.silu)
    layout = "channels_last"

    def __init__(self, weights: Iterable[Any], stats: Iterable[Any], axis_name: str | None = None) -> None:
        self.weights, self.old_stats, self.stats = iter(weights), iter(stats), list[Any]()
        self.axis_name, self.channel_axis = axis_name, -1 if self.layout == "channels_last" else 1

    def conv(self, x: Any, width: int, k: int, stride: int = 1, groups: int = 1) -> Any:
        raise NotImplementedError

    def norm(self, x: Any) -> Any:
        raise NotImplementedError

    def conv_norm(self, x: Any, width: int, k: int, stride: int = 1, groups: int = 1) -> Any:
        return self.norm(self.conv(x, width, k, stride, groups))

    def max_pool(self, x: Any) -> Any:
        return lax.reduce_window(
            x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), [(0, 0), (1, 1), (1, 1), (0, 0)]
        )

    def pool(self, x: Any) -> Any:
        return x.mean((1, 2) if self.channel_axis == -1 else (2, 3), keepdims=True)

    def concatenate(self, *parts: Any) -> Any:
        return jnp.concatenate(parts, self.channel_axis)

    def block(self, function: Any, x: Any, *options: Any) -> Any:
        """`function(self, x, *options)`: a part of a network that a user might checkpoint."""
        return function(self, x, *options)


class Handgrad(Library):
    def conv(self, x: Any, width: int, k: int, stride: int = 1, groups: int = 1) -> Any:
        return ops.conv(x, next(self.weights), **self._options(x, k, stride, groups))

    def up(self, x: Any, width: int, k: int) -> Any:
        return ops.conv_transpose(
            x, jnp.flip(next(self.weights), range(x.ndim - 2)), **self._options(x, k, 2, 1)
        )

    def norm(self, x: Any) -> Any:
        arrays = x, *next(self.weights), next(self.old_stats)
        y, stats = ops.sync_batch_norm(*arrays, training=True, axis_name=self.axis_name, layout=self.layout)
        self.stats.append(stats)
        return y

    def group_norm(self, x: Any, groups: int) -> Any:
        return ops.group_norm(x, groups, *next(self.weights), layout=self.layout)

    def _options(self, x: Any, k: int, stride: int, groups: int) -> dict[str, Any]:
        kernel_layout = "DHW"[5 - x.ndim :] + "IO" if self.layout == "channels_last" else None
        sliding = {"stride": stride, "padding": (k - 1) // 2, "groups": groups}
        return sliding | {"layout": self.layout, "kernel_layout": kernel_layout, "dtype": x.dtype}


class ChannelsFirst(Handgrad):
    """handgrad's default layouts, for images and kernels, which are PyTorch's."""

    layout = "channels_first"

    def up(self, x: Any, width: int, k: int) -> Any:
        return ops.conv_transpose(x, next(self.weights), **self._options(x, k, 2, 1))


class Lax(Library):
    """What a user without Flax would write."""

    def conv(self, x: Any, width: int, k: int, stride: int = 1, groups: int = 1) -> Any:
        weight, padding = next(self.weights).astype(x.dtype), [((k - 1) // 2,) * 2] * 2
        numbers = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(x, weight, (stride, stride), padding, None, None, numbers, groups)

    def up(self, x: Any, width: int, k: int) -> Any:
        return lax.conv_transpose(x, next(self.weights).astype(x.dtype), (2, 2), "SAME")

    def norm(self, x: Any) -> Any:
        (scale, bias), old, wide = next(self.weights), next(self.old_stats), x.astype(np.float32)
        mean = wide.mean((0, 1, 2))
        var = (wide**2).mean((0, 1, 2)) - mean**2
        self.stats.append(ops.BatchNormStats(0.9 * old.mean + 0.1 * mean, 0.9 * old.var + 0.1 * var))
        return ((wide - mean) * (lax.rsqrt(var + 1e-5) * scale) + bias).astype(x.dtype)


class Flax(Library):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.nn = importlib.import_module("flax.linen")

    def conv(self, x: Any, width: int, k: int, stride: int = 1, groups: int = 1) -> Any:
        options = {"feature_group_count": groups, "use_bias": False, "dtype": x.dtype}
        layer = self.nn.Conv(width, (k,) * (x.ndim - 2), stride, (k - 1) // 2, **options)
        return layer.apply({"params": {"kernel": next(self.weights)}}, x)

    def up(self, x: Any, width: int, k: int) -> Any:
        rank = x.ndim - 2
        layer = self.nn.ConvTranspose(width, (k,) * rank, (2,) * rank, use_bias=False, dtype=x.dtype)
        return layer.apply({"params": {"kernel": next(self.weights)}}, x)

    def norm(self, x: Any) -> Any:
        params = dict(zip(("scale", "bias"), next(self.weights)))
        variables = {"params": params, "batch_stats": next(self.old_stats)._asdict()}
        layer = self.nn.BatchNorm(
            use_running_average=False, momentum=0.9, dtype=x.dtype, axis_name=self.axis_name
        )
        y, new = layer.apply(variables, x, mutable="batch_stats")
        self.stats.append(ops.BatchNormStats(**new["batch_stats"]))
        return y

    def group_norm(self, x: Any, groups: int) -> Any:
        options = {"epsilon": 1e-5, "dtype": x.dtype}
        is_instance = groups == x.shape[-1]
        layer = self.nn.InstanceNorm(**options) if is_instance else self.nn.GroupNorm(groups, **options)
        return layer.apply({"params": dict(zip(("scale", "bias"), next(self.weights)))}, x)


class FlaxInBlocks(Flax):
    """With a `jax.checkpoint` around each block."""

    def block(self, function: Any, x: Any, *options: Any) -> Any:
        def with_stats(x: Any) -> Any:
            inner = Flax(self.weights, self.old_stats, self.axis_name)
            return function(inner, x, *options), inner.stats

        y, stats = jax.checkpoint(with_stats)(x)
        self.stats += stats
        return y


class Initialiser(Library):
    """Follows only the channel counts, and records the weights and statistics that a network needs."""

    relu = relu6 = silu = max_pool = staticmethod(lambda x: x)

    def __init__(self, network: Any, shape: tuple[int, ...]) -> None:
        super().__init__([], [])
        self.made, self.transposed = list[Any](), set[int]()
        network(self, np.zeros((1,) * (len(shape) - 1) + shape[-1:]))

    def conv(self, x: Any, width: int, k: int, stride: int = 1, groups: int = 1) -> Any:
        inputs, rank = x.shape[-1] // groups, x.ndim - 2
        self.made.append(normal(*(k,) * rank, inputs, width) / np.float32(k**rank * inputs) ** 0.5)
        return np.zeros((*x.shape[:-1], width))

    def up(self, x: Any, width: int, k: int) -> Any:
        self.transposed.add(len(self.made))
        return self.conv(x, width, k)

    def norm(self, x: Any) -> Any:
        self.stats.append(ops.BatchNormStats(*np.float32([[0], [1]]).repeat(x.shape[-1], 1)))
        return self.group_norm(x, 1)

    def group_norm(self, x: Any, groups: int) -> Any:
        self.made.append((np.ones(x.shape[-1], np.float32), np.zeros(x.shape[-1], np.float32)))
        return x

    def weights_for(self, library: type[Library]) -> list[Any]:
        return self.made if library.layout == "channels_last" else self.for_pytorch(self.made)

    def tensors(self, last: bool) -> tuple[list[Any], list[Any]]:
        """The weights and statistics for `PyTorch`."""
        weights = jax.tree.map(lambda array: pytorch.tensor(array, last), self.for_pytorch(self.made))
        return weights, [[pytorch.tensor(part).detach() for part in pair] for pair in self.stats]

    def for_pytorch(self, weights: list[Any]) -> list[Any]:
        """Weights, or their gradients, in PyTorch's axis orders."""

        def convert(index: int, weight: Any) -> Any:
            if isinstance(weight, tuple):
                return weight
            up = index in self.transposed
            return weight[::-1, ::-1].transpose(2, 3, 0, 1) if up else weight.transpose(3, 2, 0, 1)

        return [convert(*item) for item in enumerate(jax.device_get(weights))]


class PyTorch(Library):
    layout = "channels_first"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.functional = pytorch.torch.nn.functional
        self.relu, self.relu6 = self.functional.relu_, self.functional.relu6

    def conv(self, x: Any, width: int, k: int, stride: int = 1, groups: int = 1) -> Any:
        return self.functional.conv2d(
            x, next(self.weights).to(x.dtype), None, stride, (k - 1) // 2, 1, groups
        )

    def up(self, x: Any, width: int, k: int) -> Any:
        return self.functional.conv_transpose2d(x, next(self.weights).to(x.dtype), None, 2, k // 2 - 1)

    def norm(self, x: Any) -> Any:
        return self.functional.batch_norm(x, *next(self.old_stats), *next(self.weights), True)

    def max_pool(self, x: Any) -> Any:
        return self.functional.max_pool2d(x, 3, 2, 1)

    def concatenate(self, *parts: Any) -> Any:
        return pytorch.torch.cat(parts, 1)
