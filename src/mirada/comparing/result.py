"""What an experiment found: rows of measurements, and the charts that show them as tables and as plots."""

import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from mirada.errors import InputError
from mirada.storage import check_target, new_file
from mirada.tables import Row, write_table

ENDINGS = (".csv", ".png")
MARKERS = "osD^vPX"
CHARTS_ACROSS = 2


class Chart(NamedTuple):
    """`line`, `x` and `y` name columns, and label the axes. An `x` that is text is spaced evenly, in its order."""

    title: str
    line: str  # a curve, and a row of the table, for each of its values
    x: str
    y: str
    where: Mapping[str, Any] = {}  # only the rows with these values
    beside: tuple[str, ...] = ()  # columns with one value for a whole line, which end its row of the table
    log: bool = False  # both axes


@dataclass
class Comparison:
    name: str  # of the experiment, and of its files
    rows: list[dict[str, Any]]  # one for each measurement, in JSON's types; None where there is no value
    charts: list[Chart]
    notes: list[str] = field(default_factory=list)  # the method and the hardware

    def facts(self) -> dict[str, Any]:
        return {"experiment": self.name, "notes": self.notes, "rows": self.rows}

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> list[Path]:
        """The rows as NAME.csv, and the charts as NAME.png."""
        table, picture = free_paths(Path(folder).expanduser(), self.name, overwrite)
        columns = list(dict.fromkeys(itertools.chain.from_iterable(self.rows)))
        with write_table(table, like=None, added=columns, overwrite=overwrite) as writer:
            for number, row in enumerate(self.rows, 1):
                writer.write(Row(number, {}, ()), row)
        with new_file(picture, overwrite) as path:
            self._draw(path)
        return [table, picture]

    def __str__(self) -> str:
        return "\n\n".join([*map(self._table, self.charts), "\n".join(self.notes)]).rstrip()

    def _lines(self, chart: Chart) -> dict[Any, list[dict[str, Any]]]:
        lines: dict[Any, list[dict[str, Any]]] = {}
        for row in self.rows:
            if all(row.get(column) == value for column, value in chart.where.items()):
                lines.setdefault(row[chart.line], []).append(row)
        return lines

    def _table(self, chart: Chart) -> str:
        lines = self._lines(chart)
        places = list(dict.fromkeys(row[chart.x] for rows in lines.values() for row in rows))
        places = places if any(isinstance(place, str) for place in places) else sorted(places)
        grid = [[chart.x, *places, *chart.beside]]
        for name, rows in lines.items():
            values = {row[chart.x]: row.get(chart.y) for row in rows}
            grid.append([name, *map(values.get, places), *map(rows[0].get, chart.beside)])
        cells = [list(map(_readable, row)) for row in grid]
        first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
        texts = ("  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in cells)
        return "\n".join([f"{chart.title} ({chart.y})", *texts])

    def _draw(self, path: Path) -> None:
        from mirada.views.plots import CURVES, saved_plot

        across = min(len(self.charts), CHARTS_ACROSS)
        down = -(-len(self.charts) // across)
        names = dict.fromkeys(name for chart in self.charts for name in self._lines(chart))
        styles = dict(zip(names, zip(itertools.cycle(CURVES), itertools.cycle(MARKERS)), strict=False))
        with saved_plot(path, path.suffix, {}) as plot:
            plot.figure.set_size_inches(4.4 * across, 3.2 * down)
            for number, chart in enumerate(self.charts, 1):
                panel = plot.figure.add_subplot(down, across, number, title=chart.title, xlabel=chart.x, ylabel=chart.y)
                for name, rows in self._lines(chart).items():
                    (colour, dashes), marker = styles[name]
                    if points := [(row[chart.x], row[chart.y]) for row in rows if row.get(chart.y) is not None]:
                        panel.plot(*zip(*points, strict=True), marker + dashes, color=colour, ms=4, label=str(name))
                if chart.log:
                    panel.set_xscale("log", base=2)
                    panel.set_yscale("log")
                    for axis in (panel.xaxis, panel.yaxis):
                        axis.set_major_formatter(lambda value, _: f"{value:,.10g}")
                        axis.set_minor_formatter("")
                panel.grid(alpha=0.3)
                if panel.lines:
                    panel.legend(fontsize=8)


def free_paths(folder: Path, name: str, overwrite: bool) -> list[Path]:
    """Where an experiment's files will go. Ask before it runs, so that one that is in the way is refused at once."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; the table and the plot go into a folder")
    if not os.access(next(each for each in (folder, *folder.resolve().parents) if each.exists()), os.W_OK | os.X_OK):
        raise InputError(f"Can't write in {folder}; choose another --out")
    paths = [folder / (name + ending) for ending in ENDINGS]
    for path in paths:
        check_target(path, overwrite)
    return paths


def _readable(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.{0 if abs(value) >= 1000 else 1 if abs(value) >= 10 or not value else 2}f}"
    return "–" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
