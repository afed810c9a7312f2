"""Times training steps and layers on this machine's GPU or TPU, beside lax, and beside Flax and PyTorch where
they are installed. It also checks every method against the float64 reference."""

import argparse
import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from importlib import metadata
from typing import Any, TextIO

import jax

from benchmarks import causal, pytorch
from benchmarks.libraries import HAS_FLAX
from benchmarks.table import Table

from . import candidates, exactness, speed

Rows = Iterable[tuple[str, Callable[[], Iterable[Any]]]]
# Each section's table and rows, and the share of the time by which it must have begun its last row.
SECTIONS = {
    "steps": ("Networks: a training step", speed.STEP_COLUMNS, speed.networks, 0.4),
    "candidates": (candidates.TITLE, candidates.COLUMNS, candidates.rows, 0.6),
    "checks": (exactness.TITLE, exactness.COLUMNS, exactness.rows, 0.75),
    "blocks": ("Blocks: a training step", speed.STEP_COLUMNS, speed.blocks, 0.82),
    "layers": ("Layers: forward and both gradients", speed.LAYER_COLUMNS, speed.layers, 0.9),
    "pooling": ("Pools, resizes and norms: forward and gradient", speed.POOL_COLUMNS, speed.pools, 0.95),
    "causal": (causal.CHIP_TITLE, causal.CHIP_COLUMNS, causal.chip_rows, 0.97),
}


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

    def section(self, title: str, columns: list[str], rows: Rows, deadline: float) -> None:
        """One row's failure does not stop the others."""
        table, notes, skipped = Table(title, columns), [], []
        for name, measure in rows:
            if time.monotonic() > deadline:
                skipped.append(name)
                continue
            try:
                table.add(name, *measure())
            except Exception as error:
                traceback.print_exc()
                self.failures += 1
                table.add(f"{name}: **failed**", *[float("nan")] * len(columns))
                notes.append(f"{name}: {type(error).__name__}: {str(error)[:300]}")
        if any("/" in column for column in columns):
            table.summarise()
        for note in notes + [f"Left out for lack of time: {'; '.join(skipped)}"] * bool(skipped):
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
    parser.add_argument("--minutes", type=float, default=8.5, help="the time limit (default: %(default)s)")
    parser.add_argument("--small", action="store_true", help="a few tiny cases, to try the command on a CPU")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown sections {sorted(unknown)}: choose from {list(SECTIONS)}")

    start, seconds = time.monotonic(), 60 * arguments.minutes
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
        for name in arguments.sections or SECTIONS:
            title, columns, rows, share = SECTIONS[name]
            deadline = start + seconds * (1 if arguments.sections else share)
            report.section(title, columns, rows(arguments.small), deadline)
            print(f"\n{time.monotonic() - start:.0f} s so far.")
        print(f"\n{report.failures} rows failed.")
        return int(report.failures > 0)


sys.exit(main())
