"""Entities in a table, as `mirada entities` writes them and a person then corrects them, or as words and tags."""

import itertools
import json
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from mirada.errors import InputError
from mirada.evaluation.cells import as_list
from mirada.evaluation.conll import TAG, read_conll, spans_of
from mirada.evaluation.examples import Example, Layout, Sentence, Span
from mirada.evaluation.labelled_tables import TEXT, first_cells, note_namesake, opened
from mirada.tables import Column
from mirada.tables.cells import as_input, as_text, places_in_cell
from mirada.tables.columns import find_name
from mirada.tables.formats import input_format

LISTED, PLACED = "entities", "entity_spans"
WORDS, TAGS = ("tokens", "words"), ("ner_tags", "ner", "tags", "labels")
USUAL = (LISTED, "entidades", "entitats", PLACED, *TAGS)
ITEM = re.compile(r"(.+?)\(([^()\s;]+)\) *(?:[;\n]\s*|$)", re.DOTALL)
MOST_ENTITIES = 10_000  # in one row


def read_entities(path: Path, layout: Layout) -> Iterator[Example]:
    format = input_format(path, None if layout.format == "conll" else layout.format)
    if format == "tsv":  # CoNLL goes by that name too
        named = [layout.label_column] if layout.label_column and not layout.label_column.isdecimal() else USUAL
        header = list(map(as_input, first_cells(path, layout)))
        found = [name for name in named if find_name(name, header[1:])]
        # CoNLL may have such a header too, over one word to a line.
        format = "tsv" if set(found) - set(TAGS) or (found and _has_lists(path, layout)) else "text"
    if format == "text" and layout.tag_names:
        raise InputError(f"--tag-names is for a table with lists of tags, and {path} is read as CoNLL")
    return read_conll(path, layout) if format == "text" else _rows(path, layout)


def _has_lists(path: Path, layout: Layout) -> bool:
    with opened(path, layout, [], header=True) as table:
        cells = (as_input(cell) for row in itertools.islice(table, 20) for cell in row.cells.values())
        return any(len(_tags_in(cell) or ()) > 1 for cell in cells)


def _rows(path: Path, layout: Layout) -> Iterator[Example]:
    first, second = (None, None) if layout.header else ("1", "2")
    wanted = [Column("text", layout.column or first, TEXT + WORDS)]
    wanted.append(Column("entities", layout.label_column or second, USUAL, "--label-column"))
    with opened(path, layout, wanted, layout.header) as table:
        column, names = table.input_columns[1], _tag_names(layout.tag_names)
        beside = (find_name(name, table.columns) for name in WORDS if not layout.column)  # a column of text, if any
        words_column = next(filter(None, beside), table.input_columns[0])
        note_namesake(path, layout, table)
        for row in table:
            place, (text, cell) = f"{path}, line {row.line}", row.inputs
            try:
                if row.problem:
                    raise InputError(row.problem)
                given = as_input(row.cells.get(words_column))
                if (tags := _tags_in(cell)) or (
                    tags is not None and find_name(column, TAGS) and as_list(given) is not None
                ):
                    words, spans = _tagged(given, tags, names)
                else:
                    earlier = as_input(row.cells.get(column.replace(LISTED, PLACED)))
                    placed = partial(_placed, text, as_text(row.cells.get(table.input_columns[0])))
                    found = (
                        placed(cell) if re.match(r"\[\s*[{\]]", cell) else _listed(text, cell, partial(placed, earlier))
                    )
                    words, spans = _in_words(text, found)
            except InputError as error:
                raise InputError(f"{place}: {error}") from None
            if words:
                yield Example(place, words, spans)


def _tags_in(cell: str) -> list[str] | None:
    """None if the cell lists entities instead."""
    tags = as_list(cell)
    if tags is None and all(TAG.fullmatch(tag) or tag.isdecimal() for tag in cell.split()):
        tags = cell.split()
    return tags


def _tagged(cell: str, tags: list[str], names: dict[str, str]) -> tuple[list[str], list[Span]]:
    if (words := as_list(cell)) is None:
        words = cell.split()
    if len(words) != len(tags):
        raise InputError(f"it has {len(words):,} words, but {len(tags):,} tags")
    tags = [names.get(tag, tag) for tag in tags]
    for tag in tags:
        # A model's own order is no guide: those that were trained on CoNLL-2003 number its tags in different ways.
        if tag.isdecimal():
            raise InputError(f"the tag {tag[:20]} has no name; list them from 0, as in --tag-names O,B-PER,I-PER")
        if not TAG.fullmatch(tag):
            raise InputError(f"{tag[:40]!r} is not a tag such as O, B-PER or I-PER")
    return words if any(words) else [], spans_of(tags)


def _tag_names(given: Any) -> dict[str, str]:
    names = given.split(",") if isinstance(given, str) else given or []
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise InputError(f"--tag-names must list the tags in the order of their numbers, not {given!r:.60}")
    return {str(number): name.strip() for number, name in enumerate(names)}


def _placed(text: str, uncleaned: str, cell: str) -> list[Span]:
    """From JSON, which counts the characters of the text as the file has it."""
    places = places_in_cell(uncleaned)

    def span(item: Any) -> Span:
        start, end = item["start"], item["end"]
        if type(start) is type(end) is int and 0 <= start < end <= len(uncleaned):
            moved = bisect_left(places, start), min(bisect_left(places, end), len(text))
            # Mirada 0.2 counted in the cleaned text, which the entity's own text gives away.
            if as_input(item.get("text")) != text[start:end] or text[slice(*moved)] == text[start:end]:
                start, end = moved
        return Span(start, end, item["label"])

    try:
        items: list[Any] = json.loads(cell)
        spans = sorted(map(span, items))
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


def _listed(text: str, cell: str, earlier: Callable[[], list[Span]]) -> list[Span]:
    """From "Ada (PER); London (LOC)". A name that occurs twice is where `earlier` has it, or else the next in order."""
    known: dict[str, list[tuple[int, int]]] = {}
    try:
        for start, end, _ in earlier():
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
