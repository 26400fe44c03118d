"""A conversation to a prompt, through the checkpoint's own template, in Jinja's sandbox."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextvars import ContextVar
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from mirada.errors import CheckpointError, InputError, MiradaError, first_line

MAX_CHARACTERS, MAX_SECONDS = 64 * 2**20, 5.0
LARGEST_NUMBER = 2**64

_deadline: ContextVar[float] = ContextVar("deadline")

Message = Mapping[str, Any]


def render_chat(template: str, messages: list[Message], variables: Mapping[str, Any]) -> str:
    """The prompt that asks for the assistant's next turn."""
    defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
    _deadline.set(time.monotonic() + MAX_SECONDS)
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
    from jinja2 import nodes
    from jinja2.ext import Extension
    from jinja2.sandbox import ImmutableSandboxedEnvironment
    from jinja2.visitor import NodeTransformer

    class GenerationTag(Extension):
        """Marks the assistant's words for training, and changes nothing in the text."""

        tags = {"generation"}  # noqa: RUF012 (Jinja's own declaration)

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    class Sandbox(ImmutableSandboxedEnvironment):
        """Jinja's keeps a template from Python's insides, but not from taking all the time and memory there is."""

        intercepted_binops = frozenset(("+", "*", "**"))

        def call(self, context: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:
            _check_budget(max((each for each in arguments if isinstance(each, int)), default=0))  # such as a width
            return super().call(context, function, *arguments, **options)

        def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
            if operator == "*":
                _check_budget(
                    _extent(left) * _extent(right) if isinstance(left, Sized) or isinstance(right, Sized) else 0
                )
            elif operator == "**":
                _bounded(float(left) ** right)
            return _bounded(super().call_binop(context, operator, left, right))

    class Metering(NodeTransformer):
        """Sends loops and joined texts past the budget, as the sandbox has no hook for them."""

        def generic_visit(self, node: Any, *_: Any, **__: Any) -> Any:
            node = super().generic_visit(node)
            if isinstance(node, nodes.For):
                node.iter = nodes.Filter(node.iter, "timed", [], [], None, None)
            return nodes.Filter(node, "bounded", [], [], None, None) if isinstance(node, nodes.Concat) else node

    extensions: list[Any] = [GenerationTag, "jinja2.ext.loopcontrols"]
    environment = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    # Templates count on these helpers. Jinja's own tojson would escape HTML.
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    environment.filters.update(timed=_timed, bounded=_bounded)
    del environment.globals["lipsum"], environment.filters["center"]  # any amount of text, and no template's need
    return environment.from_string(Metering().visit(environment.parse(template)).set_environment(environment))


def _check_budget(size: float = 0) -> None:
    if time.monotonic() > _deadline.get():
        raise TimeoutError(f"it ran for more than {MAX_SECONDS:g} seconds")
    if size > MAX_CHARACTERS:
        raise OverflowError(f"it made a text or a list longer than {MAX_CHARACTERS:,}")


def _extent(value: Any) -> Any:
    return len(value) if isinstance(value, Sized) else value


def _bounded(value: Any) -> Any:
    if isinstance(value, int | float) and abs(value) > LARGEST_NUMBER:
        raise OverflowError("it made too large a number")
    _check_budget(len(value) if isinstance(value, str | list | tuple) else 0)
    return value


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check_budget()
        yield item


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"The model's chat template refuses this conversation: {reason}")
