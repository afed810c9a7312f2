"""The layers of `networks.py` in handgrad, Flax and PyTorch, over one list of weights.

Weights are made in call order, as Flax holds them: `(k, k, in / groups, out)`.
"""

from collections.abc import Iterable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import pytorch
from benchmarks.timing import normal
from handgrad import ops

LAYOUT = {"layout": "channels_last"}


class Handgrad:
    relu = staticmethod(jax.nn.relu)

    def __init__(self, weights: Iterable[Any], stats: Iterable[Any]) -> None:
        self.weights, self.old_stats, self.stats = iter(weights), iter(stats), list[Any]()

    def conv(self, x: Any, width: int, k: int, stride: int = 1, groups: int = 1) -> Any:
        options = {"stride": stride, "padding": (k - 1) // 2, "groups": groups}
        return ops.conv(x, next(self.weights), kernel_layout="HWIO", **options, **LAYOUT)

    def up(self, x: Any, width: int, k: int) -> Any:
        weight = next(self.weights)[::-1, ::-1]
        return ops.conv_transpose(x, weight, stride=2, padding=k // 2 - 1, kernel_layout="HWIO", **LAYOUT)

    def norm(self, x: Any) -> Any:
        y, stats = ops.batch_norm(x, *next(self.weights), next(self.old_stats), training=True, **LAYOUT)
        self.stats.append(stats)
        return y

    def pool(self, x: Any) -> Any:
        return x.mean((1, 2), keepdims=True)

    def concatenate(self, *parts: Any) -> Any:
        return jnp.concatenate(parts, -1)


class Flax(Handgrad):
    def conv(self, x: Any, width: int, k: int, stride: int = 1, groups: int = 1) -> Any:
        layer = nn.Conv(width, (k, k), stride, (k - 1) // 2, feature_group_count=groups, use_bias=False)
        return layer.apply({"params": {"kernel": next(self.weights)}}, x)

    def up(self, x: Any, width: int, k: int) -> Any:
        layer = nn.ConvTranspose(width, (k, k), (2, 2), use_bias=False)
        return layer.apply({"params": {"kernel": next(self.weights)}}, x)

    def norm(self, x: Any) -> Any:
        params = dict(zip(("scale", "bias"), next(self.weights)))
        variables = {"params": params, "batch_stats": next(self.old_stats)._asdict()}
        y, new = nn.BatchNorm(use_running_average=False, momentum=0.9).apply(
            variables, x, mutable="batch_stats"
        )
        self.stats.append(ops.BatchNormStats(**new["batch_stats"]))
        return y


class Initialiser(Handgrad):
    """Follows only the channel counts, and records the weights and statistics that a network needs."""

    def __init__(self) -> None:
        self.made, self.transposed, self.stats = list[Any](), set[int](), []

    def conv(self, x: Any, width: int, k: int, stride: int = 1, groups: int = 1) -> Any:
        inputs = x.shape[-1] // groups
        self.made.append(normal(k, k, inputs, width) / np.float32(k * inputs**0.5))
        return np.zeros((1, 1, 1, width))

    def up(self, x: Any, width: int, k: int) -> Any:
        self.transposed.add(len(self.made))
        return self.conv(x, width, k)

    def norm(self, x: Any) -> Any:
        self.made.append((np.ones(x.shape[-1], np.float32), np.zeros(x.shape[-1], np.float32)))
        self.stats.append(ops.BatchNormStats.init(x.shape[-1]))
        return x

    def tensors(self, last: bool) -> tuple[list[Any], list[Any]]:
        """The weights and statistics for `PyTorch`."""

        def convert(index: int, weight: Any) -> Any:
            if isinstance(weight, tuple):
                return tuple(map(pytorch.tensor, weight))
            up = index in self.transposed
            return pytorch.tensor(
                weight[::-1, ::-1].transpose(2, 3, 0, 1) if up else weight.transpose(3, 2, 0, 1), last
            )

        stats = [[pytorch.tensor(part).detach() for part in pair] for pair in self.stats]
        return [convert(*item) for item in enumerate(self.made)], stats


class PyTorch:
    def __init__(self, weights: Iterable[Any], stats: Iterable[Any]) -> None:
        self.weights, self.stats, self.functional = iter(weights), iter(stats), pytorch.torch.nn.functional
        self.relu = self.functional.relu_

    def conv(self, x: Any, width: int, k: int, stride: int = 1, groups: int = 1) -> Any:
        return self.functional.conv2d(x, next(self.weights), None, stride, (k - 1) // 2, 1, groups)

    def up(self, x: Any, width: int, k: int) -> Any:
        return self.functional.conv_transpose2d(x, next(self.weights), None, 2, k // 2 - 1)

    def norm(self, x: Any) -> Any:
        return self.functional.batch_norm(x, *next(self.stats), *next(self.weights), True)

    def pool(self, x: Any) -> Any:
        return x.mean((2, 3), keepdim=True)

    def concatenate(self, *parts: Any) -> Any:
        return pytorch.torch.cat(parts, 1)
