"""Reading JSON, and writing files so that a failure never leaves half of one."""

import json
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mirada.errors import CheckpointError, InputError, first_line


def parse_settings(data: bytes, name: str) -> dict[str, Any]:
    """One of a checkpoint's JSON files."""
    try:
        settings = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{name} is damaged: {first_line(error)}") from None
    if not isinstance(settings, dict):
        raise CheckpointError(f"{name} is damaged: it should hold a JSON object")
    return settings


def check_target(path: Path, overwrite: bool) -> None:
    """Refuse before the work is done, not after."""
    occupied = any(path.iterdir()) if path.is_dir() else path.is_file()
    if occupied and not overwrite:
        raise InputError(f"{path} already exists; choose another name, or ask to overwrite it")


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A free name beside `path` to write under. Whatever is still there at the end is removed."""
    path = path.resolve()
    temporary = path.parent / f".{path.stem}.{secrets.token_hex(4)}.partial{path.suffix}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"Can't write {path}: {first_line(error)}") from None
    finally:
        if temporary.is_dir():
            shutil.rmtree(temporary, ignore_errors=True)
        elif temporary.exists():
            temporary.unlink()


@contextmanager
def new_file(path: Path, overwrite: bool) -> Iterator[Path]:
    """Write to the path that this yields; it becomes `path` if the block ends well."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; give the name of a file")
    if path.exists() and not path.is_file():  # a pipe or a device can't be replaced, only written to
        yield path
        return
    check_target(path, overwrite)
    with staged(path) as temporary:
        yield temporary
        temporary.replace(path.resolve())
