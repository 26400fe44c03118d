"""One value as text, for a model or for a file."""

import datetime
import json
import math
import re
import unicodedata
from typing import Any

_NUMBER = re.compile(r"[+-]?(\d+([., \u00a0\u202f]\d+)*|[.,]\d+)([eE][+-]?\d+)?( ?[%€])?")
_FORMULA_START = re.compile(r"'*[=+\-@\t\r]")  # apostrophes too, so that guarding can be undone exactly
_RUN_OF_MARKS = re.compile(r"([^\w\s]{256})")  # normalising sorts a run of accents in n² time, so long runs are cut


class Unusable(str):
    """What a spreadsheet's cell holds in place of a value: an error, or a formula that was never calculated."""


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def is_number(value: Any) -> bool:
    return type(value) in (int, float) or (isinstance(value, str) and bool(_NUMBER.fullmatch(value.strip())))


def guard(text: str) -> str:
    """An apostrophe in front stops a spreadsheet from running the text as a formula."""
    return f"'{text}" if _needs_guard(text) else text


def unguard(text: str) -> str:
    return text[1:] if text.startswith("'") and _needs_guard(text[1:]) else text


def _needs_guard(text: str) -> bool:
    return bool(_FORMULA_START.match(text)) and not _NUMBER.fullmatch(text)


def as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bool | list | dict):
        return as_json(value)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())  # a spreadsheet keeps a date as its midnight
    return str(value)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=as_text)


def as_input(value: Any, *, strip: bool = True) -> str:
    """The same text whichever system saved it: tokenizers tell apart the forms of accents, spaces and line ends."""
    parts = _RUN_OF_MARKS.split(text) if len(text := as_text(value)) > 4096 else [text]
    text = "".join([unicodedata.normalize("NFC", part) for part in parts])
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\u00a0", " ").replace("\u202f", " ")
    return text.strip() if strip or text.isspace() else text


def plain(result: Any) -> Any:
    """A result in JSON's own types, with nothing in place of NaN."""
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
