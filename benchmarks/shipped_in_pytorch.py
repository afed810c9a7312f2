"""The shipped models' layers in PyTorch, over the same named tensors."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from benchmarks import pytorch
from benchmarks.libraries import PyTorch
from handgrad.models._layers import norm_after


class InPyTorch(PyTorch):
    """Runs a classifier of `networks.py`, or a model of its own. Norms train, unless they are folded."""

    def __init__(
        self, params: dict[str, Any], state: dict[str, Any], convolutions: Sequence[str], channels_last: bool
    ) -> None:
        super().__init__([], [])
        self.params = {name: pytorch.tensor(array, channels_last) for name, array in params.items()}
        self.state = {name: pytorch.tensor(array).detach() for name, array in state.items()}
        self.convolutions, self.f = convolutions, self.functional
        self.relu6 = functools.partial(self.f.relu6, inplace=True)

    def run(self, network: Callable[[Any, Any], Any], x: Any) -> Any:
        self.weights = iter(self.convolutions)
        return network(self, x)

    def conv_norm(self, x: Any, width: int, k: int, stride: int = 1, groups: int = 1) -> Any:
        return self._unit(next(self.weights), x, stride)

    def conv(self, x: Any, width: int, k: int, stride: int = 1, groups: int = 1) -> Any:
        """Only a classifier's head has no norm."""
        return self.f.linear(x.flatten(1), *self._tensors("fc"))

    def unet(self, x: Any) -> Any:
        def block(name: str, x: Any) -> Any:
            return self._unit(f"{name}.conv2", self._unit(f"{name}.conv1", x).relu_()).relu_()

        x, skips = block("down.0", x), []
        for level in self._numbers("up.{}.upsample"):
            skips.append(x)
            x = block(f"down.{level + 1}", self.f.max_pool2d(x, 2))
        for level, skip in reversed(list(enumerate(skips))):
            x = self.f.conv_transpose2d(x, *self._tensors(f"up.{level}.upsample"), 2)
            x = block(f"up.{level}", pytorch.torch.cat([skip, x], 1))
        return self.f.conv2d(x, *self._tensors("head"))

    def dcgan(self, z: Any) -> Any:
        x = self.f.conv_transpose2d(z[..., None, None], *self._tensors("generator.0.conv"))
        for stage in list(self._numbers("generator.{}.conv"))[1:]:
            x = self._norm(f"generator.{stage - 1}.bn", x).relu_()
            x = self.f.conv_transpose2d(x, *self._tensors(f"generator.{stage}.conv"), 2, 1)
        return x.tanh()

    def discriminate(self, x: Any) -> Any:
        *stages, last = self._numbers("discriminator.{}.conv")
        for stage in stages:
            x = self.f.conv2d(x, *self._tensors(f"discriminator.{stage}.conv"), 2, 1)
            x = self.f.leaky_relu_(self._norm(f"discriminator.{stage}.bn", x), 0.2)
        return self.f.conv2d(x, *self._tensors(f"discriminator.{last}.conv"))

    def _unit(self, name: str, x: Any, stride: int = 1) -> Any:
        weight, bias = self._tensors(name)
        x = self.f.conv2d(x, weight, bias, stride, weight.shape[-1] // 2, 1, x.shape[1] // weight.shape[1])
        return self._norm(norm_after(name), x)

    def _norm(self, name: str, x: Any) -> Any:
        if f"{name}.weight" not in self.params:
            return x
        stats = self.state[f"{name}.running_mean"], self.state[f"{name}.running_var"]
        return self.f.batch_norm(x, *stats, *self._tensors(name), training=True)

    def _tensors(self, name: str) -> tuple[Any, Any]:
        return self.params[f"{name}.weight"], self.params.get(f"{name}.bias")

    def _numbers(self, pattern: str) -> Iterator[int]:
        """Of the layers whose names fit `pattern`."""
        return itertools.takewhile(lambda n: f"{pattern.format(n)}.weight" in self.params, itertools.count())
