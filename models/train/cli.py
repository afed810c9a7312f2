"""The `handgrad` command. Parsing and `--help` need none of the `train` extra."""

import argparse
import math
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax

from handgrad.models._extra import needs_train_extra
from handgrad.models.train._errors import RunError
from handgrad.models.train._settings import DEFAULTS, FINE_TUNING_RATE, Settings

__all__ = ["main"]

_INTERRUPTED = 130
_MODELS_THAT_TAKE = {
    "depth": ("resnet", "unet"),
    "groups": ("resnet",),
    "pretrained": ("resnet",),
    "freeze_stats": ("resnet",),
    "r1": ("dcgan",),
    "decay_steps": ("unet", "resnet", "mobilenet"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `handgrad` with these arguments, and returns its exit status.

    That is 0 for a finished run, 1 for a failed one and 130 for an interrupted one. Wrong flags and
    `--help` raise `SystemExit`.

    >>> main(["train", "resnet", "--data", "no/such/folder"])
    1
    """
    settings = _parse(argv)
    try:
        with needs_train_extra("handgrad train"):
            from handgrad.models.train._loop import train
        return 0 if train(settings) else _INTERRUPTED
    except KeyboardInterrupt:
        print("handgrad: interrupted", file=sys.stderr)
        status = _INTERRUPTED
    except (RunError, ModuleNotFoundError, OSError, MemoryError, jax.errors.JaxRuntimeError) as error:
        print(f"handgrad: error: {str(error) or 'out of memory'}", file=sys.stderr)
        status = 1
    except Exception:
        if not jax.distributed.is_initialized():
            raise
        traceback.print_exc()
        status = 1
    if jax.distributed.is_initialized():
        # A normal exit would wait at a barrier, while the other processes wait in a collective.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    return status


def _parse(argv: Sequence[str] | None) -> Settings:
    root = argparse.ArgumentParser(prog="handgrad", description="Reference models on handgrad's operators.")
    summary = "Train a model on one or many devices. The same command again resumes the run."
    parser = root.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "train", help="train a model", description=summary, usage="%(prog)s MODEL [options]"
    )
    _add_flags(parser)
    flags = root.parse_args(argv)

    for name, models in _MODELS_THAT_TAKE.items():
        if getattr(flags, name) != parser.get_default(name) and flags.model not in models:
            parser.error(f"--{name.replace('_', '-')} is for {' and '.join(models)}, not {flags.model}")
    if flags.pretrained and any([flags.width, flags.depth, flags.groups, flags.channels]):
        parser.error(
            "--pretrained fixes the architecture: leave out --width, --depth, --groups and --channels"
        )
    if flags.freeze_stats and not flags.pretrained:
        parser.error("--freeze-stats needs --pretrained: a new model has no statistics to keep")
    given = [value is not None for value in (flags.coordinator, flags.num_processes, flags.process_id)]
    if any(given) and not all(given) and not flags.detect_cluster:
        parser.error("--coordinator, --num-processes and --process-id go together")
    if all(given[1:]) and flags.process_id >= flags.num_processes:
        parser.error(f"--process-id counts from 0, so it must be below --num-processes {flags.num_processes}")

    defaults: dict[str, Any] = DEFAULTS[flags.model]._asdict() | {"out": Path("runs", flags.model)}
    if flags.pretrained:
        defaults["learning_rate"] = FINE_TUNING_RATE
    flags.r1 = flags.r1 or None
    return Settings(**vars(flags) | {k: v for k, v in defaults.items() if getattr(flags, k) is None})


def _add_flags(parser: argparse.ArgumentParser) -> None:
    def per_model(field: str) -> str:
        return "default: " + ", ".join(f"{name} {getattr(row, field)}" for name, row in DEFAULTS.items())

    def group(title: str) -> Callable[..., None]:
        section = parser.add_argument_group(title)

        def add(flag: str, kind: Callable[[str], object] | None, text: str, **more: Any) -> None:
            how: dict[str, Any] = {"action": "store_true"} if kind is None else {"type": kind, "metavar": "N"}
            section.add_argument(flag, help=text, **how | more)

        return add

    count = _number(int, 1)
    parser.add_argument("model", choices=DEFAULTS, metavar="MODEL", help=", ".join(DEFAULTS))

    add = group("run")
    add("--out", _path, "where results and checkpoints go (default: runs/MODEL)", metavar="DIR")
    add("--steps", count, f"the step to stop at ({per_model('steps')})")
    add(
        "--batch-size",
        _number(int, 1, 1 << 20),
        f"examples per step, over all devices ({per_model('batch_size')})",
    )
    add("--seed", _number(int, 0), "for weights, data order and noise (default: 0)", default=0)
    add(
        "--learning-rate",
        _number(float, 0, math.inf),
        f"the peak rate ({per_model('learning_rate')})",
        metavar="X",
    )
    add(
        "--decay-steps",
        count,
        "the step at which the rate ends its fall (default: --steps, or its default if more)",
    )
    dtypes = ("float32", "bfloat16")
    add(
        "--dtype",
        str.lower,
        "of activations (default: float32)",
        choices=dtypes,
        default="float32",
        metavar=None,
    )
    add("--checkpoint-every", count, "steps between checkpoints (default: 250)", default=250)
    add("--eval-every", count, "steps between held-out scores and pictures (default: 250)", default=250)

    add = group("data")
    formats = "IDX files, an .npz, a folder of class folders, or images/ beside masks/"
    add("--data", _path, f"{formats} (default: a sample of Fashion-MNIST)", metavar="PATH")
    add("--image-size", _number(int, 4, 4096), "resize images to N x N (default: from the data)")
    add(
        "--channels",
        int,
        "read images as grey or colour (default: from the data)",
        choices=(1, 3),
        metavar=None,
    )
    add("--flip", None, "mirror half of the training examples left to right")

    add = group("model")
    add("--width", _number(int, 1, 4096), "channels of the first layer")
    add("--depth", count, "resnet: 10, 18 (default), 34, 50, 101 or 152; unet: halvings (default: 3)")
    add("--groups", count, "resnet: groups of a ResNeXt, from --depth 50 on")
    add("--pretrained", str, "resnet: fine-tune a Hugging Face name or a .safetensors file", metavar="NAME")
    add("--freeze-stats", None, "resnet: keep the pretrained batch norm statistics")
    add(
        "--r1",
        _number(float, 0, math.inf),
        "dcgan: weight of the R1 gradient penalty (default: 0)",
        metavar="X",
    )

    add = group("devices and processes")
    add("--devices", _number(int, 1, 256), "devices in this process, virtual ones on a CPU (default: all)")
    add("--no-sync", None, "let batch norm see its own device's examples only")
    add("--coordinator", _address, "the address of process 0", metavar="HOST:PORT")
    add("--num-processes", count, "how many processes share the run")
    add("--process-id", _number(int, 0), "this process's number, from 0")
    add("--detect-cluster", None, "take the three above from Slurm or the TPU pod")


def _number(kind: type, low: int, high: float = 2**31 - 1) -> Callable[[str], object]:
    def parse(text: str) -> object:
        value = kind(text)
        if not (math.isfinite(value) and low <= value <= high):
            raise argparse.ArgumentTypeError(f"must be finite and from {low} to {high}, not {text}")
        return value

    parse.__name__ = kind.__name__  # argparse's message quotes it
    return parse


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _address(text: str) -> str:
    host, _, port = text.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise argparse.ArgumentTypeError(f"must be HOST:PORT, not {text}")
    return text
