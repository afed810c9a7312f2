"""Finds what `handgrad predict` was given, and reads it a little at a time."""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...models._layers import Shape
from ...pixels.decoding import SUFFIXES
from ...pixels.preprocessing import Preprocessing, Range
from ..data import npz
from ..data.dataset import Notes
from ..data.folders import in_threads
from ..data.image_files import naming
from ..data.walk import composed, walk
from ..errors import DataError

Report = Callable[[DataError], None]


class Source(NamedTuple):
    path: Path
    name: str  # of its results under --out, which no other source has

    @property
    def is_npz(self) -> bool:
        return self.path.suffix.lower() == ".npz"


class Row(NamedTuple):
    array: str
    number: int
    values: np.ndarray
    value_range: Range


class Input(NamedTuple):
    source: Source
    size: Shape  # its own
    pixels: np.ndarray  # as the model takes them
    row: Row | None = None  # of an .npz

    def fields(self) -> dict[str, Any]:
        where = {"array": self.row.array, "row": self.row.number} if self.row else {}
        return {"file": str(self.source.path), **where}


def find(paths: Sequence[Path], out: Path | None, report: Report) -> list[Source]:
    """Results of an earlier job, in an `out` that lies inside a folder, are not inputs."""
    found, notes, real_out = [], Notes(), out and out.resolve()
    for path in paths:
        try:
            if path.is_dir():
                with naming(path):
                    files = list(walk(path, notes.skipped))
                if real_out and not path.resolve().is_relative_to(real_out):
                    files = [file for file in files if not file.real_folder.is_relative_to(real_out)]
                if not files:
                    raise DataError(path, f"holds no images ({' '.join(SUFFIXES)})")
                found += [(file.path, "/".join((*file.folders, file.stem))) for file in files]
            elif not path.exists():
                raise DataError(path, "no such file or folder")
            elif path.suffix.lower() not in (*SUFFIXES, ".npz"):
                raise DataError(path, f"is not an .npz or an image that is read ({' '.join(SUFFIXES)})")
            else:
                found.append((path, composed(path.stem)))
        except DataError as error:
            report(error)
    if notes.skipped:
        print(f"Skipped: {notes.list_skipped()}", file=sys.stderr)

    sources, taken, counts = [], set(), dict[str, int]()
    for path, plain in found:
        name = plain
        while name.casefold() in taken:  # some file systems ignore case
            counts[plain] = counts.get(plain, 1) + 1
            name = f"{plain}-{counts[plain]}"
        taken.add(name.casefold())
        sources.append(Source(path, name))
    return sources


def read(sources: Sequence[Source], preprocess: Preprocessing, report: Report) -> Iterator[Input]:
    def read_image(source: Source) -> Input | DataError:
        try:
            with naming(source.path):
                picture = preprocess.open(source.path)
                return Input(source, picture.size, preprocess.normalise(preprocess.from_picture(picture)))
        except DataError as error:
            return error.with_traceback(None)

    for is_npz, group in itertools.groupby(sources, lambda source: source.is_npz):
        results: Iterator[Input | DataError]
        if is_npz:
            results = itertools.chain.from_iterable(_read_npz(source, preprocess) for source in group)
        else:
            results = in_threads(read_image, list(group))
        for result in results:
            if isinstance(result, DataError):
                report(result)
            else:
                yield result


def _read_npz(source: Source, preprocess: Preprocessing) -> Iterator[Input | DataError]:
    try:
        with naming(source.path):
            for name, array in npz.read_images(source.path):
                batch = preprocess.as_batch(array)
                is_finite = np.array([np.isfinite(values).all() for values in batch])
                if is_finite.any():
                    value_range = preprocess.range_of(batch if is_finite.all() else batch[is_finite])
                for number, values in enumerate(batch):
                    if is_finite[number]:
                        pixels = preprocess.normalise(preprocess.from_array(values, value_range))
                        yield Input(source, values.shape[:-1], pixels, Row(name, number, values, value_range))
                    else:
                        yield DataError(source.path, f"row {number} of {name} holds NaN or infinity")
    except DataError as error:
        yield error
