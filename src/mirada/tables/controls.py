"""Control characters, spelt out so that a terminal shows them, and does not obey them."""

import re

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def harmless(text: str) -> str:
    return CONTROLS.sub(lambda found: found.group().encode("unicode_escape").decode(), text.replace("\r\n", "\n"))
