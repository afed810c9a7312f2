"""What `explain` and `tune` cost, and what a plan gains when another process times it afresh."""

import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax

from benchmarks import pytorch
from benchmarks.libraries import Handgrad
from benchmarks.networks import LARGE_NETWORKS, NETWORKS
from benchmarks.steps import Training
from benchmarks.table import Table
from benchmarks.timing import ROUNDS_OF_STEPS, race
from handgrad import ops

SECONDS = 60


def explaining() -> None:
    call = Training(*LARGE_NETWORKS["ResNet-50"], "float32").call(Handgrad)

    def seconds(function: Callable[..., Any]) -> float:
        jax.clear_caches()
        start = time.perf_counter()
        function(*call)
        return time.perf_counter() - start

    rounds = [(seconds(ops.explain), seconds(lambda step, *a: jax.jit(step).trace(*a))) for _ in range(3)]
    explained, traced = map(min, zip(*rounds))
    table = Table("Explaining a step", ["explain, s", "tracing, s", "explain / tracing"])
    table.add("ResNet-50", explained, traced, explained / traced)


def tuning() -> None:
    columns = ["seconds", "peak MB", "problems", "left", "changed", "tuned ms"]
    table = Table(
        f"Tuned steps, with seconds={SECONDS}", [*columns, "tuned / auto", "tuned / plain", "tuned / PyTorch"]
    )
    for name in NETWORKS:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "plan.json")
            table.add(name, *_in_a_new_process(_tune, name, path), *_in_a_new_process(_time, name, path))
    table.summarise()


def _in_a_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _tune(name: str, path: Path) -> list[Any]:
    start = time.perf_counter()
    plan = ops.tune(*Training(*NETWORKS[name], "float32").call(Handgrad), seconds=SECONDS)
    seconds, megabytes = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    plan.save(path)
    left, changed = (
        sum("left" in row.note for row in plan.rows),
        sum(row.method != row.auto for row in plan.rows),
    )
    return [seconds, megabytes, *map(str, (len(plan.rows), left, changed))]


def _time(name: str, path: Path) -> list[float]:
    training, steps = Training(*NETWORKS[name], "float32"), {}
    for label, choice in {"tuned": path, "auto": "auto", "plain": "plain"}.items():
        with ops.methods(choice):
            steps[label] = training.in_jax(Handgrad)
    steps |= pytorch.in_both_formats(training.in_pytorch)
    training.check(name, steps, 1e-3, 2e-2)
    times = race(steps, ROUNDS_OF_STEPS)
    return [
        times["tuned"],
        *(times["tuned"] / other for other in (times["auto"], times["plain"], pytorch.best(times))),
    ]
