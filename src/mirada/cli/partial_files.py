"""Taking results from a partial output itself: one that was corrected since, or that has no journal."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mirada.cli.journal import Results
from mirada.errors import InputError, first_line
from mirada.tables import Row, Table, read_table
from mirada.tables.cells import as_input, is_blank
from mirada.tables.columns import unique

Finished = Iterator[tuple[Row, Results]]


def saved_rows(partial: Path, format: str, table: Table, added: Sequence[str]) -> Finished:
    """Takes from `table` the rows that the file answers."""
    return (_by_position if format in ("text", "npy") else _by_input)(partial, format, table, added)


def not_ours(place: Path, cause: str) -> InputError:
    return InputError(f"Can't go on from {place}, as {cause}; leave out --resume to start again")


def _by_input(partial: Path, format: str, table: Table, added: Sequence[str]) -> Finished:
    with read_table(partial, wanted=[], format=format) as kept:
        for earlier in filter(_has_cells, kept):
            row = next(iter(table), None)
            while row and not _has_cells(row):
                yield row, {}
                row = next(iter(table), None)
            names = unique(added, row.cells if row and kept.format == "jsonl" else table.columns)
            if missing := [name for name in names if name not in kept.columns]:
                raise not_ours(partial, f"it has no column {missing[0]!r}")
            if row is None or _inputs(row, table) != _inputs(earlier, table):
                raise not_ours(partial, f"its line {earlier.line} is not the input's next row")
            results = [earlier.cells.get(name) for name in names]
            yield row, {} if all(map(is_blank, results)) else dict(zip(added, results, strict=True))


def _by_position(partial: Path, format: str, table: Table, added: Sequence[str]) -> Finished:
    """These formats hold only results, so there is no input to compare."""
    for results in _vectors(partial) if format == "npy" else _lines(partial):
        if (row := next(iter(table), None)) is None:
            raise not_ours(partial, "it has more rows than the input")
        yield row, dict(zip(added, results, strict=False))


def _lines(partial: Path) -> Iterator[list[str]]:
    with partial.open(encoding="utf-8", errors="replace", newline="\n") as lines:
        for line in lines:
            yield line.rstrip("\r\n").split("\t") if line.strip() else []


def _vectors(partial: Path) -> Iterator[list[Any]]:
    import numpy as np

    try:
        vectors = np.load(partial, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise not_ours(partial, first_line(error)) from None
    for vector in vectors:
        yield [] if np.isnan(vector).all() else [np.array(vector)]


def _has_cells(row: Row) -> bool:
    return not all(map(is_blank, row.cells.values()))


def _inputs(row: Row, table: Table) -> list[str]:
    return [as_input(row.cells.get(column)) for column in table.input_columns]
