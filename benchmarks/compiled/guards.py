"""Fails if a few layers or a block cost more than they should. Counts do not vary from run to run."""

import functools
import sys
from collections.abc import Iterator
from typing import NamedTuple

import jax

from benchmarks import causal, detection
from benchmarks.layers import BATCH_FACTOR, listed_layers, reported_layers, small_layers
from benchmarks.libraries import Flax, Handgrad
from benchmarks.networks import BLOCKS
from handgrad import ops
from handgrad.ops._fast.hints import fuses_convolutions
from handgrad.ops._tools.timing import repeated

from . import work
from .chips import counts_for, describe


class Limits(NamedTuple):
    """The most that a layer may cost, over lax's, to two decimals."""

    time: float = 1
    megabytes: float = 1
    zero_fills: float = 1


FUSED = fuses_convolutions()  # under that pipeline, lax has less to spare
LAYERS = {
    "h100": {
        **{layer.name: Limits() for layer in small_layers()},
        **dict.fromkeys(["resnet_stem", "resnet_3x3_strided", "depthwise_5x5_strided"], Limits()),
        "from_noise": Limits(time=1.1),  # the launch of one more small kernel
        "mobilenet_depthwise_strided": Limits(0.95, 0.75 if FUSED else 0.7, zero_fills=0),
        "strided_dilated": Limits(0.5, 0.5, zero_fills=0),
        "dcgan_up": Limits(0.5, 0.5, zero_fills=0),
        "depthwise_up": Limits(0.55, 0.5, zero_fills=0),
    },
    "tpu": {"dcgan_up": Limits(time=1.05), "resnext_grouped": Limits(time=0.5)},
}
GUARDED_BLOCKS = {"h100": ["bottlenecks, early"], "tpu": ["bottlenecks, early", "bottlenecks, middle"]}
SAVEABLE_SCRATCH = {"ResNet-50": 0.6} | dict.fromkeys(
    ["MobileNetV2", "U-Net", "3-D U-Net", "Four diffusion blocks"], 0.66
)
Guard = tuple[str, float, float]  # a name, a figure and its limit


def _layers(chip: str) -> Iterator[Guard]:
    for layer in listed_layers() + reported_layers() + small_layers():
        if limits := LAYERS[chip].get(layer.name):
            stock = work.layer(chip, layer.times(BATCH_FACTOR), "lax")
            for way in ("handgrad", "accelerate")[: 1 + (chip == "h100")]:
                ours, name = work.layer(chip, layer.times(BATCH_FACTOR), way), f"{layer.name} by {way}"
                yield f"{name}, time over lax's", ours.time / stock.time, limits.time
                yield f"{name}, loops", ours.loops, 0
                if chip == "h100":
                    yield f"{name}, bytes over lax's", ours.megabytes / stock.megabytes, limits.megabytes
                    yield f"{name}, zero fills", ours.zero_fills, limits.zero_fills * stock.zero_fills
                    yield f"{name}, branches", ours.branches, 0


def _blocks(chip: str) -> Iterator[Guard]:
    for name in GUARDED_BLOCKS[chip]:
        ours, flax = (work.block(chip, *BLOCKS[name], library) for library in (Handgrad, Flax))
        yield f"{name}, time over Flax's", ours.time / flax.time, 0.95 if chip == "h100" else 1.02
        yield f"{name}, scratch over Flax's", ours.scratch_megabytes / flax.scratch_megabytes, 1.1
        if chip == "h100":
            yield f"{name}, bytes over Flax's", ours.megabytes / flax.megabytes, 1.02
            yield f"{name}, share of bytes in narrow loads", ours.narrow_megabytes / ours.megabytes, 0.25
            yield f"{name}, loops and branches", ours.loops + ours.branches, 0
            yield f"{name}, kernels over Flax's", ours.kernels / flax.kernels, 1.15


def _float32_stack(chip: str) -> Iterator[Guard]:
    if chip == "h100":
        ours, flax = (
            work.block(chip, *BLOCKS["3x3 stack, early"], way, "float32") for way in (Handgrad, Flax)
        )
        yield "float32 stack, time over Flax's", ours.microseconds / flax.microseconds, 0.95
        yield "float32 stack, bytes over Flax's", ours.megabytes / flax.megabytes, 1.02


def _saveable(chip: str) -> Iterator[Guard]:
    for name, limit in SAVEABLE_SCRATCH.items() if chip == "h100" else ():
        ours, flax = (work.training_step(chip, name, way) for way in ("saveable", "Flax"))
        yield (
            f"{name} with saveable, scratch over Flax's",
            ours.scratch_megabytes / flax.scratch_megabytes,
            limit,
        )
        yield f"{name} with saveable, time over Flax's", ours.time / flax.time, 1


def _timing_loop(chip: str) -> Iterator[Guard]:
    """In `tune`'s loop, a method must pay for the transposes that it needs on its own."""
    if chip == "h100":
        x, w = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((64, 64, 56, 56), (64, 64, 3, 3)))
        alone, looped = (counts_for(chip, repeated(ops.conv, times), x, w) for times in (1, 4))
        yield "a layer alone, bytes over the loop's body's", alone.megabytes / looped.looped_megabytes, 1


def _other_operators(chip: str) -> Iterator[Guard]:
    if chip == "h100":
        yield from causal.guards(functools.partial(counts_for, chip))
        yield from detection.guards(functools.partial(counts_for, chip))


def main(chip: str) -> int:
    verdicts = []
    for guards in (_layers, _blocks, _float32_stack, _saveable, _timing_loop, _other_operators):
        for name, figure, limit in guards(chip):
            verdicts.append(round(figure, 2) <= limit)
            print(f"{'ok' if verdicts[-1] else 'FAILED':6} {name}: {figure:.3g}, at most {limit}", flush=True)
    print(f"{describe(chip)}: {verdicts.count(True)} passed, {verdicts.count(False)} failed")
    return int(not all(verdicts))


sys.exit(main(*sys.argv[1:]))
