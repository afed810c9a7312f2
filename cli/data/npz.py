"""NumPy's `.npz` archives, read without unpickling."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from ..errors import DataError
from .dataset import checked_bytes

_STEMS = {"images": ("images", "x"), "labels": ("labels", "y"), "masks": ("masks", "y", "labels")}
_TRAIN = ("{}", "{}_train", "train_{}")
_HELD_OUT = ("{}_test", "test_{}", "{}_val", "val_{}")


def read_splits(path: Path, targets: str | None) -> list[list[np.ndarray]]:
    """`[images]` or `[images, targets]` for training, then the same for any held-out examples."""
    kinds = ["images", targets] if targets else ["images"]
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}

            def read(kind: str, forms: tuple[str, ...]) -> np.ndarray:
                names = [form.format(stem) for form in forms for stem in _STEMS[kind]]
                for name in names:
                    if name in members:
                        return _read_member(path, archive, members[name])
                raise DataError(path, f"has no {kind}: expected one of {names}, but it holds {list(members)}")

            held = [form for form in _HELD_OUT if any(form.format(s) in members for s in _STEMS["images"])]
            return [[read(kind, forms) for kind in kinds] for forms in (_TRAIN, tuple(held[:1])) if forms]
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        raise DataError(path, f"truncated, damaged or not an .npz file ({error})") from error


def _read_member(path: Path, archive: zipfile.ZipFile, name: str) -> np.ndarray:
    where = f"{path} ({name})"
    with archive.open(name) as stream:
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        )
        shape, _, dtype = read_header(stream)
        if dtype.hasobject:
            raise DataError(where, "holds pickled objects, which are never loaded; save arrays of numbers")
        if checked_bytes(where, shape, dtype) > archive.getinfo(name).file_size:
            raise DataError(
                where, f"truncated: it is too short for the shape {shape} that its header declares"
            )
        stream.seek(0)
        return npy.read_array(stream, allow_pickle=False)
