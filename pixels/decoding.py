"""Decodes image files: with Pillow, or with libvips where Pillow would lose depth or trips on metadata."""

from __future__ import annotations

import io
import logging
import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

Source: TypeAlias = "str | os.PathLike[str] | Image"

MAX_PIXELS = 128_000_000
MAX_VOXELS = 1_000_000_000
SUFFIXES = tuple(f".{name}" for name in "bmp gif jfif jpeg jpg pbm pgm png ppm tif tiff webp".split())  # noqa: SIM905
# For those suffixes only these decoders run, whatever the content claims: some others start programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_VIPS_LOADERS = {b"\xff\xd8": "jpegload", b"\x89P": "pngload", b"II": "tiffload", b"MM": "tiffload"}
_BITS, _PHOTOMETRIC, _DESCRIPTION, _ORIENTATION = 258, 262, 270, 274  # TIFF's tags
_BANDS, _PLANAR, _SAMPLE_FORMAT = 277, 284, 339
_TRANSPOSES = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}  # EXIF's orientation to Pillow's `Transpose`
_NO_VOLUME = "is one picture, but the model takes volumes: give a TIFF stack or an array"


class Picture(NamedTuple):
    """A file's first frame, upright."""

    pixels: Image | np.ndarray  # an array `(H, W, C)` if they are not bytes in one of Pillow's modes
    size: tuple[int, ...]  # the height and width that the file declares, after a volume's depth
    is_lossy: bool = False
    has_more_frames: bool = False

    @property
    def values(self) -> np.ndarray:
        """`(H, W, C)` as stored: grey or RGB, and then alpha if it has any."""
        from PIL import Image

        if isinstance(image := self.pixels, np.ndarray):
            return image
        mode = ("L" if Image.getmodebase(image.mode) == "L" else "RGB") + "A" * image.has_transparency_data
        return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))


class RefusedError(ValueError):
    """The file may be sound, but it is not read."""


def open_picture(source: Source, least_side: int | None = None, keep_edges: bool = False) -> Picture:
    """A JPEG may be decoded at a fraction of its size, down to `least_side`. Damage is a `ValueError`.

    `keep_edges` allows only a fraction that divides both sides, as another moves the far edges.
    """
    from PIL import Image

    if isinstance(source, Image.Image) and not _is_unread(source):
        source.load()  # which turns a TIFF upright
        return _upright(source, source.size)
    with _opened(source) as (file, formats):
        try:
            image = Image.open(file, formats=formats)
            _require_size(image.height, image.width)
            if needs_vips(image):
                return _vips_picture(file, image)
            size, has_more = image.size, has_more_frames(image)
            if least_side:
                most = math.gcd(*size, 8) if keep_edges else 8
                image.draft(None, (max(least_side, size[0] // most), max(least_side, size[1] // most)))
            image.load()
            return _upright(image, size)._replace(has_more_frames=has_more)
        except (RefusedError, Image.DecompressionBombError, MemoryError, ModuleNotFoundError):
            raise
        except Exception as error:  # of many kinds, and also for metadata that is damaged or oversized
            return _vips_picture(file, None, error)


def open_volume(source: Source) -> np.ndarray:
    """The frames of a TIFF stack, as `(D, H, W, C)`."""
    from PIL import Image, ImageSequence, UnidentifiedImageError

    with _opened(source) as (file, formats):
        try:
            image = Image.open(file, formats=formats)
        except UnidentifiedImageError:
            return _vips_volume(file)
        if image.format != "TIFF" or not has_more_frames(image):
            raise RefusedError(_NO_VOLUME)
        if len({(frame.size, frame.mode) for frame in ImageSequence.Iterator(image)}) > 1:
            raise RefusedError("its frames differ in size or type, so they are no volume")
        _require_size(getattr(image, "n_frames", 1), image.height, image.width)
        if needs_vips(image):
            return _vips_volume(file)
        frames = np.stack([open_picture(frame.copy()).values for frame in ImageSequence.Iterator(image)])
        image.seek(0)
        # ImageJ gives each channel of each slice a frame of its own.
        if found := re.match(r"(?s)ImageJ=.*\nchannels=(\d+)", str(image.getexif().get(_DESCRIPTION))):
            return np.moveaxis(frames.reshape(-1, int(found[1]), *frames.shape[1:3]), 1, -1)
        return frames


def has_more_frames(image: Image) -> bool:
    """A camera's JPEG may hold previews, which are no frames."""
    return image.format != "MPO" and getattr(image, "is_animated", False)


def needs_vips(image: ImageFile) -> bool:
    """Whether Pillow would change the values of this file, which is not yet decoded."""
    if image.format == "PNG":
        return ";16" in str(image.tile[0].args) and image.mode.startswith("RGB")
    tags = getattr(image, "tag_v2", {})
    bits, is_unsigned = tags.get(_BITS, [8])[0], tags.get(_SAMPLE_FORMAT, [1])[0] == 1
    if tags.get(_BANDS, 1) > len(image.getbands()):
        _refuse_grey_planes(tags)
    if bits > 8 and tags.get(_PHOTOMETRIC) == 0:
        if not is_unsigned:
            raise RefusedError("zero is white in it, and its type has no black: save it with zero as black")
        return True
    if bits > 8 and not is_unsigned:  # it swaps the bytes that libtiff has already put in order
        return getattr(tags, "prefix", None) == b"MM" and image.info["compression"] != "raw"
    return (bits, is_unsigned) in ((8, False), (32, True)) or (bits > 8 and image.mode.startswith("RGB"))


def _refuse_grey_planes(tags: Mapping[int, Any]) -> None:
    """Pillow reads only the first of them, and libvips scrambles them."""
    if tags.get(_PLANAR) == 2 and tags.get(_PHOTOMETRIC) in (0, 1) and tags.get(_BANDS, 1) > 1:
        raise RefusedError("its grey bands lie in separate planes, which are not read: save it interleaved")


def _is_unread(image: Image) -> bool:
    has_a_file = getattr(image, "fp", None) or getattr(image, "filename", None)
    return bool(getattr(image, "tile", None) and has_a_file and image.tell() == 0)


@contextmanager
def _opened(source: Source) -> Iterator[tuple[IO[bytes], tuple[str, ...] | None]]:
    """The file, and the formats that it may have. What goes wrong inside becomes a `ValueError`."""
    from PIL import Image

    formats: tuple[str, ...] | None
    if isinstance(source, Image.Image):
        held, name, formats = (
            getattr(source, "fp", None),
            getattr(source, "filename", ""),
            (source.format or "",),
        )
        if not (held or name):
            raise ValueError(_NO_VOLUME)
    else:
        held, name, formats = None, source, FORMATS if Path(source).suffix.lower() in SUFFIXES else None
    # Given a name, Pillow maps a raw TIFF into memory, and scrambles it if it is rotated.
    with nullcontext(held) if held and not held.closed else open(name, "rb") as file:
        try:
            yield file, formats
        except (RefusedError, MemoryError, ModuleNotFoundError):
            raise
        except Image.DecompressionBombError as error:
            raise ValueError(f"declares too large a size, over {MAX_PIXELS:,} pixels ({error})") from error
        except Exception as error:  # decoders fail with errors of many kinds
            raise ValueError(f"broken image: {error}") from error


def _require_size(*size: int) -> None:
    limit = MAX_PIXELS if len(size) == 2 else MAX_VOXELS
    if math.prod(size) > limit:
        raise RefusedError(f"declares too large a size, over {limit:,} pixels ({' x '.join(map(str, size))})")


def _upright(image: Image, size: tuple[int, int]) -> Picture:
    from PIL import Image

    is_lossy = image.format in ("JPEG", "MPO")
    try:
        orientation = int(image.getexif()[_ORIENTATION])
        image = image.transpose(Image.Transpose(_TRANSPOSES[orientation]))
    except Exception:  # no orientation, or none that can be read
        orientation = 1
    dtype = np.uint16 if (image.format, image.mode) == ("PPM", "I") else None  # Pillow widens it to int32
    pixels = np.atleast_3d(np.asarray(image, dtype)) if image.mode.startswith(("I", "F")) else image
    return Picture(pixels, size if orientation > 4 else size[::-1], is_lossy)


def _vips_picture(file: IO[bytes], header: Image | None, failure: Exception | None = None) -> Picture:
    from PIL import Image

    (values,), facts = _vips_frames(file, failure)
    if "palette" in facts and facts["vips-loader"].startswith("png"):
        image = _bare_png(file)  # libvips gives colours, but a mask's classes are the indices
        return _upright(image, image.size)
    if header and header.format == "TIFF":
        values = values[..., : len(header.getbands())]  # Pillow knows whether a fourth band is alpha
    (height, width, bands), is_cmyk = values.shape, facts["interpretation"] == "cmyk"
    pixels: Image.Image | np.ndarray = values
    if values.dtype == np.uint8 and bands <= 4:
        mode = "CMYK" if is_cmyk else ("L", "LA", "RGB", "RGBA")[bands - 1]
        pixels = Image.frombytes(mode, (width, height), values.tobytes())
    is_lossy = facts["vips-loader"].startswith("jpeg")
    return Picture(pixels, (height, width), is_lossy, facts.get("n-pages", 1) > 1)


def _bare_png(file: IO[bytes]) -> Image:
    """Without the metadata that Pillow trips on."""
    from PIL import Image, PngImagePlugin

    file.seek(0)
    bare, chunks, kind = io.BytesIO(), PngImagePlugin.ChunkStream(file), b""
    bare.write(file.read(8))
    while kind != b"IEND":
        kind, _, length = chunks.read()
        content = file.read(length + 4)[:length]  # its checksum is made anew
        if kind in (b"IHDR", b"PLTE", b"tRNS", b"eXIf", b"IDAT", b"IEND"):
            PngImagePlugin.putchunk(bare, kind, content)
    image = Image.open(bare, formats=["PNG"])
    image.load()
    return image


def _vips_volume(file: IO[bytes]) -> np.ndarray:
    if _vips_frames(file)[1].get("n-pages", 1) == 1:
        raise RefusedError(_NO_VOLUME)
    return _vips_frames(file, n=-1)[0]


def _vips_frames(file: IO[bytes], failure: Exception | None = None, **pages: int) -> tuple[np.ndarray, dict]:
    """`(frames, H, W, C)`, and what libvips says of them. `failure` is Pillow's, if it has tried."""
    import pyvips
    from PIL import TiffImagePlugin, UnidentifiedImageError

    pyvips.cache_set_max(0)  # or it would hold on to the last hundred files
    logging.getLogger("pyvips").setLevel(logging.ERROR)  # it warns of the metadata that it passes over
    file.seek(0)
    content = file.read()
    is_unknown = failure is None or isinstance(failure, UnidentifiedImageError)
    if not (loader := _VIPS_LOADERS.get(content[:2])):
        raise ValueError(f"it is not a {', '.join(FORMATS)} file" if is_unknown else str(failure))
    try:
        image = getattr(pyvips.Image, f"{loader}_buffer")(content, fail_on="error", memory=True, **pages)
        if loader == "tiffload" and image.bands > 1:
            tags = TiffImagePlugin.ImageFileDirectory_v2(content[: 16 if content[2] == 43 else 8])  # BigTIFF
            file.seek(tags.next)
            tags.load(file)
            _refuse_grey_planes(tags)
        height = image.get_page_height()
        _require_size(*[image.height // height] * bool(pages), height, image.width)
        fields = {"interpretation", "vips-loader", "n-pages", "palette"}.intersection(image.get_fields())
        facts = {name: image.get(name) for name in fields}
        image, frames = image if pages else image.autorot(), image.height // height
        return image.numpy().reshape(frames, -1, image.width, image.bands), facts
    except pyvips.Error as error:
        cause = error.detail.strip().partition("\n")[0].rpartition(": ")[2]
        if cause == "samples out of range":
            raise RefusedError("its values have 64 bits, and only up to 32 are read: save float32") from error
        if cause.endswith("is not configured"):
            raise RefusedError(f"{cause} for values of its type: save it with LZW or Deflate") from error
        raise ValueError(cause if is_unknown else str(failure)) from error
