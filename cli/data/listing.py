"""Finds the examples in a folder: their splits, and their classes or masks."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ...pixels.decoding import SUFFIXES
from ..errors import DataError
from . import names
from .dataset import Notes
from .pairing import choose_masks, pair
from .walk import File, composed, shared_depth, walk, without_repeats

# Lists of the training and held-out names, from the folder that holds the images' folder.
_LISTS = (
    ("ImageSets/Segmentation/train.txt", "ImageSets/Segmentation/val.txt"),
    ("annotations/trainval.txt", "annotations/test.txt"),
)
_FIRST_HELD_OUT = ("test/", "val/", "valid/", "validation/")  # all that the first reading knew


class Entry(NamedTuple):
    image: Path
    label: str = ""
    masks: tuple[Path, ...] = ()


class _Part(NamedTuple):
    name: str
    files: list[File]


def list_splits(root: Path, targets: str | None, notes: Notes) -> list[list[Entry]]:
    """The training entries, then the held-out ones if the folder has any."""
    files = list(walk(root, notes.skipped))
    if not files:
        raise DataError(root, f"holds no IDX files, and no images ({' '.join(SUFFIXES)}){_only(notes)}")
    pairs, kind = pair(files)
    has_masks = any(pairs.values()) or (kind == "masks" and any("images" in file.folders for file in pairs))
    if targets == "masks" and not (pairs and (has_masks or kind)):
        needs = (
            "a folder images/ beside a folder masks/, NAME_mask.png beside each image, or an .npz with masks"
        )
        raise DataError(root, f"unet needs {needs}{_only(notes)}")
    images = list(pairs) if has_masks or targets == "masks" else files
    if targets == "masks" and kind == "segmentationclass":  # Pascal VOC has masks for a part of its images
        images = [image for image in images if pairs[image]] or images
    train, *candidates = (targets == "masks" and _listed(images)) or _by_folder(images)

    labels = _labels(train.files) if targets == "labels" else {}
    classes = set(labels.values())
    if targets == "labels":
        _require_classes(root / train.name, train.files, classes, has_masks, notes)
        for part in candidates:
            labels |= _held_out_labels(part, classes)

    def has_targets(part: _Part) -> bool:
        if targets == "masks":  # Cityscapes' test masks are blank
            return any(map(pairs.get, part.files)) and not (kind == "gtfine" and part.name.endswith("test/"))
        return not targets or any(labels.get(file) in classes for file in part.files)

    parts = [train, *itertools.islice(filter(has_targets, candidates), 1)]
    used = [file for part in parts for file in part.files if targets != "labels" or file in labels]
    masks = {
        file: choose_masks(file, pairs[file]) if targets == "masks" else []
        for file in without_repeats(root, used)
    }
    splits = [
        [Entry(f.path, labels.get(f, ""), tuple(m.path for m in masks[f])) for f in part.files if f in masks]
        for part in parts
    ]
    splits = [split for split in splits if split]
    notes.splits = [part.name for part in parts[: len(splits)]]
    if len(splits) > 1 and not (train.name.lower() == "train/" and parts[1].name.lower() in _FIRST_HELD_OUT):
        notes.corrections.append(f"{parts[1].name} is held out from {train.name}")
    if merged := sum(len(found) > 1 for found in masks.values()):
        notes.merged = merged
        notes.corrections.append("the several masks of one image are merged")
    _count_unused(files, {*masks, *itertools.chain(*masks.values())}, notes)
    return splits


def _by_folder(files: list[File]) -> list[_Part]:
    """The training part, then those that may be held out, best first."""
    depth = shared_depth(files)
    groups: dict[str, list[File]] = {}
    for file in files:
        if len(file.folders) > depth:
            groups.setdefault(file.folders[depth], []).append(file)

    def named(words: Sequence[str]) -> list[str]:
        return [name for word in words for name in sorted(groups, key=len) if names.parse(name)[0] == word]

    def rest(name: str) -> str:
        return names.parse(name)[1].rstrip("0123456789")

    nested = {name for name, group in groups.items() if all(len(f.folders) > depth + 1 for f in group)}
    for train in named(names.TRAINING):
        # One class among others may be called "train", too: it has no twin, and no folders of its own.
        held = [name for name in named(names.HELD_OUT) if rest(name) == rest(train) or train in nested]
        if held or (nested == {train} and not rest(train)):
            above = groups[train][0].folders[:depth]
            return [_Part("/".join((*above, name, "")), groups[name]) for name in (train, *held)]
    return [_Part("", files)]


def _listed(images: Sequence[File]) -> list[_Part]:
    """The parts that Pascal VOC's or Oxford Pets' text files give, if they are there."""
    for lists in _LISTS:
        paths = [images[0].path.parent.parent / name for name in lists]
        if all(path.is_file() for path in paths):
            parts = []
            for name, path in zip(lists, paths):
                lines = path.read_text("utf-8-sig", errors="replace").splitlines()
                stems = {composed(line.split()[0]) for line in lines if line.strip()}
                parts.append(_Part(name, [image for image in images if image.stem in stems]))
            if not parts[0].files:
                raise DataError(paths[0], f"names none of the images in {images[0].path.parent}")
            return parts
    return []


def _labels(files: Sequence[File]) -> dict[File, str]:
    """The class folder of each file that has one."""
    depth = shared_depth(files)
    return {file: file.folders[depth] for file in files if len(file.folders) > depth}


def _held_out_labels(part: _Part, classes: set[str]) -> dict[File, str]:
    """These may all be of one class, so the training classes show which folder is the class's."""
    below = ((file, file.folders[part.name.count("/") :]) for file in part.files)
    return {file: next(filter(classes.__contains__, path), path[-1]) for file, path in below if path}


def _require_classes(
    folder: Path, files: Sequence[File], classes: set[str], has_masks: bool, notes: Notes
) -> None:
    needs = "a classifier needs a folder per class, for two classes or more"
    if not classes and has_masks:
        raise DataError(folder, f"holds images and masks, which are for unet; {needs}")
    if not classes:
        last = "".join(files[-1].folders[-1:])
        where = f"in one class folder only ({last})" if names.parse(last)[1] else "in no class folders"
        raise DataError(folder, f"has images {where}; {needs}{_only(notes)}")
    if all(names.parse(name)[0] and not names.parse(name)[1] for name in classes):
        raise DataError(folder, f"holds the splits {' and '.join(sorted(classes))}, but none to train on")


def _count_unused(files: Sequence[File], used: set[File], notes: Notes) -> None:
    """Each under its outermost folder that holds nothing used."""
    busy = {file.folders[:end] for file in used for end in range(len(file.folders) + 1)}

    def outer(file: File) -> Iterator[tuple[str, ...]]:
        return (file.folders[:end] for end in range(len(file.folders) + 1) if file.folders[:end] not in busy)

    for file in (file for file in files if file not in used):
        where = next(outer(file), file.folders)
        notes.skipped[f"images in {'/'.join(where) or '.'}/"] += 1


def _only(notes: Notes) -> str:
    return f"; skipped: {notes.list_skipped()}" if notes.skipped else ""
