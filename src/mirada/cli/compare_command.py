"""`mirada compare`: an experiment on this machine, as tables and a plot."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from mirada.cli.evaluate_command import DataFlags
from mirada.cli.flags import flag
from mirada.cli.output import show_json
from mirada.cli.terminal import show, tell
from mirada.errors import InputError
from mirada.storage import as_path

USUAL_FOLDER = Path("comparison")


@dataclass
class CostFlags:
    lengths: Annotated[str | None, flag(help="cost: the sequence lengths to time, as in 256,1024,4096.")] = None
    widths: Annotated[str | None, flag(help="cost: the model widths to time, in multiples of 64.")] = None

    def options(self) -> dict[str, list[int]]:
        return {name: _numbers(name, text) for name, text in vars(self).items() if text is not None}


@dataclass
class QualityFlags:
    max_seconds: Annotated[float | None, flag(help="quality: each model's time to train.  [default: 45]")] = None
    arch: Annotated[str | None, flag(help="The recurrent models' cell.  [default: gru]", metavar="rnn|lstm|gru")] = None
    layers: Annotated[int | None, flag(help="In each stack of every model.  [default: by the data and time]")] = None
    width: Annotated[int | None, flag(help="Of every model.")] = None
    seed: Annotated[int | None, flag(help="[default: 0]")] = None
    device: Annotated[str | None, flag(help="auto, cpu, cuda, cuda:N or mps.")] = None
    valid: Annotated[Path | None, flag(help="Pairs to test on.  [default: a part of DATA]")] = None
    valid_reference: Annotated[Path | None, flag(help="What --reference is to DATA.")] = None
    hold_out: Annotated[float | None, flag(help="The share of DATA to test on.")] = None
    source: Annotated[str | None, flag(help="The language to translate from.")] = None
    target: Annotated[str | None, flag(help="The language to translate into.")] = None


def compare(
    cost_flags: CostFlags,
    quality_flags: QualityFlags,
    data_flags: DataFlags,
    experiment: Annotated[str, Argument(help="cost or quality.")],
    data: Annotated[
        Path | None, Argument(help="For quality: parallel text.  [default: a built-in task]", show_default=False)
    ] = None,
    out: Annotated[
        Path | None, flag("--out", "-o", help="The folder for the CSV file and the plot.  [default: comparison]")
    ] = None,
    overwrite: Annotated[bool, flag("--overwrite", help="Replace them if they exist.")] = False,
    json: Annotated[bool, flag("--json", help="Print the result as JSON.")] = False,
    threads: Annotated[int | None, flag(help="[default: the usable cores]")] = None,
) -> None:
    """Measure what each kind of attention costs, or how well models with and without it translate."""
    from mirada.comparing import run
    from mirada.comparing.result import free_paths

    layout = data_flags.layout() | {"header": False if data_flags.no_header else None}
    options: dict[str, Any] = cost_flags.options() | vars(quality_flags) | layout
    folder = as_path(out or USUAL_FOLDER)
    free_paths(folder, experiment, overwrite)
    result = run.compare(experiment, data, threads=threads, **options)
    show_json(result.facts(), sys.stdout) if json else show(f"{result}\n", sys.stdout)  # even if saving then fails
    tell("Wrote {} and {}.".format(*result.save(folder, overwrite=overwrite)))


def _numbers(name: str, text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"--{name} takes whole numbers with commas between, not {text[:40]!r}") from None
