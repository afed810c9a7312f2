"""Makes a dataset of arrays that are in memory, as those of IDX and `.npz` files are."""

import hashlib
from collections.abc import Sequence

import numpy as np
from PIL import Image

from ...pixels.preprocessing import Preprocessing
from ...pixels.ranges import BYTES, UNIT, Range
from ..errors import DataError
from .array_axes import tidy
from .dataset import Dataset, Example, Notes, Request, Split, hold_out
from .image_files import naming
from .masks import MaskCode


def from_arrays(name: str, splits: Sequence[Sequence[np.ndarray]], request: Request, notes: Notes) -> Dataset:
    """`splits` holds `[images]` or `[images, targets]` for training, then perhaps for held-out examples."""
    images, targets = zip(*(tidy(name, request, *split) for split in splits))
    *native, stored_channels = images[0].shape[1:]
    if images[-1].shape[1:] != images[0].shape[1:]:
        raise DataError(
            name, f"held-out images are {images[-1].shape[1:]}, training ones {images[0].shape[1:]}"
        )
    if request.image_size and len(native) == 3:
        raise DataError(name, "holds volumes, which --image-size cannot resize")
    size, channels = request.size_for(tuple(native)), request.channels or stored_channels
    if channels != stored_channels and (stored_channels > 4 or channels not in (1, 3)):
        raise DataError(name, f"has {stored_channels} channels, which cannot be read as {channels}")

    own_range = _range(images[0])
    preprocessing = Preprocessing(
        (*size, channels),
        value_range=request.value_range or own_range,
        range_is_given=bool(request.value_range),
        resizing="linear",
        source_size=tuple(native),
        reads_alpha=stored_channels in (1, 3),  # an array's fourth channel may as well be infrared
    )
    with naming(f"{name} (held-out images)"):
        ranges = [preprocessing.range_of(part, refuses=part is not images[0]) for part in images]
        # Each row by itself, as prediction reads it. A split on the recorded scale may have any dark row.
        row_ranges = [
            [preprocessing.range_of(row, refuses=whole != preprocessing.value_range) for row in part]
            for part, whole in zip(images, ranges)
        ]
    if any(set(rows) != {whole} for rows, whole in zip(row_ranges, ranges)):
        notes.rereadings.append("an image's range no longer depends on the other images")
    if request.value_range and request.value_range[1] > 255 and any(x.dtype == np.uint8 for x in images):
        notes.rereadings.append("8-bit arrays run from {:g} to {:g}, too".format(*request.value_range))
    for split, (black, white) in zip(("training", "held-out"), ranges):
        if (black, white) != own_range:
            notes.corrections.append(f"{split} values run from {black:g} to {white:g}")
    notes.held_out_range = ranges[-1] if ranges[-1] != ranges[0] else None
    # Resizing and mixing colours make values between those of bytes.
    is_8_bit = set(ranges) == {BYTES} and all(part.dtype == np.uint8 for part in images)
    stays_8_bit = is_8_bit and size == tuple(native) and (channels == stored_channels or channels == 3)

    code, values = None, np.zeros(1, np.int32)
    if request.targets == "masks":
        if targets[0].size < splits[0][1].size:
            notes.corrections.append("the masks are one-hot or colours, not volumes")
        code = MaskCode.fit(
            name, [np.unique(x) for part in targets for x in part], request.ignore_label, notes
        )
    elif request.targets == "labels":
        values = np.unique(np.concatenate(targets))
        if len(values) < 2:
            raise DataError(name, f"every label is {values[0]}; a classifier needs two classes or more")
        if len({part.dtype.kind for part in targets}) > 1:
            raise DataError(name, "the labels of one split are numbers, and those of the other are names")
        notes.class_sizes = np.bincount(np.searchsorted(values, np.concatenate(targets))).tolist()

    def read(number: int) -> Example:
        part, row = (0, number) if number < len(images[0]) else (1, number - len(images[0]))
        image, target = images[part][row], targets[part][row]
        if not stays_8_bit:
            image = preprocessing.from_array(image, value_range=row_ranges[part][row])
        elif channels != stored_channels:
            image = image[..., :3] if stored_channels > 3 else np.repeat(image[..., :1], 3, axis=-1)
        if code is None:
            return image, np.searchsorted(values, target).astype(np.int32)
        mask = code.encode(name, target)
        if size != tuple(native):
            resized = Image.fromarray(mask.astype(np.int32)).resize(
                (size[1], size[0]), Image.Resampling.NEAREST
            )
            mask = np.asarray(resized, mask.dtype)
        return image, mask

    digest = hashlib.sha256()
    for array in (*images, *targets):
        digest.update(repr(array.shape).encode())
        digest.update(np.ascontiguousarray(array).data)
    classes = code.classes if code else [str(value) for value in values] if request.targets else []
    train, held_out = hold_out(name, Split(sum(map(len, images)), read), len(images[0]))
    return Dataset(name, train, held_out, preprocessing, classes, digest.hexdigest()[:16], notes)


def _range(images: np.ndarray) -> Range:
    """The values that become black and white."""
    low, high = float(images.min()), float(images.max())
    if low >= 0 and high <= 1:
        return UNIT
    return BYTES if images.dtype == np.uint8 else (low, high if high > low else low + 1)
