"""The program that runs one chat template, in Jinja's sandbox. It answers each line of JSON with another.

The sandbox keeps a template from Python's insides, and the limits of this process keep it from taking all the time and
memory there is. It imports nothing of Mirada's, so that it starts quickly.
"""

import faulthandler
import json
import sys
from datetime import datetime
from functools import cache
from typing import Any, NoReturn


class Refused(Exception):
    """The template's own objection to a conversation."""


def serve(memory: int) -> None:
    if sys.platform == "linux":  # other systems don't enforce this limit
        import resource

        inherited, _ = resource.getrlimit(resource.RLIMIT_AS)
        memory = memory if inherited == resource.RLIM_INFINITY else min(memory, inherited)
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    for line in sys.stdin.buffer:
        sys.stdout.buffer.write(json.dumps(_answer(line)).encode() + b"\n")
        sys.stdout.buffer.flush()


def _answer(line: bytes) -> tuple[str, Any]:
    try:
        template, variables, seconds, longest = json.loads(line)
        faulthandler.dump_traceback_later(seconds, exit=True)  # its timer fires even inside one long operation
        text = _compiled(template).render(variables)
        return ("text", text) if len(text) <= longest else ("too long", len(text))
    except MemoryError:
        return "out of memory", None
    except Exception as error:  # a template is a small program, and can fail in any way
        return "refused" if isinstance(error, Refused) else "failed", str(error)[:2000] or type(error).__name__
    finally:
        faulthandler.cancel_dump_traceback_later()


@cache
def _compiled(template: str) -> Any:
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
    raise Refused(reason)


if __name__ == "__main__":
    sys.path[:] = sys.argv[2:]  # the parent's, wherever it finds Jinja
    serve(int(sys.argv[1]))
