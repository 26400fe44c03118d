"""Answering a conversation. The latest one stays cached, so its next turn reads only what is new."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mirada.decoding import Options, TextStream
from mirada.errors import InputError
from mirada.inputs.chat_template import Message, render_chat
from mirada.tasks.generate import Job, Stream, new_search, resolve, run
from mirada.tasks.loaded import Loaded
from mirada.tasks.prompts import prompt_ids
from mirada.tasks.results import Generation


def chat(
    model: Loaded,
    conversations: list[Any],
    asked: Mapping[str, Any],
    variables: Mapping[str, Any],
    defaults: Mapping[str, Any] = {},
) -> list[Generation]:
    options, alone = resolve_turn(model, asked, defaults), len(conversations) == 1
    return run(model, [new_job(model, messages, options, variables, alone) for messages in conversations])


def stream_chat(model: Loaded, messages: Any, asked: Mapping[str, Any], variables: Mapping[str, Any]) -> Stream:
    return Stream(model, new_job(model, messages, resolve_turn(model, asked), variables, alone=True))


def turn_ends(model: Loaded) -> dict[str, Any]:
    """Some checkpoints name the token that ends a turn only in their tokenizer."""
    ends = {*resolve(model, {}).eos_token_id, model.tokenizer.special_id("eos_token")} - {None}
    return {"eos_token_id": list(ends)}


def rendered(model: Loaded, messages: Any, variables: Mapping[str, Any]) -> tuple[str, np.ndarray]:
    """The prompt and its ids. The template writes the start token, if there is one."""
    tokenizer = model.tokenizer
    prompt = render_chat(tokenizer.chat_template or "", _checked(messages), {**tokenizer.special, **variables})
    return prompt, prompt_ids(model, prompt, special_tokens=False)


def resolve_turn(model: Loaded, asked: Mapping[str, Any], defaults: Mapping[str, Any] = {}) -> Options:
    return resolve(model, asked, {**defaults, **turn_ends(model)})


def new_job(model: Loaded, messages: Any, options: Options, variables: Mapping[str, Any], alone: bool = False) -> Job:
    engine, (prompt, ids) = model.engine, rendered(model, messages, variables)
    options.limit(len(ids), model.context)  # refuses before any cache is taken
    state = (engine.prefixes.resume(ids) if alone else None) or engine.start()
    search = new_search(model, ids, options, TextStream.after([], model.decode, options.stop), state)
    if alone:
        prefixes = engine.prefixes  # the present ones, which are closed if the weights may change meanwhile
        search.on_finish = lambda branch: prefixes.keep(branch.ids, branch.state)
    return Job(search, prompt)


def _checked(messages: Any) -> list[Message]:
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError('A conversation is a text, or a list of messages such as {"role": "user", "content": "Hi"}')
    for number, message in enumerate(messages, 1):
        valid = isinstance(message, Mapping) and isinstance(message.get("role"), str)
        if not valid or not (isinstance(message.get("content"), str) or message.get("tool_calls")):
            raise InputError(f'Message {number} needs a "role" and a "content", both text')
    return list(messages)
