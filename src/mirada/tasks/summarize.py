"""Summarising. A long text gets a paragraph for each part, so that all of it counts."""

from collections.abc import Mapping
from typing import Any

from mirada.tasks import generate, rewrite, stand_ins
from mirada.tasks.failures import all_or_raise, first_error
from mirada.tasks.loaded import LoadedModel
from mirada.tasks.results import Generation

SHORT = 30  # tokens; a text this short is its own summary
CHAT_REQUEST = "Summarize this text in a few sentences, in the language that it is written in.\n\n"


def summarize(model: LoadedModel, texts: list[Any], truncate: bool, asked: Mapping[str, Any]) -> list[Generation]:
    defaults = model.task_settings.get("summarization", {}) if model.has_source else {"max_new_tokens": 256}
    prefix = str(defaults.get("prefix", "")) if model.has_source else CHAT_REQUEST
    options = generate.resolve(model, asked, defaults)
    # Made to write more than it was given, a model invents the rest.
    least = options.min_length if options.min_new_tokens is None else options.min_new_tokens
    # The user may set the least length, and so may a model that was trained on short texts.
    chosen = any(asked.get(name) is not None for name in ("min_length", "min_new_tokens"))
    short = least if chosen or "min_new_tokens" in defaults else max(least, SHORT)

    most, plans = rewrite.room(model, prefix), []
    for text in texts:
        pieces = [text[start:end] for start, end in rewrite.parts(model, text, most, truncate)]
        plans.append(list(zip(pieces, model.tokenizer.encode_many(pieces), strict=True)))
    prompts = [prefix + piece for plan in plans for piece, ids in plan if len(ids) > short]
    written = iter(stand_ins.write_freely(model, prompts, asked, defaults))

    def summary(plan: list[tuple[str, list[int]]]) -> Any:
        results: list[Any] = [
            next(written) if len(ids) > short else Generation(piece.strip(), ids, piece, "stop", 0.0)
            for piece, ids in plan
        ]
        return first_error(results) or rewrite.joined(results, ["", *["\n\n"] * (len(results) - 1), ""])

    return all_or_raise([summary(plan) for plan in plans])
