"""One value as text, for a model or for a file."""

import base64
import datetime
import itertools
import json
import math
import re
import unicodedata
from array import array
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

_NUMBER = re.compile(r"[+-]?(\d+([., \u00a0\u202f]\d+)*|[.,]\d+)([eE][+-]?\d+)?( ?[%€])?")
_FORMULA_START = re.compile(r"'*[=+\-@\t\r]")  # apostrophes too, so that guarding can be undone exactly
_RUN_OF_MARKS = re.compile(r"([^\w\s]{256})")  # normalising sorts a run of accents in n² time, so long runs are cut


class Unusable(str):
    """What a spreadsheet's cell holds in place of a value: an error, or a formula that was never calculated."""


class WrittenNumber(float):
    """A JSON number that a float would spell another way, such as 1.10 or one of thirty digits."""

    text: str

    def __str__(self) -> str:
        return self.text

    @property
    def is_exact(self) -> bool:
        try:
            return Decimal(self.text) == Decimal(repr(self))
        except ArithmeticError:  # an exponent that is too long even for a Decimal
            return False


def read_number(text: str) -> float:
    if repr(number := float(text)) != text:
        number = WrittenNumber(number)
        number.text = text
    return number


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def is_number(value: Any) -> bool:
    return (
        bool(_NUMBER.fullmatch(value.strip())) if isinstance(value, str) else type(value) in (int, float, WrittenNumber)
    )


def guard(text: str) -> str:
    """An apostrophe in front stops a spreadsheet from running the text as a formula."""
    return f"'{text}" if _needs_guard(text) else text


def unguard(text: str) -> str:
    return text[1:] if text.startswith("'") and _needs_guard(text[1:]) else text


def _needs_guard(text: str) -> bool:
    return bool(_FORMULA_START.match(text)) and not _NUMBER.fullmatch(text)


def is_utf8(data: bytes) -> bool:
    return data.decode(errors="replace").encode() == data


def as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bool | list | dict):
        return as_json(value)
    if isinstance(value, bytes):
        return (value if is_utf8(value) else base64.b64encode(value)).decode()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())  # a spreadsheet keeps a date as its midnight
    return str(value)


_ENCODER = json.JSONEncoder(ensure_ascii=False, default=as_text)
_SPELT_HERE = {WrittenNumber, dict, list}  # the encoder would write a WrittenNumber in any of these as a float


def as_json(value: Any) -> str:
    if isinstance(value, WrittenNumber):
        return value.text
    if isinstance(value, dict) and not _SPELT_HERE.isdisjoint(map(type, value.values())):
        return "{" + ", ".join(f"{as_json(str(key))}: {as_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list) and not _SPELT_HERE.isdisjoint(map(type, value)):
        return "[" + ", ".join(map(as_json, value)) + "]"
    return _ENCODER.encode(value)


def as_input(value: Any, *, strip: bool = True) -> str:
    """The same text whichever system saved it: tokenizers tell apart the forms of accents, spaces and line ends."""
    if isinstance(value, float) and math.isnan(value):  # how a data frame spells an empty cell
        return ""
    parts = _RUN_OF_MARKS.split(text) if len(text := as_text(value)) > 4096 else [text]
    text = "".join([unicodedata.normalize("NFC", part) for part in parts])
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\u00a0", " ").replace("\u202f", " ")
    return text.strip() if strip or text.isspace() else text


def places_in_cell(value: Any, *, strip: bool = True) -> Sequence[int]:
    """Where in the cell each character of `as_input`'s text comes from, and then where the last one ends."""
    text = as_text(value)
    if as_input(text, strip=strip) == text:
        return range(len(text) + 1)
    first, last = (len(text) - len(text.lstrip()), len(text.rstrip())) if strip or text.isspace() else (0, len(text))
    starts = [at for at in range(first, last) if at == first or not _joins_previous(text, at)]
    places = array("L")
    for start, end in itertools.pairwise([*starts, last]):
        length = 1 if text[start:end].isspace() else len(as_input(text[start:end], strip=False))
        places.extend(min(start + offset, end - 1) for offset in range(length))
    places.append(last)
    return places


def _joins_previous(text: str, at: int) -> bool:
    """An accent, the rest of a Korean syllable, or the second half of a Windows line end."""
    return (
        unicodedata.category(text[at])[0] == "M" or "\u1160" <= text[at] <= "\u11ff" or text[at - 1 : at + 1] == "\r\n"
    )


def plain(result: Any) -> Any:
    """A result in JSON's own types, with nothing in place of NaN."""
    if type(result) in (str, int):  # most are
        return result
    if hasattr(result, "dtype"):
        if result.dtype.kind == "f":
            result = result.astype(str).astype(float)  # float32's shortest digits: 0.1, not 0.10000000149
        result = result.tolist()
    if isinstance(result, float):
        return result if math.isfinite(result) else None
    if isinstance(result, dict):
        return {key: plain(value) for key, value in result.items()}
    if isinstance(result, list | tuple):
        return [plain(value) for value in result]
    return result
