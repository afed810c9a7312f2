"""Prints a Markdown table row by row, as its figures arrive."""

import math
from collections.abc import Sequence

from benchmarks.timing import geometric_mean


class Table:
    """Columns whose names hold a slash are ratios, which the last rows summarise. NaN prints as a dash."""

    def __init__(self, title: str, columns: Sequence[str]) -> None:
        self.columns, self.rows = columns, dict[str, dict[str, float]]()
        print(f"\n{title}\n\n| | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")

    def add(self, name: str, *figures: float) -> None:
        self.rows[name] = dict(zip(self.columns, figures, strict=True))
        self._print(name, figures)

    def summarise(self) -> None:
        for name, summary in (("**geometric mean**", geometric_mean), ("**largest**", max)):
            columns = [[row[column] for row in self.rows.values()] for column in self.columns]
            self._print(name, [summary(c) if "/" in n else math.nan for n, c in zip(self.columns, columns)])

    def _print(self, name: str, figures: Sequence[float]) -> None:
        cells = ["-" if math.isnan(x) else f"{x:.{0 if x >= 100 else 1 if x >= 10 else 2}f}" for x in figures]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
