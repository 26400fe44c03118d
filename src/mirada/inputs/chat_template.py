"""A conversation to a prompt, through the checkpoint's own template, in Jinja's sandbox."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from mirada.errors import CheckpointError, InputError, MiradaError, first_line

MAX_CHARACTERS = 64 * 2**20

Message = Mapping[str, Any]


def render_chat(template: str, messages: list[Message], variables: Mapping[str, Any]) -> str:
    """The prompt that asks for the assistant's next turn."""
    defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
    try:
        pieces, length = [], 0
        for piece in _compile(template).generate({**defaults, **variables, "messages": messages}):
            pieces.append(piece)
            if (length := length + len(piece)) > MAX_CHARACTERS:
                raise InputError(f"The conversation is longer than {MAX_CHARACTERS:,} characters")
        return "".join(pieces)
    except MiradaError:
        raise
    except Exception as error:  # a template is a small program, and can fail in any way
        raise CheckpointError(f"The model's chat template failed: {first_line(error)}") from None


@lru_cache(maxsize=8)
def _compile(template: str) -> Any:
    from jinja2.ext import Extension
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class GenerationTag(Extension):
        """Marks the assistant's words for training, and changes nothing in the text."""

        tags = {"generation"}  # noqa: RUF012 (Jinja's own declaration)

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    extensions: list[Any] = [GenerationTag, "jinja2.ext.loopcontrols"]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    # Templates count on these helpers. Jinja's own tojson would escape HTML.
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return environment.from_string(template)


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"The model's chat template refuses this conversation: {reason}")
