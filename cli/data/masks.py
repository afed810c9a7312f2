"""Decides which class each value in a mask stands for."""

from dataclasses import dataclass

import numpy as np

from ..errors import DataError

MAX_CLASSES = 256
# More distinct values than this, up to white, are the soft edges of a two-class mask.
_SOFT_LEVELS = 32


@dataclass(frozen=True)
class MaskCode:
    classes: list[str]
    threshold: float | None = None  # two classes: above it is foreground
    values: np.ndarray | None = None  # more classes: the value of each, ascending

    @staticmethod
    def fit(path: object, values: np.ndarray) -> "MaskCode":
        """From the distinct values seen, ascending."""
        two = ["background", "foreground"]
        if values[0] < 0:
            raise DataError(path, f"masks hold the negative value {values[0]}")
        if set(values.tolist()) <= {0, 1, 255, 65535}:  # files of 0/1 and of 0/255 may be mixed
            return MaskCode(two, threshold=0)
        if len(values) <= 2:
            return MaskCode(two, threshold=float(values.mean()) if len(values) == 2 else 0)
        if values[-1] <= 1 or (len(values) > _SOFT_LEVELS and values[-1] in (255, 65535)):
            return MaskCode(two, threshold=float(values[-1]) / 2)
        if len(values) > MAX_CLASSES or np.any(values % 1):
            raise DataError(
                path, f"masks hold {len(values)} distinct values; classes are up to {MAX_CLASSES} integers"
            )
        return MaskCode([str(int(value)) for value in values], values=values)

    def encode(self, path: object, mask: np.ndarray) -> np.ndarray:
        if self.threshold is not None:
            # A 0/1 mask among soft ones still means what it says.
            return (mask > (0 if self.threshold > 2 and mask.max() == 1 else self.threshold)).astype(np.int32)
        assert self.values is not None
        if (unknown := np.setdiff1d(mask, self.values)).size:
            raise DataError(
                path, f"holds the value {unknown[0]}, but the classes are {', '.join(self.classes)}"
            )
        return np.searchsorted(self.values, mask).astype(np.int32)
