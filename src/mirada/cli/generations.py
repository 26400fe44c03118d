"""What the commands that write text check in a result."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mirada.cli.terminal import complain
from mirada.errors import InputError

CUT = "[…]"


def whole_json(result: Any, options: Mapping[str, Any]) -> Any:
    """A program that reads the output sees no finish reason, so JSON that was cut short is a failure."""
    if "schema" in options and result and any(each.finish_reason != "stop" for each in (result, *result.alternatives)):
        raise InputError("The text ended before its JSON did; raise --max-new-tokens, or bound lengths in the schema")
    return result


def marked_if_cut(result: Any, options: Mapping[str, Any]) -> Any:
    """A translation that ran into a limit that the user didn't set must not pass for whole."""
    whole_json(result, options)
    if result.finish_reason != "length" or options.keys() & {"max_new_tokens", "max_length", "max_time"}:
        return result
    complain(f"A translation reached the model's length limit, and ends in {CUT}; set --max-new-tokens for more")
    return replace(result, text=f"{result.text} {CUT}")
