"""Reading xlsx. openpyxl understands the workbook and each cell; the rows are streamed here, since even its
read-only mode holds every shared string, and a little of every row, in memory."""

import sqlite3
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any, BinaryIO
from xml.etree.ElementTree import Element, iterparse

from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.stylesheet import apply_stylesheet
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import WorkSheetParser
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS

from mirada.errors import InputError, first_line
from mirada.tables.cells import Unusable
from mirada.tables.columns import find_name_or_number, listing
from mirada.tables.grid import Record, grid_table, named_header
from mirada.tables.rows import Column, Dialect, Table, tell
from mirada.tables.source import Peeked, open_binary

MAX_UNPACKED_BYTES = 4 * 2**30
MAX_ROWS = 1_048_576

_MAIN = f"{{{SHEET_MAIN_NS}}}"


@contextmanager
def workbook_table(path: Path, wanted: Sequence[Column], header: bool, sheet: str | None) -> Iterator[Table]:
    # A database without a name lives in a temporary file.
    with open_binary(path) as file, closing(sqlite3.connect("", check_same_thread=False)) as database:
        with _refusing_damage(path):
            book = _Workbook(path, file, database)
        title = book.find(sheet) if sheet is not None else book.likeliest(wanted if header else [])
        name = f"{path}, sheet {title!r}" if len(book.parts) > 1 else str(path)
        records = Peeked(book.records(title))
        table = grid_table(records, wanted, header, name=name, format="xlsx", dialect=Dialect(), progress=book.progress)
        table.sheets = len(book.parts)
        yield table


@contextmanager
def _refusing_damage(path: Path, line: int = 0) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which we don't use
            yield
    except InputError:
        raise
    except Exception as error:  # a damaged archive fails in zipfile, zlib, expat or openpyxl, each in its own way
        cause = f"is damaged after line {line}" if line else "is damaged, has a password, or is not an xlsx workbook"
        raise InputError(f"{path} {cause} ({first_line(error)})") from None


class _SharedStrings:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute("CREATE TABLE strings (number INTEGER PRIMARY KEY, text TEXT)")

    def load(self, part: IO[bytes]) -> None:
        self._database.executemany("INSERT INTO strings VALUES (?, ?)", enumerate(map(_text, _elements(part, "si"))))

    def __getitem__(self, number: int) -> str:
        return self._database.execute("SELECT text FROM strings WHERE number = ?", (number,)).fetchone()[0]


class _Workbook:
    def __init__(self, path: Path, file: BinaryIO, database: sqlite3.Connection) -> None:
        reader = ExcelReader(file, read_only=True, keep_links=False)
        self._path, self._archive, self._share = path, reader.archive, 0.0
        if sum(part.file_size for part in self._archive.infolist()) > MAX_UNPACKED_BYTES:
            raise InputError(f"{path} unpacks to more than the limit of {MAX_UNPACKED_BYTES // 2**30} GB")
        reader.read_manifest()
        reader.read_workbook()
        apply_stylesheet(self._archive, reader.wb)
        sheets = [(sheet, link) for sheet, link in reader.parser.find_sheets() if link.Type.endswith("/worksheet")]
        if not sheets:
            raise InputError(f"{path} has no sheet that can be read; save it as an ordinary Excel workbook")
        self.parts = {sheet.name: link.target for sheet, link in sheets}
        self._visible = [sheet.name for sheet, _ in sheets if sheet.state == "visible"] or list(self.parts)
        strings = _SharedStrings(database)
        if (entry := reader.package.find(SHARED_STRINGS)) is not None:
            with self._archive.open(entry.PartName[1:]) as part:
                strings.load(part)
        book = reader.wb
        self._parser = WorkSheetParser(None, strings, True, book.epoch, book._date_formats, book._timedelta_formats)

    def progress(self) -> float:
        return self._share

    def find(self, sheet: str) -> str:
        if (title := find_name_or_number(sheet, list(self.parts))) is None:
            raise InputError(f"{self._path} has no sheet {sheet!r}; choose with --sheet: {listing(list(self.parts))}")
        return title

    def likeliest(self, wanted: Sequence[Column]) -> str:
        """The first sheet that names the wanted columns, or else the first that holds anything."""
        heads = {title: head for title in self._visible if (head := Peeked(self.records(title)).head)}
        named = (title for title, head in heads.items() if named_header(head, wanted))
        title = next(named, next(iter(heads), self._visible[0]))
        if len(heads) > 1:
            tell(f"{self._path}: reading the sheet {title!r}; --sheet chooses another: {listing(list(self.parts))}.")
        return title

    def records(self, title: str) -> Iterator[Record]:
        """From the first row that holds something to the last."""
        line = last = 0
        with _refusing_damage(self._path):
            size = self._archive.getinfo(self.parts[title]).file_size
            part = self._archive.open(self.parts[title])
        with part:
            rows = _elements(part, "row")
            while True:
                with _refusing_damage(self._path, line):
                    if (row := next(rows, None)) is None:
                        break
                    line = int(row.get("r", line + 1))
                    if line > MAX_ROWS:
                        raise ValueError(f"a sheet has at most {MAX_ROWS:,} rows")
                    record = Record(line, self._cells(row))
                self._share = part.tell() / size
                if record.filled:
                    yield from (Record(empty, []) for empty in range(last + 1, line) if last)
                    yield record
                    last = line

    def _cells(self, row: Element) -> list[Any]:
        self._parser.col_counter = 0
        values = {}
        for element in row.iterfind(f"{_MAIN}c"):
            inline = element.find(f"{_MAIN}is")
            if inline is not None:
                element.remove(inline)  # openpyxl takes ten times as long over it
            cell = self._parser.parse_cell(element)
            value = cell["value"] if inline is None else _text(inline)
            if value is None and cell["data_type"] != "str" and (formula := element.find(f"{_MAIN}f")) is not None:
                value = Unusable(f"={formula.text or ''}")
            elif isinstance(value, str):
                value = Unusable(value) if cell["data_type"] == "e" else _unescaped(value)
            if value is not None:
                values[cell["column"]] = value
        return [values.get(column) for column in range(1, max(values, default=0) + 1)]


def _unescaped(text: str) -> str:
    """Escapes are UTF-16, so an emoji takes two."""
    return unescape(text).encode("utf-16", "surrogatepass").decode("utf-16", "replace") if "_x" in text else text


def _elements(part: IO[bytes], tag: str) -> Iterator[Element]:
    """Each such element in turn, dropped from the tree once it has been used."""
    parents = []
    for event, element in iterparse(part, ("start", "end")):
        if event == "start":
            parents.append(element)
            continue
        parents.pop()
        if element.tag == _MAIN + tag:
            yield element
            parents[-1].remove(element)


def _text(string: Element) -> str:
    """Plain, or in runs of different fonts. Phonetic guides are not part of the text."""
    runs = [string, *string.iterfind(f"{_MAIN}r")]
    return "".join(run.findtext(f"{_MAIN}t") or "" for run in runs)
