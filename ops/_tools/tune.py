"""Times every candidate of a function's problems on this machine's device, and plans the quickest."""

import dataclasses
import functools
import math
import sys
import time
from collections.abc import Callable
from typing import Any

import jax

from .._core import checks
from .._core.choice import Choice, current_choice, use
from . import timing
from .agreement import Expected
from .explain import own_platform
from .plan import Plan, device_kind
from .survey import Found, Survey, of_arrays, survey
from .table import LEFT, TimedRow
from .trial import first_line, trial, untimed

# The whole function gets turns for this share of `seconds`, up to a limit, within these numbers of rounds.
WHOLE_SHARE, WHOLE_SECONDS, MIN_ROUNDS, MAX_ROUNDS = 0.15, 10, 3, 41


def tune(fn: Callable[..., Any], /, *args: Any, seconds: float = 300, **kwargs: Any) -> Plan:
    """Times the methods that each layer of `fn(*args, **kwargs)` could get, and plans the quickest.

    It first times all of `fn` with "auto" and with "plain", then single layers, and last all of `fn` with the
    methods that were faster. The plan is the quickest of these three whose results agree with "plain"'s. So
    `fn` runs many times, under `jit`, but donates nothing. Progress goes to standard error.

    Args:
        seconds: How long all that may take. The first timing is always made. Costly problems go first.

    Returns:
        A table, with `.rows`, `.times` and `.save(path)`. Pass it or its file to `methods`.

    Example:
        >>> x = jnp.ones((8, 16, 32, 32))
        >>> plan = ops.tune(ops.max_pool, x, 2)
        >>> sorted(plan.rows[0].times)
        ['plain', 'taps']
    """
    checks.require_static("seconds", seconds)
    checks.as_scalar("seconds", seconds, 0, math.inf)
    deadline, outer = time.monotonic() + seconds, current_choice()
    # `planned_for` tells it from an "auto" that fn sets itself, which no plan could reach.
    auto = Choice(
        without=outer.without, as_platform=outer.as_platform, planned_for=outer.as_platform or own_platform()
    )
    function, arrays = of_arrays(fn, args, kwargs)
    _check_runnable(arrays)
    with use(auto):
        found = survey(function, arrays, own_platform())
    problems = _tunable(found, auto)
    whole = _Whole(function, jax.device_put(arrays), min(WHOLE_SHARE * seconds, WHOLE_SECONDS))
    choices = {"plain": dataclasses.replace(auto, default="plain"), "auto": auto}
    times = whole.race([name for name, choice in choices.items() if whole.enter(name, choice)])
    if not times:
        raise whole.errors[0]
    rows = _try_each(problems, found.devices, deadline - whole.cost_of_one_more)

    plan = Plan(tuple(rows), "auto", {}, problems[0].case.site.platform, device_kind(), jax.__version__)
    if any(row.method != row.auto for row in rows):
        if whole.enter("tuned", dataclasses.replace(auto, planned=plan.on_this_device().planned)):
            # Beside the best so far, since the machine's speed may have drifted.
            both = whole.race([best := min(times, key=times.__getitem__), "tuned"])
            times["tuned"] = both["tuned"] * times[best] / both[best]
        if len(times) > 1 and any(row.auto in row.dropped and row.method != row.auto for row in rows):
            times.pop("auto", None)  # however quick, it has a method that was dropped
    elif "auto" in times:
        times["tuned"] = times["auto"]
    if (winner := min(times, key=times.__getitem__)) != "tuned":
        rows = [_under(choices[winner], *pair) for pair in zip(problems, rows)]
    return dataclasses.replace(
        plan, rows=tuple(rows), default="plain" if winner == "plain" else "auto", times=times
    )


def _check_runnable(arrays: list[Any]) -> None:
    if any(isinstance(array, (jax.ShapeDtypeStruct, jax.core.Tracer)) for array in arrays):
        raise TypeError(
            "tune runs fn, so it needs real arrays, outside any jit: `explain` takes shapes alone"
        )
    if jax.process_count() > 1:
        raise ValueError(
            "tune needs a single process, since several would each find a plan of their own: tune in one, at "
            "the same shapes per device, and load its file in all"
        )


def _tunable(found: Survey, auto: Choice) -> list[Found]:
    """Costliest first. A layer for which fn itself makes a choice keeps it."""
    problems: dict[str, Found] = {}
    for each in found.problems:
        if dataclasses.replace(each.case.choice, without=auto.without) == auto:
            problems.setdefault(each.case.key, each)
    if not problems:
        hint = f"; its lax convolutions stay on lax, as {found.on_lax[0].note}" if found.on_lax else ""
        raise ValueError(
            "fn has nothing to tune: its results need no convolution, norm, pool or resize of handgrad's "
            f"whose method is left open{hint}"
        )
    return sorted(problems.values(), key=lambda each: -each.share)


def _try_each(problems: list[Found], devices: int, deadline: float) -> list[TimedRow]:
    rows: list[TimedRow] = []
    for number, problem in enumerate(problems, 1):
        rows.append(
            row := trial(problem, devices, deadline)
            if time.monotonic() < deadline
            else untimed(problem, LEFT)
        )
        if row.note != LEFT or row.dropped:
            outcome = row.method if row.method == row.auto else f"{row.method} in place of {row.auto}"
            dropped = "".join(f"; dropped {name}: {why}" for name, why in row.dropped.items())
            _report(f"{number}/{len(problems)} {row.operator} {row.part}, {row.where[0]}: {outcome}{dropped}")
    if left := sum(row.note == LEFT for row in rows):
        _report(f"out of time: {left} of {len(problems)} problems keep 'auto'")
    return rows


class _Whole:
    """The function under each choice that runs, and agrees with the first that does."""

    def __init__(self, function: Any, arrays: list[Any], seconds_per_race: float) -> None:
        self._function, self._arrays, self._seconds = function, arrays, seconds_per_race
        self._programs: dict[str, timing.Program] = {}
        self._first_runs: dict[str, float] = {}
        self._expected: Expected | None = None
        self.errors: list[Exception] = []
        self.cost_of_one_more = 0.0  # in seconds: to compile another choice, and to race it

    def enter(self, name: str, choice: Choice) -> bool:
        _report(f"compiling the whole function: {name}")
        try:
            start = time.perf_counter()
            with use(choice):
                self._function.lower(*self._arrays).compile()  # which the calls find in JAX's cache
            compiled = time.perf_counter()
            results = jax.block_until_ready(self._run(choice))
            seconds = time.perf_counter() - compiled
            if self._expected:
                self._expected.check(results)
        except Exception as error:  # such as running out of memory
            _report(f"dropped {name}: {first_line(error)}")
            self.errors.append(error)
            return False
        self._expected = self._expected or Expected(choice, results, self._run)
        self._programs[name], self._first_runs[name] = functools.partial(self._run, choice), seconds
        self.cost_of_one_more = compiled - start + seconds + max(self._seconds, 2 * MIN_ROUNDS * seconds)
        return True

    def race(self, names: list[str]) -> dict[str, float]:
        programs = {name: self._programs[name] for name in names}
        first_runs = {name: self._first_runs[name] for name in names}
        rounds = int(self._seconds / max(sum(first_runs.values()), timing.TURN_SECONDS))
        times = timing.race(programs, first_runs, min(max(rounds, MIN_ROUNDS), MAX_ROUNDS))
        _report("the whole function: " + ", ".join(f"{name} {1e3 * times[name]:.4g} ms" for name in times))
        return times

    def _run(self, choice: Choice) -> Any:
        with use(choice):
            return self._function(*self._arrays)


def _under(choice: Choice, problem: Found, row: TimedRow) -> TimedRow:
    """The row with the method that "auto" or "plain" gives it."""
    chain = problem.dispatcher.chain(
        problem.case.changed(choice=dataclasses.replace(problem.case.choice, default=choice.default))
    )
    return dataclasses.replace(row, method=chain[0], chain=chain)


def _report(text: str) -> None:
    print(f"handgrad.tune: {text}", file=sys.stderr, flush=True)
