"""Checks one image or mask file, reads a mask's values, and names a file that is bad."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFile, TiffImagePlugin

from ...models._layers import Shape
from ...pixels import colours, decoding
from ...pixels.ranges import BYTES, UNIT, WORDS
from ..errors import DataError
from .masks import from_colours

_ENDINGS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82", "GIF": b"\0;"}

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS takes its place
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Jpeg)ImagePlugin")  # of metadata


class Header(NamedTuple):
    size: Shape
    is_plain: bool  # 8 bits, and opaque
    is_lossy: bool
    has_more_frames: bool
    was_misread: bool = False  # by runs whose run.json has no "reading"


@contextmanager
def naming(path: object) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise DataError(path, str(error)) from error
    except OSError as error:
        raise DataError(path, f"cannot be read: {error.strerror}") from error
    except MemoryError as error:
        raise DataError(path, "does not fit in memory") from error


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
                is_deep = decoding.needs_vips(image)
                return Header(
                    (image.height, image.width),
                    not (is_deep or image.mode.startswith(("I", "F")) or image.has_transparency_data),
                    image.format in ("JPEG", "MPO"),
                    decoding.has_more_frames(image),
                    is_deep and image.mode != "RGB",
                )
    except Exception:
        pass
    with naming(path):  # some whole files have more after their end, or bad metadata: let the decoder judge
        picture = decoding.open_picture(path, 1)
    is_plain = picture.values.dtype == np.uint8 and picture.values.shape[-1] in (1, 3)
    return Header(picture.size, is_plain, picture.is_lossy, picture.has_more_frames)


def describe(path: Path) -> tuple[Shape, bool]:
    """The upright `(height, width)`, and whether the image has colour."""
    with naming(path):
        picture = decoding.open_picture(path, 1)
    values = picture.values
    # Pillow takes 16-bit grey with alpha for colour, so the runs stored on such PNGs have three channels.
    if (values.shape[-1], values.dtype, path.suffix.lower()) == (2, np.uint16, ".png"):
        return picture.size, True
    return picture.size, values.shape[-1] >= 3 and not _has_grey_palette(picture.pixels)


class Mask(NamedTuple):
    values: np.ndarray  # (height, width)
    palette: np.ndarray | None = None  # the colour of each value, if they are a palette's indices
    is_alpha: bool = False

    def colours(self) -> np.ndarray:
        return self.values if self.palette is None else self.palette[self.values]


def read_mask(path: Path) -> Mask:
    with naming(path):
        picture = decoding.open_picture(path)
    image = picture.pixels
    if isinstance(image, Image.Image) and image.mode == "P" and not _has_grey_palette(image):
        return Mask(np.asarray(image), from_colours(np.resize(image.getpalette() or [], (256, 3))))
    values = picture.values
    flat, alpha = colours.without_alpha(values), colours.opacity(values, WORDS)
    if flat.shape[-1] > 3:
        raise DataError(path, f"has {flat.shape[-1]} channels, but a mask is grey or RGB")
    if flat.shape[-1] == 3 and flat.dtype != np.uint8:
        is_fraction = flat.dtype.kind == "f" and flat.max() <= 1
        flat = colours.flatten(flat, UNIT if is_fraction else BYTES if flat.max() < 256 else WORDS)
    if alpha is not None:
        flat = np.rint(flat * (alpha / np.float32(255))).astype(flat.dtype)
        if not flat.any() and np.ptp(alpha):  # drawn in black, or in the alpha channel alone
            return Mask(alpha[..., 0], is_alpha=True)
    if picture.is_lossy:
        grey = np.asarray(colours.to_image(flat).convert("L"))
        return Mask(np.uint8(255) * (grey > grey.max() // 2))
    return Mask(from_colours(flat) if flat.shape[-1] == 3 else flat[..., 0])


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


def _has_grey_palette(image: Image.Image | np.ndarray) -> bool:
    if isinstance(image, np.ndarray) or image.mode != "P":
        return False
    return not np.ptp(np.reshape(image.getpalette() or [], (-1, 3)), axis=1).any()
