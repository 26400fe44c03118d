"""CSV and TSV: which delimiter a file has, and its records."""

import csv
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from mirada.errors import InputError
from mirada.tables.cells import unguard
from mirada.tables.columns import MAX_COLUMNS, count_named
from mirada.tables.grid import Record, grid_table, named_header
from mirada.tables.rows import Column, Dialect, Table
from mirada.tables.source import MAX_CHARACTERS, Line, Peeked, Source
from mirada.tables.tabbed import TabbedRecords

_DELIMITERS = "\t;,|"  # on a tie the first wins: text and decimals are full of commas
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_ONE_COLUMN = Record(0, [""])


def delimited_table(source: Source, format: str, wanted: Sequence[Column], header: bool) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    # A pipe is read no further ahead than its header, since the next line may be long in coming.
    hurried = header and not source.is_file

    def names_columns(line: Line) -> bool:
        return hurried and any(count_named(wanted, _split([line[1]], each)[0]) for each in _DELIMITERS)

    lines = Peeked(source.lines(), names_columns)
    hint = _EXCEL_HINT.fullmatch(lines.head[0][1]) if lines.head else None
    skipped = 1 if hint else 0
    sample = [text for _, text in lines.head[skipped:]]
    delimiter, columns = _sniff(sample, hint[1] if hint else _DELIMITERS, format, wanted if header else [], header)

    def body() -> Iterator[Line]:
        return (line for line in (source.lines() if source.is_file else lines) if line[0] > skipped)

    records: Iterable[Record]
    if delimiter == "\t":
        width = statistics.mode([line.count("\t") + 1 for line in sample if line.strip()] or [0])
        scout = TabbedRecords(body(), width)
        if source.is_file:
            with suppress(InputError):  # it is raised again in its turn
                any(scout.has_strays for _ in scout)
        records = TabbedRecords(body(), width, scout.has_strays)
    else:
        spaced = header and len(columns) > 1 and delimiter.join(columns) != delimiter.join(map(str.lstrip, columns))
        records = _csv_records(source, body(), delimiter, spaced=spaced, one_column=len(columns) == 1)
    peeked = Peeked(
        (record._replace(cells=[unguard(cell) for cell in record.cells]) for record in records),
        lambda record: hurried and count_named(wanted, record.cells) > 0,
    )
    dialect = Dialect(delimiter, _decimal_mark(peeked.head, delimiter))
    return grid_table(
        peeked, wanted, header, name=source.name, format=format, dialect=dialect, progress=source.progress
    )


def _split(lines: list[str], delimiter: str) -> list[list[str]]:
    if delimiter == "\t":
        return [record.cells for record in TabbedRecords(enumerate(lines))]
    with suppress(csv.Error):  # a cell past the limit, which is reported when its turn comes
        return list(csv.reader(lines, delimiter=delimiter))
    return [[]]


def _sniff(sample: list[str], options: str, format: str, wanted: Sequence[Column], header: bool) -> tuple[str, list]:
    """The delimiter that best makes a table of the first lines, and that table's header."""
    usual = "\t" if format == "tsv" else ","

    def judge(delimiter: str) -> tuple[tuple, str, list[str]]:
        records = [Record(line, cells[:MAX_COLUMNS]) for line, cells in enumerate(_split(sample, delimiter))]
        filled = [record for record in records if record.filled] or [_ONE_COLUMN]
        top = named_header(records, wanted)
        named = count_named(wanted, top.cells) if top else 0
        top = top or _unnamed_top(filled, delimiter, header, spaced_header=header and format == "csv")
        is_table = len(top.cells) > 1
        is_likely = is_table or delimiter == usual or (format == "csv" and delimiter == ";")
        fitting = sum(len(record.cells) == len(top.cells) for record in filled if record.line >= top.line)
        return (named, is_table, is_likely, fitting, delimiter == usual and not is_table), delimiter, top.cells

    if format == "tsv" and len(options) > 1 and (not header or any("\t" in line for line in sample)):
        options = "\t"
    _, delimiter, columns = max(map(judge, options), key=lambda judged: judged[0])
    return delimiter, columns


def _unnamed_top(filled: list[Record], delimiter: str, header: bool, *, spaced_header: bool) -> Record:
    """With no name to go by, the first row that is as wide as most are."""
    width = statistics.mode(len(record.cells) for record in filled)
    alike = [record for record in filled if len(record.cells) == width]
    # In prose, a comma has a space after it. Cutting there would lose the rest of each sentence.
    is_prose = width > 1 and delimiter in ",;" and all(cell.startswith(" ") for cell in alike[0].cells[1:])
    if is_prose and not (spaced_header and alike[0] is filled[0]):
        return _ONE_COLUMN
    if width > 1 and len(alike) >= 0.7 * len(filled):
        return alike[0]
    return filled[0] if header else _ONE_COLUMN


def _csv_records(
    source: Source, lines: Iterator[Line], delimiter: str, *, spaced: bool, one_column: bool
) -> Iterator[Record]:
    taken: list[Line] = []  # the lines of the record being read

    def feed() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line[1]
        if taken:
            raise source.error(taken[0][0], "a double quote opens here and is never closed")

    reader = csv.reader(feed(), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        taken.clear()
        try:
            cells, problem = next(reader), None
        except StopIteration:
            return
        except csv.Error:
            if len(taken) > 1:
                raise source.error(taken[0][0], "a double quote opens here and is not properly closed") from None
            cells = taken[0][1].rstrip("\r\n").split(delimiter)
            problem = "text follows a closing double quote; quotes inside a quoted cell must be doubled"
        if one_column and (problem or len(cells) > 1):  # with nothing to separate, people and Excel don't quote
            whole = "".join(text for _, text in taken).rstrip("\r\n")
            cells, problem = [whole if problem or any(cells[1:]) else cells[0]], None
        yield Record(taken[0][0], cells, problem)


def _decimal_mark(head: Sequence[Record], delimiter: str) -> str:
    """A spreadsheet that separates with semicolons reads 0.998 as 998, unless the file shows otherwise."""
    if delimiter != ";":
        return "."
    cells = (cell for record in head for cell in record.cells)
    return "." if any(re.fullmatch(r"-?(0\.\d+|\d+\.(\d\d?|\d{4,}))", cell) for cell in cells) else ","
