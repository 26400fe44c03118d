"""Conversations, in which only the assistant's words are learnt."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mirada.errors import InputError
from mirada.evaluation import Example
from mirada.inputs.chat_template import REASONING, ChatTemplate
from mirada.inputs.control_tokens import new_mark
from mirada.inputs.unspellable import check_spelling, unknown_id
from mirada.tables.rows import tell
from mirada.training.conversations import Conversation, read_conversations
from mirada.training.objectives.base import DECODERS, Sample, Samples
from mirada.training.objectives.examples import OnExamples

# For a model that has none. Each turn ends in the end token, which is how the model learns to stop.
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt }}"
)
LONGEST_WINDOW = 2048
BEYOND_TEXT = ("tool_calls", *REASONING)  # what else an assistant may write


class Chat(OnExamples):
    family, tunable, muon_rate, validation_effort = "llama", DECODERS, 0.04, 1
    tuning_steps = 100  # in more, it learns a small set by heart

    def read(self, path: Path) -> list[Example]:
        return read_conversations(path, self.settings.layout)

    def texts(self) -> Iterator[str]:
        yield "System:\nUser:\nAssistant:\n"
        yield from super().texts()

    def samples(self, cache: Path) -> tuple[Samples, Samples | None]:
        tokenizer, stated = self.model.tokenizer, self.model.generation_settings.get("eos_token_id")
        if (end := tokenizer.special_id("eos_token")) is None:
            raise InputError(f"The tokenizer of {self.model.name} has no end token, so a reply could never stop")
        self._end, self._ends = end, [end, *(stated if isinstance(stated, list) else [stated])]
        self._template = ChatTemplate(tokenizer, tokenizer.chat_template or TEMPLATE)
        if not tokenizer.chat_template:
            self.model.checkpoint.files["chat_template.jinja"] = TEMPLATE.encode()
            if not self.from_scratch:
                tell(f"{self.model.name} has no chat template, so it gets a plain one.")
        self.limit = self.settings.data.context or min(self.limit, LONGEST_WINDOW)
        return super().samples(cache)

    def encode(self, example: Example) -> list[Sample]:
        """Each reply follows the very prompt that `chat` will make for it. Usually they all join into one sequence."""
        self._check_fields(example.input)
        sequences: list[tuple[list[int], list[int]]] = []  # the ids, and the places of those to learn
        for turn, message in enumerate(example.input):
            if message["weight"]:
                prompt, reply = self._turn(example.input[:turn], message, example.input.variables)
                joins = bool(sequences) and prompt[: len(sequences[-1][0])] == sequences[-1][0]
                earlier = sequences.pop()[1] if joins else []
                sequences.append((prompt + reply, [*earlier, *range(len(prompt), len(prompt) + len(reply))]))
        return [sample for ids, places in sequences for sample in self._windows(ids, np.array(places))]

    def _check_fields(self, conversation: Conversation) -> None:
        """A template that never names a field would leave it out."""
        used = [name for message in conversation for name in BEYOND_TEXT if name in message]
        for name in [*used, *(name for name in ("tools", "documents") if name in conversation.variables)]:
            if not any(alias in self._template.source for alias in (REASONING if name in REASONING else [name])):
                raise InputError(f"The chat template of {self.model.name} has no place for {name!r}")

    def _turn(
        self, earlier: list[dict[str, Any]], message: dict[str, Any], variables: dict[str, Any]
    ) -> tuple[list[int], list[int]]:
        tokenizer, content = self.model.tokenizer, message["content"]
        indent = content[: len(content) - len(content.lstrip())]
        shield = new_mark() if indent else ""  # from a template that trims messages
        asking = self._template.render(earlier, variables | {"add_generation_prompt": True})
        whole_turn = [*earlier, message | {"content": shield + content}]
        answered = self._template.render(whole_turn, variables | {"add_generation_prompt": False}).replace(shield, "")
        if answered.startswith(asking):
            text = answered[len(asking) :]
        elif lost := [name for name in BEYOND_TEXT if name in message]:
            raise InputError(f"The chat template rewrites the prompt after a reply, so {lost[0]!r} can't be learnt")
        else:
            text = tokenizer.control_tokens.escape_reply(content)
        prompt, reply = self._tokenized(asking, text, indent)
        if not self.from_scratch and unknown_id(tokenizer) in reply:
            check_spelling(tokenizer, content, self.model.name, "start from another model")
        return prompt, reply

    def _tokenized(self, asking: str, text: str, indent: str) -> tuple[list[int], list[int]]:
        tokenizer = self.model.tokenizer
        prompt, whole = tokenizer.encode_chat(asking), tokenizer.encode_chat(asking + text)
        # The prompt's last token may merge with the spaces that follow it, or swallow them if it is special.
        if whole[: len(prompt)] == prompt and not (indent and tokenizer.special_ids.intersection(prompt[-1:])):
            reply = whole[len(prompt) :]
        elif not tokenizer.decode(reply := tokenizer.encode_chat(text)).startswith(indent) and text.startswith(indent):
            reply = tokenizer.encode_chat(f" {text}")  # SentencePiece takes the first space for its own
        ends = [at for at, token in enumerate(reply) if token in self._ends]
        return prompt, reply[: ends[-1] + 1] if ends else [*reply, self._end]

    def _windows(self, tokens: list[int], places: np.ndarray) -> Iterator[Sample]:
        """Past the limit, each token is learnt once, with at least half a window before it."""
        ids, places = self.model.checked_ids(tokens), places[places > 0]
        while len(places):
            start = max(0, min(int(places[0]) - self.limit // 2, len(ids) - 1 - self.limit))
            start = 0 if places[0] <= self.limit else start
            now, places = places[places <= start + self.limit], places[places > start + self.limit]
            yield Sample((ids[start : now[-1]],), ids[now], now - 1 - start)
