"""NumPy's `.npz` archives and `.npy` files, read without unpickling."""

import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from ..errors import DataError
from . import names
from .dataset import Notes, checked_bytes

_STEMS = {
    "images": ("images", "x", "image", "imgs"),
    "labels": ("labels", "y", "label"),
    "masks": ("masks", "y", "labels", "mask"),
}


def read_splits(path: Path, targets: str | None, notes: Notes) -> list[list[np.ndarray]]:
    """`[images]` or `[images, targets]` for training, then the same for held-out examples if it has any."""
    kinds = ["images", *filter(None, [targets])]
    with _opened(path) as archive:
        members = archive.namelist()
        splits = [[_find(members, kind, ("", *names.TRAINING))[:1] for kind in kinds]]
        for kind, found in zip(kinds, splits[0]):
            if not found:
                expected = f"{' or '.join(_STEMS[kind][:2])}, perhaps with train_ or _train"
                raise DataError(path, f"has no {kind}: expected {expected}, but it holds {_bare(members)}")
        held = ([_find(members, kind, [word])[:1] for kind in kinds] for word in names.HELD_OUT)
        splits += [found for found in held if all(found)][:1]
        used = [[name for (name,) in split] for split in splits]
        notes.splits = [_bare(split[:1]) for split in used]
        if len(used) > 1 and not re.search(r"(^|_)(test|val)(_|$)", notes.splits[1].lower()):
            notes.corrections.append(f"{notes.splits[1]} is held out")
        if unused := [name for name in members if not any(name in split for split in used)]:
            notes.skipped[f"arrays ({_bare(unused)})"] = len(unused)
        return [[_read_member(path, archive, name) for name in split] for split in used]


def read_images(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Each array of images with its name, or else the archive's one array."""
    with _opened(path) as archive:
        members = archive.namelist()
        found = _find(members, "images", ("", *names.TRAINING, *names.HELD_OUT))
        if not found and len(members) != 1:
            raise DataError(path, f"has no images: expected images or x, but it holds {_bare(members)}")
        for name in found or members:
            yield _bare([name]), _read_member(path, archive, name)


def read_npy(path: Path) -> np.ndarray:
    with path.open("rb") as stream:
        try:
            return _read_array(path, stream, path.stat().st_size)
        except (EOFError, ValueError) as error:
            raise DataError(path, f"truncated, damaged or not an .npy file ({error})") from error


def _find(members: Sequence[str], kind: str, splits: Sequence[str]) -> list[str]:
    """The members with such names as `x_train`, `train_set_x` and `trainX`, best first."""
    by_letters = {re.sub(r"[ _-]|set|\.npy$", "", name.lower()): name for name in members}
    spellings = (form for split in splits for stem in _STEMS[kind] for form in (stem + split, split + stem))
    return [by_letters[spelling] for spelling in dict.fromkeys(spellings) if spelling in by_letters]


def _bare(members: Sequence[str]) -> str:
    return ", ".join(name.removesuffix(".npy") for name in members)


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        raise DataError(path, f"truncated, damaged or not an .npz file ({error})") from error


def _read_member(path: Path, archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as stream:
        return _read_array(f"{path} ({name})", stream, archive.getinfo(name).file_size)


def _read_array(where: object, stream: IO[bytes], length: int) -> np.ndarray:
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    if dtype.hasobject:
        raise DataError(where, "holds pickled objects, which are never loaded; save arrays of numbers")
    if checked_bytes(where, shape, dtype) > length:
        raise DataError(where, f"truncated: it is too short for the shape {shape} that its header declares")
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False)
