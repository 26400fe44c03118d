"""`load`, and the `Model` that it returns."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mirada.checkpoints import Checkpoint
from mirada.inputs.tokenizer import Tokenizer
from mirada.runtime.placement import Placement
from mirada.tasks import chat, generate, likelihood
from mirada.tasks.generate import Stream
from mirada.tasks.loaded import Loaded
from mirada.tasks.prompts import one_or_many


def load(
    name: str | os.PathLike[str],
    *,
    precision: str = "float32",
    device: str = "auto",
    threads: int | None = None,
    revision: str | None = None,
) -> "Model":
    """Load a checkpoint by its Hub name or its folder. One that is already cached needs no network."""
    placement = Placement.choose(precision, device, threads)
    return Model(Loaded(Checkpoint(name, revision), placement))


class Model:
    """A list of inputs gives a list of results, in order. Threads may share one model."""

    def __init__(self, loaded: Loaded) -> None:
        self._loaded = loaded

    def generate(self, prompt: Any, **options: Any) -> Any:
        """Continue a text or a list of token ids, and return a `Generation`."""
        return one_or_many(prompt, lambda prompts: generate.generate(self._loaded, prompts, options))

    def stream(self, prompt: Any, **options: Any) -> Stream:
        """The text of `generate`, or of `chat` if the prompt is a list of messages, piece by piece."""
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], Mapping):
            return chat.stream_chat(self._loaded, prompt, options, options.pop("template", None) or {})
        return generate.stream(self._loaded, prompt, options)

    def chat(self, messages: Any, *, template: Mapping[str, Any] | None = None, **options: Any) -> Any:
        """The assistant's next turn, as a `Generation`. `template` holds variables for the chat template."""
        return one_or_many(messages, lambda many: chat.chat(self._loaded, many, options, template or {}))

    def perplexity(self, text: Any) -> Any:
        return one_or_many(text, lambda texts: [likelihood.perplexity(self._loaded, each) for each in texts])

    def next_tokens(self, prompt: Any, top: int = 10) -> Any:
        """The likeliest next tokens, as `Label`s with their probabilities."""
        return one_or_many(prompt, lambda many: [likelihood.next_tokens(self._loaded, each, top) for each in many])

    def logits(self, ids: Any) -> np.ndarray:
        """[position, output] for one sequence."""
        return likelihood.logits(self._loaded, ids)

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write an ordinary Hugging Face folder, with any edits made through `network`."""
        self._loaded.save(Path(folder).expanduser(), overwrite)

    @property
    def tokenizer(self) -> Tokenizer:
        return self._loaded.tokenizer

    @property
    def network(self) -> torch.nn.Module:
        """The plain module. Edits to it can't be detected, so the model now runs on PyTorch, until `freeze`."""
        self._loaded.engine.thaw()
        return self._loaded.checkpoint.network

    def freeze(self) -> "Model":
        """Pack the network's present weights, and go back to the CPU kernels."""
        self._loaded.engine.freeze()
        return self

    def __repr__(self) -> str:
        return f"<mirada.Model {self._loaded.name} ({self._loaded.engine.backend.description})>"
