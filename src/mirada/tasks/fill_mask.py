"""The likeliest words for each mask in a text."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from mirada.engine.runner import EncoderInput
from mirada.errors import InputError
from mirada.kernels import select
from mirada.tasks.encoding import encoder_input, overlapping
from mirada.tasks.loaded import LoadedModel
from mirada.tasks.prompts import checked_top
from mirada.tasks.results import Label


def fill_mask(model: LoadedModel, texts: list[Any], top: int) -> list[list[list[Label]]]:
    tokenizer, top = model.tokenizer, checked_top(top)
    mask, mask_id = tokenizer.special.get("mask_token"), tokenizer.special_id("mask_token")
    if mask is None:
        raise InputError(f"The tokenizer of {model.name} has no mask token")
    spelt = [re.sub(r"\[MASK\]|<mask>", lambda _: mask, text) if isinstance(text, str) else text for text in texts]
    encoded = tokenizer.encode_many(spelt)
    counts = [ids.count(mask_id or 0) for ids in encoded]
    if 0 in counts:
        raise InputError(f"The text has no {mask} to fill: {texts[counts.index(0)][:60]!r}")

    def readings() -> Iterator[EncoderInput]:
        room = model.context - tokenizer.overhead(pair=False)
        for ids in encoded:
            for start, first, last in overlapping(len(ids), room):
                if masks := [place - start for place in range(first, last) if ids[place] == mask_id]:
                    wrapped = tokenizer.wrap(ids[start : start + room])
                    yield encoder_input(model, wrapped.ids, wrapped.types, np.add(masks, wrapped.first_start))

    def candidates(logits: np.ndarray) -> list[Label]:
        best, normaliser = select.best(logits, min(top, len(logits))).tolist(), select.log_sum_exp(logits)
        return [Label(_clean(tokenizer.piece(token)), float(np.exp(logits[token] - normaliser))) for token in best]

    found = (candidates(row) for rows in model.scheduler.encode(readings(), model.heads["words"]) for row in rows)
    return [[next(found) for _ in range(count)] for count in counts]


def _clean(piece: str) -> str:
    return piece.strip() or piece
