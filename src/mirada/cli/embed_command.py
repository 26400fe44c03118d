"""`mirada embed`: vectors, or the inputs that are most like a query."""

from typing import Annotated

from mirada.cli.flags import InputFlags, ModelFlags, OutputFlags, Truncate, flag
from mirada.cli.reading_commands import Prompt, number_task, prepared
from mirada.cli.rows import Task, best_first, run_task, text_column
from mirada.cli.writing_commands import Text


def embed(
    inputs: InputFlags,
    output: OutputFlags,
    model: ModelFlags,
    text: Text = None,
    query: Annotated[
        str | None, flag(help="Rank the inputs by their similarity to this text or picture, and give no vectors.")
    ] = None,
    top: Annotated[int, flag(help="With --query, how many inputs to keep; 0 keeps all.  [default: 10]")] = 10,
    truncate: Truncate = False,
    prompt: Prompt = None,
    normalize: Annotated[bool, flag("--normalize", help="Scale each vector to length 1.")] = False,
) -> None:
    """Compute an embedding vector for each text, protein or picture.

    Examples:
      mirada embed --input faq.csv --out vectors.npy
      mirada embed --input photos --query cat.png
    """
    wanted = [text_column(inputs)]
    if query is None:
        options = {"truncate": truncate, "prompt": prompt, "normalize": normalize}
        prepare = prepared(model, "embed", lambda loaded, texts: loaded.embed(texts, **options))
        task = Task(wanted, prepare, ["embedding"], lambda vector: [vector], lambda vector: " ".join(map(str, vector)))
    else:
        prepare = prepared(
            model, "similarity", lambda loaded, texts: loaded.similarity(query, texts, truncate=truncate, prompt=prompt)
        )
        task = number_task(wanted, prepare, "similarity")
        task.rearrange = best_first("similarity", top)
    run_task(task, None if text is None else [text], inputs, output)
