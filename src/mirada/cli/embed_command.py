"""`mirada embed`: vectors, or the inputs that are most like a query."""

import heapq
import math
from typing import Annotated, Any

from mirada.cli.flags import InputFlags, ModelFlags, OutputFlags, Truncate, flag
from mirada.cli.reading_commands import Prompt, number_task, prepared
from mirada.cli.rows import Task, run_task, text_column
from mirada.cli.writing_commands import Text
from mirada.errors import InputError


def embed(
    inputs: InputFlags,
    output: OutputFlags,
    model: ModelFlags,
    text: Text = None,
    query: Annotated[str | None, flag(help="Rank the inputs by their similarity to this text or picture.")] = None,
    top: Annotated[int, flag(help="Inputs to keep, with --query; 0 keeps all.  [default: 10]")] = 10,
    truncate: Truncate = False,
    prompt: Prompt = None,
) -> None:
    """A vector for each text, protein or picture. Use --out vectors.npy for an array."""
    wanted = [text_column(inputs)]
    if query is None:
        prepare = prepared(model, "embed", lambda loaded, texts: loaded.embed(texts, truncate=truncate, prompt=prompt))
        task = Task(wanted, prepare, ["embedding"], lambda vector: [vector], lambda vector: " ".join(map(str, vector)))
    else:
        if top < 0:
            raise InputError(f"--top must be 0 or more, not {top}")
        prepare = prepared(
            model, "similarity", lambda loaded, texts: loaded.similarity(query, texts, truncate=truncate, prompt=prompt)
        )
        task = number_task(wanted, prepare, "similarity")

        def best(scored: Any) -> Any:
            if not top:
                return sorted(scored, key=_score, reverse=True)
            return heapq.nlargest(top, (each for each in scored if each[1]), key=_score)

        task.rearrange = best
    run_task(task, None if text is None else [text], inputs, output)


def _score(scored: tuple[Any, dict[str, float]]) -> float:
    """Rows without one come last."""
    return scored[1].get("similarity", -math.inf)
