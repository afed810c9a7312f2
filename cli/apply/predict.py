"""`handgrad predict`: a class or a mask for each input, as lines of JSON."""

import argparse
import io
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import DataError, RunError
from ..flags import add_value_range, count, group, path
from .running import MODEL_HELP, in_batches, open_model, progress_bar

SUMMARY = "Classify or segment images with a trained model. It prints one line of JSON for each."


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument(
        "paths", metavar="PATH", type=path, nargs="+", help="an image, a folder of them or an .npz"
    )
    add_value_range(group(parser, "input"), "as in training")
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
    from tqdm import tqdm

    from ..data.folders import in_threads
    from . import inputs, results

    model = open_model(flags.model, flags.value_range)
    if model.kind == "dcgan":
        raise RunError(f"{flags.model} is a GAN, which predicts nothing: use handgrad sample")
    if model.kind == "unet" and flags.top:
        raise RunError(f"--top is for classifiers, and {flags.model} is a unet: leave it out")
    failures = 0

    def report(error: DataError) -> None:
        nonlocal failures
        failures += 1
        tqdm.write(f"handgrad: {error}", sys.stderr)

    sources = inputs.find(flags.paths, flags.out if model.kind == "unet" else None, report)
    if model.kind == "unet":
        results.require_room(sources, flags.out, flags.overwrite)

    def finish(pair: tuple[inputs.Input, np.ndarray]) -> dict[str, Any] | DataError:
        item, logits = pair
        if not np.isfinite(logits).all():
            return DataError(item.source.path, "the model's output for it is not finite")
        if model.kind != "unet":
            return item.fields() | results.classes(logits, model.classes, flags.top)
        try:
            return item.fields() | results.write_mask(item, logits, model.preprocess, flags.out)
        except (OSError, ValueError) as error:
            return DataError(item.source.path, f"its mask cannot be written: {error}")

    if isinstance(sys.stdout, io.TextIOWrapper):  # JSON is UTF-8; a byte of no encoding becomes its escape
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    done, unfound = 0, failures
    total = None if any(source.is_npz for source in sources) else len(sources)
    examples = inputs.read(sources, model.preprocess, report)
    with progress_bar(total) as bar:
        for batch in in_batches(model, examples, lambda example: example.pixels, total):
            for line in in_threads(finish, batch) if model.kind == "unet" else map(finish, batch):
                if isinstance(line, DataError):
                    report(line)
                else:
                    print(json.dumps(line, ensure_ascii=False))
                    done += 1
            sys.stdout.flush()
            bar.update(done + failures - unfound - bar.n)
    if done and model.kind == "unet":
        legend = [f"{index} is {name}" for index, name in enumerate(model.classes) if name != str(index)]
        written = f"Wrote {done} mask{'s' * (done > 1)} to {flags.out}"
        print(f"{written}, where {', '.join(legend)}" if legend else written, file=sys.stderr)
    if failures:
        raise RunError(f"{failures} of the inputs failed, as said above, and {done} succeeded")
    return False
