"""Conversations, in which only the assistant's words are learnt."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mirada.errors import InputError
from mirada.evaluation import Example
from mirada.inputs.chat_template import render_chat
from mirada.tables.rows import tell
from mirada.training.conversations import read_conversations
from mirada.training.objectives.base import DECODERS, Sample, Samples
from mirada.training.objectives.examples import OnExamples

# For a model that has none. Each turn ends in the end token, which is how the model learns to stop.
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt }}"
)
LONGEST_WINDOW = 2048


class Chat(OnExamples):
    family, tunable, muon_rate, validation_effort = "llama", DECODERS, 0.04, 1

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
        self._template = tokenizer.chat_template or TEMPLATE
        if not tokenizer.chat_template:
            self.model.checkpoint.files["chat_template.jinja"] = TEMPLATE.encode()
            if not self.from_scratch:
                tell(f"{self.model.name} has no chat template, so it gets a plain one.")
        self.limit = self.settings.data.context or min(self.limit, LONGEST_WINDOW)
        return super().samples(cache)

    def encode(self, example: Example) -> list[Sample]:
        """Each reply follows the very prompt that `chat` will make for it. Usually they all join into one sequence."""
        sequences: list[tuple[list[int], list[int]]] = []  # the ids, and the places of those to learn
        for turn, message in enumerate(example.input):
            if message["role"] == "assistant":
                prompt, reply = self._turn(example.input[: turn + 1])
                joins = bool(sequences) and prompt[: len(sequences[-1][0])] == sequences[-1][0]
                earlier = sequences.pop()[1] if joins else []
                sequences.append((prompt + reply, [*earlier, *range(len(prompt), len(prompt) + len(reply))]))
        return [sample for ids, places in sequences for sample in self._windows(ids, np.array(places))]

    def _turn(self, messages: list[dict[str, Any]]) -> tuple[list[int], list[int]]:
        tokenizer = self.model.tokenizer
        asking = render_chat(self._template, list(messages[:-1]), tokenizer.special)
        answered = render_chat(self._template, list(messages), {**tokenizer.special, "add_generation_prompt": False})
        text = answered[len(asking) :] if answered.startswith(asking) else messages[-1].get("content") or ""
        prompt, whole, alone = tokenizer.encode_many([asking, asking + text, text])
        reply = whole[len(prompt) :] if whole[: len(prompt)] == prompt else alone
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
