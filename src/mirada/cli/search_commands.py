"""`mirada index`, `mirada search`, and `mirada answer --index`."""

import shutil
import sys
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from typer import Argument, Exit

from mirada.cli.flags import Device, InputFlags, ModelFlags, OutputFlags, Threads, flag, model_loader
from mirada.cli.output import plain, show_json
from mirada.cli.rows import Record, Task, progress_bar, run_listing, run_task, text_column, writes_table
from mirada.cli.terminal import complain, tell
from mirada.errors import InputError
from mirada.tables import Column
from mirada.tables.columns import unique

if TYPE_CHECKING:
    from mirada.retrieval.searching import Hit, Index

Rerank = Annotated[
    bool, flag("--rerank", help="Sort the nearest passages again with a cross-encoder: slower, but more accurate.")
]
Reranker = Annotated[str | None, flag(help="The cross-encoder to use. Implies --rerank.  [default: by language]")]
QUERY_NAMES = ("query", "question", "consulta", "pregunta")
DIGITS = 6


@dataclass
class IndexModelFlags:
    heading: ClassVar = "Model"
    model: Annotated[
        str | None,
        flag("--model", "-m", help="The embedding model.  [default: the index's; for a new index, by language]"),
    ] = None
    language: Annotated[
        str | None, flag(help="The language that picks the default models, such as en, es or ca.  [default: detected]")
    ] = None
    precision: Annotated[
        str | None, flag(help="float32 is exact; int8 and int4 are faster.  [default: the index's, or float32]")
    ] = None
    device: Device = "auto"
    threads: Threads = None


@dataclass
class LayoutFlags:
    heading: ClassVar = "Reading the source"
    column: Annotated[str | None, flag(help="The column of a table to index, by name or by number from 1.")] = None
    format: Annotated[
        str | None, flag(help="The source's format, such as csv or text.  [default: from its suffix]")
    ] = None
    encoding: Annotated[str | None, flag(help="The encoding of text files.  [default: utf-8]")] = None
    sheet: Annotated[str | None, flag(help="The sheet of an xlsx workbook, by name or number.")] = None
    header: Annotated[
        bool | None, flag("--header/--no-header", help="Whether a table's first row holds column names.")
    ] = None
    lines: Annotated[
        bool | None,
        flag("--lines/--paragraphs", help="Index a text file by lines, or by paragraphs.  [default: guessed]"),
    ] = None


def index(
    layout: LayoutFlags,
    model: IndexModelFlags,
    source: Annotated[Path, Argument(help="A folder of documents, a document or a table.", show_default=False)],
    out: Annotated[Path, flag("--out", "-o", help="The index file to create or update.")],
    overwrite: Annotated[
        bool, flag("--overwrite", help="Replace --out even if it was made from another source or with another model.")
    ] = False,
    json: Annotated[bool, flag("--json", help="Print the summary as JSON.")] = False,
    revision: Annotated[str | None, flag(help="The model's branch, tag or commit on the Hub.")] = None,
    query_prompt: Annotated[str | None, flag(help="A prefix for each query.  [default: the model's]")] = None,
    document_prompt: Annotated[str | None, flag(help="A prefix for each passage.  [default: the model's]")] = None,
    truncate: Annotated[
        bool | None, flag("--truncate", help="Keep a long row or paragraph as one passage, and read only its start.")
    ] = None,
) -> None:
    """Make a searchable index of a folder of documents, a document or a table.

    A folder's PDF, docx, text and Markdown files are read, with those of its subfolders. Text that is not in
    English gets a multilingual model. Run the same command again to bring the index up to date, or to continue
    after an interruption. Then use `mirada search` or `mirada answer --index`.

    Examples:
      mirada index manuals --out manuals.index
      mirada index faq.csv --column answer --out faq.index --precision int8
    """
    if not out.exists():  # an update may find that it needs no model
        model_loader()
    from mirada.retrieval.indexing import index as make

    options = {"query_prompt": query_prompt, "document_prompt": document_prompt, "truncate": truncate}
    options |= {**vars(layout), **vars(model), "overwrite": overwrite, "revision": revision}
    try:
        with progress_bar("passages", shown=sys.stderr.isatty()) as advance:
            made = make(source, out, progress=advance, **options)  # type: ignore[arg-type]
    except KeyboardInterrupt:
        tell("Stopped early. What is done is kept, and the same command goes on from there.")
        raise
    with made:
        facts, changes = made.info(), vars(made.changes)
    if json:
        show_json(facts | changes, sys.stdout)
    else:
        held = f"{_counted(facts['passages'], 'passage')} from {_counted(facts['files'], 'file')}"
        tell(f"{out} holds {held}. This run embedded {changes['embedded']:,} and removed {changes['removed']:,}.")
    if changes["failed"]:
        complain(f"{changes['failed']:,} of the files or rows could not be read; the next run tries them again")
        raise Exit(1)


def search(
    inputs: InputFlags,
    output: OutputFlags,
    model: IndexModelFlags,
    index: Annotated[Path, Argument(help="A file made by `mirada index`.", show_default=False)],
    query: Annotated[
        str | None, Argument(help="What to look for.  [default: each row of --input]", show_default=False)
    ] = None,
    top: Annotated[int, flag(help="How many passages to show.  [default: 10]")] = 10,
    rerank: Rerank = False,
    reranker: Reranker = None,
    candidates: Annotated[
        int, flag(help="With --rerank, how many of the nearest passages to sort again.  [default: 30]")
    ] = 30,
) -> None:
    """Find the passages of an index that are nearest in meaning to a query.

    Each is shown with its score, its file, and its page or line. Make the index first, with `mirada index`.

    Examples:
      mirada search manuals.index "How do I remove limescale?" --top 3
      mirada search manuals.index --input queries.csv --out hits.csv --rerank
    """
    with _opened(index, **vars(model)) as opened:

        def find(queries: Any) -> Any:
            return opened.search(queries, top, rerank=reranker or rerank, candidates=candidates)

        if query is not None:
            record = _flat_record if writes_table(output) else _record
            return run_listing(lambda: list(map(record, find(query))), _listing, inputs, output)

        def cells(hits: list["Hit"]) -> list[Any]:
            best = [hits[0].source, hits[0].text, round(hits[0].score, DIGITS)] if hits else [None] * 3
            return [*best, list(map(_record, hits))]

        def lines(hits: list["Hit"]) -> str:
            return _listing(list(map(_record, hits)))

        columns, wanted = ["source", "passage", "score", "hits"], [text_column(inputs, *QUERY_NAMES)]
        run_task(Task(wanted, _each_row(find), columns, cells, lines, brief=True), None, inputs, output)


def answer_from_index(
    index: Path, question: str | None, inputs: InputFlags, output: OutputFlags, model: ModelFlags, **options: Any
) -> None:
    """--model and --precision are for the model that answers. The index's own runs as it does in a search."""
    with _opened(index, language=model.language, device=model.device, threads=model.threads) as opened:

        def prepare(table: Any) -> Any:
            reader = model.load("answer")
            return _each_row(lambda questions: opened.answer(questions, model=reader, **options))(table)

        def cells(found: Any) -> list[Any]:
            return [found[0].text, found[0].source, round(found[0].score, DIGITS)] if found else [None] * 3

        def lines(found: Any) -> str:
            if not found:
                tell("The nearest passages have no answer.")
            return "\n".join(f"{' '.join(each.text.split())}\n    {each.source}" for each in found)

        wanted = [Column("question", inputs.column, text_column(inputs, *QUERY_NAMES).usual)]
        task = Task(wanted, prepare, ["answer", "answer_source", "answer_score"], cells, lines)
        run_task(task, None if question is None else [question], inputs, output)


def _opened(path: Path, **options: Any) -> "Index":
    if path.is_dir():
        raise InputError(f"{path} is a folder; first make an index of it, with `mirada index {path} --out INDEX`")
    from mirada.retrieval.searching import Index

    opened = Index(path, **options)
    model_loader()
    return opened


def _each_row(call: Callable[[list[str]], Any]) -> Callable[[Any], Callable[[list[tuple[str, ...]]], Any]]:
    return lambda _: lambda rows: call([row[0] for row in rows])


def _record(hit: "Hit") -> Record:
    return plain(hit) | {"score": round(hit.score, DIGITS)}


def _flat_record(hit: "Hit") -> Record:
    own = {"score": round(hit.score, DIGITS), "file": hit.file, "place": hit.place, "text": hit.text}
    return own | dict(zip(unique(hit.cells, own), hit.cells.values(), strict=True))


def _listing(hits: list[Record]) -> str:
    """On a terminal, lines are wrapped between words."""
    width = min(shutil.get_terminal_size().columns, 120) if sys.stdout.isatty() else sys.maxsize
    wrapper = textwrap.TextWrapper(width, initial_indent=" " * 4, subsequent_indent=" " * 4)

    def shown(hit: Record) -> str:
        title = f"{hit['score']:.3f}  {', '.join(filter(None, (hit['file'], hit['place'])))}"
        return "\n".join([title, *map(wrapper.fill, filter(str.strip, hit["text"].splitlines()))])

    return "\n".join(map(shown, hits))


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
