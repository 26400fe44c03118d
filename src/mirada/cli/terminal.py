"""Printing users' and models' text so that a terminal shows it, and does not obey it."""

import sys
from typing import TextIO

from mirada.tables.controls import harmless


def show(text: str, to: TextIO) -> None:
    """A file or a pipe gets the text unchanged."""
    to.write(harmless(text) if to.isatty() else text)
    to.flush()


def tell(message: str) -> None:
    print(harmless(message), file=sys.stderr, flush=True)


def complain(message: str) -> None:
    tell("mirada: " + message.replace("\n", " "))
