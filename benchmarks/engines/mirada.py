"""Mirada, through its public interface only."""

from collections.abc import Callable
from typing import Any

import mirada
from benchmarks.rows import Row


class Engine:
    def __init__(self, row: Row, threads: int, precision: str, **drafting: bool) -> None:
        self.model: Any = mirada.load(row.model, precision=precision, device="cpu", threads=threads)
        self.drafting = drafting

    def generate(self, prompts: list, new_tokens: int, options: dict, seed: int, on_token: Callable | None) -> list:
        options = options | self.drafting | {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens, "seed": seed}
        if not on_token:
            return [each.token_ids for each in self.model.generate(prompts, **options)]
        stream = self.model.stream(prompts[0], **options)
        for _ in stream:
            on_token()
        return [stream.result.token_ids]

    def translate(self, texts: list[str], options: dict) -> list[str]:
        return [each.text for each in self.model.translate(texts, source="en", target="de", **options, **self.drafting)]

    def summarize(self, texts: list[str], new_tokens: int, options: dict) -> list[str]:
        options = options | self.drafting | {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
        return [each.text for each in self.model.summarize(texts, **options)]

    def embed(self, texts: list[str]) -> Any:
        return self.model.embed(texts)

    def classify(self, images: list) -> list[str]:
        return [labels[0].label for labels in self.model.classify(images)]
