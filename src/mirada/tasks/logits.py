"""The network's raw outputs for one sequence, on the same path that the tasks take."""

from typing import Any

import numpy as np

from mirada import nn
from mirada.errors import InputError
from mirada.machine import require_memory
from mirada.tasks import pictures
from mirada.tasks.likelihood import logits_from
from mirada.tasks.loaded import Loaded
from mirada.tasks.prompts import prompt_ids
from mirada.tasks.reading import reading


def logits(model: Loaded, inputs: Any, target: Any) -> np.ndarray:
    check_target(model, target, "target_ids")
    if model.sees_images:
        return _of_picture(model, inputs[0] if getattr(inputs, "ndim", 0) == 4 and len(inputs) == 1 else inputs)
    ids, types = ids_and_types(model, inputs)
    if isinstance(model.network, nn.LanguageModel):
        return _decoded(model, ids, None)
    if model.has_source:
        return _decoded(model, decoder_ids(model, target), ids)
    hidden, head = next(model.engine.read([reading(model, ids, types)])), next(iter(model.heads.values()), None)
    if head is None:
        return hidden
    if head.pooling == "last":  # the last end token, which is the last token of any tokenized text
        ends = np.flatnonzero(ids == model.checkpoint.config.get("eos_token_id", 2))
        hidden = hidden[: ends[-1] + 1] if len(ends) else hidden
    return model.engine.apply(head, np.atleast_2d(head.pool(hidden).numpy()))


def check_target(model: Loaded, target: Any, name: str) -> None:
    if target is not None and not model.has_source:
        raise InputError(f"{model.name} doesn't generate from a source, so it takes no {name}")


def ids_and_types(model: Loaded, inputs: Any) -> tuple[np.ndarray, list[int] | None]:
    """Of a text, a pair of texts, or token ids."""
    types = None
    if _is_pair(inputs) and (model.heads or isinstance(model.network, nn.Encoder)):
        inputs, types, *_ = model.tokenizer.wrap(*model.tokenizer.encode_many(list(inputs)))
    return prompt_ids(model, inputs[0] if getattr(inputs, "ndim", 0) == 2 and len(inputs) == 1 else inputs), types


def decoder_ids(model: Loaded, target: Any) -> np.ndarray:
    """A decoder's input. A text is read one step behind, after the start token; ids are taken as they are."""
    if isinstance(target, str):
        target = [*model.decoder_start, *model.tokenizer.encode_target(target)[:-1]]
    ids = model.decoder_start if target is None else model.checked_ids(target, target=True)
    model.check_length(len(ids), "The target")
    return ids


def _is_pair(inputs: Any) -> bool:
    return isinstance(inputs, tuple) and len(inputs) == 2 and isinstance(inputs[0], str)


def _of_picture(model: Loaded, source: Any) -> np.ndarray:
    if "objects" in model.heads:
        states = pictures.object_states(model, pictures.prepared(model, source)[0])
        return model.engine.apply(model.heads["objects"], states)
    return next(pictures.head_logits(model, [source]) if model.heads else pictures.hidden_states(model, [source]))


def _decoded(model: Loaded, ids: np.ndarray, source: np.ndarray | None) -> np.ndarray:
    vocabulary = model.engine.vocabulary
    require_memory(4 * len(ids) * vocabulary, f"An array of logits for {len(ids):,} tokens", "use a shorter text")
    result, done = np.empty((len(ids), vocabulary), np.float32), 0
    for rows in logits_from(model, ids, 0, source):
        result[done : done + len(rows)], done = rows, done + len(rows)
    return result
