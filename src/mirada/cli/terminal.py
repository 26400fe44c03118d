"""Printing users' and models' text so that a terminal shows it, and does not obey it."""

import re
import sys
from typing import TextIO

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def harmless(text: str) -> str:
    return CONTROLS.sub(lambda found: found.group().encode("unicode_escape").decode(), text.replace("\r\n", "\n"))


def show(text: str, to: TextIO) -> None:
    """A file or a pipe gets the text unchanged."""
    to.write(harmless(text) if to.isatty() else text)
    to.flush()


def tell(message: str) -> None:
    print(harmless(message), file=sys.stderr, flush=True)


def complain(message: str) -> None:
    tell("mirada: " + message.replace("\n", " "))
