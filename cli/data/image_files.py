"""Decodes one image or mask file, and says what is wrong with a bad one."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from ...models._images import to_8_bit
from ...models._layers import Shape
from ..errors import DataError

MAX_PIXELS = 128_000_000
# Only these decoders run, whatever a file's content claims: Pillow hands some other formats to programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
SUFFIXES = {
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".ppm",
    ".pgm",
    ".pbm",
}

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS takes its place


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """Reads the header. Any failure to decode inside the block names the file."""
    try:
        # Given a name, Pillow maps a raw TIFF into memory, and scrambles it if it is rotated.
        with path.open("rb") as file, Image.open(file, formats=_FORMATS) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise Image.DecompressionBombError(f"{picture.width} x {picture.height} pixels")
            yield picture
    except UnidentifiedImageError as error:
        raise DataError(path, f"broken image: it is not a {', '.join(_FORMATS)} file") from error
    except Image.DecompressionBombError as error:
        raise DataError(path, f"declares too large a size, over {MAX_PIXELS:,} pixels ({error})") from error
    except Exception as error:  # decoders fail with errors of many kinds
        raise DataError(path, f"broken image: {error}") from error


def describe(path: Path) -> tuple[Shape, bool]:
    """The upright `(height, width)`, and whether the image has colour."""
    with opened(path) as picture:
        return _upright_size(picture), Image.getmodebase(picture.mode) != "L" and not _has_grey_palette(
            picture
        )


def check_ends(path: Path) -> int:
    """A quick check of the header, and of whether a JPEG or PNG is cut short. Returns the pixel count."""
    with opened(path) as picture, path.open("rb") as file:
        file.seek(max(path.stat().st_size - 8, 0))
        if not file.read().endswith(_ENDINGS.get(picture.format or "", b"")):
            picture.load()  # some whole files have more after the end, so let the decoder judge
        return picture.width * picture.height


def read_image(path: Path, size: Shape, channels: int, crop: bool) -> tuple[np.ndarray, Shape]:
    """uint8 `(*size, channels)`, cropped about the centre or else stretched, and the file's upright size."""
    with opened(path) as stored:
        native = _upright_size(stored)
        stored.draft(None, (2 * max(size),) * 2)  # a JPEG decodes much faster at a fraction of its size
        picture, target = to_8_bit(stored, "L" if channels == 1 else "RGB"), (size[1], size[0])
        picture = ImageOps.fit(picture, target) if crop else picture.resize(target)
        return np.asarray(picture).reshape(*size, channels), native


def read_mask(path: Path) -> np.ndarray:
    """The stored values `(height, width)`: a palette's indices, or the brightness of other colours."""
    with opened(path) as stored:
        is_lossy, picture = stored.format == "JPEG", ImageOps.exif_transpose(stored)
        if not picture.mode.startswith(("I", "F")) and (picture.mode != "P" or _has_grey_palette(picture)):
            picture = to_8_bit(picture, "L")
        values = np.asarray(picture)
        return np.uint8(255) * (values > values.max() // 2) if is_lossy else values


def resize_mask(mask: np.ndarray, size: Shape) -> np.ndarray:
    rows, columns = (((np.arange(new) + 0.5) * old / new).astype(int) for new, old in zip(size, mask.shape))
    return mask[np.ix_(rows, columns)]


def _upright_size(picture: Image.Image) -> Shape:
    # Pillow turns a TIFF upright as it opens it.
    is_sideways = picture.format != "TIFF" and picture.getexif().get(ExifTags.Base.Orientation) in (
        5,
        6,
        7,
        8,
    )
    return picture.size if is_sideways else picture.size[::-1]


def _has_grey_palette(picture: Image.Image) -> bool:
    return picture.mode == "P" and not np.ptp(np.reshape(picture.getpalette() or [], (-1, 3)), axis=1).any()
