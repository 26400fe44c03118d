"""What a spreadsheet's number stands for, which only its format tells: an amount, a date, or a code such as 08001."""

import datetime
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from openpyxl.styles.numbers import is_date_format, is_timedelta_format
from openpyxl.utils.datetime import from_excel

_PIECE = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].|.')
_UP_TO = re.compile(r"\[<=(\d{1,15})\]([^;]*);([^;]*)")  # as in Excel's formats for postcodes and telephones


class Code(str):
    """The digits that a cell shows, with its leading zeros."""

    number: int


def formatted(number: int | float, code: str, epoch: datetime.datetime) -> Any:
    if code == "General":
        return number
    if is_date_format(code):
        with suppress(OverflowError, ValueError):  # no date has this number, so it stays a number
            return from_excel(number, epoch, timedelta=is_timedelta_format(code))
    elif 0 <= number < 10**15 and number == int(number):
        if choice := _UP_TO.match(code):
            code = choice[2] if number <= int(choice[1]) else choice[3]
        if pieces := _code_pieces(code):
            shown = Code(_filled(pieces, str(int(number))))
            shown.number = int(number)
            return shown
    return number


@lru_cache(256)
def _code_pieces(code: str) -> list[str]:
    """Nothing, unless the format pads whole numbers with zeros."""
    pieces = [piece for piece in _PIECE.findall(code.split(";")[0]) if not piece.startswith(("[", "_", "*"))]
    return pieces if pieces.count("0") > 1 and not set(pieces) & set(".,%Ee?") else []


def _filled(pieces: list[str], digits: str) -> str:
    """Digits fill the places from the right, and the first place takes those that are left over."""
    first = min(pieces.index(place) for place in "0#" if place in pieces)
    shown = []
    for at, piece in reversed(list(enumerate(pieces))):
        if piece in ("0", "#"):
            taken, digits = (digits, "") if at == first else (digits[-1:], digits[:-1])
            shown.append(taken or piece.replace("#", ""))
        else:
            shown.append(piece.strip('"').removeprefix("\\"))
    return "".join(reversed(shown))
