"""How well a model's embeddings find each query's documents among all those of the data."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mirada.errors import InputError
from mirada.evaluation import metrics
from mirada.evaluation.examples import Example
from mirada.tasks.embed import search_prompts
from mirada.tasks.recipe import normalised, recipe_of

if TYPE_CHECKING:
    from mirada.model import Model

BATCH = 128


def rank_documents(
    model: "Model",
    examples: Sequence[Example],
    progress: Callable[[int], None],
    query_prompt: str | None = None,
    document_prompt: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """A wrong document that ties with a right one comes before it. A query is never its own wrong document."""
    documents = {text: n for n, text in enumerate(dict.fromkeys(text for each in examples for text in each.gold))}
    right: dict[str, list[int]] = {}
    for example in examples:
        right.setdefault(example.input, []).append(documents[example.gold[0]])
    if "prompt" in options:
        raise InputError("Retrieval has two prompts, query_prompt and document_prompt")
    model.embed([], **options)  # a model that can't embed says so
    loaded = model._loaded
    measure, (for_query, for_document) = recipe_of(loaded).measure, search_prompts(loaded)

    def vectors(texts: list[str], prompt: str | None) -> np.ndarray:
        found = model.embed(texts, prompt=prompt, **options)
        progress(0)
        return normalised(found) if measure == "cosine" else found

    texts, prompt = list(documents), for_document if document_prompt is None else document_prompt
    stored = np.concatenate([vectors(texts[start : start + BATCH], prompt) for start in range(0, len(texts), BATCH)])
    queries, prompt, ranks = list(right), for_query if query_prompt is None else query_prompt, []
    for start in range(0, len(queries), BATCH):
        some = queries[start : start + BATCH]
        for query, scores in zip(some, _scores(vectors(some, prompt), stored, measure), strict=True):
            matches = np.sort(scores[list(set(right[query]))])[::-1]
            scores[[*right[query], documents.get(query, right[query][0])]] = -np.inf
            ranks.append([place + int((scores >= score).sum()) for place, score in enumerate(matches, 1)])
        progress(sum(len(right[query]) for query in some))
    return metrics.retrieval(ranks) | {"queries": len(right), "documents": len(documents)}


def _scores(queries: np.ndarray, documents: np.ndarray, measure: str) -> np.ndarray:
    if measure in ("cosine", "dot"):
        return queries @ documents.T
    return -np.stack([np.linalg.norm(documents - each, 1 if measure == "manhattan" else 2, axis=1) for each in queries])
