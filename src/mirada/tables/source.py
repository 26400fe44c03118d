"""A file or a pipe as numbered lines of text."""

import codecs
import io
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Generic, TypeVar

from mirada.errors import InputError, first_line

MAX_CHARACTERS = 10_000_000  # in a line, a cell or a record
HEAD_ROWS = 50  # how far down a header is looked for

_PIECE = 2**16
_BINARY_STARTS = ("%PDF-", "PK\x03\x04", "PAR1\x15")

# Text is decoded a block at a time. Marking bad bytes, in place of raising, spares the good lines before them.
_UNDECODABLE = "\udfff"
codecs.register_error("mirada.mark", lambda error: (_UNDECODABLE, getattr(error, "end", 0)))

Line = tuple[int, str]
T = TypeVar("T")


class Source:
    def __init__(self, binary: BinaryIO, name: str, encoding: str | None, size: int | None) -> None:
        self.name = name
        self.is_file = size is not None  # so it can be read twice, and reading ahead never waits
        self._size = size
        self._encoding = encoding
        try:
            self.text = io.TextIOWrapper(binary, encoding or "utf-8-sig", errors="mirada.mark", newline="")
        except (LookupError, ValueError):
            raise InputError(f"Unknown encoding {encoding!r}; the usual ones are utf-8, cp1252 and utf-16") from None

    def progress(self) -> float | None:
        if self._size is None:
            return None
        return 1.0 if self.text.closed or not self._size else min(1.0, self.text.buffer.tell() / self._size)

    def error(self, line: int, cause: str) -> InputError:
        return InputError(f"{self.name}, line {line}: {cause}")

    def too_long(self, line: int, what: str) -> InputError:
        return self.error(line, f"{what} is longer than the limit of {MAX_CHARACTERS:,} characters")

    def pieces(self) -> Iterator[Line]:
        """Lines with their ends, the long ones in several pieces. A file starts again from the top."""
        number, previous = 1, ""
        try:
            if self.is_file:
                self.text.seek(0)
            while piece := self.text.readline(_PIECE):
                if not previous:
                    piece = piece.removeprefix("\ufeff")
                    if piece.startswith(_BINARY_STARTS) or "\0" in piece.rstrip("\0\r\n"):
                        raise InputError(f"{self.name} is not a text file, unless it needs --encoding utf-16")
                if _UNDECODABLE in piece:
                    raise UnicodeError
                if not (piece == "\n" and previous.endswith("\r")):  # a line end split between two pieces
                    yield number, piece
                    number += piece.endswith(("\n", "\r"))
                previous = piece
        except UnicodeError:
            advice = "pass --encoding with the file's encoding, such as cp1252 (Excel on Windows) or utf-16"
            raise self.error(number, f"this is not {self._encoding or 'UTF-8'} text; {advice}") from None
        except OSError as error:
            raise self.error(number, first_line(error)) from None

    def lines(self, pieces: Iterable[Line] | None = None) -> Iterator[Line]:
        line = ""
        for number, piece in self.pieces() if pieces is None else pieces:
            line += piece
            if len(line) > MAX_CHARACTERS:
                raise self.too_long(number, "the line")
            if line.endswith(("\n", "\r")):
                yield number, line
                line = ""
        if line:
            yield number, line


@contextmanager
def open_source(path: Path | None, encoding: str | None) -> Iterator[Source]:
    if path is None:
        source = Source(sys.stdin.buffer, "Standard input", encoding, None)
        try:
            yield source
        finally:
            source.text.detach()  # or standard input would be closed with it
        return
    with open_binary(path) as binary:
        yield Source(binary, str(path), encoding, path.stat().st_size if path.is_file() else None)


def open_binary(path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except OSError as error:
        raise InputError(f"Can't read {path}: {first_line(error)}") from None


class Peeked(Generic[T]):
    """A stream whose `head` can be looked at first. A fault in the head waits until the items before it are out."""

    def __init__(self, items: Iterator[T], enough: Callable[[T], bool] | None = None, most: int = HEAD_ROWS) -> None:
        self.head: list[T] = []
        self.fault: InputError | None = None
        self._rest = items
        try:
            for item in itertools.islice(items, most):
                self.head.append(item)
                if enough and enough(item):
                    break
        except InputError as fault:
            if not self.head:
                raise
            self.fault = fault

    def __iter__(self) -> Iterator[T]:
        yield from self.head
        if self.fault:
            raise self.fault
        yield from self._rest
