"""Makes a dataset of image files, decoded as the batches need them."""

import functools
import hashlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np

from ...models._layers import Shape
from ..errors import DataError
from . import image_files
from .dataset import Dataset, Example, Request, Split, hold_out
from .listing import Entry, list_splits
from .masks import MaskCode

Item = TypeVar("Item")
Result = TypeVar("Result")

CACHE_BYTES = 256 << 20  # of decoded examples
QUICK_PIXELS = 256_000_000  # take a few seconds to decode, so a folder of this many is checked in full
_SURVEYED_IMAGES = 64
_SURVEYED_MASKS = 1000


def from_folder(root: Path, request: Request, share: slice) -> Dataset:
    """`share` picks the files that this process checks before training."""
    splits = list_splits(root, request.targets)
    entries = [entry for split in splits for entry in split]
    surveyed = _spread(entries, _SURVEYED_IMAGES)
    sizes, coloured = zip(*in_threads(image_files.describe, [entry.image for entry in surveyed]))
    size = request.size_for(_common_size(sizes, request.longest_side))
    channels = request.channels or (3 if any(coloured) else 1)

    code = _survey_masks(root, entries, sizes) if request.targets == "masks" else None
    labels = {name: number for number, name in enumerate(sorted({entry.label for entry in splits[0]}))}
    if request.targets == "labels" and len(labels) < 2:
        raise DataError(
            root, f"has images in one class folder only ({entries[0].label}); a classifier needs two"
        )
    if stranger := next((entry for entry in entries if entry.label not in labels), None):
        raise DataError(stranger.image, f"its class {stranger.label} has no training images")

    @functools.lru_cache(CACHE_BYTES // (math.prod(size) * (channels + (code is not None)) + 512))
    def decode(number: int) -> Example:
        entry = entries[number]
        image, native = image_files.read_image(entry.image, size, channels, crop=code is None)
        if code is None or entry.mask is None:
            return image, np.array(labels[entry.label])
        mask = image_files.read_mask(entry.mask)
        if mask.shape != native:
            raise DataError(
                entry.mask, f"its height and width are {mask.shape}, but {entry.image} has size {native}"
            )
        return image, code.encode(entry.mask, image_files.resize_mask(mask, size)).astype(np.uint8)

    def read(number: int) -> Example:
        image, target = decode(number)
        return image, target.astype(np.int32)

    mine = range(len(entries))[share]
    pixels = sum(image_files.check_ends(path) for number in mine for path in _files(entries[number]))
    checked = mine if pixels <= QUICK_PIXELS else _spread(range(len(entries)), _SURVEYED_IMAGES)
    for _ in in_threads(decode, checked):
        pass
    train, held_out = hold_out(root, Split(len(entries), read, decodes_files=True), len(splits[0]))
    classes = code.classes if code else list(labels) if request.targets else []
    return Dataset(
        str(root), train, held_out, (*size, channels), classes, _fingerprint(root, entries, surveyed)
    )


def in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """`map` for decoders, which release the GIL. It works in chunks, so that an error comes out early."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        for start in range(0, len(items), 64):
            yield from pool.map(function, items[start : start + 64])


def _common_size(sizes: Sequence[Shape], longest: int) -> Shape:
    """The size that all share, or else a square of the usual short side; shrunk to `longest`."""
    size = sizes[0] if len(set(sizes)) == 1 else (int(np.median(np.min(sizes, axis=1))),) * 2
    return tuple(max(round(side * min(longest / max(size), 1)), 1) for side in size)


def _survey_masks(root: Path, entries: Sequence[Entry], sizes: Sequence[Shape]) -> MaskCode:
    count = np.clip(QUICK_PIXELS // max(map(math.prod, sizes)), _SURVEYED_IMAGES, _SURVEYED_MASKS)
    paths = [entry.mask for entry in _spread(entries, int(count)) if entry.mask]
    seen = in_threads(lambda path: np.unique(image_files.read_mask(path)), paths)
    return MaskCode.fit(root, np.unique(np.concatenate(list(seen))))


def _fingerprint(root: Path, entries: Sequence[Entry], surveyed: Sequence[Entry]) -> str:
    """All names but only some contents, so that mending a file that broke a run lets it resume."""
    digest = hashlib.sha256()
    for entry in entries:
        digest.update(os.fsencode(entry.image.relative_to(root).as_posix()) + b"\0")
    for path in (path for entry in surveyed for path in _files(entry)):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _files(entry: Entry) -> list[Path]:
    return [entry.image, entry.mask] if entry.mask else [entry.image]


def _spread(items: Sequence[Item], count: int) -> Sequence[Item]:
    return items[:: math.ceil(len(items) / count)]
