"""Data that a program holds: a DataFrame, a `datasets` object, a list of dicts or a dict of columns.

It is copied to JSON Lines, so that it is read and checked exactly as a file is. Each library's objects are known by
their methods, and none is imported.
"""

import datetime
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

from mirada.errors import InputError
from mirada.tables.cells import as_text, is_utf8, plain
from mirada.tables.columns import unique

Data = str | os.PathLike[str] | Iterable[Any]
KINDS = "a path, a DataFrame, a Dataset or a list of dicts"
MISSING = ("NAType", "NaTType")  # pandas' empty cells
SPELT_OUT = (datetime.date, datetime.time, datetime.timedelta, Decimal, UUID)


def is_in_memory(data: Any) -> bool:
    return data is not None and not isinstance(data, str | os.PathLike)


def write_rows(data: Any, name: str, path: Path) -> None:
    """The same rows always give the same bytes, whatever holds them. `name` is what the user knows them as."""
    with path.open("w", encoding="ascii", newline="\n") as file:
        for number, row in enumerate(_rows(data, name)):
            if isinstance(row, str) and number == 0 and os.path.isfile(row):  # noqa: PTH113 (a long text is no error)
                raise InputError(f"{name} seems to be a list of files; give one file, or their folder")
            if not isinstance(row := {"text": row} if isinstance(row, str) else row, Mapping):
                raise InputError(
                    f"{_place(name, number)}: expected a dict with a key for each column, not {_kind(row)}"
                )
            try:
                file.write(json.dumps(_json(row)) + "\n")
            except (InputError, RecursionError) as error:
                cause = error if isinstance(error, InputError) else "it is nested too deeply"
                raise InputError(f"{_place(name, number)}: {cause}") from None
        if not file.tell():
            raise InputError(f"{name} has no rows")


def renamed(message: str, path: Path, name: str) -> str:
    """About the user's rows, and not about their copy at `path`."""
    about_line = re.escape(f"{path}, line ") + r"(\d+)"
    return re.sub(about_line, lambda found: _place(name, int(found[1]) - 1), message).replace(str(path), name)


@contextmanager
def blaming_the_rows(path: Path, name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.args = (renamed(str(error), path, name),)
        raise


def _place(name: str, number: int) -> str:
    return f"{name}, row {number} (counting from 0)"


def _rows(data: Any, name: str) -> Iterable[Any]:
    if isinstance(data, Mapping):
        return _from_columns(data, name)
    if hasattr(data, "itertuples"):  # pandas, whose columns may be named `features` and so on
        columns = unique(map(str, data.columns))
        return (dict(zip(columns, row, strict=True)) for row in data.itertuples(index=False, name=None))
    if _is_dataset(data):
        return (_with_class_names(row, data.features) for row in data.with_format(None))
    if hasattr(data, "iter_rows"):  # Polars
        return data.iter_rows(named=True)
    if hasattr(data, "to_pylist"):  # Arrow
        return data.to_pylist()
    if not _is_series(data):
        raise InputError(f"{name} must be {KINDS}, not {_kind(data)}")
    return data


def _is_series(data: Any) -> bool:
    """A set has no fixed order, and an array without dimensions is one number."""
    is_other = isinstance(data, str | bytes | Mapping | set | frozenset) or getattr(data, "ndim", 1) == 0
    return isinstance(data, Iterable) and not is_other


def _is_dataset(data: Any) -> bool:
    return hasattr(data, "with_format") and hasattr(data, "features")


def _from_columns(columns: Mapping[Any, Any], name: str) -> Iterable[dict[Any, Any]]:
    if any(_is_dataset(each) or hasattr(each, "itertuples") for each in columns.values()):
        splits = list(map(str, columns))
        raise InputError(f"{name} holds the splits {', '.join(splits)}; give one, as in {name}[{splits[0]!r}]")
    lengths = {len(x) if hasattr(x, "__len__") and _is_series(x) else None for x in columns.values()}
    if len(lengths) > 1 or None in lengths:
        raise InputError(f"{name} is a dict, so its values must be columns: lists that are all as long")
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def _with_class_names(value: Any, feature: Any) -> Any:
    """A Dataset stores labels and tags as numbers, with their names beside them, and -1 where there is no label."""
    if isinstance(value, dict) and isinstance(feature, Mapping):
        return {key: _with_class_names(each, feature.get(key)) for key, each in value.items()}
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [_with_class_names(each, feature.feature) for each in value]
    if isinstance(value, int) and hasattr(feature, "int2str"):
        return feature.int2str(value) if value >= 0 else None
    return value


def _json(value: Any, column: str | None = None) -> Any:
    if value is None or type(value).__name__ in MISSING:
        return None
    if isinstance(value, str | int | float):
        return plain(value)
    if isinstance(value, Mapping):
        return {str(key): _json(each, column or str(key)) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_json(each, column) for each in value]
    if isinstance(value, SPELT_OUT) or (isinstance(value, bytes) and is_utf8(value)):
        return as_text(value)
    if hasattr(value, "tolist"):  # an array, a tensor, or one of their numbers
        return _json(plain(value) if hasattr(getattr(value, "dtype", None), "kind") else value.tolist(), column)
    advice = "drop that column, and give any pictures as a folder of files"
    raise InputError(f"the column {column!r} holds {_kind(value)}, which is not text, a number or a list; {advice}")


def _kind(value: Any) -> str:
    return f"a value of the type {type(value).__name__}"
