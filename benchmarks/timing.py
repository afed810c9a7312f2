"""Times several functions side by side, so that the machine's noise hits them all alike."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from handgrad.ops._tools import timing

ON_CPU = jax.default_backend() == "cpu"
# A long step's turn is two calls, and the machine's speed drifts between turns, so steps take more of them.
ROUNDS, ROUNDS_OF_STEPS = 5, 15
SECONDS_PER_TURN = 0.05 if ON_CPU else 0.02
# A function this slow is called once in a turn: noise cannot hide its place.
SLOW_SECONDS = 1.5
# An accelerator is given several calls before it is waited for, as in a training loop.
QUEUED_CALLS = 1 if ON_CPU else 8
# A GPU's default precision rounds to 10 bits.
TOLERANCE = 1e-4 if ON_CPU else 2e-2

# Makes that many calls, waits for the last, and returns its results.
Timed = Callable[..., Any]


class Compiled:
    """A JAX function bound to its arguments, with what compiling it cost."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._arguments = jax.device_put(arguments)
        start = time.perf_counter()
        self._executable = jax.jit(function).lower(*self._arguments).compile()
        self.compile_seconds = time.perf_counter() - start
        memory = self._executable.memory_analysis()
        self.scratch_bytes, self.result_bytes = memory.temp_size_in_bytes, memory.output_size_in_bytes

    def __call__(self, calls: int = 1) -> Any:
        for _ in range(calls):
            results = self._executable(*self._arguments)
        return jax.block_until_ready(results)


def race(functions: Mapping[str, Timed], rounds: int = ROUNDS) -> dict[str, float]:
    """Each function's milliseconds: the median, over the rounds, of its best time in a turn."""
    first_runs = {name: _turn(function, 0) for name, function in functions.items()}
    return {
        name: 1e3 * seconds
        for name, seconds in timing.race(functions, first_runs, rounds, turn=_turn).items()
    }


def _wait_until_idle() -> None:
    """The last library's threads spin on after its work: for 0.2 seconds, in some builds of PyTorch."""
    for _ in range(50):
        start = time.process_time()
        time.sleep(0.01)
        if time.process_time() - start < 0.002:
            return


def _turn(function: Timed, _: float) -> float:
    if ON_CPU:
        _wait_until_idle()
    times: list[float] = []
    while not times or (sum(times) < SECONDS_PER_TURN) or (len(times) < 2 and times[0] < SLOW_SECONDS):
        times.append(timing.seconds_of(functools.partial(function, QUEUED_CALLS)))
    return min(times) / QUEUED_CALLS


class Mismatch(Exception):
    """Two results that should agree do not."""


def check(name: str, found: Any, expected: Any, tolerance: float = 1e-4) -> float:
    """The largest error, relative to each expected array's largest value."""
    pairs = zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True)
    errors = [_largest_error(*pair) for pair in pairs]
    if not np.max(errors) <= tolerance:
        raise Mismatch(f"{name}: results differ by {np.max(errors):.1e}, more than {tolerance:.0e}")
    return float(np.max(errors))


def _largest_error(found: Any, expected: Any) -> float:
    wide = np.promote_types(np.asarray(expected).dtype, np.float32)
    found, expected = np.asarray(found).astype(wide), np.asarray(expected).astype(wide)
    return np.abs(found - expected).max() / np.abs(expected).max()


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    """Large arrays repeat a prime number of values, which are quicker to copy than to draw."""
    random = np.random.default_rng((*shape, seed))
    return np.resize(random.standard_normal(min(math.prod(shape), 1_000_003), np.float32), shape)


def geometric_mean(values: Iterable[float]) -> float:
    return math.exp(statistics.fmean(map(math.log, values)))
