"""What a model asks of its data, and what every format gives it."""

import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from ...models._layers import Shape
from ...pixels.preprocessing import Preprocessing
from ...pixels.ranges import Range
from ..errors import DataError

MAX_ARRAY_BYTES = 8 << 30
MAX_HELD_OUT = 10_000
IGNORED = -1  # in a mask of class numbers
_SKIPS_LISTED = 12

Example = tuple[np.ndarray, np.ndarray]
IgnoreLabel = int | Literal["none"] | None  # `None` leaves it to the masks


@dataclass(frozen=True)
class Request:
    targets: Literal["labels", "masks"] | None
    image_size: int | None = None
    channels: int | None = None
    longest_side: int = 64  # that image files are shrunk to, unless `image_size` is given
    halvable: bool = False  # a generator doubles its way up to the size
    value_range: Range | None = None
    ignore_label: IgnoreLabel = None

    def size_for(self, native: Shape) -> Shape:
        if self.image_size:
            return (self.image_size,) * 2
        unit = max(4, 2 ** int(math.log2(min(native) / 6))) if self.halvable else 1
        return tuple(max(round(side / unit), 1) * unit for side in native)


@dataclass(frozen=True)
class Split:
    """`read(i)` gives an image `(*size, C)`, and its class number or mask of them.

    The images of one data set share a dtype: uint8, where 255 is white, or else float32 in [0, 1].
    """

    size: int
    read: Callable[[int], Example]
    decodes_files: bool = False

    def subset(self, numbers: np.ndarray) -> "Split":
        return Split(len(numbers), lambda i: self.read(int(numbers[i])), self.decodes_files)


@dataclass
class Notes:
    """What the readers made of the data."""

    splits: list[str] = field(default_factory=list)  # where the training and the held-out examples are
    class_sizes: list[int] = field(default_factory=list)
    held_out_range: Range | None = None  # if it is not that of the training images
    threshold: float | None = None  # of two-class masks
    ignored: str | None = None
    merged: int = 0  # images that have several masks
    first_frames: int = 0  # files whose other frames are not read
    skipped: Counter[str] = field(default_factory=Counter)
    # Where this departs from the first reading, that of runs whose run.json has no "value_range".
    # Any such change of the examples keeps those runs from resuming.
    corrections: list[str] = field(default_factory=list)
    # The same for the second reading, that of runs whose run.json has no "reading". They resume, and say so.
    rereadings: list[str] = field(default_factory=list)

    def list_skipped(self) -> str:
        listed = [
            f"{count} {what}"
            if count > 1
            else "1 " + re.sub("(file|image|link|array)s", r"\1", what, count=1)
            for what, count in self.skipped.most_common(_SKIPS_LISTED)
        ]
        rest = sum(count for _, count in self.skipped.most_common()[_SKIPS_LISTED:])
        return "; ".join(listed + [f"{rest} others"] * bool(rest))


@dataclass(frozen=True)
class Dataset:
    name: str
    train: Split
    held_out: Split
    preprocessing: Preprocessing  # all but its mean and deviation, which the task chooses
    classes: list[str]
    fingerprint: str  # tells this data from other data, wherever it is moved
    notes: Notes

    @property
    def shape(self) -> Shape:
        return self.preprocessing.shape


def in_unit_range(images: Any) -> Any:
    """Images as `Split.read` gives them, as float32 in [0, 1]. They may be on a device."""
    return images / np.float32(255) if images.dtype == np.uint8 else images


def hold_out(path: object, whole: Split, count: int) -> tuple[Split, Split]:
    """The first `count` examples and the rest; if there is no rest, a fixed tenth is held out."""
    if count < whole.size:
        return whole.subset(np.arange(count)), whole.subset(np.arange(count, whole.size))
    if whole.size < 2:
        raise DataError(
            path, f"holds {whole.size} example; one to train on and one to hold out are the least"
        )
    order = np.random.RandomState(0).permutation(whole.size)  # NumPy keeps this stream fixed for good
    held = min(max(whole.size // 10, 1), MAX_HELD_OUT)
    return whole.subset(order[held:]), whole.subset(order[:held])


def checked_bytes(path: object, shape: Shape, dtype: np.dtype) -> int:
    """The size that a header declares, refused if it is absurd."""
    size = math.prod(shape) * dtype.itemsize
    if not 0 <= size <= MAX_ARRAY_BYTES:
        limit = f"the limit for one array is {MAX_ARRAY_BYTES >> 30} GiB (a folder of images has none)"
        raise DataError(
            path, f"its header declares shape {shape}, which is too large at {size:,} bytes; {limit}"
        )
    return size
