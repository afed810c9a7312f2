"""Checks handgrad's values on this machine's GPU or TPU, and times it beside lax, and beside Flax and PyTorch
where they are installed. What is most in doubt comes first, and each section can run alone."""

import argparse
import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from typing import Any, NamedTuple, TextIO

import jax

from benchmarks import causal, detection, pytorch
from benchmarks.libraries import HAS_FLAX
from benchmarks.table import Table

from . import candidates, exactness, memory, mixed, speed


class Section(NamedTuple):
    title: str
    columns: list[str]
    rows: Callable[[bool], Iterable[tuple[str, Callable[[], Iterable[Any]]]]]  # given whether they are small
    weight: float  # of its claim to the time
    is_timed: bool = True  # or else its rows may be compiled side by side


def _first_values(small: bool) -> Any:
    return [*mixed.rows(small), *exactness.defaults(small)]


SECTIONS = {
    "values": Section(f"Default methods. {exactness.TITLE}", exactness.COLUMNS, _first_values, 1.5, False),
    "norms": Section("A block's step, without some methods", speed.NORM_COLUMNS, speed.norms, 1),
    "blocks": Section("Blocks: a training step", speed.STEP_COLUMNS, speed.blocks, 0.8),
    "memory": Section(memory.TITLE, memory.COLUMNS, memory.rows, 1),
    "checks": Section(
        f"Every method. {exactness.TITLE}", exactness.COLUMNS, exactness.every_method, 1, False
    ),
    "steps": Section("Networks: a training step", speed.STEP_COLUMNS, speed.networks, 0.8),
    "candidates": Section(candidates.TITLE, candidates.COLUMNS, candidates.rows, 0.6),
    "layers": Section("Layers: forward and both gradients", speed.LAYER_COLUMNS, speed.layers, 0.4),
    "pooling": Section(
        "Pools, resizes and norms: forward and gradient", speed.POOL_COLUMNS, speed.pools, 0.4
    ),
    "causal": Section(causal.CHIP_TITLE, causal.CHIP_COLUMNS, causal.chip_rows, 0.3),
    "detection": Section(
        "Detection: forward and all gradients", speed.POOL_COLUMNS, detection.chip_rows, 0.3
    ),
}
ALL_MINUTES, ONE_SECTION_MINUTES = 9, 3.8
# No row begins after this share of the time limit, so that the last one can end.
LAST_START = 0.85


class Report:
    """Standard output, copied to a file as it is written."""

    def __init__(self, file: TextIO) -> None:
        self._targets = sys.stdout, file
        self.failures = 0

    def write(self, text: str) -> None:
        for target in self._targets:
            target.write(text)
            target.flush()

    def flush(self) -> None:
        """`write` has."""

    def section(self, section: Section, small: bool, first: int, deadline: float) -> None:
        """One row's failure does not stop the others."""

        def attempt(measure: Callable[[], Iterable[Any]]) -> Any:
            try:
                return measure() if time.monotonic() < deadline else None
            except Exception as error:
                traceback.print_exc()
                return error

        rows = dict(list(section.rows(small))[first:])
        table, notes, skipped = Table(section.title, section.columns), [], []
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            for name, result in zip(rows, (map if section.is_timed else pool.map)(attempt, rows.values())):
                if result is None:
                    skipped.append(name)
                elif isinstance(result, Exception):
                    self.failures += 1
                    table.add(f"{name}: **failed**", *[float("nan")] * len(section.columns))
                    notes.append(f"{name}: {type(result).__name__}: {str(result)[:300]}")
                else:
                    table.add(name, *result)
        if any("/" in column for column in section.columns):
            table.summarise()
        if skipped:
            notes.append(
                f"Out of time. For {'; '.join(skipped)}, pass --skip {first + list(rows).index(skipped[0])}."
            )
        for note in notes:
            print(f"\n{note}")

    def stop(self) -> None:
        """A compilation cannot be interrupted."""
        print("\nOut of time. Pass --minutes for more, or name one section.")
        os._exit(1)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chip", description=__doc__)
    parser.add_argument(
        "sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)} (default: all)"
    )
    parser.add_argument("--report", default="chip-report.md", help="the file to write (default: %(default)s)")
    limits = f"{ALL_MINUTES}, or {ONE_SECTION_MINUTES} for one section"
    parser.add_argument("--minutes", type=float, help=f"the time limit (default: {limits})")
    parser.add_argument("--skip", type=int, default=0, help="how many of a section's rows to leave out")
    parser.add_argument("--small", action="store_true", help="a few tiny cases, to try the command on a CPU")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown sections {sorted(unknown)}: choose from {list(SECTIONS)}")

    names = arguments.sections or list(SECTIONS)
    minutes = arguments.minutes or (ALL_MINUTES if len(names) > 1 else ONE_SECTION_MINUTES)
    start, seconds = time.monotonic(), 60 * minutes
    with (
        open(arguments.report, "w", encoding="utf-8") as file,
        contextlib.redirect_stdout(Report(file)) as report,
    ):
        watchdog = threading.Timer(seconds, report.stop)
        watchdog.daemon = True
        watchdog.start()
        rivals = ["flax"] * HAS_FLAX + ["torch"] * pytorch.AVAILABLE
        versions = ", ".join(f"{name} {metadata.version(name)}" for name in ["jax", *rivals])
        print(f"# handgrad on {jax.devices()[0].device_kind}\n\nTimed runs on one device, with {versions}.")
        for number, name in enumerate(names):
            # Time that a section does not need goes to the later ones.
            share = SECTIONS[name].weight / sum(SECTIONS[later].weight for later in names[number:])
            deadline = time.monotonic() + share * (start + LAST_START * seconds - time.monotonic())
            report.section(SECTIONS[name], arguments.small, arguments.skip, deadline)
            print(f"\n{time.monotonic() - start:.0f} s so far.")
        print(f"\n{report.failures} rows failed.")
        return int(report.failures > 0)


sys.exit(main())
