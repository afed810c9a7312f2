"""Draws `samples.png` and `loss.png`."""

import io
import math
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from .palette import MASK_COLOURS


def grid(images: np.ndarray, columns: int) -> bytes:
    """Images `(N, H, W, C)` in [0, 1], side by side, as a PNG."""
    count, height, width, _ = images.shape
    zoom = max(round(84 / max(height, width)), 1)
    height, width = height * zoom, width * zoom
    sheet = Image.new(
        "RGB", (columns * (width + 2) + 2, math.ceil(count / columns) * (height + 2) + 2), "grey"
    )
    for number, image in enumerate(images):
        tile = Image.fromarray(_rgb(image)).resize((width, height), Image.Resampling.NEAREST)
        sheet.paste(tile, (number % columns * (width + 2) + 2, number // columns * (height + 2) + 2))
    sheet.save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def segmentations(images: np.ndarray, truth: np.ndarray, predicted: np.ndarray) -> bytes:
    """Image, true mask and predicted mask, three such triples to a row. Volumes show their middle slice."""
    if images.ndim == 5:
        images, truth, predicted = (x[:, x.shape[1] // 2] for x in (images, truth, predicted))
    tiles = np.stack([_rgb(images), MASK_COLOURS[truth], MASK_COLOURS[predicted]], axis=1) / 255
    return grid(tiles.reshape(-1, *tiles.shape[2:]), 3 * min(len(images), 3))


def predictions(images: np.ndarray, truth: Sequence[str], predicted: Sequence[str]) -> bytes:
    """Each image under its predicted class; a mistake is red, with the true class in brackets."""
    columns = min(len(images), 8)
    rows = math.ceil(len(images) / columns)
    figure = Figure((1.1 * columns, 1.4 * rows))
    for number, (image, right, guess) in enumerate(zip(images, truth, predicted)):
        row, column = divmod(number, columns)
        axes = figure.add_axes(
            ((column + 0.05) / columns, 1 - (row + 0.98) / rows, 0.9 / columns, 0.7 / rows)
        )
        axes.imshow(_rgb(image))
        axes.set_axis_off()
        title = guess[:16] if guess == right else f"{guess[:16]}\n({right[:14]})"
        title = title.encode(errors="replace").decode()  # a folder's name may be any bytes
        axes.set_title(title, size=8, pad=3, color="black" if guess == right else "red", parse_math=False)
    return _png(figure)


def curves(records: Sequence[Mapping[str, float]], metric: str) -> bytes:
    """The losses and the held-out metric against the step."""
    figure = Figure((9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    parts = [name for name in records[-1] if name not in ("step", "loss", metric)] or ["loss"]
    for name in parts:
        steps, values = zip(*((record["step"], record[name]) for record in records if name in record))
        left.plot(steps, values, linewidth=0.8, marker="." if len(steps) < 30 else "", label=name)
    left.legend()
    scored = [record for record in records if record.get(metric) is not None]
    right.plot([record["step"] for record in scored], [record[metric] for record in scored], marker="o")
    for axes, title in ((left, "training loss"), (right, f"held-out {metric.replace('_', ' ')}")):
        axes.set(title=title, xlabel="step", xlim=(0, records[-1]["step"] * 1.03))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid(alpha=0.3)
    return _png(figure)


def _rgb(image: np.ndarray) -> np.ndarray:
    image = image[..., :3] if image.shape[-1] >= 3 else np.repeat(image[..., :1], 3, axis=-1)
    return np.rint(np.clip(np.nan_to_num(image), 0, 1) * 255).astype(np.uint8)


def _png(figure: Figure) -> bytes:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a class name in a script that the font lacks
        figure.savefig(buffer := io.BytesIO(), format="png", dpi=100)
    return buffer.getvalue()
