"""Rows of memory: what the device's allocator really hands out for a step, beside the compiler's figure."""

import functools
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp

from benchmarks.libraries import HAS_FLAX, Lax
from benchmarks.networks import DEEP_NETWORKS, bottleneck
from benchmarks.steps import WAYS, Training
from benchmarks.timing import Compiled, race

TITLE = "Memory of a training step in bfloat16, beyond its arguments"
COLUMNS = ["ms", "peak MB on the device", "the compiler's MB: scratch and results"]
MAX_ARRAY_BYTES = 1 << 30


def rows(small: bool) -> Iterator[tuple[str, Callable[[], list[float]]]]:
    tiny = {"tiny bottleneck": (functools.partial(bottleneck, width=4), (4, 6, 6, 16))}
    ways = {"saveable": WAYS["saveable"]} | ({"Flax": WAYS["Flax"]} if HAS_FLAX else {"lax": (Lax,)})
    for name, case in (
        tiny if small else {name: DEEP_NETWORKS[name] for name in ("ResNet-50", "U-Net")}
    ).items():
        for label, way in ways.items():
            yield f"{name}, {label}", functools.partial(_figures, Training(*case, "bfloat16"), way)


def _figures(training: Training, way: tuple) -> list[float]:
    step = training.in_jax(*way)
    return [race({"": step})[""], peak_bytes(step) / 1e6, (step.scratch_bytes + step.result_bytes) / 1e6]


def peak_bytes(step: Compiled) -> float:
    """NaN if the device does not tell, or is too full.

    Its record cannot be reset, so memory is first filled up to it. A TPU may count scratch apart from this.
    """
    device = jax.devices()[0]
    if not (before := device.memory_stats()):
        return math.nan
    gap = before["peak_bytes_in_use"] - before["bytes_in_use"]
    if before["peak_bytes_in_use"] + 2 * step.scratch_bytes > before.get("bytes_limit", math.inf):
        return math.nan
    sizes = [MAX_ARRAY_BYTES] * (gap // MAX_ARRAY_BYTES) + [gap % MAX_ARRAY_BYTES]
    ballast = jax.block_until_ready([jnp.zeros(size, "uint8") for size in sizes])
    in_use = device.memory_stats()["bytes_in_use"]
    step()
    del ballast
    return device.memory_stats()["peak_bytes_in_use"] - in_use
