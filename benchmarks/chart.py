"""Draws a table of layer times."""

from matplotlib.figure import Figure

from benchmarks.table import Table


def draw(table: Table, path: str) -> None:
    figure = Figure((7.5, 6), layout="constrained")
    axes = figure.subplots()
    for library, marker, colour in [
        ("lax", "s", "tab:gray"),
        ("PyTorch", "D", "tab:orange"),
        ("handgrad", "o", "tab:blue"),
    ]:
        times = [row[f"{library} ms"] for row in table.rows.values()]
        axes.scatter(times, list(table.rows), marker=marker, color=colour, label=library, zorder=2)
    axes.set(xscale="log", xlabel="milliseconds for the forward pass and both gradients (less is better)")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=3, reverse=True, frameon=False)
    figure.savefig(path, dpi=100)
