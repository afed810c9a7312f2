"""Resizes with Pillow's filters, which stored runs and the hub's recipes were made with."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from .decoding import MAX_PIXELS, MAX_VOXELS

if TYPE_CHECKING:
    from PIL.Image import Image

Shape = tuple[int, ...]
Span = tuple[float, float]

_MOST_UNCROPPED = 1 << 24  # pixels


def scaled(size: Shape, scale: float) -> Shape:
    limit = MAX_VOXELS if len(size) == 3 else MAX_PIXELS
    if math.prod(side * scale for side in size) > limit:
        raise ValueError(f"at a scale of {scale:g} it is too large, with over {limit:,} pixels")
    return tuple(max(round(side * scale), 1) for side in size)


def resize_linearly(x: np.ndarray, size: Shape, box: Sequence[Span] | None = None) -> np.ndarray:
    """A float32 plane or volume, or the part of it that `box` gives for each axis."""
    from PIL import Image

    box = box or [(0, side) for side in x.shape]
    if x.ndim == 3:
        slices = np.stack([resize_linearly(plane, size[1:], box[1:]).ravel() for plane in x])
        area = slices.shape[1]
        return resize_linearly(slices, (size[0], area), [box[0], (0, area)]).reshape(size)
    (top, bottom), (left, right) = box
    resample = Image.Resampling.BILINEAR
    return np.asarray(Image.fromarray(x).resize((size[1], size[0]), resample, (left, top, right, bottom)))


def resize_and_crop(image: Image, size: Shape, short_side: int, resample: int, rounds: bool) -> Image:
    """The hub's recipe. timm rounds the margins, and Transformers cuts their fractions off."""
    rows, columns = size
    width, height = (short_side * side // min(image.size) for side in image.size)
    left, top = (round(x) if rounds else int(x) for x in ((width - columns) / 2, (height - rows) / 2))
    box = (left, top, left + columns, top + rows)
    if width * height <= _MOST_UNCROPPED:
        return image.resize((width, height), resample).crop(box)
    # A thin strip would grow to gigabytes. Resizing only the part that is kept differs by rounding.
    x0, y0, x1, y1 = np.clip(np.divide(box, (width, height) * 2), 0, 1) * (image.size * 2)
    return image.resize((columns, rows), resample, (x0, y0, x1, y1))
