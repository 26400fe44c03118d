"""A run's folder: the best model so far, and beside it all that it takes to go on.

training.json   the settings, a fingerprint of the data, the best scores, and whether the run has ended
metrics.jsonl   a line for each step and for each validation
.training/      checkpoints, tokenised data and a copy of any data that came from memory, until the run ends
"""

import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mirada.checkpoints.checkpoint import move_into_place
from mirada.checkpoints.weight_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from mirada.errors import CheckpointError, InputError
from mirada.evaluation.in_memory import write_rows
from mirada.storage import as_path, new_file, parse_settings, staged
from mirada.training.settings import CHANGEABLE, FORMAT, PATHS, ROUNDED, Settings, flag

WORK, ROWS = ".training", "rows"
SAMPLED_BLOCKS, BLOCK_BYTES = 256, 2**20  # a file that is longer than these together is fingerprinted from samples


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.work, self.log = path, path / WORK, path / "metrics.jsonl"
        self.checkpoints, self.candidate = self.work / "checkpoints", self.work / "candidate"
        self.rows = self.work / ROWS
        self._record = path / "training.json"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """A run that fails before its first step leaves nothing behind."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file; a model is saved as a folder")
        existed = self.path.exists()
        self.work.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.work / "lock").acquire(blocking=False)
        except Timeout:
            raise InputError(f"Another run is training in {self.path}; choose another --out") from None
        try:
            with lock:
                yield
        finally:
            with suppress(OSError, CheckpointError):
                if not self._record.exists() or self.record()["finished"]:
                    shutil.rmtree(self.work)
                if not existed:
                    self.path.rmdir()

    def record(self) -> dict[str, Any]:
        record = parse_settings(self._record.read_bytes(), str(self._record))
        if (found := record.get("format")) not in range(1, FORMAT + 1):
            raise CheckpointError(f"{self._record} has format {found}, and this Mirada reads up to {FORMAT}")
        if not _is_whole(record):
            raise CheckpointError(f"{self._record} is damaged; start again with --overwrite")
        return record

    def note(self, **facts: Any) -> None:
        self._write(self.record() | facts)

    def keep_rows(self, data: Any, name: str) -> Path:
        """The copy is named after its content, so that other data can't replace what an unfinished run needs."""
        with staged(self.rows / name) as fresh:
            write_rows(data, name, fresh)
            with fresh.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            return fresh.replace(self.rows / f"{name}-{digest[:16]}.jsonl")

    def keep_candidate(self) -> None:
        """Nothing may stay of an earlier model of the other kind, or transformers would load a mixture of the two."""
        is_adapter = (self.candidate / ADAPTER_CONFIG).exists()
        move_into_place(self.candidate, self.path)
        for name in ["config.json"] if is_adapter else [ADAPTER_CONFIG, *ADAPTER_WEIGHTS]:
            (self.path / name).unlink(missing_ok=True)

    def earlier_run(self, resume: bool, overwrite: bool) -> dict[str, Any] | None:
        """The record to go on from. A run that was stopped before it had one starts again."""
        if resume and overwrite:
            raise InputError("--resume and --overwrite can't go together")
        if resume and self._record.exists():
            return self.record()
        ours = (each == self.work or _is_half_written(each) for each in self.path.iterdir())
        if not all(ours) and not overwrite:
            advice = "go on with its run with --resume" if self._record.exists() else "choose another --out"
            raise InputError(f"{self.path} already exists; {advice}, or replace its model with --overwrite")
        return None

    def cache(self, settings: Settings, data: str) -> Path:
        """For what is made from this data under these settings."""
        fixed = {name: value for name, value in settings.given.items() if name not in (*PATHS, *CHANGEABLE, "model")}
        return self.work / f"data-{hashlib.sha256(json.dumps([fixed, data], sort_keys=True).encode()).hexdigest()[:16]}"

    def begin(self, settings: Settings, data: str, resumed: bool) -> None:
        """Only now, with the data checked, does an earlier run give way."""
        cache = self.cache(settings, data)
        kept = {self.work / "lock", self.rows, cache, *[self.checkpoints] * resumed}
        for outdated in {*self.work.iterdir(), *cache.glob(".*.partial")} - kept:
            shutil.rmtree(outdated, ignore_errors=True)
        in_use = {path.name for path in (settings.path, settings.data.valid) if path}
        for copy in [copy for copy in self.rows.glob("*.jsonl") if copy.name not in in_use]:
            copy.unlink()
        for partial in filter(_is_half_written, list(self.path.iterdir())):
            partial.unlink()
        record = self.record() if resumed else {"format": FORMAT, "data": data, "best": None, "finished": None}
        self._write(record | {"settings": _absolute(settings.given)})

    def _write(self, record: dict[str, Any]) -> None:
        with new_file(self._record, overwrite=True) as path:
            path.write_text(json.dumps(record, indent=2))


def rows_name(path: Path) -> str | None:
    """What the user knows this file as, if it is a run's copy of data in memory."""
    return path.name.partition("-")[0] if path.parts[-3:-1] == (WORK, ROWS) else None


def resumed_settings(asked: Settings, record: dict[str, Any]) -> Settings:
    """Those of the earlier run. Its files may have moved, since they are known by their content."""
    earlier = record["settings"]
    for name, value in _absolute(asked.given).items():
        if name not in (*PATHS, *CHANGEABLE) and earlier.get(name) != value:
            was = f"with {flag(name)} {earlier[name]}" if name in earlier else f"without {flag(name)}"
            raise InputError(f"The run began {was}, which --resume can't change; to train its model on, use --from")
    precisions = [earlier.get("precision", "float32"), asked.hardware.precision]
    if precisions[1] not in (None, precisions[0]) and set(precisions) & set(ROUNDED):  # it would be another base model
        raise InputError(
            f"The run began with --precision {precisions[0]}, which --resume can't change to {precisions[1]}"
        )
    return Settings(earlier | asked.given, record["format"])


def fingerprint(paths: Iterable[Path]) -> str:
    """A folder counts by the names and sizes of its files."""
    digest = hashlib.sha256()
    for path in paths:
        if path.is_dir():
            files = sorted(file.relative_to(path) for file in path.rglob("*") if file.is_file())
            shown = (file for file in files if not any(part.startswith(".") for part in file.parts))
            digest.update(ascii([(file.as_posix(), (path / file).stat().st_size) for file in shown]).encode())
            continue
        size = path.stat().st_size
        digest.update(str(size).encode())
        with path.open("rb") as file:
            for start in range(0, size, max(BLOCK_BYTES, size // SAMPLED_BLOCKS)):
                file.seek(start)
                digest.update(file.read(BLOCK_BYTES))
    return digest.hexdigest()


def _is_whole(record: dict[str, Any]) -> bool:
    def has_numbers(part: Any, *names: str) -> bool:
        return isinstance(part, dict) and all(type(part.get(name)) in (int, float) for name in names)

    if not isinstance(record.get("settings"), dict) or not {"data", "best", "finished"} <= record.keys():
        return False
    best, finished = record["best"], record["finished"]
    if best is None:
        return finished is None
    scored = has_numbers(best, "step") and (len(best) == 1 or has_numbers(best, "valid_loss"))
    return scored and (finished is None or has_numbers(finished, "steps", "seconds"))


def _is_half_written(file: Path) -> bool:
    return file.match(".training.*.partial.json") or file.match(".loss.*.partial.png")


def _absolute(given: dict[str, Any]) -> dict[str, Any]:
    """So that a run can be resumed from another working folder."""
    local = [name for name in given if name in PATHS or (name == "model" and as_path(given[name]).is_dir())]
    return given | {name: str(as_path(given[name]).resolve()) for name in local}
