"""Rows as bytes, one class for each output format."""

import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mirada.errors import InputError
from mirada.tables.cells import as_json, as_text, guard, plain
from mirada.tables.columns import unique
from mirada.tables.rows import Dialect, Row


class Encoder:
    """`start`, each `row` and `end` are written one after another; then `finish` makes the file out of them."""

    def start(self, columns: Sequence[str], added: Sequence[str]) -> bytes:
        self.columns, self.added = list(columns), list(added)
        self._known = set(columns)
        return b""

    def row(self, row: Row, results: list[Any]) -> bytes:
        raise NotImplementedError

    def end(self) -> bytes:
        return b""

    def finish(self, written: Path, rows: int) -> None:
        pass

    def flat(self, row: Row, results: list[Any]) -> list[Any]:
        """A value for each column of the header."""
        cells = [row.cells.get(column) for column in self.columns]
        if late := [key for key in row.cells if key not in self._known]:
            if row.problem is None or not cells or cells[0] is not None:
                raise InputError(
                    f"Line {row.line} has a key, {late[0]!r}, that the header already written lacks; "
                    "write JSON Lines, or read from a file instead of a pipe"
                )
            cells[0] = row.cells[late[0]]
        return cells + plain(results)


def _utf8(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # JSON and file names can hold lone surrogates


class TextEncoder(Encoder):
    def __init__(self, keep_lines: bool) -> None:
        self._keep_lines = keep_lines

    def row(self, row: Row, results: list[Any]) -> bytes:
        texts = [as_text(result) for result in plain(results)]
        if not self._keep_lines:
            texts = [" ".join(text.replace("\t", " ").splitlines()) for text in texts]
        return _utf8(("\t".join(texts) if any(texts) else "") + "\n")


class DelimitedEncoder(Encoder):
    def __init__(self, dialect: Dialect, bom: bool) -> None:
        self._dialect, self._bom = dialect, "\ufeff" * bom
        # A Spanish Excel splits any CSV at its semicolons, and what follows one could be a formula.
        others = "" if dialect.delimiter == "\t" else "\t;"
        self._needs_quotes = re.compile(f'["\r\n{others}{re.escape(dialect.delimiter)}]')

    def start(self, columns: Sequence[str], added: Sequence[str]) -> bytes:
        super().start(columns, added)
        return _utf8(self._bom + self._line([*columns, *added]))

    def row(self, row: Row, results: list[Any]) -> bytes:
        return _utf8(self._line(self.flat(row, results)))

    def _line(self, values: list[Any]) -> str:
        texts = [
            str(value).replace(".", self._dialect.decimal) if isinstance(value, float) else guard(as_text(value))
            for value in values
        ]
        # With tabs and line breaks both inside cells, only full quoting tells a TSV row from several unquoted ones.
        joined = "".join(texts)
        quote_all = self._dialect.delimiter == "\t" and "\t" in joined and ("\n" in joined or "\r" in joined)
        cells = (
            '"' + text.replace('"', '""') + '"' if quote_all or self._needs_quotes.search(text) else text
            for text in texts
        )
        return self._dialect.delimiter.join(cells) + "\n"


class JsonLinesEncoder(Encoder):
    def row(self, row: Row, results: list[Any]) -> bytes:
        added = unique(self.added, row.cells)  # in a pipe, any line may bring a new key
        return _utf8(as_json(row.cells | dict(zip(added, plain(results), strict=True))) + "\n")


class JsonArrayEncoder(JsonLinesEncoder):
    _separator = b"\n"

    def start(self, columns: Sequence[str], added: Sequence[str]) -> bytes:
        return super().start(columns, added) + b"["

    def row(self, row: Row, results: list[Any]) -> bytes:
        data = self._separator + super().row(row, results)[:-1]
        self._separator = b",\n"
        return data

    def end(self) -> bytes:
        return b"\n]\n"


class NpyEncoder(Encoder):
    _width = 0
    _waiting = 0  # empty rows that came before the width was known

    def start(self, columns: Sequence[str], added: Sequence[str]) -> bytes:
        return super().start(columns, added) + self._header(0)

    def row(self, row: Row, results: list[Any]) -> bytes:
        import numpy as np

        vectors = [result for result in results if isinstance(result, np.ndarray)]
        if not vectors and all(result is None or result == "" for result in results):
            self._waiting += not self._width
            return np.full(self._width, np.nan, "<f4").tobytes()
        if len(vectors) != 1 or vectors[0].ndim != 1 or self._width not in (0, len(vectors[0])):
            raise InputError("A .npy file holds one vector a row, all of one length; write .csv or .jsonl instead")
        self._width = len(vectors[0])
        gap, self._waiting = np.full(self._waiting * self._width, np.nan, "<f4"), 0
        return gap.tobytes() + vectors[0].astype("<f4").tobytes()

    def finish(self, written: Path, rows: int) -> None:
        with written.open("r+b") as file:
            file.write(self._header(rows))

    def _header(self, rows: int) -> bytes:
        """Padded by NumPy to the same length for any shape."""
        from numpy.lib.format import write_array_header_1_0

        header = io.BytesIO()
        write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (rows, self._width)})
        return header.getvalue()
