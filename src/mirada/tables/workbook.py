"""Reading xlsx. Its XML is streamed here, since openpyxl holds every shared string and a little of every row."""

import posixpath
import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any
from xml.etree.ElementTree import Element, fromstring, iterparse
from zipfile import ZipFile

from openpyxl.styles.numbers import BUILTIN_FORMATS
from openpyxl.utils import column_index_from_string
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_ISO8601
from openpyxl.utils.escape import unescape

from mirada.errors import InputError, first_line
from mirada.tables.cells import Unusable
from mirada.tables.columns import find_name_or_number, listing
from mirada.tables.grid import Record, grid_table, named_header
from mirada.tables.number_formats import formatted
from mirada.tables.rows import Column, Dialect, RowStyle, Table, tell
from mirada.tables.source import Peeked, open_binary

MAX_UNPACKED_BYTES = 4 * 2**30
MAX_ROWS = 1_048_576

# All that a workbook of plain values has. Any other part or element is something that an output would lack.
_PLAIN_PARTS = {"main", "worksheet", "sharedStrings", "styles", "theme", "core-properties", "extended-properties"}
_PLAIN_TAGS = {"worksheet", "dimension", "cols", "col", "sheetData", "row", "c", "v", "is", "sst", "si", "t"}
_VIEW_TAGS = {"sheetPr", "outlinePr", "pageSetUpPr", "sheetViews", "sheetView", "selection", "sheetFormatPr"}


@contextmanager
def workbook_table(path: Path, wanted: Sequence[Column], header: bool, sheet: str | None) -> Iterator[Table]:
    # A database without a name lives in a temporary file.
    with open_binary(path) as file, closing(sqlite3.connect("", check_same_thread=False)) as strings:
        with _refusing_damage(path):
            book = _Workbook(path, ZipFile(file), strings)
        title = book.find(sheet) if sheet is not None else book.likeliest(wanted if header else [])
        name = f"{path}, sheet {title!r}" if len(book.sheets) > 1 else str(path)
        records = Peeked(book.records(title))
        table = grid_table(records, wanted, header, name=name, format="xlsx", dialect=Dialect(), progress=book.progress)
        with _refusing_damage(path):
            table.sheet, table.hidden_columns = title, book.hidden_columns(title, len(table.columns))
        above_header = table.left_out
        table.left_out = lambda: book.more_than_values() or above_header()
        yield table


@contextmanager
def _refusing_damage(path: Path, line: int = 0) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # a damaged archive fails in zipfile, zlib or expat, each in its own way
        cause = f"is damaged after line {line}" if line else "is damaged, has a password, or is not an xlsx workbook"
        raise InputError(f"{path} {cause} ({first_line(error)})") from None


class _Workbook:
    def __init__(self, path: Path, archive: ZipFile, strings: sqlite3.Connection) -> None:
        self._path, self._archive, self._strings, self._share = path, archive, strings, 0.0
        if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise InputError(f"{path} unpacks to more than the limit of {MAX_UNPACKED_BYTES // 2**30} GB")
        self._names = set(archive.namelist())
        main = dict(self._links("").values())["officeDocument"]
        self._book, links = fromstring(archive.read(main)), self._links(main)
        listed = fromstring(archive.read("[Content_Types].xml")).iterfind("{*}Override")
        parts = {_kind(each.attrib["ContentType"]): each.attrib["PartName"].lstrip("/") for each in listed}
        self._parts = {kind: name for kind, name in [*parts.items(), *links.values()] if name in self._names}
        self.sheets, self._visible = {}, []
        for sheet in self._book.iterfind("{*}sheets/{*}sheet"):
            kind, part = links[next(value for key, value in sheet.items() if key.endswith("}id"))]
            if kind == "worksheet" and part in self._names:
                self.sheets[sheet.attrib["name"]] = part
                self._visible += [sheet.attrib["name"]] * (sheet.get("state", "visible") == "visible")
        if not self.sheets:
            raise InputError(f"{path} has no sheet that can be read; save it as an ordinary Excel workbook")
        from_1904 = any(_is_set(each, "date1904") for each in self._book.iterfind("{*}workbookPr"))
        self._epoch = MAC_EPOCH if from_1904 else WINDOWS_EPOCH

        styles = fromstring(archive.read(self._parts["styles"]) if "styles" in self._parts else "<none/>")
        own = styles.iterfind("{*}numFmts/{*}numFmt")
        codes = BUILTIN_FORMATS | {int(each.attrib["numFmtId"]): each.get("formatCode") for each in own}
        self._styles = styles.findall("{*}cellXfs/{*}xf")
        self._formats = {str(n): codes.get(int(style.get("numFmtId", 0))) for n, style in enumerate(self._styles)}

        strings.execute("CREATE TABLE strings (number INTEGER PRIMARY KEY, text TEXT)")
        if "sharedStrings" in self._parts:
            with archive.open(self._parts["sharedStrings"]) as shared:
                strings.executemany("INSERT INTO strings VALUES (?, ?)", enumerate(map(_text, _elements(shared, "si"))))

    def _links(self, part: str) -> dict[str, tuple[str, str]]:
        """The kind and the name of each part that this one refers to, by id."""
        folder, name = posixpath.split(part)
        links = {}
        for link in fromstring(self._archive.read(posixpath.join(folder, "_rels", f"{name}.rels"))):
            target = posixpath.normpath(posixpath.join(folder, link.attrib["Target"])).lstrip("/")
            links[link.attrib["Id"]] = _kind(link.attrib["Type"]), target
        return links

    def progress(self) -> float:
        return self._share

    def find(self, sheet: str) -> str:
        if (title := find_name_or_number(sheet, list(self.sheets))) is None:
            raise InputError(f"{self._path} has no sheet {sheet!r}; choose with --sheet: {listing(list(self.sheets))}")
        return title

    def likeliest(self, wanted: Sequence[Column]) -> str:
        """The first sheet that names the wanted columns, or else the first that holds anything."""
        titles = self._visible or list(self.sheets)
        heads = {title: head for title in titles if (head := Peeked(self.records(title)).head)}
        named = (title for title, head in heads.items() if named_header(head, wanted))
        title = next(named, next(iter(heads), titles[0]))
        if len(heads) > 1:
            tell(f"{self._path}: reading the sheet {title!r}; --sheet chooses another: {listing(list(self.sheets))}.")
        return title

    def hidden_columns(self, title: str, width: int) -> list[int]:
        with self._archive.open(self.sheets[title]) as part:
            first = next(_elements(part, "cols", "row"))
        spans = [(int(each.attrib["min"]), int(each.attrib["max"])) for each in first if _is_set(each, "hidden")]
        return [number for low, high in spans for number in range(max(low, 1), min(high, width) + 1)]

    def more_than_values(self) -> str | None:
        if len(self._book.findall("{*}sheets/{*}sheet")) > 1:
            return "its other sheets"
        more = "its formulas, styles, comments or charts"
        styled = any(int(style.get(key, 0)) for style in self._styles for key in ("fontId", "fillId", "borderId"))
        if styled or self._parts.keys() - _PLAIN_PARTS or self._book.findall("{*}definedNames/*"):
            return more
        plain = {*_PLAIN_TAGS, *_VIEW_TAGS, "pageMargins"}
        for name in (self._parts[kind] for kind in ("worksheet", "sharedStrings") if kind in self._parts):
            with _refusing_damage(self._path), self._archive.open(name) as part:
                if any(_tag(element) not in plain for element in _elements(part)):
                    return more
        return None

    def records(self, title: str) -> Iterator[Record]:
        """From the first row that holds something to the last."""
        line = last = 0
        with _refusing_damage(self._path):
            size = self._archive.getinfo(self.sheets[title]).file_size
            part = self._archive.open(self.sheets[title])
        with part:
            rows = _elements(part, "row")
            while True:
                with _refusing_damage(self._path, line):
                    if (row := next(rows, None)) is None:
                        break
                    line = int(row.get("r", line + 1))
                    if line > MAX_ROWS:
                        raise ValueError(f"a sheet has at most {MAX_ROWS:,} rows")
                    record = self._record(line, row)
                self._share = part.tell() / size
                if record.filled:
                    yield from (Record(empty, []) for empty in range(last + 1, line) if last)
                    yield record
                    last = line

    def _record(self, line: int, row: Element) -> Record:
        values, formats, column = {}, {}, 0
        for cell in (child for child in row if _tag(child) == "c"):
            letters = cell.get("r", "").rstrip("0123456789")
            column = column_index_from_string(letters) if letters else column + 1
            code = self._formats.get(cell.get("s", "0")) or "General"
            if (value := self._value(cell, code)) is not None:
                values[column], formats[column] = value, code
        cells = [values.get(column) for column in range(1, max(values, default=0) + 1)]
        return Record(line, cells, style=RowStyle(_is_set(row, "hidden"), formats))

    def _value(self, cell: Element, code: str) -> Any:
        kind, inside = cell.get("t", "n"), {_tag(child): child for child in cell}
        if "is" in inside:
            return _text(inside["is"])
        if not (saved := "v" in inside and inside["v"].text):
            return Unusable(f"={inside['f'].text or ''}") if "f" in inside and kind != "str" else None
        match kind:
            case "s":
                return self._strings.execute("SELECT text FROM strings WHERE number = ?", (int(saved),)).fetchone()[0]
            case "n":
                return formatted(int(saved) if saved.lstrip("-").isdigit() else float(saved), code, self._epoch)
            case "b":
                return saved in ("1", "true")
            case "d":
                return from_ISO8601(saved)
        return Unusable(saved) if kind == "e" else _unescaped(saved)


def _kind(name: str) -> str:
    """The last word of a content type or of a link's type, such as "styles"."""
    return re.split("[./]", name)[-1].removesuffix("+xml")


def _tag(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def _is_set(element: Element, attribute: str) -> bool:
    return element.get(attribute) in ("1", "true")


def _elements(part: IO[bytes], *tags: str) -> Iterator[Element]:
    """Each element with such a tag, or with any if none is given, dropped from the tree once it has been used."""
    parents = []
    for event, element in iterparse(part, ("start", "end")):
        if event == "start":
            parents.append(element)
            continue
        parents.pop()
        if parents and (not tags or _tag(element) in tags):
            yield element
            parents[-1].remove(element)


def _text(string: Element) -> str:
    """Plain, or in runs of different fonts. Phonetic guides are not part of the text."""
    runs = [string, *(child for child in string if _tag(child) == "r")]
    return _unescaped("".join(child.text or "" for run in runs for child in run if _tag(child) == "t"))


def _unescaped(text: str) -> str:
    """Escapes are UTF-16, so an emoji takes two."""
    return unescape(text).encode("utf-16", "surrogatepass").decode("utf-16", "replace") if "_x" in text else text
