"""`mirada evaluate`: a model's scores on labelled data."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from mirada.cli.flags import ModelFlags, OutputFlags, Truncate, flag
from mirada.cli.output import aligned, opened, show_json
from mirada.cli.rows import writes_table
from mirada.cli.terminal import show, tell
from mirada.errors import InputError
from mirada.storage import check_target
from mirada.tables import Row, write_table

OPTION_TASKS = {
    "labels": ("classify",),
    "hypothesis": ("classify",),
    "multi_label": ("classify",),
    "truncate": ("classify", "similarity", "retrieval", "summarize"),
    "query_prompt": ("retrieval",),
    "document_prompt": ("retrieval",),
    "source": ("translate",),
    "target": ("translate",),
    "num_beams": ("translate", "summarize", "answer"),
    "max_new_tokens": ("translate", "summarize", "answer"),
}


@dataclass
class DataFlags:
    reference: Annotated[Path | None, flag(help="The right translations or summaries, line by line.")] = None
    column: Annotated[str | None, flag(help="The name or number of the column with the text, context or query.")] = None
    second_column: Annotated[
        str | None,
        flag("--second-column", "--question-column", help="That with the second text, the question or the document."),
    ] = None
    label_column: Annotated[str | None, flag(help="That with the right label, score, answer or translation.")] = None
    negative_column: Annotated[str | None, flag(help="That with a wrong document for the query.")] = None
    format: Annotated[str | None, flag(help="The data's format, if its ending doesn't say.")] = None
    encoding: Annotated[str | None, flag(help="The data's encoding.  [default: utf-8]")] = None
    sheet: Annotated[str | None, flag(help="The sheet of a workbook.")] = None
    no_header: Annotated[bool, flag("--no-header", help="The table's first row is data.")] = False
    tag_names: Annotated[str | None, flag(help="The names of numbered tags, from 0, as in O,B-PER,I-PER.")] = None

    def layout(self) -> dict[str, Any]:
        settings = dict(vars(self))
        return {"header": not settings.pop("no_header"), **settings}


@dataclass
class TaskFlags:
    labels: Annotated[str | None, flag(help="Your own labels, with commas between (zero-shot).")] = None
    hypothesis: Annotated[str | None, flag(help='The claim tested for each label, as in "It is about {}."')] = None
    multi_label: Annotated[bool, flag("--multi-label", help="Score each label by itself.")] = False
    truncate: Truncate = False
    source: Annotated[str | None, flag("--source", "--from", help="The language to translate from.")] = None
    target: Annotated[str | None, flag("--target", "--to", help="The language to translate into.")] = None
    query_prompt: Annotated[str | None, flag(help="What goes before a query.  [default: the model's]")] = None
    document_prompt: Annotated[str | None, flag(help="What goes before a document.")] = None
    num_beams: Annotated[int | None, flag(help="[default: the model's]")] = None
    max_new_tokens: Annotated[int | None, flag(help="[default: the model's]")] = None

    def options(self, task: str) -> dict[str, Any]:
        chosen = {name: value for name, value in vars(self).items() if value is not None and value is not False}
        for name in chosen:
            if task not in OPTION_TASKS[name]:
                raise InputError(f"--{name.replace('_', '-')} is for {' and '.join(OPTION_TASKS[name])}, not {task}")
        return chosen


def evaluate(
    output: OutputFlags,
    model: ModelFlags,
    data_flags: DataFlags,
    task_flags: TaskFlags,
    task: Annotated[
        str,
        Argument(
            help="classify, entities, answer, similarity, retrieval, translate, summarize, segment, perplexity or "
            "fidelity."
        ),
    ],
    data: Annotated[Path | None, Argument(help="A labelled file, or a folder of classes.", show_default=False)] = None,
    input: Annotated[Path | None, flag("--input", "-i", help="The same as DATA.")] = None,
    limit: Annotated[int | None, flag(help="Use only the first examples.")] = None,
    rename: Annotated[
        list[str] | None, flag(help="The model's name for a label, as in 0=sad. May be repeated.")
    ] = None,
) -> None:
    """Score a model on labelled data: accuracy, F1, correlation, BLEU or perplexity; or a precision on your text."""
    from mirada import evaluation
    from mirada.evaluation.labels import parse_renames
    from mirada.evaluation.scoring import MODELS_TASK

    if (path := data or input) is None or (data and input):
        raise InputError("Give the labelled data once: as the second argument, or with --input")
    examples = evaluation.read_examples(task, path, evaluation.Layout(**data_flags.layout()), limit)
    options, renames = task_flags.options(task), parse_renames(rename or [])

    if task == "fidelity" and (model.model is None or model.precision == "float32"):
        raise InputError("Fidelity compares a model in some precision with float32; give --model and --precision")

    with _reporter(output) as report:
        if model.model is None:
            kind, language = "zero_shot" if task_flags.labels else task, task_flags.source or model.language
            model.model = evaluation.default_model(kind, examples, language, task_flags.target)
            tell(f"Using {model.model}.")
        loaded = model.load(MODELS_TASK.get(task, task))
        with _progress_bar(len(examples)) as advance:
            scores = evaluation.score(loaded, task, examples, rename=renames, progress=advance, **options)
        report(scores)


@contextmanager
def _reporter(output: OutputFlags) -> Iterator[Callable[[dict[str, Any]], None]]:
    if writes_table(output):
        assert output.out
        check_target(output.out, output.overwrite)
        yield lambda scores: _write_row(_flat(scores), output)
        return
    with opened(output) as out:
        if output.json or (output.out and output.out.suffix.lower() == ".json"):
            yield lambda scores: show_json(scores, out)
        else:
            yield lambda scores: show(readable_scores(scores), out)


def readable_scores(scores: dict[str, Any]) -> str:
    return aligned([[name, _readable(name, value)] for name, value in _flat(scores).items()]) + "\n"


def _write_row(cells: dict[str, Any], output: OutputFlags) -> None:
    with write_table(output.out, like=None, added=list(cells), overwrite=output.overwrite) as writer:
        writer.write(Row(1, {}, ()), cells)


def _flat(scores: dict[str, Any]) -> dict[str, Any]:
    by_label = {f"f1 {label}": value for label, value in scores.get("f1_by_label", {}).items()}
    return {key: value for key, value in scores.items() if key != "f1_by_label"} | by_label


def _readable(name: str, value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.{4 if name.endswith(('loss', 'rmse', 'mae', 'kl')) else 2}f}"
    return f"{value:,}" if isinstance(value, int) else str(value)


@contextmanager
def _progress_bar(total: int) -> Iterator[Callable[[int], None]]:
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich import console, progress

    columns = (progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn())
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        line = bar.add_task("", total=total if total > 1 else None)  # one long text can only pulse
        yield lambda done: bar.advance(line, done)
