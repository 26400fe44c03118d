"""Checking paths, reading JSON, and writing files so that a failure never leaves half of one."""

import errno
import json
import os
import platform
import re
import secrets
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from os.path import samestat
from pathlib import Path
from typing import Any

from mirada.errors import CheckpointError, InputError, first_line


def as_path(value: Any) -> Path:
    """A user's path, with ~ expanded. Asking what is there can then no longer fail, and nothing need be there."""
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"Expected a path, not {ascii(value)[:60]}")
    path = Path(os.path.expanduser(value))  # noqa: PTH111 (it leaves a name such as ~draft.csv as it is)
    try:
        path.stat()
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) not in (errno.ENOENT, errno.ENOTDIR):
            raise InputError(f"Can't use the path {str(path)[:200]!r}: {first_line(error)}") from None
    return path


def parse_settings(data: bytes, name: str) -> dict[str, Any]:
    """One of a checkpoint's JSON files."""
    try:
        settings = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{name} is damaged: {first_line(error)}") from None
    if not isinstance(settings, dict):
        raise CheckpointError(f"{name} is damaged: it should hold a JSON object")
    return settings


def is_same_file(path: Path | None, other: Path | str | int | None) -> bool:
    """Whether both lead to one ordinary file, through any links. `other` may be an open file's number."""
    try:
        return path is not None and other is not None and path.is_file() and samestat(path.stat(), os.stat(other))  # noqa: PTH116
    except (OSError, ValueError):
        return False


def is_stream(path: Path) -> bool:
    """A pipe or a device, which can't be replaced, only written to."""
    return path.exists() and not path.is_file() and not path.is_dir()


def replacing_input(path: Path, lost: str = "it") -> InputError:
    return InputError(f"{path} is also the input, and writing there would lose {lost}; choose another name")


def check_target(path: Path, overwrite: bool) -> None:
    """Refuse before the work is done, not after."""
    occupied = any(path.iterdir()) if path.is_dir() else path.is_file()
    if occupied and not overwrite:
        raise InputError(f"{path} already exists; choose another name, or ask to overwrite it")


@contextmanager
def staged(path: Path, name: Path | None = None) -> Iterator[Path]:
    """A free name beside `path` to write under, or the given one. Whatever is still there at the end is removed."""
    path = as_path(path).resolve()
    start, end = f".{path.stem[:40]}.{zlib.crc32(platform.node().encode()):08x}-", f".partial{path.suffix[:16]}"
    temporary = name or path.parent / f"{start}{os.getpid()}-{secrets.token_hex(4)}{end}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(path.parent, start, end)
        yield temporary
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"Can't write {path}: {first_line(error)}") from None
    finally:
        _remove(temporary)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink()


def _remove_abandoned(folder: Path, start: str, end: str) -> None:
    """What a process on this machine was writing for the same file when it was killed."""
    for name in _staged_names(folder):
        if found := re.fullmatch(rf"{re.escape(start)}(\d{{1,9}})-[0-9a-f]{{8}}{re.escape(end)}", name):
            import psutil

            if not psutil.pid_exists(int(found[1])):
                with suppress(OSError):  # it may be another user's
                    _remove(folder / name)


@lru_cache(16)  # or writing many files into one folder would take n² time
def _staged_names(folder: Path) -> list[str]:
    return [path.name for path in folder.glob(".*.partial*")]


@contextmanager
def new_file(path: Path, overwrite: bool) -> Iterator[Path]:
    """Write to the path that this yields; it becomes `path` if the block ends well."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; give the name of a file")
    if is_stream(path):
        yield path
        return
    check_target(path, overwrite)
    with staged(path) as temporary:
        if path.exists():
            temporary.touch(0o600)  # until it gets the mode of the file that it replaces, which may be private
        yield temporary
        if path.exists():
            shutil.copymode(path, temporary)
        temporary.replace(path.resolve())
