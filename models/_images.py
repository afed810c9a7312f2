"""Brings pictures of any mode and orientation to upright 8-bit grey or RGB."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import numpy as np

from ._extra import needs_train_extra

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)


def to_8_bit(picture: Image, mode: str) -> Image:
    """Applies the EXIF rotation and converts to `"L"` or `"RGB"`. Transparent parts become black."""
    from PIL import Image, ImageOps

    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these at 255
        values = np.asarray(picture, np.float32) / (1 if picture.mode == "F" else 65535)
        if not np.all((values >= 0) & (values <= 1)):
            raise ValueError("its pixels lie outside 0 to 65535 (integers) or 0 to 1 (floats)")
        picture = Image.fromarray(np.rint(values * 255).astype(np.uint8))
    elif picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "black"), picture.convert("RGBA"))
    return picture.convert(mode)


def centre_crop(image: Any, size: int, crop: float) -> np.ndarray:
    """Resizes the short side to `size / crop`, and returns the middle as uint8 `(size, size, 3)`."""
    with needs_train_extra("preprocessing"):
        from PIL import Image

    if isinstance(image, str | os.PathLike):
        with open(image, "rb") as file, Image.open(file) as opened:
            return centre_crop(opened, size, crop)
    if not isinstance(image, Image.Image):
        pixels = np.asarray(image)
        if pixels.dtype != np.uint8:
            raise TypeError(f"an image array must be uint8, from 0 to 255, not {pixels.dtype}")
        if pixels.ndim not in (2, 3) or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
            raise ValueError(
                f"an image array must be (H, W) or (H, W, 1, 3 or 4 channels), not {pixels.shape}"
            )
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    picture = to_8_bit(image, "RGB")
    short = int(size / crop)
    width, height = (short * side // min(picture.size) for side in picture.size)
    left, top = round((width - size) / 2), round((height - size) / 2)
    resized = picture.resize((width, height), Image.Resampling.BICUBIC)
    return np.asarray(resized.crop((left, top, left + size, top + size)))
