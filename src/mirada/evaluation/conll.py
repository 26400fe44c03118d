"""CoNLL files: a word and its tag on each line, and a blank line after each sentence."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from mirada.errors import InputError
from mirada.evaluation.examples import Example, Layout, Span
from mirada.tables.cells import as_input
from mirada.tables.source import Source, open_source

TAG = re.compile(r"O|[BIELSU][-_]\S+", re.IGNORECASE)


def read_conll(path: Path, layout: Layout) -> Iterator[Example]:
    word_at, tag_at = _index(layout.column, "--column", 0), _index(layout.label_column, "--label-column", -1)
    with open_source(path, layout.encoding) as source:
        for lines in _sentences(source, tag_at):
            for number, fields in lines:
                if len(fields) <= max(1, word_at, tag_at):
                    raise source.error(number, f"expected a word and its tag, but found {' '.join(fields)[:60]!r}")
                if not TAG.fullmatch(tag := fields[tag_at]):
                    advice = "if the tags are in another column, give its number with --label-column"
                    raise source.error(number, f"{tag[:40]!r} is not a tag such as O, B-PER or I-PER; {advice}")
            words, (first_line, first_fields) = [fields[word_at] for _, fields in lines], lines[0]
            numbered = len(words) > 2 and words == [str(number + 1) for number in range(len(words))]
            if numbered and len(first_fields) > 2 and layout.column is None:
                raise source.error(first_line, "the first column only numbers the words; name theirs, as in --column 2")
            yield Example(f"{path}, line {first_line}", words, spans_of([fields[tag_at] for _, fields in lines]))


def spans_of(tags: Sequence[str]) -> list[Span]:
    """From IOB1, IOB2, BIOES or BILOU tags. As in conlleval, an I tag that continues nothing starts an entity."""
    spans: list[Span] = []
    open_label = ""
    for position, tag in enumerate(tags):
        place, label = tag[0].upper(), tag[2:]
        if label and label.casefold() == open_label.casefold() and place in "IEL":
            spans[-1] = spans[-1]._replace(end=position + 1)
        elif label:
            spans.append(Span(position, position + 1, label))
        open_label = label if place in "BI" else ""
    return spans


def _sentences(source: Source, tag_at: int) -> Iterator[list[tuple[int, list[str]]]]:
    lines: list[tuple[int, list[str]]] = []
    for number, line in source.lines():
        text = as_input(line)
        # With tabs between the columns, a word may hold a space.
        fields = [field.strip() for field in text.split("\t") if field.strip()] if "\t" in text else text.split()
        if not fields or fields[0] == "-DOCSTART-":
            if lines:
                yield lines
            lines = []
        elif lines or not _is_comment(fields, tag_at):
            lines.append((number, fields))
    if lines:
        yield lines


def _is_comment(fields: list[str], tag_at: int) -> bool:
    """As opposed to a hashtag, which has a tag."""
    return fields[0].startswith("#") and not (tag_at < len(fields) and TAG.fullmatch(fields[tag_at]))


def _index(column: str | None, flag: str, usual: int) -> int:
    if column is not None and not (column.isdecimal() and int(column) > 0):
        raise InputError(f"A CoNLL file's columns have no names, so {flag} takes a number from 1, not {column!r}")
    return usual if column is None else int(column) - 1
