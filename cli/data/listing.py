"""Finds the examples in a folder: class folders, `images/` beside `masks/`, or plain images."""

import os
import unicodedata
from pathlib import Path
from typing import NamedTuple

from ..errors import DataError
from .image_files import SUFFIXES


class Entry(NamedTuple):
    image: Path
    label: str = ""
    mask: Path | None = None


def list_splits(root: Path, targets: str | None) -> list[list[Entry]]:
    """The training entries, then held-out ones if `train/` has `test/` or `val/` beside it."""
    children = {name.lower(): path for name, path in _subfolders(root).items()}
    held = [children[name] for name in ("test", "val", "valid", "validation") if name in children]
    # One class among others may be called "train", too.
    is_split = "train" in children and (held or len(children) == 1)
    return [_list(folder, targets) for folder in ([children["train"], *held[:1]] if is_split else [root])]


def _list(folder: Path, targets: str | None) -> list[Entry]:
    subfolders = _subfolders(folder)
    children = {name.lower(): path for name, path in subfolders.items()}
    is_paired = {"images", "masks"} <= children.keys()
    if targets == "masks":
        if not is_paired:
            raise DataError(
                folder, "unet needs a folder images/ beside a folder masks/, or an .npz with masks"
            )
        entries = _pair(children["images"], children["masks"])
    elif targets is None:
        entries = [Entry(path) for path in _images(children["images"] if is_paired else folder)]
    elif is_paired:
        raise DataError(
            folder, "holds images/ and masks/, which are for unet; a classifier needs a folder per class"
        )
    else:
        entries = [Entry(path, name) for name, child in subfolders.items() for path in _images(child)]
    if not entries:
        where = " in class folders" if targets == "labels" else ""
        raise DataError(folder, f"holds no IDX files, and no images{where} ({' '.join(sorted(SUFFIXES))})")
    return entries


def _pair(images: Path, masks: Path) -> list[Entry]:
    def stem(path: Path, root: Path) -> str:
        return _composed(path.relative_to(root).with_suffix("").as_posix())

    by_stem: dict[str, list[Path]] = {}
    for path in _images(masks):
        by_stem.setdefault(stem(path, masks), []).append(path)
    entries = []
    for image in _images(images):
        name = stem(image, images)
        found = by_stem.get(name) or by_stem.get(f"{name}_mask")
        if not found:
            raise DataError(image, f"its mask is missing: expected {masks / name}.png, or another image type")
        found = [path for path in found if path.suffix == image.suffix] or found
        if len(found) > 1:
            raise DataError(image, f"has several masks: {', '.join(map(str, found))}")
        entries.append(Entry(image, mask=found[0]))
    return entries


def _images(folder: Path, above: frozenset[Path] = frozenset()) -> list[Path]:
    """All images at any depth, in an order that is the same on every file system."""
    if (real := folder.resolve()) in above:  # a link back to a folder that holds it
        return []
    found = []
    for entry in _visible(folder):
        if entry.is_dir():
            found += _images(Path(entry), above | {real})
        elif os.path.splitext(entry.name)[1].lower() in SUFFIXES:
            found.append(Path(entry))
    return found


def _subfolders(folder: Path) -> dict[str, Path]:
    return {_composed(entry.name): Path(entry) for entry in _visible(folder) if entry.is_dir()}


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return sorted((entry for entry in entries if not _is_stray(entry)), key=lambda e: _composed(e.name))


def _is_stray(entry: os.DirEntry[str]) -> bool:
    is_a_run = entry.is_dir() and all(Path(entry, name).exists() for name in ("run.json", "metrics.jsonl"))
    return is_a_run or entry.name.startswith(".") or entry.name == "__MACOSX"


def _composed(name: str) -> str:
    """macOS stores an accent apart from its letter, and most other systems do not."""
    return unicodedata.normalize("NFC", name)
