"""Turns a model's outputs into classes, masks and pictures."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ...models._files import write_atomically
from ...models._layers import Shape
from ...pixels.decoding import open_picture
from ...pixels.preprocessing import Preprocessing, resize_linearly, scale, to_image
from ..errors import RunError
from ..palette import MASK_COLOURS
from .inputs import Input, Source
from .running import require_free


def classes(logits: np.ndarray, names: Sequence[str], top: int | None) -> dict[str, Any]:
    odds = np.exp(logits.astype(float) - logits.max())
    ranked = [
        {"class": names[index], "index": index, "probability": float(f"{odds[index] / odds.sum():.7g}")}
        for index in np.argsort(-logits, kind="stable")[: top or 1].tolist()
    ]
    return ranked[0] | ({"top": ranked} if top else {})


def require_room(sources: Sequence[Source], out: Path, overwrite: bool) -> None:
    """Refuses before any work. The results of an .npz have a folder to themselves."""
    targets = []
    for source in sources:
        if source.is_npz:
            targets += [
                path for kind in ("mask", "overlay") for path in (out / source.name).glob(f"*_{kind}.*")
            ]
        else:
            targets += [out / f"{source.name}_{kind}.png" for kind in ("mask", "overlay")]
    given = {source.path.resolve() for source in sources}
    if clash := next((target for target in targets if target.resolve() in given), None):
        raise RunError(f"{clash} is one of the inputs, and a result would replace it: choose another --out")
    require_free(out, targets, overwrite)


def write_mask(item: Input, logits: np.ndarray, preprocess: Preprocessing, out: Path) -> dict[str, str]:
    """Writes the mask, and the mask drawn over its image. A volume's is an array, drawn mid-depth."""
    mask, row = _best_classes(logits, item.size), item.row
    name = item.source.name + (f"/{row.array}_{row.number:05}" if row else "")
    mask_file, overlay_file = (
        out / f"{name}_mask.{'png' if mask.ndim == 2 else 'npy'}",
        out / f"{name}_overlay.png",
    )
    if row:
        middle = len(mask) // 2 if mask.ndim == 3 else ...
        values, plane = row.values[middle], mask[middle]
        image = to_image(scale(values[..., : 3 if values.shape[-1] >= 3 else 1], row.value_range))
    else:
        image, plane = preprocess.visible(open_picture(item.source.path)), mask
    drawn = Image.fromarray(plane)
    drawn.putpalette(MASK_COLOURS[:256].tobytes())
    opacity = Image.fromarray((plane > 0) * np.uint8(128))
    write_png(overlay_file, Image.composite(drawn.convert("RGB"), image.convert("RGB"), opacity))
    if mask.ndim == 2:
        write_png(mask_file, drawn)
    else:
        np.save(buffer := io.BytesIO(), mask)
        write_atomically(mask_file, buffer.getvalue())
    return {"mask": str(mask_file), "overlay": str(overlay_file)}


def write_png(path: Path, image: Image.Image) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(buffer := io.BytesIO(), "png", compress_level=3)
    write_atomically(path, buffer.getvalue())


def _best_classes(logits: np.ndarray, size: Shape) -> np.ndarray:
    """The logits are resized, so that edges stay smooth; one at a time, so that a large photo fits."""
    mask = logits.argmax(-1).astype(np.uint8)
    if mask.shape == size:
        return mask
    present, mask, best = np.unique(mask), np.zeros(size, np.uint8), np.full(size, -np.inf, np.float32)
    for number in present:
        resized = resize_linearly(logits[..., number], size)
        mask[resized > best] = number
        np.maximum(best, resized, out=best)
    return mask
