"""Makes small data sets, and reads them back whole."""

import numpy as np
from PIL import Image

from handgrad.cli.data.dataset import Request, in_unit_range

LABELS, MASKS, IMAGES = Request("labels"), Request("masks"), Request(None, halvable=True)
PIXELS = np.random.default_rng(0).integers(0, 256, (20, 8, 12), np.uint8)


def examples(dataset):
    splits = (dataset.train, dataset.held_out)
    images, targets = zip(*(split.read(i) for split in splits for i in range(split.size)))
    return in_unit_range(np.array(images)), np.array(targets)


def save(path, picture, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(path, **options)
    return path


def class_folders(root, count=6):
    return [save(root / "ab"[i % 2] / f"{i:03}.png", PIXELS[i % 20]) for i in range(count)]


def with_palette(indices, colours):
    picture = Image.fromarray(indices.astype(np.uint8))
    picture.putpalette(np.array(colours, np.uint8).tobytes())
    return picture
