"""Tables and charts of results."""

import io
from collections.abc import Iterable, Mapping, Sequence

from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from rich import box
from rich.console import Console
from rich.table import Table

Series = Mapping[str, Sequence[tuple[float, float]]]


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    """As Markdown, so that it can go into a document as it is."""
    print(title)
    table = Table(*columns, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*map(str, row))
    Console(width=300, markup=False).print(table)


def chart(
    series: Series, x_label: str, y_label: str, ticks: Mapping[float, str] | None = None
) -> bytes:
    figure = Figure(figsize=(6.4, 3.6), dpi=130, layout="constrained")
    axes = figure.subplots()
    for name, points in series.items():
        if points:
            axes.plot(*zip(*points, strict=True), marker="o", label=name)
    axes.set(xlabel=x_label, ylabel=y_label, ylim=(0, None))
    if ticks:
        axes.set_xticks(list(ticks), list(ticks.values()))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    if axes.lines:
        axes.legend(frameon=False)
    return _png(figure)


def heat_map(shares: ArrayLike) -> bytes:
    """`shares` is [layers, experts]."""
    figure = Figure(figsize=(6.4, 4.4), dpi=130, layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(shares, aspect="auto", interpolation="nearest")
    figure.colorbar(image, label="share of the layer's activations")
    axes.set(xlabel="expert", ylabel="layer")
    return _png(figure)


def _png(figure: Figure) -> bytes:
    figure.savefig(file := io.BytesIO(), format="png")
    return file.getvalue()
