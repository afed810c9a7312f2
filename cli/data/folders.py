"""Makes a dataset of image files, decoded as the batches need them."""

import functools
import hashlib
import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np

from ...models._layers import Shape
from ...pixels import colours
from ...pixels.decoding import open_picture
from ...pixels.preprocessing import Preprocessing
from ...pixels.ranges import BYTES, UNIT, WORDS, Range
from ..errors import DataError
from . import image_files
from .dataset import Dataset, Example, IgnoreLabel, Notes, Request, Split, hold_out
from .listing import Entry, list_splits
from .masks import COLOUR, MaskCode

Item = TypeVar("Item")
Result = TypeVar("Result")

CACHE_BYTES = 256 << 20  # of decoded examples
QUICK_PIXELS = 256_000_000  # take a few seconds to decode, so a folder of this many is checked in full
_SURVEYED_IMAGES = 64
_SURVEYED_VALUES = 1000  # masks, and images of more than 8 bits


def from_folder(root: Path, request: Request, share: slice) -> Dataset:
    """`share` picks the files that this process checks before training."""
    notes = Notes()
    splits = list_splits(root, request.targets, notes)
    entries = [entry for split in splits for entry in split]
    surveyed = _spread(entries, _SURVEYED_IMAGES)
    sizes, coloured = zip(*in_threads(image_files.describe, [entry.image for entry in surveyed]))
    size = request.size_for(_common_size(sizes, request.longest_side))
    channels = request.channels or (3 if any(coloured) else 1)
    if channels not in (1, 3):
        raise DataError(root, f"image files are read as 1 or 3 channels, not {channels}")

    affordable = np.clip(QUICK_PIXELS // max(map(math.prod, sizes)), _SURVEYED_IMAGES, _SURVEYED_VALUES)
    wider_survey = _spread(entries, int(affordable))
    preprocessing = Preprocessing(
        (*size, channels),
        value_range=_survey_values([entry.image for entry in wider_survey], request.value_range, notes),
        range_is_given=bool(request.value_range),
        resizing="stretch" if request.targets == "masks" else "crop",
        source_size=max(sizes, key=math.prod),
    )
    masks = _Masks(root, wider_survey, request.ignore_label, notes) if request.targets == "masks" else None
    labels = {name: number for number, name in enumerate(sorted({entry.label for entry in splits[0]}))}
    if stranger := next((entry for entry in entries if entry.label not in labels), None):
        raise DataError(stranger.image, f"its class {stranger.label} has no training images")
    if request.targets == "labels":
        if len(labels) < 2:
            raise DataError(root, f"its class folders all lead to {entries[0].label}; a classifier needs two")
        notes.class_sizes = np.bincount([labels[entry.label] for entry in entries]).tolist()

    @functools.lru_cache(CACHE_BYTES // (math.prod(size) * (channels + 2 * bool(masks)) + 512))
    def read(number: int) -> Example:
        entry = entries[number]
        with image_files.naming(entry.image):
            picture = preprocessing.open(entry.image)
            image = preprocessing.from_picture(picture)
        return image, masks.read(entry, picture.size, size) if masks else np.array(
            labels[entry.label], np.int32
        )

    mine = range(len(entries))[share]
    headers = Counter(image_files.check(path) for number in mine for path in _files(entries[number]))
    _note_headers(headers, preprocessing, notes)
    pixels = sum(math.prod(header.size) * count for header, count in headers.items())
    checked = mine if pixels <= QUICK_PIXELS else _spread(range(len(entries)), _SURVEYED_IMAGES)
    for _ in in_threads(read, checked):
        pass
    train, held_out = hold_out(root, Split(len(entries), read, decodes_files=True), len(splits[0]))
    classes = masks.code.classes if masks else list(labels) if request.targets else []
    return Dataset(
        str(root), train, held_out, preprocessing, classes, _fingerprint(root, entries, surveyed), notes
    )


class _Masks:
    """Reads mask files as the class numbers that a survey of them gives."""

    def __init__(
        self, root: Path, surveyed: Sequence[Entry], ignore_label: IgnoreLabel, notes: Notes
    ) -> None:
        def distinct(path: Path) -> image_files.Mask:
            mask = image_files.read_mask(path)
            return mask._replace(values=np.unique(mask.values))

        seen = list(in_threads(distinct, [path for entry in surveyed for path in entry.masks]))
        # An editor or an optimiser gives each file a palette of its own, whose indices then mean nothing.
        indices = {
            pair for mask in seen if mask.palette is not None for pair in zip(mask.values, mask.colours())
        }
        is_shuffled = all(len(set(side)) < len(indices) for side in zip(*indices))
        self._by_colour = bool(indices) and (is_shuffled or any(mask.values[-1] >= COLOUR for mask in seen))
        if self._by_colour:
            notes.corrections.append("palette masks are read by their colours")
        if any(mask.is_alpha for mask in seen):
            notes.corrections.append("masks are read from their transparency")
        self.code = MaskCode.fit(root, [self._values(mask) for mask in seen], ignore_label, notes)

    def read(self, entry: Entry, native: Shape, size: Shape) -> np.ndarray:
        parts = []
        for path in entry.masks:
            values = self._values(image_files.read_mask(path))
            if values.shape != native:
                cause = f"its height and width are {values.shape}, but {entry.image} has size {native}"
                raise DataError(path, cause)
            parts.append(self.code.encode(path, image_files.resize_mask(values, size)))
        return image_files.merge_masks(entry.masks, parts)

    def _values(self, mask: image_files.Mask) -> np.ndarray:
        return mask.colours() if self._by_colour else mask.values


def in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """`map` for decoders, which release the GIL. It works in chunks, so that an error comes out early."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        for start in range(0, len(items), 64):
            yield from pool.map(function, items[start : start + 64])


def _common_size(sizes: Sequence[Shape], longest: int) -> Shape:
    """The size that all share, or else a square of the usual short side; shrunk to `longest`."""
    size = sizes[0] if len(set(sizes)) == 1 else (int(np.median(np.min(sizes, axis=1))),) * 2
    return tuple(max(round(side * min(longest / max(size), 1)), 1) for side in size)


def _survey_values(paths: Sequence[Path], given: Range | None, notes: Notes) -> Range:
    """Black and white for the files of more than 8 bits."""

    def look(path: Path) -> tuple[np.ndarray | None, bool]:
        if image_files.check(path).is_plain:
            return None, False
        with image_files.naming(path):
            values = open_picture(path).values
            plain = colours.without_alpha(values)
            if values.dtype == np.uint8:
                alpha = colours.opacity(values, BYTES)
                return None, alpha is not None and colours.is_dark_drawing(plain, alpha)
            if not np.isfinite(values).all():
                raise ValueError("holds NaN or infinity (non-finite values)")
        return np.array([plain.min(), plain.max()]), False

    extremes, are_drawings = zip(*in_threads(look, paths))
    if any(are_drawings):
        notes.corrections.append("dark drawings on a transparent ground stand on white")
    wide = [pair for pair in extremes if pair is not None]
    value_range = given or (_usual_range(float(np.min(wide)), float(np.max(wide))) if wide else BYTES)
    whole_range = BYTES if not wide else UNIT if all(pair.dtype.kind == "f" for pair in wide) else WORDS
    if value_range != whole_range:
        notes.corrections.append("values run from {:g} to {:g}".format(*value_range))
    # Bytes ignored a given white above 255, and any range that was not given.
    was_ignored = value_range[1] > 255 if given else 1 < value_range[1] <= 255 and value_range != BYTES
    if was_ignored and len(wide) < len(paths):
        notes.rereadings.append("8-bit files run from {:g} to {:g}, too".format(*value_range))
    return value_range


def _usual_range(low: float, high: float) -> Range:
    """That of the bit depth which holds these values, or their own where they fill little of it."""
    white = next((top for top in (1, 255, 1023, 4095, 16383, 65535) if high <= top), None)
    if white is None or low < 0 or (white > 255 and 0 < high - low <= white / 16):
        return low, high if high > low else low + 1
    return 0.0, float(white)


def _note_headers(headers: Counter[image_files.Header], preprocessing: Preprocessing, notes: Notes) -> None:
    def was_shifted(header: image_files.Header) -> bool:
        """Whether a JPEG was drafted at a fraction that does not divide its sides."""
        most = min(header.size) // (2 * max(preprocessing.shape[:-1]))
        return header.is_lossy and any(k <= most and math.gcd(*header.size) % k for k in (2, 4, 8))

    notes.first_frames = sum(count for header, count in headers.items() if header.has_more_frames)
    if any(header.was_misread for header in headers):
        notes.rereadings.append("deep files with alpha, a sign or zero as white give their true values")
    if preprocessing.resizing == "stretch" and any(map(was_shifted, headers)):
        notes.rereadings.append("large JPEGs are no longer shifted against their masks")


def _fingerprint(root: Path, entries: Sequence[Entry], surveyed: Sequence[Entry]) -> str:
    """All names but only some contents, so that mending a file that broke a run lets it resume."""
    digest = hashlib.sha256()
    for entry in entries:
        digest.update(os.fsencode(entry.image.relative_to(root).as_posix()) + b"\0")
    for path in (path for entry in surveyed for path in _files(entry)):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _files(entry: Entry) -> list[Path]:
    return [entry.image, *entry.masks]


def _spread(items: Sequence[Item], count: int) -> Sequence[Item]:
    return items[:: math.ceil(len(items) / count)]
