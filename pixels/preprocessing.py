"""How pictures and arrays become a model's input. Training and prediction both go through it."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from .decoding import Picture, flatten, open_picture

if TYPE_CHECKING:
    from PIL.Image import Image

Range = tuple[float, float]
Shape = tuple[int, ...]

BYTES: Range = (0.0, 255.0)
UNIT: Range = (0.0, 1.0)
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_STORED = ("shape", "mean", "std", "value_range", "range_is_given", "resizing")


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
    is_first_reading: bool = False  # of older weights: arrays are "linear", and transparency is always black

    def __call__(self, images: Any) -> np.ndarray:
        """`images` is a path, a Pillow image, an array of one example or of many, or a list of these."""
        from PIL import Image

        examples = []
        for item in images if isinstance(images, list | tuple) else [images]:
            if isinstance(item, str | os.PathLike | Image.Image):
                try:
                    examples.append(self.from_picture(self.open(item)))
                except ValueError as error:
                    raise ValueError(f"{item}: {error}") from error
            else:
                batch = self.as_batch(np.asarray(item))
                value_range = self.range_of(batch)
                examples += [self.from_array(example, value_range) for example in batch]
        return np.array([self.normalise(x) for x in examples], np.float32).reshape(-1, *self.shape)

    def normalise(self, pixels: np.ndarray) -> np.ndarray:
        """`pixels` are uint8, or floats in [0, 1]."""
        unit = pixels / np.float32(255) if pixels.dtype == np.uint8 else pixels
        return (unit - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)

    def open(self, source: str | os.PathLike[str] | Image) -> Picture:
        # A JPEG decodes much faster at a fraction of its size, which the hub's recipes do not allow for.
        is_quick = self.resizing in ("crop", "stretch")
        return open_picture(source, 2 * max(self.shape[:-1]) if is_quick else None)

    def from_picture(self, picture: Picture) -> np.ndarray:
        """One example of `shape`: uint8, or float32 in [0, 1]."""
        if len(self.shape) != 3 or self.shape[-1] not in (1, 3):
            raise ValueError(f"is a picture, but the model takes arrays of shape {self.shape}, as in an .npz")
        if self.resizing != "linear":
            return self._fit(self.visible(picture))
        values = np.atleast_3d(np.asarray(flatten(picture.image)) if picture.wide is None else picture.wide)
        return self.from_array(values, self.range_of(values))

    def visible(self, picture: Picture) -> Image:
        """The picture in 8-bit grey or RGB, at its own size."""
        values = picture.wide
        if values is None:
            flat = flatten(picture.image, "black" if self.is_first_reading else None)
            if not self.range_is_given:
                return flat
            values = np.asarray(flat)
        is_whole_range = self.value_range is None and values.dtype.kind != "f"
        value_range = (0, 65535) if is_whole_range else self.range_of(values)
        if value_range == (0, 65535) and values.ndim == 3:
            return flatten(picture.image)  # the high bytes
        return to_image(scale(values, value_range))

    def from_array(self, values: np.ndarray, value_range: Range) -> np.ndarray:
        """One example `(*size, C)` of any size to `shape`: uint8, or float32 in about [0, 1]."""
        *size, channels = self.shape
        if values.shape[-1] != channels and (values.shape[-1] > 4 or channels not in (1, 3)):
            raise ValueError(f"has {values.shape[-1]} channels, which cannot be read as {channels}")
        x = scale(values, value_range)
        if self.resizing != "linear" and not self.is_first_reading:
            return self._fit(flatten(to_image(x)))
        if x.shape[-1] != channels:
            x = x[..., :3] if x.shape[-1] >= 3 else np.repeat(x[..., :1], 3, axis=-1)
            x = x if channels == 3 else x @ _LUMA[:, None]
        if x.shape[:-1] != tuple(size):
            x = np.stack([resize_linearly(plane, tuple(size)) for plane in np.moveaxis(x, -1, 0)], axis=-1)
        return x

    def as_batch(self, array: np.ndarray) -> np.ndarray:
        """`(N, *size, C)`, from an array that may lack either end or have its channels first."""
        rank, channels = len(self.shape) - 1, self.shape[-1]
        if array.dtype.kind not in "buif" or array.size == 0 or not rank <= array.ndim <= rank + 2:
            expected = ", ".join("DHW"[-rank:])
            raise ValueError(f"expected real numbers (N, {expected}, C), not {array.dtype} {array.shape}")
        ends_in_channels = array.shape[-1] in (1, 2, 3, 4, channels) and array.shape[1:] != self.shape[:-1]
        if array.ndim == rank + 2:
            is_first = array.shape[1] in (1, 3, channels) and not ends_in_channels
            return np.moveaxis(array, 1, -1) if is_first else array
        if array.ndim == rank:
            return array[None, ..., None]
        return array[None] if ends_in_channels else array[..., None]

    def range_of(self, values: np.ndarray) -> Range:
        """Black and white for these values: `value_range`, unless they are plainly on another scale."""
        low, high = float(values.min()), float(values.max())
        if not np.isfinite([low, high]).all():
            raise ValueError("holds NaN or infinity (non-finite values)")
        black, white = known = self.value_range or UNIT
        if values.dtype == np.uint8:
            return known if white <= 255 and (high <= 2 * white or self.range_is_given) else BYTES
        if self.range_is_given:
            return known
        if values.dtype.kind in "bf" and 0 <= low < high <= 1 and white - black > 16:
            return UNIT
        if known == BYTES and low >= 0 and high > 511:
            return usual_range(low, high)
        if self.value_range is None:
            fits, trained = low >= 0 and high <= 1, "the weights do not record their training range"
        else:
            fits = abs(values.mean(dtype=float) - (black + white) / 2) <= white - black
            fits = fits and (known != BYTES or low >= -high / 4)
            trained = f"the training images ran from {black:g} to {white:g}"
        if not fits:
            advice = "give black and white as --value-range LOW HIGH (value_range in Python)"
            raise ValueError(f"its values run from {low:g} to {high:g}, and {trained}: {advice}")
        return known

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

    def _fit(self, image: Image) -> np.ndarray:
        from PIL import ImageOps

        rows, columns, channels = self.shape
        image = image.convert("L" if channels == 1 else "RGB")
        if self.resizing == "crop":
            image = ImageOps.fit(image, (columns, rows))
        elif self.resizing == "stretch":
            image = image.resize((columns, rows), self.resample)
        else:
            width, height = (self.short_side * side // min(image.size) for side in image.size)
            margins = ((width - columns) / 2, (height - rows) / 2)
            left, top = (round(x) if self.resizing == "timm" else int(x) for x in margins)
            image = image.resize((width, height), self.resample).crop((left, top, left + columns, top + rows))
        return np.asarray(image).reshape(self.shape)


def usual_range(low: float, high: float) -> Range:
    """That of the bit depth which holds these values, or their own where they fill little of it."""
    white = next((top for top in (1, 255, 1023, 4095, 16383, 65535) if high <= top), None)
    if white is None or low < 0 or (white > 255 and 0 < high - low <= white / 16):
        return low, high if high > low else low + 1
    return 0.0, float(white)


def scale(values: np.ndarray, value_range: Range) -> np.ndarray:
    black, white = value_range
    return (values.astype(np.float32) - black) / (white - black)


def to_image(x: np.ndarray) -> Image:
    """From floats in [0, 1], with up to four channels."""
    from PIL import Image

    pixels = np.rint(np.clip(x, 0, 1) * 255).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def resize_linearly(x: np.ndarray, size: Shape) -> np.ndarray:
    """A float32 plane or volume."""
    from PIL import Image

    if x.ndim == 3:
        slices = np.stack([resize_linearly(plane, size[1:]).ravel() for plane in x])
        return resize_linearly(slices, (size[0], slices.shape[1])).reshape(size)
    return np.asarray(Image.fromarray(x).resize((size[1], size[0]), Image.Resampling.BILINEAR))
