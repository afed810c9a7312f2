"""Transparency and channels, for arrays whose last axis is grey or RGB, and then perhaps alpha."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from .ranges import BYTES, WORDS, Range, to_bytes, to_unit

if TYPE_CHECKING:
    from PIL.Image import Image

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def without_alpha(values: np.ndarray) -> np.ndarray:
    return values[..., :-1] if values.shape[-1] in (2, 4) else values


def opacity(values: np.ndarray, value_range: Range) -> np.ndarray | None:
    """uint8 `(..., 1)`, or `None` if nothing shows through. Alpha need not share the colours' range."""
    if values.shape[-1] not in (2, 4):
        return None
    alpha = values[..., -1:]
    if alpha.dtype != np.uint8:
        high = alpha.max()
        if not np.isfinite(high):
            raise ValueError("holds NaN or infinity (non-finite values)")
        opaque = next((top for top in sorted((1, 255, value_range[1], 65535)) if 0 < top >= high), high)
        alpha = to_bytes(to_unit(alpha, (0, opaque)))
    return alpha if alpha.min() < 255 else None


def is_dark_drawing(colours: np.ndarray, alpha: np.ndarray) -> bool:
    """Whether most of what stands on a transparent ground would vanish on a black one. Both are uint8."""
    return bool(alpha.min() < 128 and 2 * alpha[colours.max(-1) < 48].sum() > alpha.sum())


def flatten(values: np.ndarray, value_range: Range = BYTES, is_on_black: bool = False) -> np.ndarray:
    """To uint8 grey or RGB. Transparent parts become black, or white behind a dark drawing."""
    colours = without_alpha(values)
    if value_range == WORDS and colours.dtype == np.uint16 and colours.shape[-1] == 3:
        colours = (colours >> 8).astype(np.uint8)  # as Pillow, timm and Transformers read 16-bit colour
    elif value_range != BYTES or colours.dtype != np.uint8:
        colours = to_bytes(to_unit(colours, value_range))
    if (alpha := opacity(values, value_range)) is None:
        return colours
    ground = 0 if is_on_black or not is_dark_drawing(colours, alpha) else 255
    weight = alpha.astype(np.uint16)
    return ((colours * weight + ground * (255 - weight) + 127) // 255).astype(np.uint8)


def with_channels(unit: np.ndarray, channels: int) -> np.ndarray:
    """Floats of up to four channels as grey or RGB. A second or a fourth is left out."""
    if unit.shape[-1] == channels:
        return unit
    rgb = unit[..., :3] if unit.shape[-1] >= 3 else np.repeat(unit[..., :1], 3, axis=-1)
    return rgb if channels == 3 else rgb @ _LUMA[:, None]


def to_image(pixels: np.ndarray) -> Image:
    """From uint8, or floats in [0, 1], with up to four channels."""
    from PIL import Image

    pixels = pixels if pixels.dtype == np.uint8 else to_bytes(pixels)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
