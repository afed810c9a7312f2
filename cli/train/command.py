"""The flags of `handgrad train`."""

import argparse
import math
from pathlib import Path
from typing import Any

from ..flags import Flag, add_value_range, address, count, group, number, path, spelled
from ..output import outliving_its_reader
from ..settings import Settings
from ..tasks import TASKS

SUMMARY = "Train a model on one or many devices. The same command again resumes the run."


def run(flags: argparse.Namespace, parser: argparse.ArgumentParser) -> bool:
    """Returns whether the run was interrupted."""
    settings = settings_from(flags, parser)
    from .loop import train

    with outliving_its_reader():
        return not train(settings)


def settings_from(flags: argparse.Namespace, parser: argparse.ArgumentParser) -> Settings:
    task = TASKS[flags.model]
    takers = {name: list(models) for name, models in _task_flags().items()}
    takers["decay_steps"] = [model for model in TASKS if TASKS[model].decays]
    for name, models in takers.items():
        if getattr(flags, name) != parser.get_default(name) and flags.model not in models:
            parser.error(f"{spelled(name)} is for {' and '.join(models)}, not {flags.model}")
    given = [value is not None for value in (flags.coordinator, flags.num_processes, flags.process_id)]
    if any(given) and not all(given) and not flags.detect_cluster:
        parser.error("--coordinator, --num-processes and --process-id go together")
    if all(given[1:]) and flags.process_id >= flags.num_processes:
        parser.error(f"--process-id counts from 0, so it must be below --num-processes {flags.num_processes}")

    try:
        task.settle(flags)
    except ValueError as error:
        parser.error(str(error))

    values = dict(vars(flags))
    options = {name: values.pop(name) for name in _task_flags()}
    defaults: dict[str, Any] = task.defaults._asdict() | {"out": Path("runs", flags.model)}
    return Settings(**values | {k: v for k, v in defaults.items() if values[k] is None}, options=options)


def add_flags(parser: argparse.ArgumentParser) -> None:
    def per_model(field: str) -> str:
        return "default: " + ", ".join(f"{name} {getattr(TASKS[name].defaults, field)}" for name in TASKS)

    parser.usage = "%(prog)s MODEL [options]"
    parser.add_argument("model", choices=TASKS, metavar="MODEL", help=", ".join(TASKS))

    add = group(parser, "run")
    add("--out", path, "where results and checkpoints go (default: runs/MODEL)", metavar="DIR")
    add("--steps", count, f"the step to stop at ({per_model('steps')})")
    add(
        "--batch-size",
        number(int, 1, 1 << 20),
        f"examples per step, over all devices ({per_model('batch_size')})",
    )
    add("--seed", number(int, 0), "for weights, data order and noise (default: 0)", default=0)
    add(
        "--learning-rate",
        number(float, 0, math.inf),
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

    add = group(parser, "data")
    formats = "IDX files, an .npz, a folder of class folders, or images/ beside masks/"
    add("--data", path, f"{formats} (default: a sample of Fashion-MNIST)", metavar="PATH")
    add("--image-size", number(int, 4, 4096), "resize images to N x N (default: from the data)")
    add("--channels", count, "1 for grey, 3 for colour, or all that an array has (default: from the data)")
    add_value_range(add, "from the data")
    add("--flip", None, "mirror half of the training examples left to right")

    add = group(parser, "model")
    add("--width", number(int, 1, 4096), "channels of the first layer")
    add("--start-from", path, "begin a new run at a run's weights, or a .safetensors file's", metavar="PATH")
    for name, takers in _task_flags().items():
        text = "; ".join(f"{model}: {flag.help}" for model, flag in takers.items())
        flag = next(iter(takers.values()))
        add(spelled(name), flag.kind, text, metavar=flag.metavar)

    add = group(parser, "devices and processes")
    add("--devices", number(int, 1, 256), "devices in this process, virtual ones on a CPU (default: all)")
    add("--no-sync", None, "let batch norm see its own device's examples only")
    add("--coordinator", address, "the address of process 0", metavar="HOST:PORT")
    add("--num-processes", count, "how many processes share the run")
    add("--process-id", number(int, 0), "this process's number, from 0")
    add("--detect-cluster", None, "take the three above from Slurm, Open MPI or the TPU pod")


def _task_flags() -> dict[str, dict[str, Flag]]:
    """For each flag's name, the models that take it."""
    flags: dict[str, dict[str, Flag]] = {}
    for model, task in TASKS.items():
        for flag in task.flags:
            flags.setdefault(flag.name, {})[model] = flag
    return flags
