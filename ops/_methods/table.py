"""Rows of text as a table, for a terminal and for a notebook."""

import abc
import html


class Table(abc.ABC):
    @abc.abstractmethod
    def _cells(self) -> list[list[str]]:
        """The heading, then the rows."""

    @abc.abstractmethod
    def _caption(self) -> str: ...

    def __repr__(self) -> str:
        rows = self._used_cells()
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join([*lines, self._caption()])

    def _repr_html_(self) -> str:
        def line(tag: str, cells: list[str]) -> str:
            texts = (f'<{tag} style="text-align: left">{html.escape(cell)}</{tag}>' for cell in cells)
            return f"<tr>{''.join(texts)}</tr>"

        lines = (line("td" if number else "th", row) for number, row in enumerate(self._used_cells()))
        return f"<table>{''.join(lines)}</table><p>{html.escape(self._caption())}</p>"

    def _used_cells(self) -> list[list[str]]:
        columns = [column for column in zip(*self._cells()) if any(column[1:])]
        return [list(row) for row in zip(*columns)]
