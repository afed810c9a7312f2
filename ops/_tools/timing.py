"""Times programs side by side, on a device that runs ahead of its host and a machine whose speed drifts."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

# A program that takes this many times the best one's time is not run again.
FAR_BEHIND = 3
# Loading a program, in its first run, takes less than this.
LOADING_SECONDS = 0.3
# A turn queues calls for about this long, and waits once.
TURN_SECONDS, MAX_CALLS = 0.004, 64

Program = Callable[[], Any]


def seconds_of(program: Program, calls: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        results = None  # or two sets of results would be held at once
        results = program()
    jax.block_until_ready(results)
    return (time.perf_counter() - start) / calls


def queued(program: Program, seconds: float) -> float:
    """A turn of a program that is known to take about that long."""
    return seconds_of(program, min(math.ceil(TURN_SECONDS / seconds), MAX_CALLS))


def race(
    programs: Mapping[str, Program],
    first_runs: Mapping[str, float],
    rounds: int,
    deadline: float = math.inf,
    turn: Callable[[Program, float], float] = queued,
) -> dict[str, float]:
    """Each one's median seconds over its turns, or nothing if the deadline came first. Each has run once."""
    turns: dict[str, list[float]] = {name: [] for name in programs}
    known = dict(first_runs)
    for number in range(rounds):
        order = sorted(programs, key=first_runs.__getitem__, reverse=bool(number % 2))
        for name in order:
            # Its least time, so that one slow turn rules nothing out.
            least = min(turns[name], default=first_runs[name] - LOADING_SECONDS)
            is_sure = len(turns[name]) != 1 or least > LOADING_SECONDS
            if is_sure and least > FAR_BEHIND * min(known.values()):
                continue
            if time.monotonic() > deadline:
                return {}
            turns[name].append(turn(programs[name], known[name]))
            known[name] = statistics.median(turns[name])
    return known


def repeated(function: Callable[..., Any], times: int) -> Callable[..., Any]:
    """`function`, run that many times in one program.

    The barrier keeps it inside the loop. Fixed layouts keep its transposes there too, but for a TPU's: that
    would pad a narrow last axis, which a real step lays out otherwise.
    """
    if times == 1:
        return function

    def row_major(array: jax.Array) -> jax.Array:
        layout = Layout(major_to_minor=tuple(range(array.ndim)))
        return array if jax.default_backend() == "tpu" else with_layout_constraint(array, layout)

    def loop(*arrays: Any) -> Any:
        def step(_: Any, state: Any) -> Any:
            arrays, _ = lax.optimization_barrier(state)
            return arrays, jax.tree.map(row_major, function(*jax.tree.map(row_major, arrays)))

        nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *arrays))
        return lax.fori_loop(0, times, step, (arrays, nothing))[1]

    return loop


@functools.cache
def launch_seconds() -> float:
    """What a call costs that does nothing."""
    program = functools.partial(jax.jit(jnp.negative), jnp.zeros(()))
    return min(seconds_of(program, 16) for _ in range(4))
