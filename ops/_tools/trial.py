"""Runs one problem's candidates on made-up operands: checks each against the plain method, and times it."""

import dataclasses
import functools
import math
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from .._core.cases import Case
from .._core.checks import wide_dtype
from . import timing
from .survey import Found
from .table import LEFT, TimedRow

# Another method replaces the rules' own only if it takes at most this share of the time.
CLEARLY_QUICKER = 0.9
ROUNDS = 7
# On an accelerator, one call repeats a problem until it has this much work, so that its launch counts little.
LEAST_WORK, MAX_REPEATS = 1 << 28, 32
# A candidate may take this many times its operands' memory as scratch, or this many bytes.
MAX_SCRATCH_FACTOR, SMALL_SCRATCH = 32, 1 << 30
# Operands repeat a prime number of values, which are quicker to copy than to draw.
DRAWN = 1_000_003


def untimed(found: Found, note: str) -> TimedRow:
    row = found.row()
    return TimedRow(**vars(dataclasses.replace(row, note=note)), auto=row.method)


def trial(found: Found, devices: int, deadline: float) -> TimedRow:
    """The row of the quickest candidate that agrees. A sharded problem has its batch split."""
    row, case = untimed(found, ""), found.case.alone()
    if len(row.candidates) == 1:
        return row
    mesh = None if case.site.is_local else jax.sharding.Mesh(jax.devices()[:devices], "batch")
    with jax.set_mesh(mesh):  # in place of the caller's
        field = _Field(found, case, _operands(case, mesh))
        for name in sorted(row.candidates, key=lambda name: (name != "plain", name != row.auto)):
            if time.monotonic() <= deadline and "plain" not in field.dropped:
                field.enter(name, is_optional=name not in ("plain", row.auto))
        times, launch = field.race(deadline), timing.launch_seconds() / field.repeats

    if times:
        best, own = min(times, key=times.__getitem__), times.get(row.auto, math.inf)
        method, note = best if times[best] < min(CLEARLY_QUICKER * own, own - launch) else row.auto, ""
    elif "plain" in field.dropped:
        method, note = row.auto, "nothing to check the others against"
    else:
        method, note = "plain" if row.auto in field.dropped else row.auto, LEFT
    outcome: dict[str, Any] = {"times": times, "errors": field.errors, "dropped": field.dropped, "note": note}
    return dataclasses.replace(
        row, method=method, chain=found.dispatcher.chain(_forcing(case, method)), **outcome
    )


def first_line(error: Exception) -> str:
    return (str(error) or type(error).__name__).splitlines()[0][:200]


class _Field:
    """The candidates that have run once, and agreed with the first."""

    def __init__(self, found: Found, case: Case[Any], operands: list[Array]) -> None:
        self._found, self._case, self._operands = found, case, operands
        self.repeats = (
            1 if case.site.platform == "cpu" else min(math.ceil(LEAST_WORK / case.work), MAX_REPEATS)
        )
        self.errors: dict[str, float] = {}
        self.dropped: dict[str, str] = {}
        self._programs: dict[str, timing.Program] = {}
        self._first_runs: dict[str, float] = {}
        # By a program's text, since candidates with one share its time.
        self._names: dict[str, list[str]] = {}
        self._expected: Sequence[Array] | None = None

    def enter(self, name: str, is_optional: bool) -> None:
        try:
            lowered = _lower(self._found, _forcing(self._case, name), self.repeats, self._operands)
            twins = self._names.get(text := lowered.as_text())
            self.errors[name] = self.errors[twins[0]] if twins else self._run(name, lowered, is_optional)
            self._names.setdefault(text, []).append(name)
        except Exception as error:
            self.dropped[name] = first_line(error)

    def race(self, deadline: float) -> dict[str, float]:
        """Nothing, if the deadline comes first."""
        raced = timing.race(self._programs, self._first_runs, ROUNDS, deadline)
        return {
            name: raced[names[0]] / self.repeats for names in self._names.values() for name in names if raced
        }

    def _run(self, name: str, lowered: Any, is_optional: bool) -> float:
        compiled = lowered.compile()
        if is_optional:
            _check_scratch(compiled, self._operands)
        start = time.perf_counter()
        results = jax.block_until_ready(compiled(*self._operands))
        seconds, results = time.perf_counter() - start, self._case.comparable(results)
        self._expected = self._expected or results
        if not (error := float(_error(results, self._expected))) <= _tolerance(self._case):
            raise ValueError(f"it differs from 'plain' by {error:.1e}")
        self._programs[name], self._first_runs[name] = functools.partial(compiled, *self._operands), seconds
        return error


def _forcing(case: Case[Any], name: str) -> Case[Any]:
    return case.changed(choice=dataclasses.replace(case.choice, forced=name))


def _lower(found: Found, case: Case[Any], repeats: int, operands: Sequence[Array]) -> Any:
    def candidate(*arrays: Array) -> Sequence[Array]:
        return found.dispatcher(case.problem, *arrays)

    return jax.jit(timing.repeated(candidate, repeats)).lower(*operands)


def _operands(case: Case[Any], mesh: jax.sharding.Mesh | None) -> list[Array]:
    random = np.random.default_rng(0)

    def draw(like: ShapeDtypeStruct) -> np.ndarray:
        values = random.standard_normal(min(like.size, DRAWN), np.float32)
        values = values if jnp.issubdtype(like.dtype, jnp.inexact) else np.maximum(30 * values, 0).round()
        return np.resize(values.astype(like.dtype), like.shape)

    if mesh is None:
        return jax.device_put(case.operands(draw))

    def placed(array: np.ndarray) -> Array:
        is_split = len(array) == case.types[0].shape[0] and len(array) % mesh.size == 0
        return jax.device_put(array, jax.NamedSharding(mesh, jax.P("batch") if is_split else jax.P()))

    return list(map(placed, case.operands(draw)))


def _check_scratch(compiled: Any, operands: Sequence[Array]) -> None:
    memory = compiled.memory_analysis()
    arrays = memory.output_size_in_bytes + sum(operand.nbytes for operand in operands)
    if memory.temp_size_in_bytes > max(MAX_SCRATCH_FACTOR * arrays, SMALL_SCRATCH):
        raise MemoryError(f"it needs {memory.temp_size_in_bytes / 1e9:.1f} GB of scratch")


@jax.jit
def _error(results: Sequence[Array], expected: Sequence[Array]) -> Array:
    def relative(found: Array, wanted: Array) -> Array:
        found, wanted = found.astype(wide_dtype(wanted)), wanted.astype(wide_dtype(wanted))
        gaps, largest = jnp.abs(found - wanted), jnp.abs(wanted).max()
        return jnp.where(jnp.isnan(gaps), jnp.inf, gaps).max() / jnp.where(largest > 0, largest, 1)

    return jnp.stack(list(map(relative, results, expected))).max()


def _tolerance(case: Case[Any]) -> float:
    """Well above rounding. An accelerator multiplies float32 with few digits, unless it is asked for all."""
    dtype = case.types[0].dtype
    if not jnp.issubdtype(dtype, jnp.inexact):
        return 0
    bits, highest = jnp.finfo(dtype).bits, (lax.Precision.HIGHEST,) * 2
    is_rough = case.site.platform != "cpu" and getattr(case.problem, "precision", highest) != highest
    return 1e-9 if bits == 64 else 3e-2 if bits <= 16 or is_rough else 1e-3
