"""Rows of times: each is a name, and a function that measures it."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import pytorch
from benchmarks.layers import BATCH_FACTOR, Layer, listed_layers, reported_layers, with_gradients
from benchmarks.libraries import HAS_FLAX, Flax, Handgrad, Lax
from benchmarks.networks import BLOCKS, LARGE_NETWORKS, bottleneck, gan, up_and_down
from benchmarks.steps import Training
from benchmarks.timing import Compiled, Timed, check, normal, race
from handgrad import ops
from handgrad.ops._tools.timing import repeated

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
WITHOUT = {
    "handgrad": [],
    "no complex": ["complex"],
    "no chunks": ["chunks"],
    "neither": ["complex", "chunks"],
}
NORM_COLUMNS = [f"{STOCK_NAME} ms", *(f"{name}, over {STOCK_NAME}" for name in WITHOUT)]
POOL_COLUMNS = ["handgrad ms", "stock ms", "handgrad / stock"]
# JAX's layers run this often in one call, or a short one would time the host. PyTorch's calls are queued.
REPEATS = 8
IN_FLOAT32 = {
    "ResNet-50",
    "3x3 stack, early",
    "bottlenecks, early",
    "dcgan_up",
    "mobilenet_depthwise_strided",
}


def _typed(cases: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """All in bfloat16, then a few in float32."""
    yield from ((name, "bfloat16", case) for name, case in cases.items())
    yield from ((f"{name}, float32", "float32", case) for name, case in cases.items() if name in IN_FLOAT32)


def layers(small: bool) -> Iterator[Row]:
    cases = [layer.times(BATCH_FACTOR) for layer in listed_layers() + reported_layers()]
    tiny = [Layer("tiny", 2, 4, 4, (6, 6), 4, 2, 1, groups=2, transposed=True)]
    for name, dtype, layer in _typed({layer.name: layer for layer in (tiny if small else cases)}):
        yield name, functools.partial(_layer, layer, dtype)


def pools(small: bool) -> Iterator[Row]:
    if HAS_FLAX:
        from benchmarks.pooling import USES

        for name, use in list(USES.items())[: 1 if small else None]:
            yield name, functools.partial(_pool, use)


def blocks(small: bool) -> Iterator[Row]:
    tiny = {"tiny bottleneck": (functools.partial(bottleneck, width=4), (4, 6, 6, 16))}
    for name, dtype, case in _typed(tiny if small else BLOCKS):
        # In bfloat16, each library's update is up to a fifth away from float32's.
        yield name, functools.partial(_step, name, Training(*case, dtype), tolerance=0.5)


def norms(small: bool) -> Iterator[Row]:
    """The cost model may flatter these two methods most."""
    tiny = functools.partial(bottleneck, width=4), (4, 6, 6, 16)
    yield (
        "3x3 stack",
        functools.partial(
            _without_norms, Training(*(tiny if small else BLOCKS["3x3 stack, early"]), "bfloat16")
        ),
    )


def _without_norms(training: Training) -> list[float]:
    steps = {"stock": training.in_jax(STOCK)}
    for name, without in WITHOUT.items():
        with ops.methods(without=without):
            steps[name] = training.in_jax(Handgrad)
    training.check("the block", steps, 5e-2, 0.5)
    times = race(steps)
    return [times["stock"], *(times[name] / times["stock"] for name in WITHOUT)]


def networks(small: bool) -> Iterator[Row]:
    tiny = {"tiny GAN": (up_and_down, (4, 2, 2, 8))}
    for name, dtype, case in _typed(tiny if small else {**LARGE_NETWORKS, "GAN": (gan, (512, 4, 4, 32))}):
        # At its start, a deep network's gradient in bfloat16 is mostly amplified rounding.
        yield name, functools.partial(_step, name, Training(*case, dtype), tolerance=math.inf)


def _race_repeated(functions: dict[str, Any], arrays: list[Any], rivals: dict[str, Any]) -> dict[str, float]:
    programs = {name: Compiled(repeated(function, REPEATS), *arrays) for name, function in functions.items()}
    check(
        "the results", *([np.ravel(a)[: 1 << 22] for a in program()] for program in programs.values()), 3e-2
    )
    return {name: ms / (REPEATS if name in programs else 1) for name, ms in race(programs | rivals).items()}


def _layer(layer: Layer, dtype: str) -> list[float]:
    arrays = [jax.device_put(normal(*shape).astype(jnp.dtype(dtype))) for shape in layer.shapes()]
    functions, rivals = {"ours": with_gradients(layer.in_handgrad), "stock": with_gradients(layer.in_lax)}, {}
    if pytorch.AVAILABLE:
        firsts = [normal(*shape) for shape in layer.shapes(channels_last=False)]
        rival = functools.partial(in_pytorch, layer, *firsts, dtype=getattr(pytorch.torch, dtype))
        rivals = pytorch.in_both_formats(rival)
    return _figures(_race_repeated(functions, arrays, rivals))


def _pool(use: Any) -> list[float]:
    from benchmarks.pooling import with_gradient

    x = normal(*use.shape).astype(jnp.bfloat16)
    dy = normal(*jax.eval_shape(use.ours, x).shape, seed=1).astype(x.dtype)  # for dy = x, a norm's dx is 0
    functions = {name: functools.partial(with_gradient, getattr(use, name)) for name in ("ours", "stock")}
    times = _race_repeated(functions, jax.device_put([x, dy]), {})
    return [times["ours"], times["stock"], times["ours"] / times["stock"]]


def _step(name: str, training: Training, tolerance: float) -> list[float]:
    # One at a time: while it compiles, XLA times kernels on the device.
    compiled = {"ours": training.in_jax(Handgrad), "stock": training.in_jax(STOCK)}
    steps = compiled | pytorch.in_both_formats(training.in_pytorch)
    distance, times = training.check(name, steps, 5e-2, tolerance), race(steps)
    return [*_figures(times), compiled["ours"].scratch_bytes / compiled["stock"].scratch_bytes, distance]


def _figures(times: dict[str, float]) -> list[float]:
    ours, stock, theirs = times["ours"], times["stock"], pytorch.best(times)
    return [ours, stock, theirs, ours / stock, ours / theirs]


def in_pytorch(layer: Layer, x: Any, w: Any, dy: Any, last: bool, dtype: Any = None) -> Timed:
    x, w, dy = (pytorch.tensor(array, last, dtype) for array in (x, w, dy))
    name = f"conv{'_transpose' * layer.transposed}{len(layer.size)}d"

    def run() -> Any:
        y = getattr(pytorch.torch.nn.functional, name)(x, w, **layer.options)
        return (*pytorch.torch.autograd.grad(y, (x, w), dy), y)

    return run
