"""The forms that a prompt may take, and its token ids."""

from collections.abc import Callable
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from mirada.errors import InputError
from mirada.tasks.loaded import Loaded

Result = TypeVar("Result")
MAX_CHARACTERS_PER_TOKEN = 256  # on average; past this a text is refused without tokenizing it


def is_batch(inputs: Any) -> bool:
    """A list is several inputs, unless it holds the token ids or the messages of one."""
    if isinstance(inputs, list):
        return not inputs or not (isinstance(inputs[0], Integral | dict) or getattr(inputs[0], "ndim", None) == 0)
    return getattr(inputs, "ndim", None) == 2


def one_or_many(inputs: Any, task: Callable[[list[Any]], list[Result]]) -> Any:
    return task(list(inputs)) if is_batch(inputs) else task([inputs])[0]


def prompt_ids(model: Loaded, prompt: Any, special_tokens: bool = True) -> np.ndarray:
    if isinstance(prompt, str):
        if len(prompt) > MAX_CHARACTERS_PER_TOKEN * model.context:
            raise InputError(f"The prompt has {len(prompt)} characters, far past the limit of {model.context} tokens")
        prompt = model.tokenizer.encode(prompt, special_tokens=special_tokens)
    ids = model.checked_ids(prompt)
    model.check_length(len(ids))
    if len(ids):
        return ids
    start = model.generation_settings.get("bos_token_id")
    if start is None:
        raise InputError(f"The prompt is empty, and {model.name} has no start token to begin from")
    return model.checked_ids([start])
