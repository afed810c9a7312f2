"""Prints a Markdown table row by row, as its figures arrive."""

import math
from collections.abc import Sequence
from typing import Any

from benchmarks.timing import geometric_mean


class Table:
    """Columns whose names hold a slash are ratios, which the last rows summarise. NaN prints as a dash."""

    def __init__(self, title: str, columns: Sequence[str]) -> None:
        self.columns, self.rows = columns, dict[str, dict[str, Any]]()
        print(f"\n{title}\n\n| | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")

    def add(self, name: str, *figures: float | str) -> None:
        self.rows[name] = dict(zip(self.columns, figures, strict=True))
        self._print(name, figures)

    def summarise(self) -> None:
        ratios = [
            [r[name] for r in self.rows.values() if "/" in name and r[name] > 0] for name in self.columns
        ]
        for name, summary in (("**geometric mean**", geometric_mean), ("**largest**", max)):
            self._print(name, [summary(column) if column else math.nan for column in ratios])

    def _print(self, name: str, figures: Sequence[float | str]) -> None:
        print(f"| {name} | {' | '.join(map(_cell, figures))} |", flush=True)


def _cell(x: float | str) -> str:
    if isinstance(x, str):
        return x
    return "-" if math.isnan(x) else f"{x:.{0 if x >= 100 else 1 if x >= 10 else 3 if x < 0.1 else 2}f}"
