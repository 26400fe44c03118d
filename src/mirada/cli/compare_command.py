"""`mirada compare`: an experiment on this machine, as tables and a plot."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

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
    heading: ClassVar = "For cost"
    lengths: Annotated[str | None, flag(help="The sequence lengths to time, as in 256,1024,4096.")] = None
    widths: Annotated[str | None, flag(help="The model widths to time, in multiples of 64.")] = None

    def options(self) -> dict[str, list[int]]:
        return {name: _numbers(name, text) for name, text in vars(self).items() if text is not None}


@dataclass
class QualityFlags:
    heading: ClassVar = "For quality"
    max_seconds: Annotated[float | None, flag(help="How long to train each model.  [default: 45]")] = None
    arch: Annotated[str | None, flag(help="The recurrent models' cell.  [default: gru]", metavar="rnn|lstm|gru")] = None
    layers: Annotated[
        int | None, flag(help="The number of layers in each encoder and decoder.  [default: as in `mirada train`]")
    ] = None
    width: Annotated[int | None, flag(help="The width of every model.  [default: as in `mirada train`]")] = None
    seed: Annotated[int | None, flag(help="The random seed.  [default: 0]")] = None
    device: Annotated[str | None, flag(help="Where to train: auto, cpu, cuda, cuda:N or mps.")] = None
    valid: Annotated[Path | None, flag(help="The file of examples to test on.  [default: a part of the data]")] = None
    valid_reference: Annotated[Path | None, flag(help="The right translations of --valid, line by line.")] = None
    hold_out: Annotated[float | None, flag(help="The share of the data to set aside for testing.")] = None
    source: Annotated[str | None, flag(help="The language to translate from.")] = None
    target: Annotated[str | None, flag(help="The language to translate into.")] = None


def compare(
    cost_flags: CostFlags,
    quality_flags: QualityFlags,
    data_flags: DataFlags,
    experiment: Annotated[str, Argument(help="The experiment to run: cost or quality.")],
    data: Annotated[
        Path | None,
        Argument(help="For quality, the parallel text to train on.  [default: a built-in task]", show_default=False),
    ] = None,
    out: Annotated[
        Path | None, flag("--out", "-o", help="The folder for the CSV file and the plot.  [default: comparison]")
    ] = None,
    overwrite: Annotated[bool, flag("--overwrite", help="Replace the CSV file and the plot if they exist.")] = False,
    json: Annotated[bool, flag("--json", help="Print the result as JSON.")] = False,
    threads: Annotated[
        int | None, flag(help="The number of CPU threads.  [default: the usable physical cores]")
    ] = None,
) -> None:
    """Run an experiment that compares kinds of attention and recurrent models.

    `cost` measures the time and memory of plain, tiled, sparse and linear attention, and of an LSTM, as the input
    grows. `quality` trains three recurrent translators and a Transformer for the same time, and scores them by the
    length of the sentence. Each takes a few minutes, prints tables, and saves a CSV file and a plot.

    Examples:
      mirada compare cost
      mirada compare quality train.en --target de --valid val.en --max-seconds 300
    """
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
