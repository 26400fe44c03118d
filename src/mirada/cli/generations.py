"""What the commands that write text check in a result."""

from collections.abc import Mapping
from typing import Any

from mirada.errors import InputError


def whole_json(result: Any, options: Mapping[str, Any]) -> Any:
    """A program that reads the output sees no finish reason, so JSON that was cut short is a failure."""
    if "schema" in options and result and any(each.finish_reason != "stop" for each in (result, *result.alternatives)):
        raise InputError("The text ended before its JSON did; raise --max-new-tokens, or bound lengths in the schema")
    return result


def whole_translation(result: Any, options: Mapping[str, Any]) -> Any:
    """One that ran into a limit that the user didn't set has lost its end, or repeats itself."""
    if result.finish_reason == "length" and not options.keys() & {"max_new_tokens", "max_length", "max_time"}:
        raise InputError(
            "The translation reached the model's length limit; set --max-new-tokens, or name another model"
        )
    return whole_json(result, options)
