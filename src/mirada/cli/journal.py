"""The record from which a run goes on: a line that describes the job, then a line for each finished row."""

import base64
import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from mirada.errors import InputError
from mirada.tables import Row
from mirada.tables.cells import plain
from mirada.tables.formats import IMAGE_SUFFIXES

FORMAT = 1

Results = dict[str, Any]  # by column; none for a row that failed or was empty


class Entry(NamedTuple):
    digest: str  # of what the model was given
    results: Results


def digest(row: Row) -> str:
    found = hashlib.sha256(ascii(row.inputs).encode())
    for picture in (Path(text) for text in row.inputs if text.lower().endswith(IMAGE_SUFFIXES)):
        with suppress(OSError, ValueError):  # it may be a text that only ends like a picture's name
            if picture.is_file():
                with picture.open("rb") as file:
                    found.update(hashlib.file_digest(file, "sha256").digest())
    return found.hexdigest()[:16]


def job_line(job: dict[str, Any]) -> bytes:
    return _line({"format": FORMAT, "job": job})


def row_line(row: Row, results: Results) -> bytes:
    vectors = {name: value for name, value in results.items() if getattr(value, "ndim", 0) == 1}
    others = plain({name: value for name, value in results.items() if name not in vectors})
    packed = {name: base64.b64encode(vector.astype("<f4").tobytes()).decode() for name, vector in vectors.items()}
    return _line([digest(row), others, packed])


def _line(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


def read(file: BinaryIO) -> tuple[dict[str, Any], Iterator[Entry]]:
    """The job, and its rows."""
    try:
        head = json.loads(file.readline())
        if head["format"] == FORMAT:
            return dict(head["job"]), _entries(file)
        cause = "comes from a newer version of Mirada; upgrade, or"
    except (ValueError, LookupError, TypeError, RecursionError):
        cause = "is damaged;"
    raise InputError(f"{file.name} {cause} leave out --resume to start again")


def _entries(file: BinaryIO) -> Iterator[Entry]:
    import numpy as np

    for line in file:
        try:
            found, others, packed = json.loads(line)
            vectors = {name: np.frombuffer(base64.b64decode(text), "<f4") for name, text in packed.items()}
            entry = Entry(found, others | vectors)
        except (ValueError, TypeError, AttributeError, RecursionError):
            return  # a crash or a full disk cut this line, so the work goes on from here
        yield entry
