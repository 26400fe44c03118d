"""`mirada rerank`: documents in the order in which they answer a query."""

import math
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument

from mirada.cli.flags import InputFlags, ModelFlags, OutputFlags, Truncate, flag
from mirada.cli.reading_commands import number_task
from mirada.cli.rows import Record, best_first, note_forgotten_input, run_listing, run_task
from mirada.errors import InputError
from mirada.tables import Column, Table
from mirada.tables.columns import DOCUMENT_NAMES
from mirada.tables.source import Peeked

ROWS_FOR_LANGUAGE = 200


def rerank(
    inputs: InputFlags,
    output: OutputFlags,
    model: ModelFlags,
    query: Annotated[str, Argument(help="The question or the search terms.", show_default=False)],
    documents: Annotated[
        list[str] | None,
        Argument(help="The texts to sort.  [default: the rows of --input, or standard input]", show_default=False),
    ] = None,
    top: Annotated[int, flag(help="How many documents to keep.  [default: all]")] = 0,
    truncate: Truncate = False,
    prompt: Annotated[str | None, flag(help="The instruction, for a reranker that takes one.")] = None,
) -> None:
    """Sort documents by how well they answer a query, with a cross-encoder.

    Examples:
      mirada rerank "How many people live in Berlin?" "Berlin has many museums." "Berlin has 3.5 million inhabitants."
      mirada rerank "When do I get my money back?" --input faq.csv --top 3
    """
    if not query.strip():
        raise InputError("The query is empty")
    best = best_first("score", top)

    def ranking() -> list[Record]:
        note_forgotten_input(documents or [])
        ranked = model.load("rerank").rerank(query, documents, top or None, prompt=prompt, truncate=truncate)
        return [vars(each) | {"score": each.score if math.isfinite(each.score) else None} for each in ranked]

    def prepare(table: Table) -> Callable[[list[tuple[str, ...]]], Any]:
        if not (model.model or model.language):  # two models' scores can't be compared, so one is chosen for all rows
            model.language = _language(query, table)
        loaded = model.load("rerank")

        def compute(rows: list[tuple[str, ...]]) -> list[float | None]:
            ranked = loaded.rerank(query, [row[0] for row in rows], prompt=prompt, truncate=truncate)
            return [x.score if math.isfinite(x.score) else None for x in sorted(ranked, key=lambda x: x.index)]

        return compute

    if documents:
        return run_listing(ranking, _lines, inputs, output)
    task = number_task([Column("text", inputs.column, DOCUMENT_NAMES)], prepare, "score")
    task.rearrange = best
    run_task(task, None, inputs, output)


def _language(query: str, table: Table) -> str:
    from mirada.inputs.languages import of_collection

    rows = Peeked(table.rows, most=ROWS_FOR_LANGUAGE)
    table.rows = iter(rows)
    return of_collection([row.inputs[0] for row in rows.head], query)


def _lines(ranking: list[Record]) -> str:
    scored = (each for each in ranking if each["score"] is not None)
    return "\n".join(f"{each['score']:8.4f}  {' '.join(each['text'].split())}" for each in scored)
