"""Random programs, across whose operators XLA fuses: this device's results against the host's plain ones."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from benchmarks.timing import Mismatch
from drawn_programs import draw_program
from handgrad import ops

PROGRAMS, DRAWS, TOLERANCE = 3, 3, 5e-4


def rows(small: bool) -> Iterator[tuple[str, Callable[[], list[str]]]]:
    for seed in range(1 if small else PROGRAMS):
        yield f"mixed program {seed}", functools.partial(_errors, seed)


def _errors(seed: int) -> list[str]:
    rng = np.random.default_rng(seed)
    program = draw_program(rng, 2, is_tiny=seed % 2 == 0)

    @jax.jit
    def run(x: Any, weights: Any, noise: Any) -> Any:
        y, pullback = jax.vjp(program, x, weights)
        return y, pullback(noise + y / 2)

    def error() -> float:
        x, noise = (rng.standard_normal(program.shapes[end], np.float32) for end in (0, -1))
        arrays = x, program.draw_weights(rng), noise
        with jax.default_matmul_precision("highest"):
            found = jax.tree.leaves(jax.device_get(run(*arrays)))
        with ops.methods("plain"):
            expected = jax.tree.leaves(jax.device_get(run(*jax.device_put(arrays, jax.devices("cpu")[0]))))
        # A gradient that is all rounding, as that of a bias before a norm, is measured by the others.
        floor = 0.01 * max(np.abs(each).max() for each in expected)
        return np.max([np.abs(a - b).max() / max(np.abs(b).max(), floor) for a, b in zip(found, expected)])

    # Rounding may tip a value over a kink in one draw of the data. A wrong program is wrong in all of them.
    if not (median := np.median([error() for _ in range(DRAWS)])) < TOLERANCE:
        raise Mismatch(f"it differs from the host's by {median:.1e}:\n{program}")
    return [f"{median:.0e}", "-", "-", "the defaults"]
