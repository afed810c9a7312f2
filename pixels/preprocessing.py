"""How pictures and arrays become a model's input. Training and prediction both go through it."""

from __future__ import annotations

import dataclasses
import json
import math
import numbers
import os
import warnings
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from . import colours, ranges
from .decoding import Picture, Source, open_picture, open_volume
from .ranges import BYTES, WORDS, Range
from .resizing import Shape, resize_and_crop, resize_linearly, scaled

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
FIRST_FRAME_ONLY = "has several frames, and only the first is read"
_STORED = ("shape", "mean", "std", "value_range", "range_is_given", "resizing", "source_size", "reads_alpha")


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """Call it on images to get a float32 batch `(N, *shape)`."""

    shape: Shape  # (*size, C)
    mean: tuple[float, ...] = (0.5,)  # of pixels in [0, 1]
    std: tuple[float, ...] = (0.5,)
    value_range: Range | None = BYTES  # the stored values that are black and white; `None` if not recorded
    range_is_given: bool = False  # by the user, so it holds however the values lie
    # "crop" and "stretch" are how training reads files, and "linear" is how it reads arrays. "timm" and
    # "transformers" resize to `short_side`, then crop.
    resizing: Literal["crop", "stretch", "linear", "timm", "transformers"] = "crop"
    short_side: int = 0
    resample: int = 3  # Pillow's filter: bicubic
    is_first_reading: bool = False  # of older weights, which do not say whether they saw files or arrays
    source_size: Shape | None = None  # of the training images, before they were resized
    reads_alpha: bool = True  # or else a second or fourth channel is left out, as it was in training

    def __call__(self, images: Any, *, scale: float | None = None) -> np.ndarray:
        """`images` is a path, a Pillow image, an array of one example or of many, or a list of these.

        With `scale`, they come at that multiple of their own size, in place of the training size.
        """
        from PIL import Image

        if scale is not None and not (isinstance(scale, numbers.Real) and 0 < scale < math.inf):
            raise ValueError(f"scale must be a finite number above 0, not {scale!r}")
        examples = []
        for item in images if isinstance(images, list | tuple) else [images]:
            if not isinstance(item, str | os.PathLike | Image.Image):
                examples += [self.from_array(values, scale) for values in self.as_batch(np.asarray(item))]
                continue
            try:
                picture = self.open(item, may_draft=scale is None)
                examples.append(self.from_picture(picture, scale))
            except ValueError as error:
                raise ValueError(f"{item}: {error}") from error
            if picture.has_more_frames:
                warnings.warn(f"{item}: {FIRST_FRAME_ONLY}", stacklevel=2)
        if len(sizes := {x.shape[:-1] for x in examples}) > 1:
            raise ValueError(f"with scale, the images of a batch need one size, not {sorted(sizes)}")
        return (
            np.stack([self.normalise(x) for x in examples]) if examples else np.zeros((0, *self.shape), "f4")
        )

    def normalise(self, pixels: np.ndarray) -> np.ndarray:
        """`pixels` are uint8, or floats in [0, 1]."""
        unit = pixels / np.float32(255) if pixels.dtype == np.uint8 else pixels
        return (unit - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)

    def open(self, source: Source, may_draft: bool = True) -> Picture:
        if len(self.shape) == 4:
            volume = open_volume(source)
            return Picture(volume, volume.shape[:-1])
        # A JPEG decodes much faster at a fraction of its size, which the hub's recipes do not allow for.
        is_quick = may_draft and self.resizing in ("crop", "stretch")
        return open_picture(source, 2 * max(self.shape[:-1]) if is_quick else None, self.resizing != "crop")

    def from_picture(self, picture: Picture, scale: float | None = None) -> np.ndarray:
        values = picture.values
        return self.from_array(values, scale, self.range_of(values, is_picture=True))

    def from_array(
        self, values: np.ndarray, scale: float | None = None, value_range: Range | None = None
    ) -> np.ndarray:
        """One example `(*size, C)` as the model takes it: uint8, or float32 in about [0, 1]."""
        channels = self.shape[-1]
        if values.ndim != len(self.shape):
            raise ValueError(f"is a picture, but the model takes arrays of shape {self.shape}")
        if values.shape[-1] != channels and (values.shape[-1] > 4 or channels not in (1, 3)):
            raise ValueError(f"has {values.shape[-1]} channels, which cannot be read as {channels}")
        value_range = value_range or self.range_of(values)
        size = self.shape[:-1] if scale is None else scaled(values.shape[:-1], scale)
        # What no ordinary file holds, older weights saw as an array.
        is_ordinary = values.dtype == np.uint8 or value_range == WORDS
        is_linear = self.resizing == "linear" or (self.is_first_reading and not is_ordinary)
        if not is_linear and values.ndim == 3 and channels in (1, 3):
            return self._fit(self.visible(values, value_range), size, is_whole=scale is not None)

        if self._has_alpha(values) and colours.opacity(values, value_range) is not None:
            values, value_range = self.visible(values, value_range), BYTES
        elif self._has_alpha(values):
            values = colours.without_alpha(values)
        x = colours.with_channels(ranges.to_unit(values, value_range), channels)
        if x.shape[:-1] != size:
            x = np.stack([resize_linearly(plane, size) for plane in np.moveaxis(x, -1, 0)], axis=-1)
        return x

    def visible(self, values: np.ndarray, value_range: Range) -> np.ndarray:
        """uint8 grey or RGB, at its own size."""
        if not self._has_alpha(values):
            values = values[..., : 3 if values.shape[-1] >= 3 else 1]
        return colours.flatten(values, value_range, is_on_black=self.is_first_reading)

    def range_of(self, values: np.ndarray, is_picture: bool = False, refuses: bool = True) -> Range:
        """Black and white for one example `(*size, C)`."""
        if is_picture and self.value_range is None and values.dtype.kind in "ui":
            # Older runs read files at their whole depth, but arrays by a range that they did not record.
            return BYTES if values.dtype == np.uint8 else WORDS
        values = values if values.shape[-1] == self.shape[-1] else colours.without_alpha(values)
        return ranges.range_of(values, self.value_range, self.range_is_given, refuses)

    def as_batch(self, array: np.ndarray) -> np.ndarray:
        """`(N, *size, C)`, from an array that may lack either end or have its channels first."""
        rank, channels = len(self.shape) - 1, self.shape[-1]
        axes = ", ".join("DHW"[-rank:])
        if array.dtype.kind not in "buif" or array.size == 0 or not rank <= array.ndim <= rank + 2:
            raise ValueError(f"expected real numbers (N, {axes}, C), not {array.dtype} {array.shape}")
        if array.ndim == rank:
            return array[None, ..., None]
        ends_in_channels = array.shape[-1] in (1, 2, 3, 4, channels) and array.shape[1:] != self.shape[:-1]
        if array.ndim == rank + 2:
            is_first = array.shape[1] in (1, 2, 3, 4, channels) and not ends_in_channels
            return np.moveaxis(array, 1, -1) if is_first else array
        if ends_in_channels:
            return array[None]
        if len(array) == channels == 3:
            advice = f"give (1, 3, {axes}) or ({axes}, 3) for the one, or (3, {axes}, 1) for the three"
            raise ValueError(f"the shape {array.shape} may be one colour image or three grey ones: {advice}")
        return np.moveaxis(array, 0, -1)[None] if len(array) == channels else array[..., None]

    def metadata(self) -> dict[str, str]:
        return {name: json.dumps(getattr(self, name)) for name in _STORED}

    @staticmethod
    def from_metadata(metadata: Mapping[str, str]) -> Preprocessing:
        facts = {name: json.loads(metadata[name]) for name in _STORED if name in metadata}
        facts = {name: tuple(x) if isinstance(x, list) else x for name, x in facts.items()}
        resizing = "stretch" if metadata.get("model") == "unet" else "crop"
        defaults: dict[str, Any] = {
            "value_range": None,
            "resizing": resizing,
            "is_first_reading": "resizing" not in facts,
        }
        return Preprocessing(**defaults | facts)

    def _has_alpha(self, values: np.ndarray) -> bool:
        return self.reads_alpha and values.shape[-1] in (2, 4) and values.shape[-1] != self.shape[-1]

    def _fit(self, pixels: np.ndarray, size: Shape, is_whole: bool) -> np.ndarray:
        from PIL import ImageOps

        (rows, columns), image = size, colours.to_image(pixels).convert("L" if self.shape[-1] == 1 else "RGB")
        if is_whole or self.resizing == "stretch":
            image = image.resize((columns, rows), self.resample)
        elif self.resizing == "crop":
            image = ImageOps.fit(image, (columns, rows))
        else:
            image = resize_and_crop(image, size, self.short_side, self.resample, self.resizing == "timm")
        return np.atleast_3d(np.asarray(image))
