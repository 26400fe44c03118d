"""Numbers and lists in a table's cells, however the program that saved them spells them."""

import ast
import json
import re
import warnings
from decimal import Decimal
from typing import Any

from mirada.tables.cells import as_input

NUMBER = re.compile(r"[+\-−]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d{1,2})?")
QUOTED = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\"""")


def as_number(text: str) -> Decimal | None:
    """A comma is a decimal point."""
    return Decimal(text.replace(",", ".").replace("−", "-")) if len(text) < 100 and NUMBER.fullmatch(text) else None


def as_list(cell: Any) -> list[str] | None:
    """From a list, or from its text as JSON, Python or NumPy writes it. None for anything else."""
    if isinstance(cell, str) and (text := cell.strip()).startswith("[") and text.endswith("]"):
        try:
            cell = json.loads(text)
        except (ValueError, RecursionError):
            cell = _printed_items(text[1:-1].strip())
    if not isinstance(cell, list) or any(isinstance(item, list | dict) for item in cell):
        return None
    return [as_input(item) for item in cell]


def _printed_items(text: str) -> list[str] | None:
    if not text.startswith(("'", '"')):
        return text.split() if all(map(NUMBER.fullmatch, text.split())) and "," not in text else text.split(",")
    items, at = [], 0
    while quoted := QUOTED.match(text, at):
        try:
            with warnings.catch_warnings(action="ignore"):  # of escapes that Python doesn't know
                items.append(ast.literal_eval(quoted[0]))
        except (SyntaxError, ValueError):
            return None
        at = quoted.end()
        while at < len(text) and text[at] in ", \n":
            at += 1
    return items if at == len(text) else None
