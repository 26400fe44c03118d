"""Where a command's one result goes."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from mirada.cli.flags import OutputFlags
from mirada.cli.terminal import show
from mirada.storage import new_file


@contextmanager
def opened(output: OutputFlags) -> Iterator[TextIO]:
    """Open it before the work starts, so that a file that is in the way is refused at once."""
    if output.out is None:
        yield sys.stdout
    else:
        with (
            new_file(output.out, output.overwrite) as path,
            path.open("w", encoding="utf-8", errors="backslashreplace") as file,
        ):
            yield file


def plain(value: Any) -> Any:
    """A result as JSON's own types."""
    if hasattr(value, "_asdict") or hasattr(value, "__dataclass_fields__"):
        return plain(value._asdict() if hasattr(value, "_asdict") else vars(value))
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return (
        [plain(item) for item in value]
        if isinstance(value, list | tuple)
        else getattr(value, "tolist", lambda: value)()
    )


def show_json(value: Any, to: TextIO) -> None:
    show(json.dumps(plain(value), ensure_ascii=False) + "\n", to)


def aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
