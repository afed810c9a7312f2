"""Finds the examples in a folder: their splits, and their classes or masks."""

from collections.abc import Sequence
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
_FIRST_SPLITS = [("train/", f"{name}/") for name in ("test", "val", "valid", "validation")]  # see `Notes`


class Entry(NamedTuple):
    image: Path
    label: str = ""
    masks: tuple[Path, ...] = ()


class _Part(NamedTuple):
    name: str
    files: list[File]


_Examples = tuple[
    list[_Part], dict[File, Entry]
]  # the training and the held-out part, and their files' entries


def list_splits(root: Path, targets: str | None, notes: Notes) -> list[list[Entry]]:
    """The training entries, then the held-out ones if the folder has any."""
    files = list(walk(root, notes.skipped))
    if not files:
        raise DataError(root, f"holds no IDX files, and no images ({' '.join(SUFFIXES)}){_only(notes)}")
    pairs, kind = pair(files)
    has_masks = any(pairs.values()) or (kind == "masks" and any("images" in file.folders for file in pairs))
    images = list(pairs) if has_masks else files
    if targets == "masks":
        parts, entries = _with_masks(root, pairs, kind, notes)
    elif targets == "labels":
        parts, entries = _with_labels(root, images, has_masks, notes)
    else:
        parts, entries = _by_folder(images)[:2], {file: Entry(file.path) for file in images}

    used = set(without_repeats(root, [file for part in parts for file in part.files if file in entries]))
    splits = [split for part in parts if (split := [entries[file] for file in part.files if file in used])]
    notes.splits = [part.name for part in parts[: len(splits)]]
    if len(splits) > 1 and tuple(name.lower() for name in notes.splits) not in _FIRST_SPLITS:
        notes.corrections.append(f"{parts[1].name} is held out from {parts[0].name}")
    _count_unused(files, {path for file in used for path in (file.path, *entries[file].masks)}, notes)
    return splits


def _with_labels(root: Path, images: list[File], has_masks: bool, notes: Notes) -> _Examples:
    train, *candidates = _by_folder(images)
    depth = shared_depth(train.files)
    labels = {file: file.folders[depth] for file in train.files if len(file.folders) > depth}
    classes = set(labels.values())
    needs = "a classifier needs a folder per class, for two classes or more"
    if not classes and has_masks:
        raise DataError(root / train.name, f"holds images and masks, which are for unet; {needs}")
    if not classes:
        last = "".join(train.files[-1].folders[-1:])
        where = f"in one class folder only ({last})" if names.parse(last)[1] else "in no class folders"
        raise DataError(root / train.name, f"has images {where}; {needs}{_only(notes)}")
    if all(names.parse(name)[0] and not names.parse(name)[1] for name in classes):
        raise DataError(root, f"holds the splits {' and '.join(sorted(classes))}, but none to train on")

    for part in candidates:
        for file in part.files:
            # These may all be of one class, so the training classes show which folder is the class's.
            if below := file.folders[part.name.count("/") :]:
                labels[file] = next((name for name in below if name in classes), below[-1])
    labelled = [part for part in candidates if any(labels.get(file) in classes for file in part.files)]
    return [train, *labelled[:1]], {file: Entry(file.path, label) for file, label in labels.items()}


def _with_masks(root: Path, pairs: dict[File, list[File]], kind: str, notes: Notes) -> _Examples:
    if not any(pairs.values()) and not (pairs and kind):
        needs = "a folder images/ beside a folder masks/, NAME_mask.png beside each image, or an .npz of both"
        raise DataError(root, f"unet needs {needs}{_only(notes)}")
    images = list(pairs)
    if kind == "segmentationclass":  # Pascal VOC has masks for only some of its images
        images = [image for image in images if pairs[image]] or images
    train, *candidates = _listed(images) or _by_folder(images)
    if kind == "gtfine":  # Cityscapes' test masks are blank
        candidates = [part for part in candidates if not part.name.endswith("test/")]
    parts = [train, *[part for part in candidates if any(map(pairs.get, part.files))][:1]]

    entries = {f: Entry(f.path, masks=choose_masks(f, pairs[f])) for part in parts for f in part.files}
    notes.merged = sum(len(entry.masks) > 1 for entry in entries.values())
    if notes.merged:
        notes.corrections.append("the several masks of one image are merged")
    return parts, entries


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


def _count_unused(files: Sequence[File], used: set[Path], notes: Notes) -> None:
    """Each under its outermost folder that holds nothing used."""

    def outward_in(folders: tuple[str, ...]) -> list[tuple[str, ...]]:
        return [folders[:end] for end in range(len(folders) + 1)]

    busy = {
        outer for folders in {f.folders for f in files if f.path in used} for outer in outward_in(folders)
    }
    for file in files:
        if file.path not in used:
            where = next((outer for outer in outward_in(file.folders) if outer not in busy), file.folders)
            notes.skipped[f"images in {'/'.join(where) or '.'}/"] += 1


def _only(notes: Notes) -> str:
    return f"; skipped: {notes.list_skipped()}" if notes.skipped else ""
