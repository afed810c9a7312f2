"""Prints what handgrad's programs cost beside stock JAX's. These are counts and estimates: nothing is run."""

import argparse
import functools
import random
from collections.abc import Sequence

import jax

from benchmarks import causal, detection, warping
from benchmarks.layers import BATCH_FACTOR, Layer, listed_layers, random_layers, reported_layers, small_layers
from benchmarks.libraries import ChannelsFirst, Flax, Handgrad
from benchmarks.networks import BLOCKS, DEEP_NETWORKS, LARGE_NETWORKS
from benchmarks.pooling import USES, with_gradient
from benchmarks.steps import WAYS
from benchmarks.table import Table
from handgrad.models import mobilenet, resnet

from . import work
from .chips import CHIPS, counts_for, describe
from .counts import Counts

SECTIONS = ["listed", "small", "random", "channels-first", "blocks", "pooling", "warping", "steps", "memory"]
SECTIONS += ["causal", "detection"]


class Comparison(Table):
    """A row per program: its estimated time, its costs over the rival's, and both programs' counts."""

    def __init__(self, chip: str, title: str, rival: str, *more: str) -> None:
        unit = "Mcycles" if chip == "tpu" else "modelled µs"
        self.counted = ["collectives", "loops", "branches"]
        self.counted += [] if chip == "tpu" else ["cudnn_calls", "zero_fills", "narrow_megabytes"]
        ratios = [f"{name} / {rival}" for name in ("time", *more, "bytes", "scratch", "kernels")]
        super().__init__(
            title, [unit, *ratios, *(f"{name.replace('_', ' ')}, {rival}'s" for name in self.counted)]
        )

    def compare(self, name: str, ours: Counts, rival: Counts, *more: Counts) -> None:
        times = [counts.time / rival.time for counts in (ours, *more)]
        scratch = (ours.scratch_megabytes + 0.1) / (rival.scratch_megabytes + 0.1)  # either may have none
        ratios = *times, ours.megabytes / rival.megabytes, scratch, ours.kernels / rival.kernels
        pairs = [f"{getattr(ours, name):.0f}, {getattr(rival, name):.0f}" for name in self.counted]
        self.add(name, ours.time, *ratios, *pairs)


def layers(chip: str, title: str, cases: Sequence[Layer], channels_last: bool = True) -> None:
    for kind, transposed in (("forward", False), ("transposed", True)):
        table = Comparison(chip, f"{title}: {kind}", "lax", "through accelerate")
        for case in (case.times(BATCH_FACTOR) for case in cases if case.transposed == transposed):
            ways = ("handgrad", "lax", "accelerate")
            table.compare(case.name, *(work.layer(chip, case, way, channels_last) for way in ways))
        table.summarise()


def blocks(chip: str) -> None:
    table = Comparison(chip, "Convolutions, batch norms and ReLUs", "Flax")
    for name, (network, shape) in BLOCKS.items():
        counts = functools.partial(work.block, chip, network, shape)
        flax = counts(Flax)
        table.compare(name, counts(Handgrad), flax)
        if "early" in name:
            table.compare(f"{name}, channels first", counts(ChannelsFirst), flax)
            table.compare(f"{name}, float32", *(counts(each, "float32") for each in (Handgrad, Flax)))
            table.compare(f"{name}, sync on 4", *(counts(each, devices=4) for each in (Handgrad, Flax)))


def pooling(chip: str) -> None:
    table = Comparison(chip, "Pooling, resizing and group norm", "stock")
    for name, use in USES.items():
        x = jax.ShapeDtypeStruct(use.shape, "bfloat16")
        ways = (functools.partial(with_gradient, function) for function in (use.ours, use.stock))
        table.compare(name, *(counts_for(chip, way, x, jax.eval_shape(use.ours, x)) for way in ways))
    table.summarise()


def warps(chip: str) -> None:
    table = Comparison(chip, "Sampling, unfolding and unpooling, in float32", "stock")
    for name, use in (warping.SAMPLING | warping.WINDOWS).items():
        ways, arrays = (use.ours, use.stock), warping.operands(use)
        table.compare(
            name, *(counts_for(chip, functools.partial(warping.with_gradients, f), *arrays) for f in ways)
        )
    table.summarise()


def detectors(chip: str) -> None:
    table = Comparison(chip, "Detection in float32, beside stock JAX without and with a checkpoint", "stock")
    for name, ours, rivals in detection.compiled(functools.partial(counts_for, chip)):
        for label, rival in zip((name, f"{name}, beside a checkpoint"), rivals):
            table.compare(label, ours, rival)


def steps(chip: str) -> None:
    table = Comparison(chip, "Training steps of the shipped models", "Flax")
    for name, model, architecture in (("ResNet-50", resnet, {"depth": 50}), ("MobileNetV2", mobilenet, {})):
        network, shape = LARGE_NETWORKS[name]
        flax = work.library_step(chip, network, shape, Flax)
        for label, is_lean in ((name, False), (f"{name}, with saveable", True)):
            table.compare(label, work.shipped_step(chip, model, shape, is_lean, **architecture), flax)


def memory(chip: str) -> None:
    ways = [way for way in WAYS if way != "Flax"]
    table = Table("Training steps: scratch memory and time over Flax's", ["Flax's MB", *ways])
    for name in DEEP_NETWORKS:
        flax, *others = (work.training_step(chip, name, way) for way in WAYS)
        pairs = (
            f"{each.scratch_megabytes / flax.scratch_megabytes:.2f}, {each.time / flax.time:.2f}"
            for each in others
        )
        table.add(name, flax.scratch_megabytes, *pairs)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compiled", description=__doc__)
    parser.add_argument("chip", choices=CHIPS)
    parser.add_argument(
        "sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)} (default: all)"
    )
    parser.add_argument("--seed", type=int, default=random.randrange(10_000), help="for the random layers")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown sections {sorted(unknown)}: choose from {SECTIONS}")
    chip = arguments.chip
    print(f"Compiled by JAX {jax.__version__} for one {describe(chip)}, in bfloat16, and not run")
    for section in arguments.sections or SECTIONS:
        match section:
            case "listed":
                layers(chip, "Listed and reported layers", listed_layers() + reported_layers())
            case "small":
                layers(chip, "Small layers", small_layers())
            case "random":
                layers(chip, f"Random layers, seed {arguments.seed}", random_layers(arguments.seed))
            case "channels-first":
                layers(chip, "Listed layers, channels first", listed_layers(), channels_last=False)
            case "blocks":
                blocks(chip)
            case "pooling":
                pooling(chip)
            case "warping":
                warps(chip)
            case "steps":
                steps(chip)
            case "memory":
                memory(chip)
            case "causal":
                causal.compiled_table(functools.partial(counts_for, chip))
            case "detection":
                detectors(chip)


main()
