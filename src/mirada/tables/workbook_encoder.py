"""Writing xlsx. Rows wait on disk until the end, because a workbook interrupted in mid-row can't be completed."""

import datetime
import math
import pickle
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell

from mirada.errors import InputError
from mirada.storage import staged
from mirada.tables.cells import as_text
from mirada.tables.columns import MAX_COLUMNS
from mirada.tables.encoders import Encoder
from mirada.tables.rows import Row
from mirada.tables.workbook import MAX_ROWS

MAX_CELL = 32_767

# What XML can't hold is spelled _x0007_, and so is the underscore of text that already looks like that.
_ESCAPED = re.compile("[\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")
_INSTEAD = "write .csv or .jsonl instead"


class WorkbookEncoder(Encoder):
    _rows = 1

    def start(self, columns: Sequence[str], added: Sequence[str]) -> bytes:
        super().start(columns, added)
        self._names = [*columns, *added]
        if len(self._names) > MAX_COLUMNS:
            raise InputError(f"An xlsx sheet holds at most {MAX_COLUMNS:,} columns; {_INSTEAD}")
        return self._pack(self._names, 1)

    def row(self, row: Row, results: list[Any]) -> bytes:
        if self._rows >= MAX_ROWS:
            raise InputError(f"Line {row.line} doesn't fit in an xlsx sheet's {MAX_ROWS:,} rows; {_INSTEAD}")
        data = self._pack(self.flat(row, results), row.line)
        self._rows += 1
        return data

    def _pack(self, values: list[Any], line: int) -> bytes:
        values = [_storable(value) for value in values]
        for name, value in zip(self._names, values, strict=True):
            if isinstance(value, str) and len(value.encode("utf-16-le")) > 2 * MAX_CELL:  # as Excel counts
                raise InputError(
                    f"Line {line}: {name[:40]!r} is longer than an xlsx cell's {MAX_CELL:,} characters; {_INSTEAD}"
                )
        return pickle.dumps(values)

    def finish(self, written: Path, rows: int) -> None:
        book = Workbook(write_only=True)
        sheet = book.create_sheet("Results")
        with staged(written) as complete:
            with written.open("rb") as packed:
                for _ in range(1 + rows):
                    sheet.append([_cell(sheet, value) for value in pickle.load(packed)])
            book.save(complete)
            complete.replace(written)


def _storable(value: Any) -> Any:
    if value is None or isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return value
    # A longer whole number is an identifier, whose last digits Excel would round away.
    if (isinstance(value, int) and abs(value) < 10**15) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return _ESCAPED.sub(lambda match: f"_x{ord(match[0]):04X}_", as_text(value)) or None


def _cell(sheet: Any, value: Any) -> Any:
    if not isinstance(value, str) or not value.startswith(("=", "+", "-", "@", "#")):
        return value
    cell = WriteOnlyCell(sheet, value)
    cell.data_type = "s"
    cell.quotePrefix = True  # it stays text even after someone edits the cell
    return cell
