"""Fails if a few layers or a block cost more than they should. Counts do not vary from run to run."""

import sys
from collections.abc import Iterator

from benchmarks.layers import BATCH_FACTOR, listed_layers, reported_layers, small_layers
from benchmarks.libraries import Flax, Handgrad
from benchmarks.networks import BLOCKS

from . import work
from .counts import Counts

# A layer, and the most that it may cost over lax.
LAYERS = {
    "h100": {
        "resnet_stem": 1.05,
        "resnet_3x3_strided": 1.05,
        "strided_dilated": 1.05,
        "dcgan_up": 0.5,
        "depthwise_up": 0.5,
        **{layer.name: 1.05 for layer in small_layers()},
    },
    "tpu": {"dcgan_up": 1.05, "resnext_grouped": 0.5},
}
GUARDED_BLOCKS = {"h100": ["bottlenecks, early"], "tpu": ["bottlenecks, early", "bottlenecks, middle"]}
Guard = tuple[str, float, float]  # a name, a figure and its limit


def _cost(chip: str, counts: Counts) -> float:
    return counts.megacycles if chip == "tpu" else counts.megabytes


def _layers(chip: str) -> Iterator[Guard]:
    for layer in listed_layers() + reported_layers() + small_layers():
        if limit := LAYERS[chip].get(layer.name):
            stock = work.layer(chip, layer.times(BATCH_FACTOR), "lax")
            for way in ("handgrad", "accelerate")[: 1 + (chip == "h100")]:
                ours = work.layer(chip, layer.times(BATCH_FACTOR), way)
                yield f"{layer.name} by {way}, over lax", _cost(chip, ours) / _cost(chip, stock), limit
                yield f"{layer.name} by {way}, loops", ours.loops, 0
                if chip == "h100":
                    yield (
                        f"{layer.name} by {way}, zero fills and branches",
                        ours.zero_fills + ours.branches,
                        0,
                    )


def _blocks(chip: str) -> Iterator[Guard]:
    for name in GUARDED_BLOCKS[chip]:
        ours, flax = (work.block(chip, *BLOCKS[name], library) for library in (Handgrad, Flax))
        yield f"{name}, over Flax", _cost(chip, ours) / _cost(chip, flax), 1.02
        yield f"{name}, scratch over Flax's", ours.scratch_megabytes / flax.scratch_megabytes, 1.1
        if chip == "h100":
            yield f"{name}, loops and branches", ours.loops + ours.branches, 0
            yield f"{name}, kernels over Flax's", ours.kernels / flax.kernels, 1.15


def _float32_stack(chip: str) -> Iterator[Guard]:
    if chip == "h100":
        ours, flax = (
            work.block(chip, *BLOCKS["3x3 stack, early"], way, "float32") for way in (Handgrad, Flax)
        )
        yield "float32 stack, over Flax", ours.megabytes / flax.megabytes, 1.02


def main(chip: str) -> int:
    verdicts = []
    for guards in (_layers, _blocks, _float32_stack):
        for name, figure, limit in guards(chip):
            verdicts.append(figure <= limit)
            print(f"{'ok' if verdicts[-1] else 'FAILED':6} {name}: {figure:.3g}, at most {limit}", flush=True)
    print(f"{chip}: {verdicts.count(True)} passed, {verdicts.count(False)} failed")
    return int(not all(verdicts))


sys.exit(main(*sys.argv[1:]))
