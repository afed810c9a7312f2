"""What differs between the models in training: their loss, held-out metric and picture."""

import json
from abc import ABC, abstractmethod

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from handgrad import ops
from handgrad.models import _images, dcgan, mobilenet, resnet, unet
from handgrad.models._layers import AxisName, Tensors
from handgrad.models.train import _pictures
from handgrad.models.train._batches import Batch
from handgrad.models.train._data.dataset import Dataset, Request
from handgrad.models.train._data.sources import open_dataset
from handgrad.models.train._errors import RunError
from handgrad.models.train._settings import Settings

_SMALL_SIDE = 40  # up to here, a classifier's stem keeps the resolution


class Task(ABC):
    """`losses` and `predict` run on a device; the other methods on the host."""

    metric: str
    shown: int  # held-out examples in samples.png
    noise_size = 0

    def __init__(self, settings: Settings, dataset: Dataset) -> None:
        self.settings, self.dataset = settings, dataset
        self.mean, self.std = np.full((2, dataset.shape[-1]), 0.5, np.float32)

    @abstractmethod
    def init(self, key: Array) -> tuple[Tensors, Tensors]: ...

    @abstractmethod
    def losses(
        self, params: Tensors, state: Tensors, batch: Batch, axis_name: AxisName
    ) -> tuple[Tensors, Tensors]:
        """The named parts of each example's loss, and the new state."""

    @abstractmethod
    def predict(self, params: Tensors, state: Tensors, batch: Batch) -> Array: ...

    @abstractmethod
    def tally(self, batch: Batch, outputs: np.ndarray) -> np.ndarray:
        """The few numbers per example that `score` needs."""

    @abstractmethod
    def score(self, tallies: np.ndarray) -> float: ...

    @abstractmethod
    def picture(self, batch: Batch, outputs: np.ndarray) -> bytes: ...

    def inputs(self, batch: Batch) -> Array:
        return ((batch.images - self.mean) / self.std).astype(self.settings.dtype)

    def metadata(self) -> dict[str, str]:
        """What a user of the weights needs to know."""
        mean, std = ([round(float(value), 6) for value in values] for values in (self.mean, self.std))
        facts = {"shape": self.dataset.shape, "classes": self.dataset.classes, "mean": mean, "std": std}
        return {"model": self.settings.model} | {name: json.dumps(value) for name, value in facts.items()}


class Generation(Task):
    metric, shown, noise_size = "sliced_wasserstein", 64, 64

    def __init__(self, settings: Settings, dataset: Dataset) -> None:
        super().__init__(settings, dataset)
        directions = (
            np.random.RandomState(0).standard_normal((np.prod(dataset.shape), 128)).astype(np.float32)
        )
        self._directions = directions / np.linalg.norm(directions, axis=0)

    def init(self, key: Array) -> tuple[Tensors, Tensors]:
        rows, columns, channels = self.dataset.shape
        width = self.settings.width or 32
        return dcgan.init(
            key, image_size=(rows, columns), channels=channels, latent_size=self.noise_size, width=width
        )

    def losses(
        self, params: Tensors, state: Tensors, batch: Batch, axis_name: AxisName
    ) -> tuple[Tensors, Tensors]:
        real, z = self.inputs(batch), batch.noise.astype(self.settings.dtype)
        return dcgan.losses(
            params, state, real, z, r1=self.settings.r1 or 0, axis_name=axis_name, mask=batch.mask
        )

    def predict(self, params: Tensors, state: Tensors, batch: Batch) -> Array:
        images, _ = dcgan.apply(params, state, batch.noise.astype(self.settings.dtype), training=False)
        return images.astype(np.float32) * self.std + self.mean

    def tally(self, batch: Batch, outputs: np.ndarray) -> np.ndarray:
        return np.stack([x.reshape(len(x), -1) @ self._directions for x in (batch.images, outputs)], axis=1)

    def score(self, tallies: np.ndarray) -> float:
        real, generated = np.sort(tallies, axis=0).swapaxes(0, 1)
        return float(np.abs(real - generated).mean())

    def picture(self, batch: Batch, outputs: np.ndarray) -> bytes:
        return _pictures.grid(outputs, 8)


class Segmentation(Task):
    """Two classes take one logit and binary cross-entropy; more take a softmax."""

    metric, shown = "dice", 12

    def init(self, key: Array) -> tuple[Tensors, Tensors]:
        *size, channels = self.dataset.shape
        classes, width, depth = len(self.dataset.classes), self.settings.width or 16, self.settings.depth or 3
        if depth > max(3, max(size).bit_length()):
            raise ValueError(f"--depth {depth} halves a side of {max(size)} more often than it can be halved")
        outputs = 1 if classes == 2 else classes
        return unet.init(
            key, in_channels=channels, out_channels=outputs, width=width, depth=depth, rank=len(size)
        )

    def losses(
        self, params: Tensors, state: Tensors, batch: Batch, axis_name: AxisName
    ) -> tuple[Tensors, Tensors]:
        x = self.inputs(batch)
        logits, state = unet.apply(params, state, x, training=True, axis_name=axis_name, mask=batch.mask)
        if logits.shape[-1] == 1:
            loss = ops.binary_cross_entropy_with_logits(logits[..., 0], batch.targets, reduction="none")
        else:
            loss = _softmax_cross_entropy(logits, batch.targets)
        return {"loss": loss.reshape(len(x), -1).mean(1)}, state

    def predict(self, params: Tensors, state: Tensors, batch: Batch) -> Array:
        logits, _ = unet.apply(params, state, self.inputs(batch), training=False)
        return (logits[..., 0] > 0).astype(np.int32) if logits.shape[-1] == 1 else logits.argmax(-1)

    def tally(self, batch: Batch, outputs: np.ndarray) -> np.ndarray:
        def areas(mask: np.ndarray) -> np.ndarray:
            return np.bincount(mask.ravel(), minlength=len(self.dataset.classes))[1:]

        return np.array([(areas(a[a == b]), areas(a) + areas(b)) for a, b in zip(batch.targets, outputs)])

    def score(self, tallies: np.ndarray) -> float:
        shared, both = tallies.sum(0)
        return float(np.mean(2 * shared[both > 0] / both[both > 0])) if both.any() else 1.0

    def picture(self, batch: Batch, outputs: np.ndarray) -> bytes:
        return _pictures.segmentations(batch.images, batch.targets, outputs)


class Classification(Task):
    metric, shown = "accuracy", 32

    def __init__(
        self, settings: Settings, dataset: Dataset, pretrained: tuple[Tensors, Tensors] | None
    ) -> None:
        super().__init__(settings, dataset)
        self._apply = resnet.apply if settings.model == "resnet" else mobilenet.apply
        self._pretrained = pretrained
        if dataset.shape[-1] == 3:
            self.mean, self.std = _images.IMAGENET_MEAN, _images.IMAGENET_STD

    def init(self, key: Array) -> tuple[Tensors, Tensors]:
        settings, classes, (*size, channels) = self.settings, len(self.dataset.classes), self.dataset.shape
        if self._pretrained:
            return resnet.replace_head(key, self._pretrained[0], classes), self._pretrained[1]
        small = max(size) <= _SMALL_SIDE
        width = settings.width or (16 if small else 64 if settings.model == "resnet" else 32)
        if settings.model == "mobilenet":
            return mobilenet.init(
                key, num_classes=classes, in_channels=channels, width=width, small_images=small
            )
        depth, groups = settings.depth or 18, settings.groups or 1
        return resnet.init(
            key,
            depth,
            num_classes=classes,
            in_channels=channels,
            width=width,
            groups=groups,
            small_images=small,
        )

    def losses(
        self, params: Tensors, state: Tensors, batch: Batch, axis_name: AxisName
    ) -> tuple[Tensors, Tensors]:
        x, training = self.inputs(batch), not self.settings.freeze_stats
        logits, state = self._apply(params, state, x, training=training, axis_name=axis_name, mask=batch.mask)
        return {"loss": _softmax_cross_entropy(logits, batch.targets)}, state

    def predict(self, params: Tensors, state: Tensors, batch: Batch) -> Array:
        return self._apply(params, state, self.inputs(batch), training=False)[0].argmax(-1)

    def tally(self, batch: Batch, outputs: np.ndarray) -> np.ndarray:
        return outputs == batch.targets

    def score(self, tallies: np.ndarray) -> float:
        return float(tallies.mean())

    def picture(self, batch: Batch, outputs: np.ndarray) -> bytes:
        truth, predicted = ([self.dataset.classes[i] for i in labels] for labels in (batch.targets, outputs))
        return _pictures.predictions(batch.images, truth, predicted)


def open_task(settings: Settings, share: slice) -> Task:
    """Opens the data as the model needs it."""
    data, size, channels = settings.data, settings.image_size, settings.channels
    if settings.model == "dcgan":
        return Generation(settings, open_dataset(data, Request(None, size, channels, halvable=True), share))
    if settings.model == "unet":
        return Segmentation(settings, open_dataset(data, Request("masks", size, channels, 128), share))
    if not settings.pretrained:
        return Classification(settings, open_dataset(data, Request("labels", size, channels), share), None)
    try:
        params, state = resnet.load_pretrained(settings.pretrained)
    except ValueError as error:
        raise RunError(str(error)) from error
    request = Request("labels", size, params["conv1.weight"].shape[1], 224)
    return Classification(settings, open_dataset(data, request, share), (params, state))


def _softmax_cross_entropy(logits: Array, labels: Array) -> Array:
    # One-hot targets keep a scatter out of the gradient.
    return jnp.asarray(optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, logits.shape[-1])))
