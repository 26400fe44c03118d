"""Going on from the rows that an interrupted command kept beside its output."""

import glob
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mirada.cli.terminal import tell
from mirada.errors import InputError, first_line
from mirada.tables import Row, Table, read_table
from mirada.tables.cells import as_input, is_blank
from mirada.tables.columns import unique
from mirada.tables.formats import output_format

# A row of the input and its results by column, or None if it has none and is to be tried again.
Kept = Iterator[tuple[Row, dict[str, Any] | None]]


@contextmanager
def earlier_rows(out: Path | None, resume: bool, table: Table, added: Sequence[str]) -> Iterator[Kept]:
    """Takes from `table` the rows that are done. Their file is removed once another holds them all."""
    if out is None:
        yield iter(())
        return
    before, copied = _partial_files(out), False
    source = max(before, key=lambda file: file.stat().st_mtime_ns) if resume and before else None

    def rows() -> Kept:
        nonlocal copied
        if source:
            tell(f"Going on from {source}.")
            yield from (_by_position if output_format(out, None, "") in ("text", "npy") else _by_input)(
                source, table, added
            )
            copied = True

    try:
        yield rows()
    except BaseException:
        if new := _partial_files(out) - before:
            if source and not copied:  # the new one holds only a part of it
                new.pop().unlink()
                tell(f"Removed that file again, as {source} holds more.")
                raise
            if source:
                source.unlink(missing_ok=True)
            tell("To go on from there, add --resume to the same command.")
        raise
    if source:
        source.unlink(missing_ok=True)


def _partial_files(out: Path) -> set[Path]:
    name = re.compile(rf"{re.escape(out.stem)}\.partial(-\d+)?{re.escape(out.suffix)}")
    return {
        file for file in out.resolve().parent.glob(f"{glob.escape(out.stem)}.partial*") if name.fullmatch(file.name)
    }


def _by_input(source: Path, table: Table, added: Sequence[str]) -> Kept:
    with read_table(source, wanted=[]) as kept:
        for earlier in filter(_has_cells, kept):
            row = next(iter(table), None)
            while row and not _has_cells(row):
                yield row, None
                row = next(iter(table), None)
            names = unique(added, row.cells if row and kept.format == "jsonl" else table.columns)
            if missing := [name for name in names if name not in kept.columns]:
                raise _not_ours(source, f"it has no column {missing[0]!r}")
            if row is None or _inputs(row, table) != _inputs(earlier, table):
                raise _not_ours(source, f"its line {earlier.line} is not the input's next row")
            results = [earlier.cells.get(name) for name in names]
            yield row, None if all(map(is_blank, results)) else dict(zip(added, results, strict=True))


def _by_position(source: Path, table: Table, added: Sequence[str]) -> Kept:
    """These formats hold only results, so there is no input to compare."""
    for results in _vectors(source) if source.suffix.lower() == ".npy" else _lines(source):
        if (row := next(iter(table), None)) is None:
            raise _not_ours(source, "it has more rows than the input")
        yield row, dict(zip(added, results, strict=False)) or None


def _lines(source: Path) -> Iterator[list[str]]:
    with source.open(encoding="utf-8", errors="replace", newline="\n") as lines:
        for line in lines:
            yield line.removesuffix("\n").split("\t") if line.strip() else []


def _vectors(source: Path) -> Iterator[list[Any]]:
    import numpy as np

    try:
        vectors = np.load(source, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise _not_ours(source, first_line(error)) from None
    for vector in vectors:
        yield [] if np.isnan(vector).all() else [vector]


def _has_cells(row: Row) -> bool:
    return not all(map(is_blank, row.cells.values()))


def _inputs(row: Row, table: Table) -> list[str]:
    return [as_input(row.cells.get(column)) for column in table.input_columns]


def _not_ours(source: Path, cause: str) -> InputError:
    return InputError(f"{source} comes from another input or command, as {cause}; leave out --resume to start again")
