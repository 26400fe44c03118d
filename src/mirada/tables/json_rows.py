"""JSON Lines, and a JSON array of objects."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from mirada.errors import InputError, first_line
from mirada.tables.cells import read_number
from mirada.tables.columns import MAX_COLUMNS, choose, count_named, inputs_of
from mirada.tables.rows import Column, Row, Table
from mirada.tables.source import MAX_CHARACTERS, Line, Peeked, Source

MAX_DEPTH = 100
UNREADABLE = "unreadable_line"  # the column that keeps a bad line's text

_DECODER = json.JSONDecoder(parse_float=read_number)
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


class Item(NamedTuple):
    line: int
    cells: dict[str, Any]
    problem: str | None = None


def json_table(source: Source, wanted: Sequence[Column]) -> Table:
    items: Iterable[Item]
    if source.is_file:  # a first pass finds the keys that only later lines have
        items = _items(source)
    else:
        items = Peeked(_items(source), lambda item: count_named(wanted, item.cells) >= max(len(wanted), 1))
    keys: dict[str, Any] = {}
    fault = items.fault if isinstance(items, Peeked) else None
    try:
        for item in items.head if isinstance(items, Peeked) else items:
            if item.problem and not keys:
                fault = source.error(item.line, item.problem)
            keys.update(dict.fromkeys(item.cells))
            if len(keys) > MAX_COLUMNS:
                break
    except InputError as error:  # it is raised again in its turn
        fault = error
    if len(keys) > MAX_COLUMNS:
        raise InputError(f"{source.name} has more than {MAX_COLUMNS:,} different keys, which is the limit")
    names = [key for key in keys if key != UNREADABLE]
    if not names:
        raise fault or InputError(f"{source.name} is empty")
    chosen = choose(wanted, names, source.name, names[0] if len(names) == 1 else None)
    rows = (_row(item, chosen, wanted) for item in (_items(source) if source.is_file else items))
    return Table("jsonl", names + [UNREADABLE] * (UNREADABLE in keys), chosen, rows, source.progress)


def _row(item: Item, chosen: list[str], wanted: Sequence[Column]) -> Row:
    inputs, problem = inputs_of(item.cells, chosen, wanted), item.problem
    if any(_HALF_CHARACTER.search(text) for text in inputs):
        inputs, problem = ("",) * len(chosen), "its text holds half of a character (a lone \\ud800 to \\udfff escape)"
    return Row(item.line, item.cells, inputs, problem)


def _items(source: Source) -> Iterator[Item]:
    pieces = itertools.dropwhile(lambda piece: not piece[1].strip(), source.pieces())
    for number, start in itertools.islice(pieces, 1):
        text = itertools.chain([(number, start)], pieces)
        if start.strip() == "{":
            raise source.error(number, "a JSON object spans several lines; give one object a line, or an array of them")
        if start.lstrip().startswith("["):
            yield from _array_items(source, text)
        else:
            yield from (_line_item(number, line.strip()) for number, line in source.lines(text) if line.strip())


def _line_item(number: int, text: str) -> Item:
    try:
        return _item(number, _DECODER.decode(text), text)
    except (ValueError, RecursionError) as error:
        return Item(number, {UNREADABLE: text}, _cause(error))


def _cause(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return _TOO_DEEP
    reason = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else first_line(error)
    return f"it is not valid JSON ({reason})"


def _item(number: int, value: Any, text: str) -> Item:
    if isinstance(value, str):
        return Item(number, {"text": value})
    if not isinstance(value, dict):
        return Item(number, {UNREADABLE: text}, "it is not a JSON object")
    if text.count("[") + text.count("{") > MAX_DEPTH and _is_too_deep(value):
        return Item(number, {UNREADABLE: text}, _TOO_DEEP)
    return Item(number, value)


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        inside = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        level = [child for child in inside if isinstance(child, dict | list)]
    return bool(level)


def _array_items(source: Source, pieces: Iterator[Line]) -> Iterator[Item]:
    """The standard decoder, given one element at a time, so that the array is never in memory."""
    pending, number = "", 0

    def skip(marks: str) -> str:
        """Drop space and these marks; gives the next character, or "" at the end."""
        nonlocal pending, number
        while not (rest := pending.lstrip(f" \t\r\n{marks}")) and (piece := next(pieces, None)):
            number, pending = piece
        number += pending.count("\n", 0, len(pending) - len(rest))
        pending = rest
        return rest[:1]

    def extend() -> bool:
        nonlocal pending
        before = len(pending)
        for _, piece in pieces:
            pending += piece
            if before < 2**12 or len(pending) > 2 * before:  # doubling keeps a long element from taking n² time
                break
        return len(pending) > before

    skip("")
    pending = pending[1:]
    while (mark := skip(",")) != "]":
        if not mark:
            raise source.error(number, "the JSON array is never closed")
        while True:
            try:
                value, end = _DECODER.raw_decode(pending)
                break
            except (ValueError, RecursionError) as error:
                if len(pending) > MAX_CHARACTERS or not extend():
                    limit = f", or longer than {MAX_CHARACTERS:,} characters" * (len(pending) > MAX_CHARACTERS)
                    raise source.error(number, _cause(error) + limit) from None
        yield _item(number, value, pending[:end])
        number += pending.count("\n", 0, end)
        pending = pending[end:]
    pending = pending[1:]
    if skip(""):
        raise source.error(number, "more follows the JSON array; give one object a line, or one array of them")
