"""Answering a conversation. The latest one stays cached, so its next turn reads only what is new."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mirada.decoding import Options, TextStream
from mirada.errors import InputError
from mirada.inputs.chat_template import ChatTemplate, Message, content_text, is_continued
from mirada.inputs.control_tokens import unescape
from mirada.inputs.unspellable import check_spelling, unknown_id
from mirada.tasks.generate import Continuation, Stream, new_request, resolve, run
from mirada.tasks.loaded import LoadedModel
from mirada.tasks.prompts import MAX_CHARACTERS_PER_TOKEN, prompt_ids
from mirada.tasks.results import Generation


def chat(
    model: LoadedModel,
    conversations: list[Any],
    asked: Mapping[str, Any],
    variables: Mapping[str, Any],
    defaults: Mapping[str, Any] = {},
) -> list[Generation]:
    options, alone = resolve_turn(model, asked, defaults), len(conversations) == 1
    return run(model, [continuation(model, messages, options, variables, alone) for messages in conversations])


def stream_chat(model: LoadedModel, messages: Any, asked: Mapping[str, Any], variables: Mapping[str, Any]) -> Stream:
    return Stream(model, continuation(model, messages, resolve_turn(model, asked), variables, alone=True))


def turn_ends(model: LoadedModel) -> dict[str, Any]:
    """Some checkpoints name the token that ends a turn only in their tokenizer."""
    ends = {*resolve(model, {}).eos_token_id, model.tokenizer.special_id("eos_token")} - {None}
    return {"eos_token_id": list(ends)}


def rendered(model: LoadedModel, messages: Any, variables: Mapping[str, Any]) -> tuple[str, np.ndarray]:
    """The prompt and its ids. The template writes the start token, if there is one."""
    template = ChatTemplate(model.tokenizer, longest=MAX_CHARACTERS_PER_TOKEN * model.context)
    prompt = template.prompt(messages := _checked(messages), variables)
    ids = prompt_ids(model, model.tokenizer.encode_chat(prompt))
    if unknown_id(model.tokenizer) in ids.tolist():
        said = "\n".join(message["content"] or "" for message in messages)
        check_spelling(model.tokenizer, said, model.name, "write it another way")
    return unescape(prompt), ids


def resolve_turn(model: LoadedModel, asked: Mapping[str, Any], defaults: Mapping[str, Any] = {}) -> Options:
    return resolve(model, asked, {**defaults, **turn_ends(model)})


def continuation(
    model: LoadedModel, messages: Any, options: Options, variables: Mapping[str, Any], alone: bool = False
) -> Continuation:
    prompt, ids = rendered(model, messages, variables)
    request = new_request(model, ids, options, _reply_text(model, messages, variables, ids, options))
    request.is_chat = alone
    return Continuation(request, prompt)


def _reply_text(
    model: LoadedModel, messages: Any, variables: Mapping[str, Any], ids: np.ndarray, options: Options
) -> TextStream:
    """SentencePiece puts a space before a turn's first word. Inside a turn or after a line break, a space is real."""
    inside = is_continued(messages := _checked(messages), variables) and messages[-1]["content"]
    real = inside or model.decode(ids[-1:].tolist()).endswith("\n")
    return TextStream.after(ids.tolist() if real else [], model.decode, options.stop)


def _checked(messages: Any) -> list[Message]:
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError('A conversation is a text, or a list of messages such as {"role": "user", "content": "Hi"}')
    return [_checked_message(message, number) for number, message in enumerate(messages, 1)]


def _checked_message(message: Any, number: int) -> Message:
    if isinstance(message, Mapping) and isinstance(message.get("role"), str):
        content = content_text(message.get("content"), number)
        if isinstance(content, str) or (content is None and message.get("tool_calls")):
            return {**message, "content": content}
    raise InputError(f'Message {number} needs a "role" and a "content", both text')
