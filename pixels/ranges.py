"""Which stored values are black and white. The answer for an image never depends on another image."""

import numpy as np

Range = tuple[float, float]

BYTES: Range = (0.0, 255.0)
UNIT: Range = (0.0, 1.0)
WORDS: Range = (0.0, 65535.0)


def range_of(values: np.ndarray, recorded: Range | None, is_given: bool, refuses: bool = True) -> Range:
    """`recorded`, unless the values are plainly on another scale. One that is not plain is refused."""
    if values.dtype == np.uint8 and recorded and not is_given and (recorded == BYTES or recorded[1] > 255):
        return BYTES
    low, high = float(values.min()), float(values.max())
    if not np.isfinite([low, high]).all():
        raise ValueError("holds NaN or infinity (non-finite values)")
    black, white = known = recorded or UNIT
    if is_given:
        return known
    kind, is_within_unit = values.dtype.kind, 0 <= low <= high <= 1
    if kind == "b" or (kind == "f" and is_within_unit and known == BYTES):
        return UNIT
    # The recorded range cannot hold these, and nothing but the whole of their type can.
    if values.dtype == np.uint8 and high > 1 >= white:
        return BYTES
    if kind in "ui" and low >= 0 and 2**14 <= high < 2**16 and known == BYTES:
        return WORDS

    if recorded is None:
        fits = is_within_unit and (kind == "f" or high == 0)
        trained = "the weights do not record their training range"
    else:
        fits = abs(values.mean(dtype=float) - (black + white) / 2) <= white - black
        if known == BYTES:  # noise and filters overshoot, but not in a type that has no values below 0
            fits = fits and low >= -high / 4 and high <= (255 if kind == "u" else 511)
        if kind == "f" and black >= 0 and white >= 128 and high < 4:  # fractions, or a very dark image?
            fits = fits and not np.any(values % 1)
        trained = f"the training images ran from {black:g} to {white:g}"
    if refuses and not fits:
        advice = "give black and white as --value-range LOW HIGH (or as load_model's value_range)"
        raise ValueError(f"its values run from {low:g} to {high:g}, and {trained}: {advice}")
    return known


def to_unit(values: np.ndarray, value_range: Range) -> np.ndarray:
    black, white = value_range
    unit = values.astype(np.float32)
    unit -= black
    unit /= white - black
    return unit


def to_bytes(unit: np.ndarray) -> np.ndarray:
    return np.rint(np.clip(unit, 0, 1) * 255).astype(np.uint8)
