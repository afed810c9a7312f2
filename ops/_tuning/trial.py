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

from .._core.checks import wide_dtype
from .._methods.family import Case
from .._methods.rows import TimedRow
from . import timing
from .survey import Found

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


def trial(found: Found, devices: int, deadline: float) -> TimedRow | None:
    """The row of the quickest candidate that agrees, or None if the deadline came first."""
    row, case = untimed(found, ""), found.case.alone()
    if len(row.candidates) == 1:
        return row
    operands = _operands(case, 1 if case.site.is_local else devices)
    repeats = 1 if case.site.platform == "cpu" else min(math.ceil(LEAST_WORK / case.work), MAX_REPEATS)
    programs, first_runs, errors, dropped = {}, {}, {}, {}
    by_text: dict[str, str] = {}  # candidates with one program share its time
    twins, expected = {}, None
    for name in sorted(row.candidates, key=lambda name: (name != "plain", name != row.auto)):
        if time.monotonic() > deadline:
            return None
        try:
            lowered = _lower(found, _forcing(case, name), repeats, operands)
            twins[name] = twin = by_text.setdefault(lowered.as_text(), name)
            if twin != name:
                continue
            compiled = lowered.compile()
            if name not in ("plain", row.auto):
                _check_scratch(compiled, operands)
            start = time.perf_counter()
            results = jax.block_until_ready(compiled(*operands))
            seconds, results = time.perf_counter() - start, case.comparable(results)
            expected = results if name == "plain" else expected
            errors[name] = float(_error(results, expected))
            if not errors[name] <= _tolerance(case):
                raise ValueError(f"it differs from 'plain' by {errors.pop(name):.1e}")
            programs[name], first_runs[name] = functools.partial(compiled, *operands), seconds
        except Exception as error:
            dropped[name] = (str(error) or type(error).__name__).splitlines()[0][:200]
            if name == "plain":
                return dataclasses.replace(row, dropped=dropped, note="nothing to check the others against")
    if (raced := timing.race(programs, first_runs, ROUNDS, deadline)) is None:
        return None

    times = {name: raced[twin] / repeats for name, twin in twins.items() if twin in raced}
    errors = {name: errors[twins[name]] for name in times}
    dropped |= {name: dropped[twin] for name, twin in twins.items() if twin in dropped}
    best, own = min(times, key=times.__getitem__), times.get(row.auto, math.inf)
    is_clear = times[best] < min(CLEARLY_QUICKER * own, own - timing.launch_seconds() / repeats)
    chain = found.family.chain(_forcing(case, best)) if is_clear else row.chain
    return dataclasses.replace(row, method=chain[0], chain=chain, times=times, errors=errors, dropped=dropped)


def _forcing(case: Case[Any], name: str) -> Case[Any]:
    return case.changed(choice=dataclasses.replace(case.choice, forced=name))


def _lower(found: Found, case: Case[Any], repeats: int, operands: Sequence[Array]) -> Any:
    def candidate(*arrays: Array) -> Sequence[Array]:
        return found.family(case.problem, *arrays)

    return jax.jit(timing.repeated(candidate, repeats)).lower(*operands)


def _operands(case: Case[Any], devices: int) -> list[Array]:
    """Among several devices, the batch is split, as it mostly is."""
    random = np.random.default_rng(0)

    def draw(like: ShapeDtypeStruct) -> np.ndarray:
        values = random.standard_normal(min(like.size, DRAWN), np.float32)
        values = values if jnp.issubdtype(like.dtype, jnp.inexact) else np.maximum(30 * values, 0).round()
        return np.resize(values.astype(like.dtype), like.shape)

    if devices == 1:
        return jax.device_put(case.operands(draw))
    mesh, batch = jax.sharding.Mesh(jax.devices()[:devices], "batch"), case.types[0].shape[0]

    def placed(array: np.ndarray) -> Array:
        is_split = len(array) == batch and batch % devices == 0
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
