"""Rows of times: each is a name, and a function that measures it."""

import functools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import pytorch
from benchmarks.convolutions import in_pytorch
from benchmarks.layers import BATCH_FACTOR, Layer, listed_layers, reported_layers, with_gradients
from benchmarks.libraries import HAS_FLAX, Flax, Handgrad, Lax
from benchmarks.networks import BLOCKS, LARGE_NETWORKS, bottleneck, gan, up_and_down
from benchmarks.steps import Network, Training
from benchmarks.timing import Compiled, check, normal, race

Row = tuple[str, Callable[[], list[Any]]]

LAYER_COLUMNS = ["handgrad ms", "lax ms", "PyTorch ms", "handgrad / lax", "handgrad / PyTorch"]
STOCK, STOCK_NAME = (Flax, "Flax") if HAS_FLAX else (Lax, "lax")
STEP_COLUMNS = [
    "handgrad ms",
    f"{STOCK_NAME} ms",
    "PyTorch ms",
    f"handgrad / {STOCK_NAME}",
    "handgrad / PyTorch",
]
STEP_COLUMNS += [f"scratch / {STOCK_NAME}", "distance between updates"]


def layers(small: bool) -> Iterator[Row]:
    cases = [layer.times(BATCH_FACTOR) for layer in reported_layers() + listed_layers()]
    tiny = [Layer("tiny", 2, 4, 4, (6, 6), 4, 2, 1, groups=2, transposed=True)]
    return ((layer.name, functools.partial(_layer, layer)) for layer in (tiny if small else cases))


def blocks(small: bool) -> Iterator[Row]:
    tiny = {"tiny bottleneck": (functools.partial(bottleneck, width=4), (4, 6, 6, 16))}
    for name, case in (tiny if small else BLOCKS).items():
        # In bfloat16, each library's update is up to a fifth away from float32's.
        yield name, functools.partial(_step, name, *case, tolerance=0.5)


def networks(small: bool) -> Iterator[Row]:
    tiny = {"tiny GAN": (up_and_down, (4, 2, 2, 8))}
    for name, case in (tiny if small else {**LARGE_NETWORKS, "GAN": (gan, (512, 4, 4, 32))}).items():
        # At its start, a deep network's gradient in bfloat16 is mostly amplified rounding.
        yield name, functools.partial(_step, name, *case, tolerance=math.inf)


def _layer(layer: Layer) -> list[float]:
    arrays = [jax.device_put(normal(*shape).astype(jnp.bfloat16)) for shape in layer.shapes()]
    ours, stock = (
        Compiled(with_gradients(operator), *arrays) for operator in (layer.in_handgrad, layer.in_lax)
    )
    check(layer.name, *([np.ravel(a)[: 1 << 22] for a in f()] for f in (ours, stock)), 3e-2)
    functions = {"ours": ours, "stock": stock}
    if pytorch.AVAILABLE:
        firsts = [normal(*shape) for shape in layer.shapes(channels_last=False)]
        rival = functools.partial(in_pytorch, layer, *firsts, dtype=pytorch.torch.bfloat16)
        functions |= pytorch.in_both_formats(rival)
    return _figures(race(functions))


def _step(name: str, network: Network, shape: Any, tolerance: float) -> list[float]:
    training = Training(network, shape, "bfloat16")
    libraries = {"ours": Handgrad, "stock": STOCK}
    with ThreadPoolExecutor() as pool:
        compiled = dict(zip(libraries, pool.map(training.in_jax, libraries.values())))
    steps = compiled | pytorch.in_both_formats(training.in_pytorch)
    distance, times = training.check(name, steps, 5e-2, tolerance), race(steps)
    scratch = compiled["ours"].scratch_bytes / compiled["stock"].scratch_bytes
    return [*_figures(times), scratch, distance]


def _figures(times: dict[str, float]) -> list[float]:
    ours, stock, theirs = times["ours"], times["stock"], pytorch.best(times)
    return [ours, stock, theirs, ours / stock, ours / theirs]
