"""Checks one image or mask file, reads a mask's values, and names a file that is bad."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFile, TiffImagePlugin

from ...models._layers import Shape
from ...pixels import decoding
from ..errors import DataError
from .masks import from_colours

_ENDINGS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82", "GIF": b"\0;"}

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS takes its place
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Jpeg)ImagePlugin")  # of metadata


class Header(NamedTuple):
    pixels: int
    is_plain: bool  # 8 bits, and opaque


@contextmanager
def naming(path: object) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise DataError(path, str(error)) from error
    except OSError as error:
        raise DataError(path, f"cannot be read: {error.strerror}") from error


def check(path: Path) -> Header:
    """A quick look at the header, and at whether the file is cut short."""
    try:
        with path.open("rb") as file, Image.open(file, formats=decoding.FORMATS) as image:
            pixels, length = image.width * image.height, path.stat().st_size
            file.seek(max(length - 8, 0))
            is_whole = file.read().endswith(
                _ENDINGS.get(image.format or "", b"")
            ) and length >= _least_length(image)
            if is_whole and pixels <= decoding.MAX_PIXELS:
                return Header(pixels, not (decoding.is_wide(image) or image.has_transparency_data))
    except Exception:
        pass
    with naming(path):  # some whole files have more after their end, or bad metadata: let the decoder judge
        picture = decoding.open_picture(path, 1)
    return Header(math.prod(picture.size), picture.wide is None and not picture.image.has_transparency_data)


def describe(path: Path) -> tuple[Shape, bool]:
    """The upright `(height, width)`, and whether the image has colour."""
    with naming(path):
        image, size, *_ = decoding.open_picture(path, 1)
    return size, Image.getmodebase(image.mode) != "L" and not _has_grey_palette(image)


class Mask(NamedTuple):
    values: np.ndarray  # (height, width)
    palette: np.ndarray | None = None  # the colour of each value, if they are a palette's indices
    is_alpha: bool = False

    def colours(self) -> np.ndarray:
        return self.values if self.palette is None else self.palette[self.values]


def read_mask(path: Path) -> Mask:
    with naming(path):
        image, _, wide, is_lossy = decoding.open_picture(path)
    if wide is not None:
        return Mask(wide if wide.ndim == 2 else from_colours(wide if wide.max() < 256 else wide >> 8))
    if image.mode == "P" and not _has_grey_palette(image):
        return Mask(np.asarray(image), from_colours(np.resize(image.getpalette() or [], (256, 3))))
    flat = decoding.flatten(image, "black")
    if (
        image.has_transparency_data and flat.getbbox() is None
    ):  # drawn in black, or in the alpha channel alone
        alpha = np.asarray(image.convert("RGBA"))[..., 3]
        return Mask(alpha, is_alpha=True) if np.ptp(alpha) else Mask(np.zeros_like(alpha))
    values = np.asarray(flat.convert("L") if is_lossy else flat)
    if is_lossy:
        return Mask(np.uint8(255) * (values > values.max() // 2))
    return Mask(from_colours(values) if values.ndim == 3 else values)


def merge_masks(paths: Sequence[Path], masks: Sequence[np.ndarray]) -> np.ndarray:
    """The parts of one image's mask. Each labels what the others leave at 0."""
    merged = masks[0]
    for path, mask in zip(paths[1:], masks[1:]):
        if np.any((merged > 0) & (mask > 0) & (merged != mask)):
            raise DataError(path, f"gives some pixels another class than {paths[0].name} does: keep one mask")
        merged = np.where(merged > 0, merged, np.where(mask != 0, mask, merged))
    return merged


def resize_mask(mask: np.ndarray, size: Shape) -> np.ndarray:
    rows, columns = (((np.arange(new) + 0.5) * old / new).astype(int) for new, old in zip(size, mask.shape))
    return mask[np.ix_(rows, columns)]


def _least_length(image: ImageFile.ImageFile) -> int:
    """Where the pixels end, in the formats that have no mark for it."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        offsets, counts = (273, 279) if 273 in image.tag_v2 else (324, 325)  # of strips, or of tiles
        return max(map(sum, zip(image.tag_v2[offsets], image.tag_v2[counts])))
    if image.format in ("BMP", "PPM"):
        bits = {"1": 1, "I": 16, "F": 32}.get(image.mode, 8 * len(image.getbands()))
        return image.tile[0].offset + image.width * image.height * bits // 8
    return 0


def _has_grey_palette(image: Image.Image) -> bool:
    return image.mode == "P" and not np.ptp(np.reshape(image.getpalette() or [], (-1, 3)), axis=1).any()
