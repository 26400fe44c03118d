"""The tools that a model may call, from OpenAI's descriptions or from Python functions. Nothing here runs one."""

import inspect
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any

from mirada.errors import InputError, first_line

MOST_TOOLS, MOST_BYTES = 512, 1_000_000
NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")
CHOICES = ("auto", "none", "required")
# Where a docstring turns from its description to its parameters, in the styles of Google, NumPy and Sphinx.
SECTION = re.compile(
    r"^(?:(?:Args|Arguments|Parameters|Returns|Raises)(?::$|\n-+$)|:(?:param|returns?|raises)\b)", re.M
)


class ToolError(InputError):
    """A tool's description is not acceptable."""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]  # the JSON schema of an object
    exact: bool = True  # if not, keywords that can't be enforced are only shown to the model

    @property
    def described(self) -> dict[str, Any]:
        """As chat templates take it."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class Toolbox:
    shown: tuple[Tool, ...] = ()
    allowed: tuple[Tool, ...] = ()
    required: bool = False
    parallel: bool = True


def toolbox(tools: Any, choice: Any = None, parallel: bool | None = None) -> Toolbox:
    """`choice` is one of CHOICES, a tool or its name, or any of OpenAI's forms."""
    shown = _checked_tools(() if tools is None else tools)
    mode, names = _choice("auto" if choice is None else choice)
    for name in names or ():
        if name not in shown:
            have = f"the tools are {', '.join(shown)}" if shown else "there are no tools"
            raise InputError(f"tool_choice must be auto, none, required or a tool, not {name[:60]!r}; {have}")
    allowed = tuple(tool for name, tool in shown.items() if names is None or name in names)
    if mode in ("required", "one") and not allowed:
        raise InputError("tool_choice demands a call, but there are no tools")
    if mode == "none" or not allowed:
        return Toolbox()
    return Toolbox(tuple(shown.values()), allowed, mode != "auto", mode != "one" and parallel in (None, True))


def _choice(choice: Any) -> tuple[str, list[str] | None]:
    if isinstance(choice, str) and choice in CHOICES:
        return choice, None
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        inner = choice.get("allowed_tools", choice)
        if isinstance(inner, Mapping) and inner.get("mode") in CHOICES and isinstance(inner.get("tools"), list):
            return inner["mode"], list(map(_chosen_name, inner["tools"]))
    return "one", [_chosen_name(choice)]


def _chosen_name(choice: Any) -> str:
    inner = choice.get("function", choice) if isinstance(choice, Mapping) else choice
    name = inner.get("name") if isinstance(inner, Mapping) else _name_of(inner) if callable(inner) else inner
    if not isinstance(name, str):
        raise InputError(f"tool_choice must be auto, none, required or a tool, not {ascii(choice)[:60]}")
    return name


def _checked_tools(tools: Any) -> dict[str, Tool]:
    if not isinstance(tools, list | tuple):
        raise ToolError(f"tools must be a list of functions or of their descriptions, not {ascii(tools)[:60]}")
    if len(tools) > MOST_TOOLS:
        raise ToolError(f"There may be at most {MOST_TOOLS} tools, not {len(tools):,}")
    found: dict[str, Tool] = {}
    for number, given in enumerate(tools, 1):
        tool = _from_description(_describe(given) if callable(given) else given, number)
        if found.setdefault(tool.name, tool) is not tool:
            raise ToolError(f"Two tools have the name {tool.name}")
    if (size := sum(len(json.dumps(tool.described)) for tool in found.values())) > MOST_BYTES:
        raise ToolError(f"The tools' descriptions may have at most {MOST_BYTES:,} bytes, not {size:,}")
    return found


def _from_description(given: Any, number: int) -> Tool:
    """With or without the wrapper of OpenAI's chat API. Anthropic's API and MCP have other names for the schema."""
    if isinstance(given, Mapping) and given.get("type", "function") != "function":
        raise ToolError(f"Tool {number} has the type {ascii(given['type'])[:40]}, but only functions can be called")
    function = given.get("function", given) if isinstance(given, Mapping) else None
    if not isinstance(function, Mapping):
        raise ToolError(f'Tool {number} must be a function, or a mapping with its "name" and "parameters"')
    if not isinstance(name := function.get("name"), str) or not NAME.fullmatch(name):
        raise ToolError(f"Tool {number} needs a name of up to 128 letters, digits and _.:/-, not {ascii(name)[:60]}")
    schema: Any = next(filter(None, map(function.get, ("parameters", "input_schema", "inputSchema"))), {})
    try:
        text = json.dumps([function.get("description") or "", schema], ensure_ascii=False, allow_nan=False)
        description, schema = json.loads(text.encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise ToolError(f"The description of the tool {name} is not JSON: {first_line(error)}") from None
    if not isinstance(description, str):
        raise ToolError(f"The description of the tool {name} must be text")
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise ToolError(f'The parameters of the tool {name} must be a JSON schema with "type": "object"')
    usual: dict[str, Any] = {"type": "object"} | ({} if schema.keys() & {"properties", "$ref"} else {"properties": {}})
    return Tool(name, description, schema | usual, function.get("strict") is not False)


def _name_of(function: Any) -> str:
    return getattr(function.func if isinstance(function, partial) else function, "__name__", type(function).__name__)


def _without_bound(function: Any) -> Any:
    """What a `partial` binds, such as a password or the user's id, is not the model's to see or to choose."""
    if not isinstance(function, partial):
        return function
    signature = inspect.signature(function)
    free = [each for each in signature.parameters.values() if each.name not in function.keywords]
    stand_in: Any = update_wrapper(lambda: None, function.func, updated=())
    stand_in.__signature__ = signature.replace(parameters=free)
    stand_in.__annotations__ = {each.name: each.annotation for each in free if each.annotation is not each.empty}
    return stand_in


def _describe(function: Any) -> dict[str, Any]:
    """Pydantic makes the schema, from the type hints of a function or the fields of a class."""
    from pydantic import TypeAdapter
    from pydantic.json_schema import GenerateJsonSchema

    class Untitled(GenerateJsonSchema):
        """Titles only repeat the names, in a prompt whose every token takes time."""

        def field_title_should_be_set(self, schema: Any) -> bool:
            return False

    name = _name_of(function)
    try:
        schema = TypeAdapter(function := _without_bound(function)).json_schema(schema_generator=Untitled)
    except Exception as error:  # a type hint is an expression, and can fail in any way
        raise ToolError(f"The parameters of {name} have no JSON schema: {first_line(error)}") from None
    if schema.get("type", "object") != "object":
        raise ToolError(f"{name} must take its arguments by name to be a tool")
    text = inspect.cleandoc(function.__doc__ or "")
    description = SECTION.split(text)[0].strip()
    for parameter, inner in schema.get("properties", {}).items():
        if said := _about(parameter, text.removeprefix(description)):
            inner.setdefault("description", said)
    schema = {key: value for key, value in schema.items() if key not in ("title", "description")}
    return {"name": name, "description": description, "parameters": schema}


def _about(parameter: str, sections: str) -> str:
    """What follows the parameter's name in a docstring, with the lines that are indented under it."""
    name = re.escape(parameter)
    start = rf":param (?:[^:\n]+ )?{name}:|{name}(?: \([^\n]*?\))?:|{name} : [^\n]*"
    found = re.search(rf"^( *)(?:{start})([^\n]*(?:\n\1 +[^\n]*)*)", sections, re.M)
    return " ".join(found[2].split()) if found else ""
