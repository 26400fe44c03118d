"""Writing rows with their results, so that a failure never loses the finished ones."""

import itertools
import shutil
import signal
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from mirada.errors import InputError, first_line
from mirada.storage import check_target, is_same_file, is_stream, replacing_input, staged
from mirada.tables import encoders
from mirada.tables.columns import unique
from mirada.tables.controls import harmless
from mirada.tables.formats import output_format
from mirada.tables.rows import Dialect, Row, Table, tell


class Place(Protocol):
    """Where a file is while it is being written, and where its finished rows go, if anywhere, should that stop."""

    staging: Path

    def partial_name(self) -> Path | None: ...


class Writer:
    def __init__(self, stream: BinaryIO, encoder: encoders.Encoder, like: Table | None, added: Sequence[str]) -> None:
        self._stream, self._encoder, self._added = stream, encoder, list(added)
        self._done = (0, 0)  # rows and bytes, set together so that an interruption can't part them
        self._started, self._on_terminal = False, stream.isatty()
        self._columns = None if like is None else list(like.columns)
        if self._columns is not None and not self._on_terminal:  # there, notes on loading would follow the header
            self._start(self._columns)

    @property
    def rows(self) -> int:
        return self._done[0]

    def write(self, row: Row, results: Mapping[str, Any]) -> None:
        """`results` uses the names in `added`; one that is missing is an empty result."""
        self._start(list(row.cells))
        self._append(self._encoder.row(row, [results.get(name) for name in self._added]), rows=1)

    def flush(self) -> None:
        self._stream.flush()

    def _start(self, columns: list[str]) -> None:
        if not self._started:
            columns = columns if self._columns is None else self._columns
            self._append(self._encoder.start(columns, unique(self._added, columns)))
            self._started = True

    def _append(self, data: bytes, rows: int = 0) -> None:
        data, sent = harmless(data.decode()).encode() if self._on_terminal else data, 0
        while sent < len(data):
            sent += self._stream.write(data[sent:])
        self._done = (self._done[0] + rows, self._done[1] + len(data))

    def _end(self) -> None:
        self._start([])
        self._append(self._encoder.end())
        self.flush()

    def _complete(self, written: Path) -> None:
        """Make a valid file of the rows that were written whole."""
        self._stream.seek(self._stream.truncate(self._done[1]))
        self._end()
        self._stream.close()
        self._encoder.finish(written, self.rows)


@contextmanager
def write_table(
    target: Path | None,
    *,
    like: Table | None,
    added: Sequence[str],
    format: str | None = None,
    overwrite: bool = False,
    place: Place | None = None,
) -> Iterator[Writer]:
    """A writer to a file or, for None, to standard output. Without `like`, the first row's cells give the columns."""
    format = output_format(target, format, like.format if like else "text")
    if target is None or is_stream(target):
        yield from _to_stream(target, format, like, added)
        return
    in_place = like is not None and is_same_file(target, like.source)
    if like and in_place and (lost := "its text" if format in ("text", "npy") else like.left_out()):
        raise replacing_input(target, lost)
    encoder = _encoder(format, like, to_file=True, sheet=like.sheet if like and in_place else None)
    yield from _to_file(target, encoder, like, added, overwrite, place)


def _to_stream(target: Path | None, format: str, like: Table | None, added: Sequence[str]) -> Iterator[Writer]:
    if format in ("xlsx", "parquet", "npy"):
        raise InputError(f"The {format} format needs a file; name one with --out")
    sys.stdout.flush()
    try:
        with target.open("wb") if target else nullcontext(sys.stdout.buffer) as stream:
            writer = Writer(stream, _encoder(format, like, to_file=False), like, added)
            try:
                yield writer
            finally:
                writer._end()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"Can't write {target or 'the output'}: {first_line(error)}") from None


def _to_file(
    target: Path,
    encoder: encoders.Encoder,
    like: Table | None,
    added: Sequence[str],
    overwrite: bool,
    place: Place | None,
) -> Iterator[Writer]:
    if target.is_dir():
        raise InputError(f"{target} is a folder; give the name of a file")
    check_target(target, overwrite)
    # Unbuffered, so that the rows counted as written are there even if the disk then fills.
    with staged(target, place.staging if place else None) as written, written.open("wb", buffering=0) as stream:
        writer = Writer(stream, encoder, like, added)
        tried = complete = False

        def finish() -> None:
            nonlocal tried, complete
            with _uninterrupted():
                tried = True
                writer._complete(written)
                if target.exists():
                    shutil.copymode(target, written)
                complete = True

        if target.exists():
            written.chmod(0o600)  # until it gets the target's mode, which may be private
        try:
            yield writer
            finish()
            check_target(target, overwrite)  # it may have appeared during a long run
            written.replace(target.resolve())
        except BaseException:
            partial = place.partial_name() if place else next(n for n in partial_names(target) if not n.exists())
            if partial and writer.rows and written.exists():
                with suppress(OSError):  # with no room to save it, the reason for stopping is what matters
                    if not tried:
                        finish()
                    if complete:
                        written.replace(partial)
                        tell(f"Stopped early; the rows finished so far ({writer.rows:,}) are in {partial}")
            raise


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """A large workbook takes seconds to save, and an impatient second Ctrl-C would cut that short."""
    is_main = threading.current_thread() is threading.main_thread()  # no other thread gets signals
    previous = {each: signal.signal(each, signal.SIG_IGN) for each in (signal.SIGINT, signal.SIGTERM) if is_main}
    try:
        yield
    finally:
        for each, handler in previous.items():
            signal.signal(each, handler)


def partial_names(target: Path) -> Iterator[Path]:
    for number in itertools.count(1):
        yield target.resolve().with_name(f"{target.stem}.partial{f'-{number}' * (number > 1)}{target.suffix}")


def _encoder(format: str, like: Table | None, *, to_file: bool, sheet: str | None = None) -> encoders.Encoder:
    dialect = like.dialect if like else Dialect()
    match format:
        case "csv":
            if like and like.format == "tsv":
                dialect = Dialect()
            return encoders.DelimitedEncoder(dialect, bom=to_file)  # Excel needs the BOM to show accents
        case "tsv":
            return encoders.DelimitedEncoder(Dialect("\t"), bom=False)
        case "jsonl":
            return encoders.JsonLinesEncoder()
        case "json":
            return encoders.JsonArrayEncoder()
        case "npy":
            return encoders.NpyEncoder()
        case "parquet":
            from mirada.tables.parquet_encoder import ParquetEncoder

            return ParquetEncoder(like)
        case "xlsx":
            from mirada.tables.workbook_encoder import WorkbookEncoder

            return WorkbookEncoder(like, sheet or "Results")
    return encoders.TextEncoder(keep_lines=like is not None and like.whole)
