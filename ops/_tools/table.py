"""What `explain` and `tune` say of each problem, as a table for a terminal and for a notebook."""

import abc
import dataclasses
import html
import itertools
import textwrap

COLUMNS, GAP = 120, "  "
LEFT = "left: out of time"  # the note of a problem that `tune` did not time


@dataclasses.dataclass(frozen=True)
class Row:
    operator: str
    part: str
    shapes: str
    method: str
    chain: tuple[str, ...]  # `method`, and those that it hands simpler problems to
    candidates: tuple[str, ...]
    count: int  # how often one call meets it
    note: str = ""
    problem: str = ""  # its key in a plan
    # These two are about the function and not the problem, so a plan's file does not hold them.
    where: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    share: float = dataclasses.field(default=0, compare=False)  # of all the rows' estimated work

    def cells(self) -> dict[str, str]:
        name = f"{self.operator} {self.part}".rstrip()
        others = [f"and {len(self.where) - 2} more"] * (len(self.where) > 2)
        return {
            "work": f"{self.share:.1%}" if self.share else "",
            "where": " ".join([*self.where[:2], *others]),
            "problem": f"{self.count} x " * (self.count > 1) + f"{name}: {self.shapes}",
            "method": " > ".join(self.chain),
        }


@dataclasses.dataclass(frozen=True)
class TimedRow(Row):
    auto: str = ""  # the method that the rules give
    times: dict[str, float] = dataclasses.field(default_factory=dict)  # in seconds
    errors: dict[str, float] = dataclasses.field(default_factory=dict)  # over plain's largest value
    dropped: dict[str, str] = dataclasses.field(default_factory=dict)  # and why


class Table(abc.ABC):
    """A caption, and below it the rows."""

    @abc.abstractmethod
    def _caption(self) -> str: ...

    @abc.abstractmethod
    def _cells(self) -> list[dict[str, str]]:
        """Each row, by its columns' headings."""

    def __repr__(self) -> str:
        rows, lines = self._with_heading(), textwrap.wrap(self._caption(), COLUMNS)
        widths = [max(map(len, column)) for column in zip(*rows)]
        while sum(widths) + len(GAP) * (len(widths) - 1) > COLUMNS:
            widths[widths.index(max(widths))] -= 1
        for row in rows:
            wrapped = itertools.zip_longest(*map(textwrap.wrap, row, widths), fillvalue="")
            lines += (GAP.join(map(str.ljust, parts, widths)).rstrip() for parts in wrapped)
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        def line(tag: str, cells: list[str]) -> str:
            texts = (f'<{tag} style="text-align: left">{html.escape(cell)}</{tag}>' for cell in cells)
            return f"<tr>{''.join(texts)}</tr>"

        lines = (line("td" if number else "th", row) for number, row in enumerate(self._with_heading()))
        return f"<p>{html.escape(self._caption())}</p><table>{''.join(lines)}</table>"

    def _with_heading(self) -> list[list[str]]:
        """Without the columns that are empty."""
        if not (rows := self._cells()):
            return []
        heading = [name for name in rows[0] if any(row[name] for row in rows)]
        return [heading, *([row[name] for name in heading] for row in rows)]
