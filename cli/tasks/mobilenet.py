"""Classifying images with a MobileNetV2."""

from jax import Array

from ...models import mobilenet
from ...models._layers import Tensors
from ._classification import Classification


class MobileNet(Classification):
    apply = staticmethod(mobilenet.apply)

    def init(self, key: Array) -> tuple[Tensors, Tensors]:
        return mobilenet.init(key, **self.sizes(published_width=32))


TASK = MobileNet
