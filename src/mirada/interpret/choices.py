"""Layers and heads as people type them."""

import re

from mirada.errors import InputError


def layer_numbers(text: str) -> list[int]:
    """From "0,5-7,-1"."""
    numbers: list[int] = []
    for part in text.replace(",", " ").split() or [text]:
        found = re.fullmatch(r"(-?\d{1,4})|(\d{1,4})-(\d{1,4})", part)
        if not found:
            raise InputError(f"Layers are numbers or ranges, as in 0,5-7, and {part[:40]!r} is neither")
        if not found[1] and int(found[2]) > int(found[3]):
            raise InputError(f"A range of layers goes upwards, as in {found[3]}-{found[2]}, not {part}")
        numbers += [int(found[1])] if found[1] else range(int(found[2]), int(found[3]) + 1)
    return numbers


def head_places(text: str) -> list[tuple[str, int, int]]:
    """From "4.11,5.1", or for an encoder-decoder, "cross.3.0"."""
    places = []
    for part in text.replace(",", " ").split():
        found = re.fullmatch(r"(?:([a-z]+)\.)?(\d{1,4})\.(\d{1,4})", part)
        if not found:
            raise InputError(f"A head is LAYER.HEAD or KIND.LAYER.HEAD, as in 4.11 or cross.3.0, not {part[:40]!r}")
        places.append((found[1] or "self", int(found[2]), int(found[3])))
    return places
