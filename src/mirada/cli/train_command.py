"""`mirada train`: its flags are the options that `training/settings.py` declares."""

import sys
from dataclasses import fields, make_dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from mirada.cli.evaluate_command import DataFlags, readable_scores
from mirada.cli.flags import flag
from mirada.cli.output import show_json
from mirada.cli.terminal import show
from mirada.training import settings


def _field(name: str) -> tuple[str, Any, None]:
    kind, about = settings.DECLARED[name]
    choices = "|".join(about.within) if about.within and kind == str | None else None
    return name, Annotated[kind, flag(settings.flag(name), help=about.help, metavar=choices)], None


TrainingFlags: Any = make_dataclass("TrainingFlags", [_field(f.name) for each in settings.GROUPS for f in fields(each)])


def train(
    options: TrainingFlags,
    data_flags: DataFlags,
    task: Annotated[str, Argument(help=", ".join(settings.TASKS) + ".")],
    data: Annotated[Path, Argument(help="The file or folder to learn from.")],
    out: Annotated[Path, flag("--out", "-o", help="The folder for the model, its log and its checkpoints.")],
    model: Annotated[str | None, flag("--from", "--model", "-m", help="The Hub name or folder to start from.")] = None,
    resume: Annotated[bool, flag("--resume", help="Go on with the run in --out, with its settings.")] = False,
    overwrite: Annotated[bool, flag("--overwrite", help="Replace the model in --out.")] = False,
    json: Annotated[bool, flag("--json", help="Write the result as JSON.")] = False,
) -> None:
    """Train a new model, or fine-tune one, on your data."""
    from mirada.training import cluster, run

    chosen = vars(options) | data_flags.layout()
    result = run.train(task, data, out, model=model, resume=resume, overwrite=overwrite, **chosen)
    if cluster.is_first_process():
        facts = {"model": str(result.folder), "steps": result.steps, "seconds": round(result.seconds, 1)}
        facts |= {"best_step": result.best_step, **result.scores}
        show_json(facts, sys.stdout) if json else show(readable_scores(facts), sys.stdout)
