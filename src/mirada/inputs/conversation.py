"""A conversation's messages: checked, and rewritten where the chat template lacks tools or a schema."""

import hashlib
import json
import math
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, chain, groupby, takewhile
from operator import itemgetter
from typing import Any

from mirada.errors import InputError
from mirada.inputs.call_format import CALL_ID, ID_LENGTH, CallFormat, with_tokens
from mirada.inputs.chat_template import TEXT_PARTS, Escaped, Message, content_text
from mirada.inputs.dialect import ToolSupport
from mirada.inputs.tokenizer import Tokenizer
from mirada.inputs.tools import Tool

HOW_TO_CALL = """Answer in plain words whenever you can. \
If a request needs something that only one of these tools can do, call it:
{tools}

A call has this form:
<tool_call>
{{"name": "the tool's name", "arguments": {{"parameter": "value"}}}}
</tool_call>"""
HOW_TO_GO_ON = "Answer from these results, or call another tool if you still need one."  # or it repeats its calls
# Only a model that has a token for the tag knows it. Others would copy it into their answers.
RESULT_TAG = "<tool_response>"
TAGGED_RESULT, PLAIN_RESULT = "<tool_response>\n{content}\n</tool_response>", "The tool {name} returned: {content}"
TEXT_PART_KEYS = {"type", "text", "annotations", "logprobs", "cache_control", "_meta", "meta"}  # OpenAI, Anthropic, MCP


def checked_messages(messages: Any) -> list[Message]:
    """Each has a text as its content, and its calls in OpenAI's form but with a mapping as their arguments."""
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError('A conversation is a text, or a list of messages such as {"role": "user", "content": "Hi"}')
    checked: list[Message] = []
    waiting: dict[int, Mapping[str, Any]] = {}  # the calls that have no result yet, by their place in their turn
    each_checked = (_checked_message(message, number) for number, message in enumerate(messages, 1))
    for role, run in groupby(each_checked, itemgetter("role")):
        turns = list(run)
        checked += _in_order_of_calls(turns, waiting) if role == "tool" else turns
        if role == "assistant":
            waiting = dict(enumerate(turns[-1].get("tool_calls", ())))
    return checked


def _in_order_of_calls(results: Sequence[Message], waiting: dict[int, Mapping[str, Any]]) -> list[Message]:
    """Tools that run at once end in any order, but most templates show no ids, so only its place says what a result is.

    Each also gets its call's id and name, which templates want and a result may lack. That call leaves `waiting`.
    """
    placed: list[tuple[float, Message]] = []
    for result in results:
        by_id = (at for at, call in waiting.items() if call["id"] == result.get("tool_call_id"))
        by_name = (at for at, call in waiting.items() if call["function"]["name"] == result.get("name"))
        if (at := next(chain(by_id, by_name, waiting), None)) is None:
            placed.append((math.inf, result))
        else:
            call = waiting.pop(at)
            name = result.get("name") or call["function"]["name"]
            placed.append((at, {**result, "name": name, "tool_call_id": call["id"]}))
    return [result for _, result in sorted(placed, key=itemgetter(0))]


def _checked_message(message: Any, number: int) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f'Message {number} needs a "role" and a "content", both text')
    checked, content = dict(message), message.get("content")
    if calls := checked.pop("tool_calls", None):
        if not isinstance(calls, list | tuple) or message["role"] != "assistant":
            raise InputError(f"Message {number} may have tool_calls only as a list, and from the assistant")
        checked["tool_calls"] = [_checked_call(call, number, at) for at, call in enumerate(calls)]
        content = "" if content is None else content
    if message["role"] == "tool" and "content" in message and not _is_text(content):
        content = _json(content, f"The tool's result in message {number}")
    if not isinstance(content := content_text(content, number), str):
        raise InputError(f'Message {number} needs a "role" and a "content", both text')
    return checked | {"content": content}


def _is_text(content: Any) -> bool:
    """As opposed to the data that a tool returned."""
    if not isinstance(content, list | tuple) or not content:
        return isinstance(content, str)
    return all(
        isinstance(part, Mapping) and part.get("type") in TEXT_PARTS and {"text"} <= part.keys() <= TEXT_PART_KEYS
        for part in content
    )


def _json(value: Any, what: str) -> str:
    from pydantic_core import to_jsonable_python

    try:  # NumPy's values have `tolist`
        return json.dumps(to_jsonable_python(value, fallback=lambda each: each.tolist()), ensure_ascii=False)
    except (AttributeError, TypeError, ValueError, RecursionError):
        raise InputError(f"{what} must be text, or data that JSON can hold") from None


def _checked_call(call: Any, number: int, at: int) -> dict[str, Any]:
    call = call if isinstance(call, Mapping) else getattr(call, "__dict__", {})
    function = call.get("function", call)
    function = function if isinstance(function, Mapping) else getattr(function, "__dict__", {})
    name, arguments = function.get("name"), function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(name, str) or not isinstance(arguments, Mapping):
        raise InputError(f'A tool call in message {number} needs a "name", and "arguments" that are a JSON object')
    identifier = str(call.get("id") or f"call_{number}_{at}")
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": arguments}}


def has_calls(messages: Sequence[Message]) -> bool:
    return any("tool_calls" in message for message in messages)


def with_schema(messages: list[Message], schema: str) -> list[Message]:
    """The user's last message also asks for the schema. A system message would displace the template's own."""
    asks = "Answer with a JSON object." if json.loads(schema) == {"type": "object"} else None
    asks = asks or f"Answer with JSON that fits this schema: {schema}"
    last = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=0)
    return [{**m, "content": f"{m['content']}\n\n{asks}"} if at == last else m for at, m in enumerate(messages)]


def with_tools(
    messages: list[Message], tools: Sequence[Tool], support: ToolSupport, tokenizer: Tokenizer
) -> list[Message]:
    if tools and not support.lists_tools:
        listed = "\n".join(json.dumps(tool.described["function"], ensure_ascii=False) for tool in tools)
        messages = _instructed(messages, HOW_TO_CALL.format(tools=listed), support.takes_system)
    elif tools and support.instruction and messages[0]["role"] == "system":
        content = f"{tokenizer.control_tokens.escape(messages[0]['content'])} {support.instruction}"
        messages = [{**messages[0], "content": Escaped(content)}, *messages[1:]]
    elif messages[0]["role"] == "system" and not support.takes_system:
        messages = _instructed(messages[1:], messages[0]["content"], takes_system=False)
    if CALL_ID in support.calls.texts:
        messages = list(map(_with_short_ids, messages))
    if support.calls.between is None:
        messages = list(_one_call_a_turn(messages))
    if not support.writes_calls:
        messages = [_calls_in_content(message, support.calls, tokenizer) for message in messages]
    if support.takes_results:
        return messages
    return list(_results_from_the_user(messages, TAGGED_RESULT if tokenizer.token_id(RESULT_TAG) else PLAIN_RESULT))


def _instructed(messages: list[Message], instruction: str, takes_system: bool) -> list[Message]:
    if messages and messages[0]["role"] == "system":
        instruction, messages = f"{messages[0]['content']}\n\n{instruction}", messages[1:]
    if takes_system:
        return [{"role": "system", "content": instruction}, *messages]
    if messages and messages[0]["role"] == "user":
        instruction, messages = f"{instruction}\n\n{messages[0]['content']}", messages[1:]
    return [{"role": "user", "content": instruction}, *messages]


def _with_short_ids(message: Message) -> Message:
    """A template that shows ids refuses any but those of its own shape."""

    def short(given: Any) -> str:
        fits = re.fullmatch(f"[A-Za-z0-9]{{{ID_LENGTH}}}", str(given))
        return str(given) if fits else hashlib.sha256(ascii(given).encode()).hexdigest()[:ID_LENGTH]

    if "tool_calls" in message:
        return {**message, "tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]}
    return {**message, "tool_call_id": short(message.get("tool_call_id"))} if message["role"] == "tool" else message


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Each further call of a turn moves to just before its own result."""
    later: deque[Any] = deque()
    latest = None  # the call that has just been shown
    for message in messages:
        while later and not (latest and message["role"] == "tool" and message.get("tool_call_id") == latest["id"]):
            latest = later.popleft()
            yield {"role": "assistant", "content": "", "tool_calls": [latest]}
        later += message.get("tool_calls", ())
        latest = later.popleft() if "tool_calls" in message else None
        yield {**message, "tool_calls": [latest]} if latest else message


def _calls_in_content(message: Message, form: CallFormat, tokenizer: Tokenizer) -> Message:
    if "tool_calls" not in message:
        return message
    control = tokenizer.control_tokens
    start, middle, between, end = (
        with_tokens(each, tokenizer) for each in (form.tag + form.head, form.middle, form.between or "", form.end)
    )
    calls = between.join(
        control.escape(each["name"]) + middle + control.escape(_json(each["arguments"], "A call's arguments"))
        for each in (call["function"] for call in message["tool_calls"])
    )
    content = "\n".join(filter(None, [control.escape_reply(message["content"]), start + calls + end]))
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": Escaped(content)}


def _results_from_the_user(messages: list[Message], form: str) -> Iterator[Message]:
    """As one message, since some templates demand that the roles alternate."""
    for _, group in groupby(messages, lambda message: message["role"] in ("tool", "user")):
        run = list(group)
        if all(message["role"] != "tool" for message in run):
            yield from run
            continue
        texts = [form.format_map({"name": "", **x}) if x["role"] == "tool" else x["content"] for x in run]
        texts += [HOW_TO_GO_ON] if form == PLAIN_RESULT and run[-1]["role"] == "tool" else []
        yield {"role": "user", "content": "\n".join(texts)}


def shorter_forms(messages: list[Message], context: int) -> tuple[int, list[int]]:
    """How many system messages come first, and the places after them from which a conversation could start.

    Each is a user's turn, so a call never loses its result. They lie about a quarter of the context apart, counted
    from the start, so that a growing conversation keeps one for several turns, and with it the model's cache.
    """
    kept = len(list(takewhile(lambda message: message["role"] == "system", messages)))
    sizes = [0, *accumulate(len(each["content"]) + len(str(each.get("tool_calls", ""))) for each in messages)]
    # The sizes are in characters, of which a token has about four.
    turns = [at for at in range(kept + 1, len(messages)) if messages[at]["role"] == "user"]
    firsts = [next(group) for _, group in groupby([kept, *turns], lambda at: (sizes[at] - sizes[kept]) // context)]
    return kept, sorted({*firsts, *turns[-1:]})
