"""What a run shows and keeps of its course: a progress bar, a log, and a plot of the loss."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from mirada.storage import new_file
from mirada.tables.rows import tell

SECONDS_BETWEEN_LINES = 30  # where there is no terminal for a bar
PLOTTED_POINTS = 300


class Report:
    """Only the first process has a `log`; the others report nothing."""

    def __init__(self, log: Path | None) -> None:
        self._path = log
        self._log: Any = None
        self._bar: Any = None
        self._smoothed, self._last_line = 0.0, time.monotonic()

    @contextmanager
    def opened(self, kept_bytes: int) -> Iterator[None]:
        """The log is cut back to the checkpoint, since the steps after that are taken again."""
        with ExitStack() as stack:
            if self._path:
                self._log = stack.enter_context(self._path.open("ab", buffering=0))
                self._log.truncate(min(kept_bytes, self.bytes))
            if self._path and sys.stderr.isatty():
                from rich import console, progress

                columns = (progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeRemainingColumn())
                screen = console.Console(stderr=True)
                self._bar = progress.Progress(*columns, "{task.description}", console=screen, transient=True)
                stack.enter_context(self._bar).add_task("", total=1)
            yield

    @property
    def bytes(self) -> int:
        return self._path.stat().st_size if self._path else 0

    def step(self, progress: float, **row: Any) -> None:
        self._write(row)
        self._smoothed += (row["loss"] - self._smoothed) * (0.1 if self._smoothed else 1)
        line = f"step {row['step']:,}, epoch {row['epoch']:.2f}, loss {self._smoothed:.3f}"
        if self._bar:
            self._bar.update(0, completed=progress, description=line)
        elif time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES:
            self._tell(f"{progress:4.0%}  {line}")

    def validation(self, progress: float, step: int, scores: dict[str, Any], best: bool) -> None:
        self._write({"step": step, **scores})
        shown = ", ".join(f"{name} {value:.4g}" for name, value in scores.items() if isinstance(value, float))
        self._tell(f"{progress:4.0%}  step {step:,}, {shown}" + " (best)" * best)

    def _write(self, row: dict[str, Any]) -> None:
        if self._log:
            self._log.write(json.dumps(row).encode() + b"\n")

    def _tell(self, line: str) -> None:
        self._last_line = time.monotonic()
        tell(line)


def plot(log: Path, picture: Path) -> None:
    from matplotlib.figure import Figure

    curves: dict[str, list[tuple[int, float]]] = {"loss": [], "valid_loss": []}
    with log.open("rb") as lines:
        for line in lines:
            with suppress(ValueError, KeyError, TypeError, AttributeError):  # a crash may have cut a line short
                row = json.loads(line)
                for name in curves.keys() & row.keys():
                    curves[name].append((int(row["step"]), float(row[name])))
    if not curves["loss"]:
        return
    runs = np.array_split(np.array(curves["loss"]), min(PLOTTED_POINTS, len(curves["loss"])))
    figure = Figure(figsize=(7, 4))
    axes = figure.add_axes((0.1, 0.13, 0.87, 0.82), xlabel="step", ylabel="loss")
    axes.plot(*np.array([run.mean(0) for run in runs]).T, color="#0072b2", linewidth=1, label="training")
    if curves["valid_loss"]:
        axes.plot(*np.array(curves["valid_loss"]).T, "o--", color="#d55e00", label="validation")
    axes.legend(loc="upper right")
    axes.grid(alpha=0.3)
    with new_file(picture, overwrite=True) as path:
        figure.savefig(path, dpi=120)
