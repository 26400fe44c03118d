"""Queries with the documents that answer them: pairs, or triplets that also have a wrong document."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mirada.errors import InputError
from mirada.evaluation.cells import as_list
from mirada.evaluation.examples import Example, Layout
from mirada.evaluation.labelled_tables import first_cells, opened
from mirada.tables import Column, Row
from mirada.tables.cells import as_input, is_blank, is_number
from mirada.tables.columns import count_named, fold, unique
from mirada.tables.formats import input_format
from mirada.tables.rows import tell

QUERY = ("query", "anchor", "question", "consulta", "pregunta", "sentence1", "text1", "question1")
POSITIVE = (
    *("positive", "pos", "document", "passage", "context", "answer", "positivo", "documento", "respuesta"),
    *("positiu", "resposta", "sentence2", "text2", "question2"),
)
NEGATIVE = re.compile(r"(hard[_ ])?(neg|negatives?|negativos?|negatius?)[_ ]?\d*")
GRADES = ("score", "label", "similarity", "relevance", "similarity_score", "is_duplicate")
LIST_OF_TEXTS = re.compile(r"""\s*\[\s*(["']|\]\s*$)""")


def read_pairs(path: Path, layout: Layout) -> Iterator[Example]:
    """The input is the query. The gold value is its right document, and then any wrong ones."""
    if input_format(path, layout.format) not in ("csv", "tsv", "xlsx", "jsonl", "parquet"):
        raise InputError(f"{path} should be a table with a column of queries and one of their documents")
    if layout.label_column:
        raise InputError("Pairs have no --label-column; the right document is --second-column")
    with opened(path, layout, _wanted(path, layout), layout.header) as table:
        query, positive, *negatives = table.input_columns
        if len(set(table.input_columns)) < len(table.input_columns):
            raise InputError(f"{path}: one column can't have two roles; set --column and --second-column")
        others = [name for name in table.columns if name not in table.input_columns]
        negatives = negatives or [name for name in others if not layout.header or NEGATIVE.fullmatch(fold(name))]
        grades: dict[str, str] = {}
        for row in table:
            if row.problem or not all(map(is_blank, row.cells.values())):
                place = f"{path}, line {row.line}"
                for name in (name for name in others if fold(name) in GRADES):
                    if grades.setdefault(name, grade := as_input(row.cells.get(name))) != grade:
                        raise InputError(f"{place}: {_graded(name)}")
                yield from _examples(place, row, query, positive, negatives)


def _wanted(path: Path, layout: Layout) -> list[Column]:
    """Two columns with unknown names are taken in their order."""
    wanted = [
        Column("query", layout.column, QUERY),
        Column("document", layout.second_column, POSITIVE, "--second-column"),
    ]
    names = first_cells(path, layout)
    if input_format(path, layout.format) in ("jsonl", "parquet") and path.is_file():
        with opened(path, layout, [], header=True) as table:
            names = table.columns
    are_names = len(names) == 2 and all(len(as_input(name).split()) <= 2 for name in names)
    if not layout.header or (
        are_names and not count_named(wanted, names) and not (layout.column or layout.second_column)
    ):
        # By name, since a number would count a nameless index column, or match a column that is called so.
        names = unique(map(as_input, names)) if layout.header else ["1", "2"]
        if layout.header:
            tell(f"The column {names[0]!r} is taken as the query, and {names[1]!r} as its document.")
        wanted = [Column(each.role, each.chosen or x, flag=each.flag) for each, x in zip(wanted, names, strict=True)]
    return wanted + [Column("negative", layout.negative_column, flag="--negative-column")] * bool(
        layout.negative_column
    )


def _examples(place: str, row: Row, query: str, positive: str, negatives: list[str]) -> Iterator[Example]:
    if row.problem:
        raise InputError(f"{place}: {row.problem}")
    asked, right = as_input(row.cells.get(query)), _texts(place, row, positive)
    if not (asked and right):
        raise InputError(f"{place}: the column {positive if asked else query!r} is empty")
    if graded := [name for name in negatives if is_number(row.cells.get(name)) and name.isdigit()]:
        raise InputError(f"{place}: {_graded(graded[0])}")
    wrong = [text for name in negatives for text in _texts(place, row, name)]
    return (Example(place, asked, (document, *wrong)) for document in right)


def _texts(place: str, row: Row, column: str) -> list[str]:
    """A cell may list several."""
    cell: Any = row.cells.get(column)
    texts = as_list(cell) if not isinstance(cell, str) or LIST_OF_TEXTS.match(cell) else None
    if texts is None and isinstance(cell, list | dict):
        raise InputError(f"{place}: the column {column!r} should hold a text, or a list of texts")
    return list(filter(None, [as_input(cell)] if texts is None else texts))


def _graded(column: str) -> str:
    return (
        f"the column {column!r} seems to grade the pairs, but every row counts as a match; "
        "keep only the rows that match, and remove that column"
    )
