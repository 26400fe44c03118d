"""Keeping a run's finished rows beside its output, however it ends, and going on from them.

out.partial.csv           the finished rows as a valid file, if the run had the time and the room to save one
out.partial.csv.resume/   the journal, a lock, and the output while it is being written
"""

import itertools
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from mirada.cli import invocation, journal
from mirada.cli.journal import Results
from mirada.cli.partial_files import Finished, not_ours, saved_rows
from mirada.cli.terminal import tell
from mirada.errors import InputError, first_line
from mirada.tables import Row, Table
from mirada.tables.writing import partial_names


class Progress:
    """A run that goes on writes a new journal, which takes the old one's place once it holds more."""

    _file: BinaryIO | None = None

    def __init__(self, partial: Path, saves_partial: bool) -> None:
        self.partial, self._saves_partial = partial, saves_partial
        self.folder = partial.with_name(f"{partial.name}.resume")
        self.journal, self._next_journal = self.folder / "journal.jsonl", self.folder / "next.jsonl"
        self.staging = self.folder / "output"
        self.has_advanced = self._has_caught_up = False

    def saved_at(self) -> int:
        """Or 0, if it holds no rows."""
        return max(map(_modified, (self.partial, self.journal)))

    def finished_rows(self, table: Table, format: str, added: Sequence[str]) -> Finished:
        """Takes from `table` the rows that an earlier run has done. Call it once the model is loaded."""
        job = invocation.current.job()
        with ExitStack() as files:
            entries: Iterator[journal.Entry] = iter(())
            if self.journal.exists():
                earlier, entries = journal.read(files.enter_context(self.journal.open("rb")))
                if difference := invocation.difference(earlier, job):
                    raise not_ours(self._place(), difference)
            self._file = self._next_journal.open("wb", buffering=0)
            self._write(journal.job_line(job))
            if self.saved_at():
                tell(f"Going on from {self._place()}.")
            if self._saves_partial and _modified(self.partial) > _modified(self.journal):
                for row, results in saved_rows(self.partial, format, table, added):
                    yield self._checked(row, next(entries, None)), results
            for entry in entries:
                yield self._checked(next(iter(table), None), entry), entry.results
        self._has_caught_up = True

    def record(self, row: Row, results: Results) -> None:
        self._write(journal.row_line(row, results))
        if results and self._has_caught_up and not self.has_advanced:
            self._close_journal()  # Windows can't rename an open file
            self._next_journal.replace(self.journal)
            self._file, self.has_advanced = self.journal.open("ab", buffering=0), True
            self.partial.unlink(missing_ok=True)

    def partial_name(self) -> Path | None:
        return self.partial if self.has_advanced and self._saves_partial else None

    def stop(self, complete: bool) -> None:
        """Leave only what a later run needs."""
        self._close_journal()
        if complete:
            self.partial.unlink(missing_ok=True)
        if complete or not self.journal.exists():
            shutil.rmtree(self.folder, ignore_errors=True)
            return
        self._next_journal.unlink(missing_ok=True)
        if self.has_advanced and (saved := _modified(self.partial)):
            os.utime(self.journal, ns=(saved, saved))  # so that a later change to the partial file shows

    def _checked(self, row: Row | None, entry: journal.Entry | None) -> Row:
        if row is None:
            raise not_ours(self._place(), "that run had more rows than this input")
        if entry and entry.results and entry.digest != journal.digest(row):
            raise not_ours(self._place(), f"line {row.line} of the input is not what that run read")
        return row

    def _place(self) -> Path:
        return self.partial if self.partial.exists() else self.folder

    def _write(self, data: bytes) -> None:
        while data and self._file:
            data = data[self._file.write(data) :]

    def _close_journal(self) -> None:
        if self._file:
            self._file.close()


@contextmanager
def resumable(out: Path, resume: bool, saves_partial: bool) -> Iterator[Progress]:
    """The newest stopped run's progress, or a place for this one's that disturbs no other."""
    progress, lock = _claim(out, resume, saves_partial)
    complete = False
    try:
        yield progress
        complete = True
    finally:
        lock.release()
        with suppress(OSError):  # it would hide the reason for stopping
            progress.stop(complete)
        if not complete and progress.has_advanced:
            if not progress.partial.exists():
                tell(f"Stopped early; the rows finished so far are kept in {progress.folder}")
            tell("To go on from there, add --resume to the same command.")


def _claim(out: Path, resume: bool, saves_partial: bool) -> tuple[Progress, Any]:
    from filelock import FileLock, Timeout

    stopped = [each for each in _earlier_runs(out, saves_partial) if each.saved_at()]
    newest = [max(stopped, key=Progress.saved_at)] if resume and stopped else []
    places = (Progress(name, saves_partial) for name in partial_names(out))
    for progress in itertools.chain(newest, (each for each in places if not each.saved_at())):
        lock = FileLock(progress.folder / "lock", blocking=False)
        try:
            progress.folder.mkdir(0o700 if out.exists() else 0o777, parents=True, exist_ok=True)  # `out` may be private
            lock.acquire()
            progress.staging.unlink(missing_ok=True)  # what a killed run was writing
            break
        except Timeout:
            if newest:
                raise InputError(f"Another run is still writing {out}") from None
        except OSError as error:
            raise InputError(f"Can't write {out}: {first_line(error)}") from None
    if stopped and not resume:
        tell("Starting again. An earlier run's rows are left as they are; --resume would have gone on from them.")
    return progress, lock


def _earlier_runs(out: Path, saves_partial: bool) -> list[Progress]:
    pattern = re.compile(rf"({re.escape(out.stem)}\.partial(-\d+)?{re.escape(out.suffix)})(\.resume)?")
    folder = out.resolve().parent
    names = {found[1] for file in folder.glob("*.partial*") if (found := pattern.fullmatch(file.name))}
    return [Progress(folder / name, saves_partial) for name in names if not invocation.current.reads(folder / name)]


def _modified(file: Path) -> int:
    try:
        return max(file.stat().st_mtime_ns, 1)
    except OSError:
        return 0
