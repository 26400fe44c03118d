"""Rows of cells, from CSV, TSV or a sheet, made into a table: where its header is, and what is under it."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from mirada.errors import InputError
from mirada.tables.cells import Unusable, as_text, is_blank, is_number
from mirada.tables.columns import MAX_COLUMNS, choose, count_named, inputs_of, listing, unique
from mirada.tables.rows import Column, Dialect, Row, RowStyle, Table, tell
from mirada.tables.source import HEAD_ROWS, Peeked


class Record(NamedTuple):
    line: int
    cells: list[Any]
    problem: str | None = None
    style: RowStyle = RowStyle()

    @property
    def filled(self) -> int:
        return sum(not is_blank(cell) for cell in self.cells)

    @property
    def width(self) -> int:
        """Up to the last cell that holds something."""
        return next((end for end in range(len(self.cells), 0, -1) if not is_blank(self.cells[end - 1])), 0)


def named_header(head: Sequence[Record], wanted: Sequence[Column]) -> Record | None:
    """The row that names the wanted columns, if what is above it can be a title."""
    best, best_count = None, 0
    widest_above, after_gap = 0, False
    for record in head:
        if record.filled > widest_above or after_gap:
            count = count_named(wanted, record.cells)
            # A title may be just the column's name: "Reviews", above "id, reviews".
            if count > best_count or (best and count == best_count and best.filled == 1 < record.filled):
                best, best_count = record, count
        widest_above, after_gap = max(widest_above, record.filled), not record.filled
    return best


def grid_table(
    records: Peeked[Record],
    wanted: Sequence[Column],
    header: bool,
    *,
    name: str,
    format: str,
    dialect: Dialect,
    progress: Callable[[], float | None],
) -> Table:
    head = [record for record in records.head if record.filled]
    if not head:
        cause = "is empty" if len(records.head) < HEAD_ROWS else f"has nothing in its first {HEAD_ROWS} rows"
        raise records.fault or InputError(f"{name} {cause}")
    named = named_header(records.head, wanted) if header else None
    top = (named or _first_below_title(head)) if header else None
    body = [record for record in head if top is None or record.line > top.line]
    width = max(record.width for record in ([top, *body] if top else body))
    if top and format != "xlsx":  # here a cell beyond the header's comes from a stray delimiter
        width = min(width, len(top.cells))
    if width > MAX_COLUMNS:
        raise InputError(f"{name} has {width:,} columns; the limit is {MAX_COLUMNS:,}")
    columns = _names(top, width)
    in_use = [
        column
        for index, column in enumerate(columns)
        if any(not is_blank(cell) for record in head for cell in record.cells[index : index + 1])
    ]
    try:
        hint = " (if these are not names, pass --no-header)" if top and not named else ""
        chosen = choose(wanted, columns, name, in_use[0] if len(in_use) == 1 else None, hint)
    except InputError as error:
        raise records.fault or error from None
    if top and wanted and not named:
        _check_guess(top, body, [columns.index(column) for column in chosen], columns, name)
    below = itertools.dropwhile(lambda record: top is not None and record.line <= top.line, records)
    table = Table(format, columns, chosen, _rows(below, columns, chosen, wanted, dialect.delimiter), progress, dialect)
    if top and top is not head[0]:
        tell(f"{name}: the header is on line {top.line}; what is above it is left out.")
        table.left_out = lambda: "what is above its header"
    return table


def _first_below_title(head: Sequence[Record]) -> Record:
    """A title is a lone cell above rows that mostly have several."""
    wide = [record for record in head if record.filled > 1]
    is_title = len(head[0].cells) == 1 or head[0].width == 1
    return wide[0] if is_title and len(wide) > len(head) / 2 else head[0]


def _names(top: Record | None, width: int) -> list[str]:
    if top is None:
        return [str(number) for number in range(1, width + 1)]
    cells = (top.cells + [None] * width)[:width]
    return unique(f"column_{number}" if is_blank(cell) else as_text(cell) for number, cell in enumerate(cells, 1))


def _check_guess(top: Record, body: Sequence[Record], chosen: Sequence[int], columns: list[str], name: str) -> None:
    """No name confirms this header, so it may be the first row of data."""
    if columns[:2] == ["1", "2"]:  # our own output for a file without a header
        return
    pairs = zip(top.cells, body[0].cells if body else [], strict=False)
    has_number = any(is_number(cell) and is_number(below) for cell, below in pairs)
    if has_number or any(columns[index].rstrip().endswith((".", "!")) for index in chosen):
        raise InputError(
            f"{name}, line {top.line} looks like data, not column names; pass --no-header, "
            f"or choose the column by its name: {listing(columns)}"
        )
    tell(f"{name}: line {top.line} is taken as the header ({listing(columns[:3])}); if it is data, pass --no-header.")


def _rows(
    records: Iterable[Record], columns: list[str], chosen: list[str], wanted: Sequence[Column], delimiter: str
) -> Iterator[Row]:
    width = len(columns)
    for record in records:
        line, values, problem, style = record
        used = record.width
        if not used and width > 1:
            continue
        if used > width:
            problem = problem or f"it has {used} cells, but the table has {width} columns"
            values = [*values[: width - 1], delimiter.join(map(as_text, values[width - 1 : used]))]
        cells = dict(itertools.zip_longest(columns, values[:width]))
        for column in chosen:
            if isinstance(cells[column], Unusable):
                problem = f"the cell holds {cells[column][:40]!r}, an error or a formula with no saved value"
        yield Row(line, cells, ("",) * len(chosen) if problem else inputs_of(cells, chosen, wanted), problem, style)
