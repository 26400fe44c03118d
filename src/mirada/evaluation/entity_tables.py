"""Entities in a table, as `mirada entities` writes them and a person then corrects them."""

import itertools
import json
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from mirada.errors import InputError
from mirada.evaluation.conll import read_conll
from mirada.evaluation.examples import Example, Layout, Sentence, Span
from mirada.evaluation.labelled_tables import TEXT, first_cells, note_namesake, opened
from mirada.tables import Column
from mirada.tables.cells import as_input
from mirada.tables.columns import find_name
from mirada.tables.formats import input_format

LISTED, PLACED = "entities", "entity_spans"
USUAL = (LISTED, "entidades", "entitats", PLACED)
ITEM = re.compile(r"(.+?)\(([^()\s;]+)\) *(?:[;\n]\s*|$)", re.DOTALL)
MOST_ENTITIES = 10_000  # in one row


def read_entities(path: Path, layout: Layout) -> Iterator[Example]:
    format = input_format(path, None if layout.format == "conll" else layout.format)
    if format == "tsv":  # CoNLL goes by that name too
        named = [layout.label_column] if layout.label_column and not layout.label_column.isdecimal() else USUAL
        header = list(map(as_input, first_cells(path, layout)))
        format = "tsv" if any(find_name(name, header[1:]) for name in named) else "text"
    return read_conll(path, layout) if format == "text" else _rows(path, layout)


def _rows(path: Path, layout: Layout) -> Iterator[Example]:
    first, second = (None, None) if layout.header else ("1", "2")
    wanted = [Column("text", layout.column or first, TEXT)]
    wanted.append(Column("entities", layout.label_column or second, USUAL, "--label-column"))
    with opened(path, layout, wanted, layout.header) as table:
        column = table.input_columns[1]
        note_namesake(path, layout, table)
        for row in table:
            place, (text, cell) = f"{path}, line {row.line}", row.inputs
            try:
                if row.problem:
                    raise InputError(row.problem)
                earlier = as_input(row.cells.get(column.replace(LISTED, PLACED)))
                found = _placed(text, cell) if re.match(r"\[\s*[{\]]", cell) else _listed(text, cell, earlier)
            except InputError as error:
                raise InputError(f"{place}: {error}") from None
            if text:
                yield Example(place, *_in_words(text, found))


def _placed(text: str, cell: str) -> list[Span]:
    """From JSON, which counts characters."""
    try:
        items: list[Any] = json.loads(cell)
        spans = sorted(Span(item["start"], item["end"], item["label"]) for item in items)
    except (ValueError, TypeError, KeyError, RecursionError):
        raise InputError('expected a JSON list such as [{"start": 0, "end": 3, "label": "PER"}]') from None
    free = 0
    for start, end, label in spans:
        if not (type(start) is type(end) is int and free <= start < end <= len(text) and text[start:end].strip()):
            raise InputError(f"the entity from {start!r:.20} to {end!r:.20} overlaps another, or is not in the text")
        if not (isinstance(label, str) and label):
            raise InputError(f"the entity from {start} to {end} has no type")
        free = end
    return spans


def _listed(text: str, cell: str, earlier: str) -> list[Span]:
    """From "Ada (PER); London (LOC)". A name that occurs twice is where `earlier` has it, or else the next in order."""
    known: dict[str, list[tuple[int, int]]] = {}
    try:
        for start, end, _ in _placed(text, earlier):
            known.setdefault(text[start:end], []).append((start, end))
    except InputError:
        pass  # the text has been corrected too, or the column is not there
    spans, taken, at = list[Span](), bytearray(len(text)), 0
    while at < len(cell):
        if len(spans) == MOST_ENTITIES:
            raise InputError(f"a row may have at most {MOST_ENTITIES:,} entities")
        if not (item := ITEM.match(cell, at)) or not (name := item[1].strip()):
            raise InputError(f"expected names and types, as in 'Ada (PER); London (LOC)', but found {cell[at:][:60]!r}")
        after = spans[-1].end if spans else 0
        places = itertools.chain(known.get(name, ()), _mentions(text, name, after), _mentions(text, name, 0))
        start, end = next((place for place in places if not any(taken[slice(*place)])), (0, 0))
        if not end:
            cause = "overlaps another entity" if any(_mentions(text, name, 0)) else "is not in the text, as whole words"
            raise InputError(f"{name[:60]!r} {cause}")
        taken[start:end], at = b"\1" * (end - start), item.end()
        spans.append(Span(start, end, item[2]))
    return sorted(spans)


def _mentions(text: str, name: str, after: int) -> Iterator[tuple[int, int]]:
    for flags in (0, re.IGNORECASE):
        for match in re.compile(r"\s+".join(map(re.escape, name.split())), flags).finditer(text, after):
            if not any(_inside_a_word(text, at) for at in match.span()):
                yield match.span()


def _inside_a_word(text: str, at: int) -> bool:
    """Scripts with wide characters are written without spaces."""
    sides = text[at - 1 : at + 1]
    return len(sides) == 2 and sides.isalnum() and "W" not in map(unicodedata.east_asian_width, sides)


def _in_words(text: str, entities: list[Span]) -> tuple[Sentence, list[Span]]:
    edges = [0, *(at for entity in entities for at in entity[:2]), len(text)]
    words = [word for part in itertools.pairwise(edges) for word in re.compile(r"\w+|\S").finditer(text, *part)]
    sentence = Sentence(word[0] for word in words)
    sentence.text, sentence.starts = text, [word.start() for word in words]
    place = partial(bisect_left, sentence.starts)
    return sentence, [Span(place(start), place(end), label) for start, end, label in entities]
