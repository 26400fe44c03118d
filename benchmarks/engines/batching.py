"""What a careful user would write around a peer: fast tokenising, batches of like length, pooling."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from benchmarks.places import checkpoint

TO_GERMAN = "translate English to German: "
MAX_TRANSLATION = 299  # t5-small's max_length, less its start token
IMAGE_TOKENS = 197  # ViT-base: 14 × 14 patches and the class token


@cache
def config(model: str) -> dict[str, Any]:
    return json.loads((checkpoint(model) / "config.json").read_bytes())


@cache
def tokenizer(model: str) -> Tokenizer:
    loaded = Tokenizer.from_file(str(checkpoint(model) / "tokenizer.json"))
    loaded.no_padding()
    loaded.no_truncation()
    return loaded


def encode(model: str, texts: list[str]) -> list[list[int]]:
    return [each.ids for each in tokenizer(model).encode_batch_fast(texts)]


def padded(sequences: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
    """The ids and their mask, as [sequence, position]."""
    lengths = np.array([len(each) for each in sequences])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(sequences)
    return ids, mask.astype(np.int64)


def mean_pooled(hidden: np.ndarray, mask: np.ndarray) -> np.ndarray:
    weights = (mask / mask.sum(1, keepdims=True)).astype(np.float32)
    return np.einsum("bt,btw->bw", weights, hidden)


def pixels(images: list[Any]) -> np.ndarray:
    """ViT's preprocessing, as [image, colour, height, width]."""
    from PIL import Image

    resized = np.stack([image.resize((224, 224), Image.Resampling.BILINEAR) for image in images])
    return np.ascontiguousarray(resized.transpose(0, 3, 1, 2), np.float32) / 127.5 - 1


class Batches:
    """Runs batches of like length and at most `tokens` tokens, `streams` of them at once."""

    def __init__(self, tokens: int, streams: int = 1) -> None:
        self.tokens = tokens
        self.map = ThreadPoolExecutor(streams).map if streams > 1 else map

    def run(self, work: Callable[[list[list[int]]], Any], sequences: list[list[int]]) -> list[Any]:
        order = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
        batches, start = [], 0
        while start < len(order):
            end = start + max(1, self.tokens // len(sequences[order[start]]))
            batches.append([sequences[index] for index in order[start:end]])
            start = end
        results = [result for batch in self.map(work, batches) for result in batch]
        return [results[place] for place in np.argsort(order)]

    def run_images(self, work: Callable[[list[Any]], Any], images: list[Any]) -> list[Any]:
        size = max(1, self.tokens // IMAGE_TOKENS)
        batches = [images[start : start + size] for start in range(0, len(images), size)]
        return [result for batch in self.map(work, batches) for result in batch]
