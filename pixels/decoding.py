"""Decodes image files, whatever their mode, orientation and metadata."""

from __future__ import annotations

import io
import os
import struct
import sys
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

MAX_PIXELS = 128_000_000
SUFFIXES = tuple(f".{name}" for name in "bmp gif jfif jpeg jpg pbm pgm png ppm tif tiff webp".split())  # noqa: SIM905
# For those suffixes only these decoders run, whatever the content claims: some others start programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_ORIENTATION = 0x0112
_TRANSPOSES = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}  # EXIF's orientation to Pillow's `Transpose`
_OTHER_BYTE = {"RGB;16B": "RGB;16L", "RGB;16L": "RGB;16B"}


class Picture(NamedTuple):
    """Decoded and upright."""

    image: Image
    size: tuple[int, int]  # the height and width that the file declares
    wide: np.ndarray | None  # the values, if they have more than 8 bits
    is_lossy: bool = False


def open_picture(source: str | os.PathLike[str] | Image, least_side: int | None = None) -> Picture:
    """A JPEG may be decoded at a fraction of its size, down to `least_side`. Damage is a `ValueError`."""
    from PIL import Image, UnidentifiedImageError

    if isinstance(source, Image.Image):
        source.load()  # which turns a TIFF upright
        return _upright(source, source.size)
    formats = FORMATS if Path(source).suffix.lower() in SUFFIXES else None
    # Given a name, Pillow maps a raw TIFF into memory, and scrambles it if it is rotated.
    with open(source, "rb") as file:
        try:
            try:
                return _decode(file, formats, least_side)
            except Exception:  # Pillow also fails on metadata that is damaged or oversized
                file.seek(0)
                content, exif = _without_metadata(file.read())
                return _decode(io.BytesIO(content), formats, least_side, exif)
        except UnidentifiedImageError as error:
            raise ValueError(f"broken image: it is not a {', '.join(FORMATS)} file") from error
        except Image.DecompressionBombError as error:
            raise ValueError(f"declares too large a size, over {MAX_PIXELS:,} pixels ({error})") from error
        except Exception as error:  # decoders fail with errors of many kinds
            raise ValueError(f"broken image: {error}") from error


def is_wide(image: ImageFile) -> bool:
    """Whether a file that is not yet decoded has more than 8 bits to a value."""
    return image.mode.startswith(("I", "F")) or _raw_mode(image) in _OTHER_BYTE


def is_dark_drawing(image: Image) -> bool:
    """Whether most of what stands on a transparent ground would vanish on a black one."""
    if not image.has_transparency_data:
        return False
    pixels = np.asarray(image.convert("RGBA"))
    alpha, is_dark = pixels[..., 3], pixels[..., :3].max(-1) < 48
    return bool(alpha.min() < 128 and 2 * alpha[is_dark].sum() > alpha.sum())


def flatten(image: Image, ground: str | None = None) -> Image:
    """To 8-bit grey or RGB. Transparent parts become black, or white behind a dark drawing."""
    from PIL import Image

    mode = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    if image.has_transparency_data:
        ground = ground or ("white" if is_dark_drawing(image) else "black")
        image = Image.alpha_composite(Image.new("RGBA", image.size, ground), image.convert("RGBA"))
    return image.convert(mode)


def _decode(
    file: IO[bytes], formats: tuple[str, ...] | None, least_side: int | None, exif: bytes = b""
) -> Picture:
    from PIL import Image

    image = Image.open(file, formats=formats)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError(f"{image.width} x {image.height} pixels")
    if len(image.tile) > 1 and _raw_mode(image) == "R" and getattr(image, "tag_v2", {}).get(258, [8])[0] > 8:
        raise ValueError("Pillow scrambles 16-bit colour in separate planes: save it interleaved")
    size, low_bytes = image.size, _OTHER_BYTE.get(_raw_mode(image))
    if exif:
        image.info["exif"] = exif
    if least_side:
        image.draft(None, (least_side, least_side))
    image.load()
    picture = _upright(image, size)
    if low_bytes:
        # Of 16-bit colour, Pillow keeps the high bytes. Told the opposite byte order, it gives the low ones.
        again = Image.open(file, formats=formats)
        again.tile = [
            tile._replace(args=low_bytes if isinstance(tile.args, str) else (low_bytes, *tile.args[1:]))  # type: ignore[index]
            for tile in again.tile
        ]
        again.load()
        high, low = np.asarray(picture.image, np.uint16), np.asarray(_upright(again, size).image)
        return picture._replace(wide=high << 8 | low)
    return picture


def _raw_mode(image: ImageFile) -> str:
    args = image.tile[0].args if image.tile else None
    mode = args[0] if isinstance(args, tuple) and args else args
    return str(mode).replace(";16N", ";16L" if sys.byteorder == "little" else ";16B")


def _upright(image: Image, size: tuple[int, int]) -> Picture:
    from PIL import Image

    is_lossy = image.format in ("JPEG", "MPO")
    try:
        orientation = int(image.getexif()[_ORIENTATION])
        image = image.transpose(Image.Transpose(_TRANSPOSES[orientation]))
    except Exception:  # no orientation, or none that can be read
        orientation = 1
    wide = np.asarray(image) if image.mode.startswith(("I", "F")) else None
    return Picture(image, size if orientation > 4 else size[::-1], wide, is_lossy)


def _without_metadata(content: bytes) -> tuple[bytes, bytes]:
    """A JPEG or PNG with only the parts that its pixels need, and its EXIF block."""
    if content.startswith(b"\x89PNG"):
        kept, exif, at = [content[:8]], b"", 8
        while at + 8 <= len(content):
            length, kind = struct.unpack_from(">I4s", content, at)
            chunk, at = content[at : at + length + 12], at + length + 12
            exif = chunk[8:-4] if kind == b"eXIf" else exif
            kept += [chunk] * (kind in (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"))
        return b"".join(kept), exif
    kept, exif, at = [content[:2]], b"", 2
    while content.startswith(b"\xff\xd8") and at + 4 <= len(content) and content[at + 1] != 0xDA:
        marker, length = struct.unpack_from(">HH", content, at)
        segment, at = content[at : at + length + 2], at + length + 2
        exif = exif or (segment[4:] if segment[4:8] == b"Exif" else b"")
        kept += [segment] * (marker < 0xFFE0 or marker == 0xFFEE)  # Adobe's segment gives the colour space
    return b"".join([*kept, content[at:]]), exif
