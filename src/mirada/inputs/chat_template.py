"""A conversation to a prompt, through the checkpoint's own template."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mirada.errors import InputError
from mirada.inputs.control_tokens import new_mark
from mirada.inputs.template_process import MAX_CHARACTERS, run_template
from mirada.inputs.tokenizer import Tokenizer

Message = Mapping[str, Any]
REASONING = ("reasoning_content", "thinking", "reasoning")  # one field's names; templates read the first two
TEXT_PARTS = ("text", "input_text", "output_text")


class Escaped(str):
    """A message's content whose control tokens are meant as such, since the rest of it has been escaped already."""


class ChatTemplate:
    """Its prompts are escaped: `Tokenizer.encode_chat` gives their ids, and `unescape` their text."""

    def __init__(self, tokenizer: Tokenizer, source: str | None = None, longest: int = MAX_CHARACTERS) -> None:
        self.source = source or tokenizer.chat_template or ""
        self._tokenizer, self._longest = tokenizer, longest

    def prompt(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """What the model goes on from: the start of the assistant's turn, or as much of that turn as is given."""
        if not is_continued(messages, variables):
            return self.render(messages, {"add_generation_prompt": True, **variables})
        *earlier, last = messages
        if last.get("tool_calls"):
            raise InputError("The conversation ends with a tool call, which can't be continued; add the tool's answer")
        end = new_mark()  # the space after it shows whether the template trims messages
        marked = [*earlier, {**last, "content": f"{last['content']}{end} "}]
        prompt, found, rest = self.render(marked, {**variables, "add_generation_prompt": False}).rpartition(end)
        if not found:
            raise InputError("The model's chat template leaves out the last message, so it can't be continued")
        return prompt if rest.startswith(" ") else prompt.rstrip()

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        control = self._tokenizer.control_tokens
        try:
            turns = [
                _plain(_fields(message), control.escape_reply if message["role"] == "assistant" else control.escape)
                for message in messages
            ]
            given = {
                str(name): _plain(value, str if name in self._tokenizer.special else control.escape)
                for name, value in variables.items()
            }
        except RecursionError:
            raise InputError("A message or a variable of the chat template is nested too deeply") from None
        given = {"tools": None, "documents": None, **self._tokenizer.special, **given}
        text = run_template(self.source, given | {"messages": turns}, self._longest)
        if given.get("add_generation_prompt"):
            self._check_roles(turns, given, text)
        return text

    def _check_roles(self, turns: list[dict[str, Any]], variables: dict[str, Any], text: str) -> None:
        """Some templates skip the roles that they don't know. Others only rewrite them, which a second run shows."""
        first_of_role = {turn["role"]: turn for turn in reversed(turns) if isinstance(turn.get("content"), str)}
        for role, turn in first_of_role.items():
            if role not in ("user", "assistant") and turn["content"].strip() not in text:
                changed = [each | {"content": new_mark()} if each is turn else each for each in turns]
                if run_template(self.source, variables | {"messages": changed}, self._longest) == text:
                    raise InputError(f"The model's chat template leaves out messages with the role {role[:40]!r}")


def is_continued(messages: Sequence[Message], variables: Mapping[str, Any]) -> bool:
    return messages[-1]["role"] == "assistant" and variables.get("add_generation_prompt") is not True


def content_text(content: Any, number: int) -> Any:
    """Content that comes as a list of parts, as in OpenAI's API, is their texts on separate lines."""
    if not isinstance(content, list | tuple):
        return content
    for part in content:
        kind = part.get("type", "text") if isinstance(part, Mapping) else None
        if kind not in TEXT_PARTS or not isinstance(part.get("text"), str):
            raise InputError(f"Message {number} has a part that isn't text: {repr(part)[:60]}")
    return "\n".join(part["text"] for part in content)


def _fields(message: Message) -> dict[str, Any]:
    """Templates ask whether a message has a field, so one that is None is left out."""
    fields = {name: value for name, value in message.items() if value is not None}
    reasoning = next((fields[name] for name in REASONING if name in fields), None)
    return fields if reasoning is None else {"thinking": reasoning, **fields, "reasoning_content": reasoning}


def _plain(value: Any, escape: Callable[[str], str]) -> Any:
    """In JSON's types, with each text escaped."""
    if isinstance(value, str):
        return value if isinstance(value, Escaped) else escape(value)
    if isinstance(value, Mapping):
        return {escape(str(key)): _plain(item, escape) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, escape) for item in value]
    if value is None or isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 2048):
        return value
    if isinstance(value, np.generic):
        return _plain(value.item(), escape)
    if hasattr(value, "model_dump") and not isinstance(value, type):
        return _plain(value.model_dump(mode="json"), escape)
    raise InputError(f"A chat template takes texts, numbers, lists and mappings, not this {type(value).__name__}")
