"""Decides which class each value in a mask stands for."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import DataError
from .dataset import IGNORED, IgnoreLabel, Notes

MAX_CLASSES = 256
COLOUR = np.int64(1 << 40)  # a colour's value is this plus 0xRRGGBB, and a grey's is its level
_WHITES = (255, 65535)
_SOFT_LEVELS = 32  # more distinct values than this, up to white, are the soft edges of a two-class mask
_TWO = ["background", "foreground"]


def from_colours(rgb: np.ndarray) -> np.ndarray:
    """The values of a mask whose last axis is red, green and blue."""
    red, green, blue = np.moveaxis(rgb, -1, 0)
    is_grey = (red == green) & (green == blue)
    return red if is_grey.all() else np.where(is_grey, red, rgb @ np.array([1 << 16, 1 << 8, 1]) + COLOUR)


def spell(value: float) -> str:
    return f"#{int(value) - COLOUR:06x}" if value >= COLOUR else str(int(value))


@dataclass(frozen=True)
class MaskCode:
    classes: list[str]
    values: np.ndarray  # of each class, unless there is a threshold
    threshold: float | None = None  # above it is foreground
    ignored: int | None = None
    shift: int | None = None  # the bits below the one colour channel that holds labels

    @staticmethod
    def fit(path: object, seen: Sequence[np.ndarray], ignore_label: IgnoreLabel, notes: Notes) -> "MaskCode":
        """`seen` holds the distinct values of each mask."""
        values = np.unique(np.concatenate(seen))
        if values[-1] >= COLOUR and len(np.unique(_brightness(values))) < len(values):
            notes.corrections.append("mask colours of one brightness are told apart")
        shift = _label_channel(values)
        seen, values = [_plain(x, shift) for x in seen], np.unique(_plain(values, shift))
        ignored = _void_label(seen, values) if ignore_label is None else ignore_label
        ignored = None if isinstance(ignored, str) else ignored
        if ignored is not None:
            notes.ignored = spell(ignored)
            if ignored in values.tolist():
                notes.corrections.append(f"the label {notes.ignored} is left out of the loss and the metric")
            values = values[values.astype(float) != ignored]
            if len(values) < 2:
                raise DataError(path, f"masks hold fewer than two labels besides the ignored {notes.ignored}")
        if values[0] < 0:
            raise DataError(path, f"masks hold the negative value {values[0]}; --ignore-label leaves one out")

        if values.tolist() in ([1, 255], [1, 65535]):
            notes.corrections.append("1 is the background")
        threshold = _threshold(seen, values, may_be_soft=ignore_label is None)
        if threshold is not None:
            notes.threshold = threshold
            return MaskCode(_TWO, values, threshold, ignored, shift)
        if len(values) > MAX_CLASSES or np.any(values % 1):
            cause = f"classes are up to {MAX_CLASSES} integers or colours, with no blending at their edges"
            raise DataError(path, f"masks hold {len(values)} distinct values; {cause}")
        values = values[np.argsort(_brightness(values), kind="stable")]
        return MaskCode([spell(value) for value in values], values, None, ignored, shift)

    def encode(self, path: object, mask: np.ndarray) -> np.ndarray:
        """Class numbers, and `IGNORED`."""
        mask = _plain(mask, self.shift)
        is_ignored = np.zeros(mask.shape, bool) if self.ignored is None else mask == np.int64(self.ignored)
        if self.threshold is not None:
            # A 0/1 mask among soft ones still means what it says.
            numbers = mask > (
                0 if self.threshold > 2 and mask.max() == 1 and self.values[0] == 0 else self.threshold
            )
        else:
            order = np.argsort(self.values)
            numbers = order[np.searchsorted(self.values[order], mask).clip(max=len(order) - 1)]
            if (unknown := mask[(self.values[numbers] != mask) & ~is_ignored]).size:
                cause = f"the classes are {', '.join(self.classes)}; --ignore-label leaves a value out"
                raise DataError(path, f"holds the value {spell(unknown[0])}, but {cause}")
        return np.where(is_ignored, np.int16(IGNORED), numbers).astype(np.int16)


def _void_label(seen: Sequence[np.ndarray], values: np.ndarray) -> int | None:
    """One negative value, or white where it stands far above labels that count up from 0."""
    if len(values) < 3 or np.any(values % 1):
        return None
    if values[0] < 0:
        return int(values[0])
    white, count = int(values[-1]), len(values) - 1
    if white not in _WHITES or _mixes_two_codes(seen, values):
        return None
    # Few grey classes are spread over the range, and soft edges fill it to the top.
    limit = 64 if count <= _SOFT_LEVELS else 204 if count <= 128 else 250
    return white if values[-2] < limit else None


def _mixes_two_codes(seen: Sequence[np.ndarray], values: np.ndarray) -> bool:
    """Whether each mask has one foreground value: 1 in some, and white in others."""
    return set(values.tolist()) <= {0, 1, *_WHITES} and all(
        np.isin(x, values[values > 0]).sum() < 2 for x in seen
    )


def _threshold(seen: Sequence[np.ndarray], values: np.ndarray, may_be_soft: bool) -> float | None:
    """What parts the foreground from the background, if there are two classes."""
    if len(values) == 1 or _mixes_two_codes(seen, values):
        return 0
    if values[-1] >= COLOUR:
        return None
    if len(values) == 2:
        return float(values.mean())
    if values[-1] <= 1 or (may_be_soft and len(values) > _SOFT_LEVELS and values[-1] in _WHITES):
        return float(values[-1]) / 2
    return None


def _label_channel(values: np.ndarray) -> int | None:
    if values[-1] < COLOUR or not set(values[values < COLOUR].tolist()) <= {0, 255}:
        return None
    plain = ((shift, np.unique(_plain(values, shift))) for shift in (16, 8, 0))
    return next(
        (shift for shift, labels in plain if labels[-1] < COLOUR and len(labels) == len(values)), None
    )


def _plain(values: np.ndarray, shift: int | None) -> np.ndarray:
    """Colours that use one channel alone become that channel's value."""
    if shift is None or values.max() < COLOUR:
        return values
    level = values >> shift & 255
    return np.where(values == (level << shift) + COLOUR, level, values)


def _brightness(values: np.ndarray) -> np.ndarray:
    """As Pillow turns colours to grey. It orders the classes."""
    if values.max() < COLOUR:
        return values
    luma = ((values >> 16 & 255) * 19595 + (values >> 8 & 255) * 38470 + (values & 255) * 7471 + 32768) >> 16
    return np.where(values >= COLOUR, luma, values)
