"""A checkpoint with its weights in place: all that a task works with."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mirada.checkpoints import Checkpoint
from mirada.errors import InputError
from mirada.inputs.tokenizer import Tokenizer
from mirada.machine import require_memory
from mirada.runtime import Engine
from mirada.runtime.placement import Placement

# Old versions of transformers wrote all their defaults into config.json. These two were nobody's choice.
LIBRARY_DEFAULTS = {"max_length": 20, "top_k": 50}


class Loaded:
    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        self.checkpoint, self.name, self.context = checkpoint, checkpoint.name, checkpoint.design.context
        if placement.device.type == "cpu":
            require_memory(checkpoint.stored_bytes, self.name, "choose a smaller model")
        self.engine = Engine(checkpoint.network, self.context, placement)
        self.engine.fill(checkpoint.weights())

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.checkpoint.files)

    @cached_property
    def has_tokenizer(self) -> bool:
        return "tokenizer.json" in self.checkpoint.files

    @cached_property
    def generation_settings(self) -> dict[str, Any]:
        config = self.checkpoint.config.values
        if "generation_config.json" not in self.checkpoint.files:
            return {key: value for key, value in config.items() if LIBRARY_DEFAULTS.get(key) != value}
        tokens = {key: value for key, value in config.items() if key.endswith(("os_token_id", "start_token_id"))}
        return {key: value for key, value in tokens.items() if "forced" not in key} | self.checkpoint.settings(
            "generation_config.json"
        )

    def save(self, folder: Path, overwrite: bool) -> None:
        with self.engine.lock:
            values = self.engine.stored_value
            # One edited tensor makes the whole folder float32, or transformers would round it when loading.
            dtypes = {values(parameter).dtype for parameter in self.checkpoint.network.parameters()}
            self.checkpoint.save(folder, values, dtypes.pop() if len(dtypes) == 1 else torch.float32, overwrite)

    def decode(self, ids: Sequence[int]) -> str:
        """A model without a tokenizer still works on ids; its text is empty."""
        return self.tokenizer.decode(ids) if self.has_tokenizer else ""

    def checked_ids(self, ids: Any) -> np.ndarray:
        try:
            array = np.array(ids.tolist() if hasattr(ids, "tolist") else ids)
        except (TypeError, ValueError):
            array = np.array(None)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise InputError(f"Expected text or a flat list of token ids, not {repr(ids)[:60]}")
        outside = array[(array < 0) | (array >= self.engine.vocabulary)]
        if len(outside):
            raise InputError(
                f"The token id {outside[0]} is outside the model's range, 0 to {self.engine.vocabulary - 1}"
            )
        return array.astype(np.int64)

    def check_length(self, tokens: int, what: str = "The prompt") -> None:
        if tokens > self.context:
            raise InputError(f"{what} has {tokens} tokens, but the limit of {self.name} is {self.context}")
