"""Tab-separated records. Spreadsheets quote their cells, while most other programs leave quotes as they come."""

import re
from collections import deque
from collections.abc import Iterable, Iterator

from mirada.tables.grid import Record
from mirada.tables.source import MAX_CHARACTERS, Line

_INSIDE_QUOTES = r'(?:[^"]++|"")*+'
_CELL = rf'(?:"{_INSIDE_QUOTES}"|[^"\t\r\n]*+)'
_CELLS = re.compile(rf"\t({_CELL})")
_WELL_QUOTED = re.compile(rf"{_CELL}(?:\t{_CELL})*+")
_ENDS_IN_QUOTES = re.compile(rf'(?:{_CELL}\t)*+"{_INSIDE_QUOTES}')
_CONVINCING_LINES = 1000  # this many full rows in a row are not the inside of one cell


class TabbedRecords:
    """Quotes count as quoting only in a record that a spreadsheet could have written just so."""

    def __init__(self, lines: Iterable[Line], width: int = 0, has_strays: bool = False) -> None:
        self.has_strays = has_strays  # some quote in the file can't be quoting
        self._lines = iter(lines)
        self._put_back: deque[Line] = deque()
        self._width = width  # of the rows around the one being read
        self._at_top = True
        self._quotes_all_text = False

    def __iter__(self) -> Iterator[Record]:
        while first := self._next_line():
            number, text = first
            cells = text.rstrip("\r\n").split("\t")
            if '"' in text:
                lines = self._until_quotes_close(first)
                if unquoted := self._unquote([text for _, text in lines]):
                    cells = unquoted
                else:
                    self._put_back.extendleft(reversed(lines[1:]))
            if len(cells) > 1:
                self._width = len(cells)
            self._at_top = self._at_top and len(cells) < self._width
            yield Record(number, cells)

    def _next_line(self) -> Line | None:
        return self._put_back.popleft() if self._put_back else next(self._lines, None)

    def _is_full_row(self, text: str) -> bool:
        return text.count("\t") + 1 == self._width

    def _until_quotes_close(self, first: Line) -> list[Line]:
        lines, size, full_rows = [first], 0, 0
        is_open = bool(_ENDS_IN_QUOTES.fullmatch(first[1]))
        while is_open and size < MAX_CHARACTERS and full_rows < _CONVINCING_LINES and (line := self._next_line()):
            lines.append(line)
            size += len(line[1])
            full_rows = full_rows + 1 if self._is_full_row(line[1]) else 0
            is_open = bool(_ENDS_IN_QUOTES.fullmatch(f'"{line[1]}'))
        return lines

    def _unquote(self, lines: list[str]) -> list[str] | None:
        text = "".join(lines).rstrip("\r\n")
        if not _WELL_QUOTED.fullmatch(text):
            self.has_strays = True
            return None
        cells = _CELLS.findall(f"\t{text}")
        inner = [cell[1:-1] for cell in cells if cell.startswith('"')]
        all_quoted = len(inner) == len(cells) and not self.has_strays
        if all_quoted and self._at_top and len(lines) == 1:
            self._quotes_all_text = True
        fits = len(cells) == self._width and (len(lines) == 1 or all_quoted)
        if not fits and all(self._is_full_row(line) for line in lines if line.strip("\r\n")):
            self.has_strays = True  # a quotation that opens in one cell and closes in a later one
            return None
        reasons = '"\t\r\n' if self.has_strays else '"\t\r\n,;'  # Excel also quotes the list separator
        if not self._quotes_all_text and not any(mark in cell for cell in inner for mark in reasons):
            return None
        return [cell[1:-1].replace('""', '"') if cell.startswith('"') else cell for cell in cells]
