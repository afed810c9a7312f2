"""`handgrad predict`: a class or a mask for each input, as lines of JSON."""

import argparse
import errno
import io
import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...models._layers import Shape
from ...pixels.preprocessing import FIRST_FRAME_ONLY, Preprocessing
from ..errors import DataError, RunError
from ..flags import add_value_range, count, group, path, positive
from .running import MODEL_HELP, Runner, open_model, progress_bar, say_above

SUMMARY = "Classify or segment images with a trained model. It prints one line of JSON for each."


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument(
        "paths",
        metavar="PATH",
        type=path,
        nargs="+",
        help="an image or a TIFF stack, a folder of them, an .npy or an .npz",
    )
    add = group(parser, "input")
    add_value_range(add, "as in training")
    add(
        "--scale",
        positive,
        "unet: run at S times each input's own size (default: the training size)",
        metavar="S",
    )
    add = group(parser, "output")
    add("--top", count, "classifiers: also list the K most probable classes", metavar="K")
    add(
        "--out",
        path,
        "unet: where masks go (default: predictions)",
        metavar="DIR",
        default=Path("predictions"),
    )
    add("--overwrite", None, "unet: replace masks that are already there")


def run(flags: argparse.Namespace, parser: argparse.ArgumentParser) -> bool:
    from ..data.folders import in_threads
    from . import inputs, results, tiles

    model = open_model(flags.model, flags.value_range)
    if model.kind == "dcgan":
        raise RunError(f"{flags.model} is a GAN, which predicts nothing: use handgrad sample")
    if model.kind == "unet" and flags.top:
        raise RunError(f"--top is for classifiers, and {flags.model} is a unet: leave it out")
    if model.kind != "unet" and flags.scale:
        raise RunError(f"--scale is for a unet, and {flags.model} is a {model.kind}: leave it out")
    is_unet, takes_volumes, runner = model.kind == "unet", len(model.input_shape) == 4, Runner(model)
    failures, bar = 0, progress_bar(None)

    def report(error: DataError) -> None:
        nonlocal failures
        failures += 1
        say_above(bar, f"handgrad: {error}")

    sources = inputs.find(flags.paths, flags.out if is_unet else None, takes_volumes, report)
    if is_unet:
        results.require_room(sources, flags.out, takes_volumes, flags.overwrite)

    def read() -> Iterator[inputs.Input]:
        may_warn = is_unet and not flags.scale
        for item in inputs.read(sources, model.preprocess, flags.scale, report):
            if item.has_more_frames:
                say_above(bar, f"handgrad: warning: {item.source.path}: {FIRST_FRAME_ONLY}")
            if may_warn and (warning := _too_large(item.size, model.preprocess)):
                say_above(bar, f"handgrad: warning: {item.source.path}: {warning}")
                may_warn = False
            yield item

    def finish(pair: tuple[inputs.Input, np.ndarray | None]) -> dict[str, Any] | DataError:
        item, output = pair  # logits, or with --scale the mask
        if output is None or not np.isfinite(output).all():
            return DataError(item.source.path, "the model's output for it is not finite")
        if not is_unet:
            return item.fields() | results.classes(output, model.classes, flags.top)
        try:
            mask = output if flags.scale else results.best_classes(output, item.size)
            return item.fields() | results.write_mask(item, mask, flags.out)
        except (OSError, ValueError) as error:
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                raise  # every other mask would fail, too
            return DataError(item.source.path, f"its mask cannot be written: {error}")

    if isinstance(sys.stdout, io.TextIOWrapper):  # JSON is UTF-8; a byte of no encoding becomes its escape
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    done, unfound = 0, failures
    total = bar.total = None if any(source.is_array for source in sources) else len(sources)
    batches: Iterator[list[Any]]
    if flags.scale:
        batches = ([(item, tiles.segment(runner, item.pixels, item.size, item.name))] for item in read())
    else:
        batches = runner.in_batches(read(), lambda item: model.preprocess.normalise(item.pixels), total)
    with bar:
        for batch in batches:
            for line in in_threads(finish, batch) if is_unet else map(finish, batch):
                if isinstance(line, DataError):
                    report(line)
                else:
                    print(json.dumps(line, ensure_ascii=False))
                    done += 1
            sys.stdout.flush()
            bar.update(done + failures - unfound - bar.n)
    if done and is_unet:
        legend = [f"{index} is {name}" for index, name in enumerate(model.classes) if name != str(index)]
        written = f"Wrote {done} mask{'s' * (done > 1)} to {flags.out}"
        print(f"{written}, where {', '.join(legend)}" if legend else written, file=sys.stderr)
    if failures:
        raise RunError(f"{failures} of the inputs failed, as said above, and {done} succeeded")
    return False


def _too_large(size: Shape, preprocess: Preprocessing) -> str | None:
    """A warning for an input over twice the size of the training images, whichever way up they stand."""
    trained = preprocess.shape[:-1]
    source = preprocess.source_size or trained
    if all(side <= 2 * usual for side, usual in zip(sorted(size), sorted(source))):
        return None
    given, usual, shrunk = ("x".join(map(str, sides)) for sides in (size, source, trained))
    scale = (math.prod(trained) / math.prod(source)) ** (1 / len(size))
    return (
        f"it is {given} and is shrunk to {shrunk}, but the model was trained from images of {usual}. "
        f"If its objects are as many pixels across as theirs, add --scale {scale:.3g}"
    )
