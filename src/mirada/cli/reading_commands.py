"""The commands that label, mark up or measure their input."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from mirada.catalogue import FOR_PICTURES, PROTEIN
from mirada.cli.flags import InputFlags, ModelFlags, OutputFlags, Truncate, flag
from mirada.cli.interpret_commands import Explain, show_attribution
from mirada.cli.output import aligned, plain
from mirada.cli.rows import Task, names_picture, run_task, text_column
from mirada.cli.search_commands import Rerank, Reranker, answer_from_index
from mirada.cli.terminal import tell
from mirada.cli.writing_commands import Text
from mirada.errors import InputError
from mirada.tables import Column, Table

Second = Annotated[str | None, Argument(help="The second text of a pair.", show_default=False)]
SecondColumn = Annotated[str | None, flag(help="The column with the second text of each pair.")]
Prompt = Annotated[
    str | None,
    flag(help='A prefix for each text, such as "query: ", or the name of one of the model\'s own prompts.'),
]
FIRST_NAMES, SECOND_NAMES = ("sentence1", "text1", "premise", "a"), ("sentence2", "text2", "hypothesis", "b")
MOST_LABELS = 100_000  # each takes two columns of a table
DIGITS = 6


def prepared(model: ModelFlags, task: str, call: Callable[..., Any]) -> Callable[[Table | None], Callable[..., Any]]:
    """`call(model, first column, second column…)` gives a result for each row."""

    def prepare(table: Table | None) -> Callable[[list[tuple[str, ...]]], Any]:
        if table and table.format == "fasta" and model.model is None:
            model.language = PROTEIN
        loaded, width = model.load(task), len(table.input_columns) if table else 0
        pictures = True if table and table.format == "images" else None if task in FOR_PICTURES else False

        def compute(rows: list[tuple[str, ...]]) -> Any:
            nonlocal pictures
            if pictures is None and rows:  # the first row decides, so that one file never goes to two kinds of model
                pictures = all(map(names_picture, rows[0]))
            columns = [[Path(row[n]) if pictures else row[n] for row in rows] for n in range(width or len(rows[0]))]
            return call(loaded, *columns)

        return compute

    return prepare


def pair_columns(inputs: InputFlags, second_column: str | None) -> list[Column]:
    return [text_column(inputs, *FIRST_NAMES), Column("second", second_column, SECOND_NAMES, "--second-column")]


def classify(
    inputs: InputFlags,
    output: OutputFlags,
    model: ModelFlags,
    text: Annotated[str | None, Argument(help="A text, or a picture's path.", show_default=False)] = None,
    second: Second = None,
    labels: Annotated[
        list[str] | None, flag(help="Your own labels, separated by commas (zero-shot classification).")
    ] = None,
    hypothesis: Annotated[
        str | None, flag(help='With --labels, the sentence to test for each label, as in "It is about {}."')
    ] = None,
    multi_label: Annotated[
        bool | None, flag("--multi-label", help="Score each label independently, so that several can apply.")
    ] = None,
    top: Annotated[int | None, flag(help="How many labels to give.  [default: 5, or 1 for a table's row]")] = None,
    second_column: SecondColumn = None,
    truncate: Truncate = False,
    explain: Explain = False,
) -> None:
    """Label a text, a pair of texts or a picture.

    By default a text gets its sentiment, and a picture its ImageNet class. For other labels, pass --labels or name
    a model.

    Examples:
      mirada classify "I love this kettle"
      mirada classify "Where is my parcel?" --labels delivery,billing,other
      mirada classify --input reviews.xlsx --column text --out labelled.xlsx
    """
    names = [name.strip() for group in labels for name in group.split(",")] if labels else None
    if explain:
        options = {"labels": names, "hypothesis": hypothesis}
        return show_attribution(
            "classify", inputs, output, model, [text, second][: 1 + (second is not None)], **options
        )
    if top is not None and not 1 <= top <= MOST_LABELS:
        raise InputError(f"--top must be from 1 to {MOST_LABELS:,}, not {top}")
    kept = top or (len(names) if names and multi_label else 1)

    as_lists = False  # whether a row gets all the labels that apply to it

    def call(loaded: Any, *columns: list[Any]) -> Any:
        nonlocal as_lists
        as_lists = not (top or names) and (_is_multi_label(model, loaded) if multi_label is None else multi_label)
        texts = list(zip(*columns, strict=True)) if len(columns) > 1 else columns[0]
        found = loaded.classify(texts, names, multi_label=multi_label, hypothesis=hypothesis, truncate=truncate)
        return [ranked[: top or max(5, len(names or []), as_lists * len(_applying(ranked)))] for ranked in found]

    def cells(ranked: Any) -> list[Any]:
        if as_lists:
            applying = _applying(ranked)
            return [[each.label for each in applying], [round(each.score, DIGITS) for each in applying]]
        found = [cell for label, score in ranked[:kept] for cell in (label, round(score, DIGITS))]
        return found + [None] * (2 * kept - len(found))

    columns = [name + (f"_{rank + 1}" if rank else "") for rank in range(kept) for name in ("label", "score")]
    wanted = pair_columns(inputs, second_column) if second is not None or second_column else [text_column(inputs)]
    task = Task(wanted, prepared(model, "classify", call), columns, cells, _ranking)
    run_task(task, None if text is None else [text, second or ""][: len(wanted)], inputs, output)


def _is_multi_label(model: ModelFlags, loaded: Any) -> bool:
    return bool(model.model) and loaded.info().get("problem_type") == "multi_label_classification"


def _applying(ranked: Any) -> list[Any]:
    return [each for each in ranked if each.score >= 0.5]


def entities(
    inputs: InputFlags, output: OutputFlags, model: ModelFlags, text: Text = None, explain: Explain = False
) -> None:
    """Find the names of people, places and organisations in a text.

    Each is listed with its type, its character offsets and its score.

    Examples:
      mirada entities "Ada Lovelace lived in London."
      mirada entities --input export.csv --out labelled.csv
    """
    if explain:
        return show_attribution("entities", inputs, output, model, [text])

    def cells(found: Any) -> list[Any]:
        spans = [plain(each._replace(score=round(each.score, DIGITS))) for each in found]
        return ["; ".join(f"{each.text} ({each.label})" for each in found), spans]

    def lines(found: Any) -> str:
        return aligned([[each.text, each.label, f"{each.start}-{each.end}", f"{each.score:.3f}"] for each in found])

    prepare = prepared(model, "entities", lambda loaded, texts: loaded.entities(texts))
    task = Task(
        [text_column(inputs)], prepare, ["entities", "entity_spans"], cells, lines, brief=True, finds_spans=True
    )
    run_task(task, None if text is None else [text], inputs, output)


def answer(
    inputs: InputFlags,
    output: OutputFlags,
    model: ModelFlags,
    question: Annotated[
        str | None, Argument(help="The question.  [default: the question column of --input]", show_default=False)
    ] = None,
    text: Annotated[str | None, Argument(help="The text to answer from.", show_default=False)] = None,
    context: Annotated[str | None, flag(help="The text to answer from, in place of the second argument.")] = None,
    question_column: Annotated[str | None, flag(help="The column with each row's question.")] = None,
    top: Annotated[int, flag(help="How many answers to show.  [default: 1]")] = 1,
    index: Annotated[
        Path | None, flag(help="Answer from the passages of this file, made by `mirada index`, and name the source.")
    ] = None,
    passages: Annotated[int | None, flag(help="How many passages of --index to read.  [default: 3]")] = None,
    rerank: Rerank = False,
    reranker: Reranker = None,
    explain: Explain = False,
) -> None:
    """Answer a question from a text, a document or an index.

    The default models quote their answer from the text. A chat model, named with --model, writes its own. A text
    file, PDF or docx file is one text, unless you pass --lines.

    Examples:
      mirada answer "Who built it?" "The bridge was built by a local firm in 1921."
      mirada answer "How long is the guarantee?" --input kettle.pdf
      mirada answer "How long is the guarantee?" --index manuals.index
    """
    context = text if context is None else context
    searching: dict[str, Any] = {"passages": passages} if passages is not None else {}
    searching |= {"rerank": reranker or rerank} if reranker or rerank else {}
    if explain:
        if question is None or index or searching:
            raise InputError("--explain needs a question and a text, and no index")
        return show_attribution("answer", inputs, output, model, [question, context])
    if index is not None:
        if context is not None:
            raise InputError("Give a text to answer from or --index, not both")
        inputs.column = question_column or inputs.column
        return answer_from_index(index, question, inputs, output, model, top=top, **searching)
    if searching:
        raise InputError(f"--{next(iter(searching))} needs --index")
    wanted = [Column("context", inputs.column, ("context", "contexto", *text_column(inputs).usual))]
    if question is None:
        wanted.append(Column("question", question_column, ("question", "pregunta"), "--question-column"))
        if context is not None:
            raise InputError("Give the question too, as the first argument")

    def call(loaded: Any, contexts: list[str], questions: list[str] | None = None) -> Any:
        return loaded.answer(question if questions is None else questions, contexts, top)

    def cells(found: Any) -> list[Any]:
        return [*found[0][:3], round(found[0].score, DIGITS)] if found else [None] * 4

    def lines(found: Any) -> str:
        if not found:
            tell("The text has no answer.")
        return found[0].text if len(found) == 1 else _ranking([(each.text, each.score) for each in found])

    columns = ["answer", "answer_start", "answer_end", "answer_score"]
    task = Task(wanted, prepared(model, "answer", call), columns, cells, lines, whole=True, finds_spans=True)
    run_task(task, None if context is None else [context], inputs, output)


def fill_mask(
    inputs: InputFlags,
    output: OutputFlags,
    model: ModelFlags,
    text: Text = None,
    top: Annotated[int, flag(help="How many candidates to give for each mask.  [default: 5]")] = 5,
) -> None:
    """Suggest words, or amino acids, for each <mask> or [MASK] in a text.

    Examples:
      mirada fill-mask "The capital of France is <mask>."
    """

    def cells(masks: Any) -> list[Any]:
        candidates = [[{"label": label, "score": round(score, DIGITS)} for label, score in ranked] for ranked in masks]
        return ["; ".join(ranked[0].label for ranked in masks), candidates]

    def lines(masks: Any) -> str:
        return "\n\n".join(map(_ranking, masks))

    prepare = prepared(model, "fill_mask", lambda loaded, texts: loaded.fill_mask(texts, top))
    task = Task([text_column(inputs)], prepare, ["fill", "candidates"], cells, lines, brief=True)
    run_task(task, None if text is None else [text], inputs, output)


def perplexity(inputs: InputFlags, output: OutputFlags, model: ModelFlags, text: Text = None) -> None:
    """Measure a language model's perplexity on a text.

    Lower means that the model predicts the text better. A text file, PDF or docx file is one text, unless you pass
    --lines.

    Examples:
      mirada perplexity --input article.txt -m openai-community/gpt2
    """
    prepare = prepared(model, "perplexity", lambda loaded, texts: loaded.perplexity(texts))
    task = number_task([text_column(inputs)], prepare, "perplexity")
    task.whole = True
    run_task(task, None if text is None else [text], inputs, output)


def similarity(
    inputs: InputFlags,
    output: OutputFlags,
    model: ModelFlags,
    first: Text = None,
    second: Second = None,
    second_column: SecondColumn = None,
    truncate: Truncate = False,
    prompt: Prompt = None,
) -> None:
    """Score how alike two texts or two pictures are.

    The score is usually the cosine of their embeddings. With a cross-encoder as --model, it says how well the
    second text answers the first.

    Examples:
      mirada similarity "A cat sleeps." "A kitten naps."
      mirada similarity --input pairs.csv --column question --second-column reply
    """
    prepare = prepared(
        model, "similarity", lambda loaded, a, b: loaded.similarity(a, b, truncate=truncate, prompt=prompt)
    )
    run_task(
        number_task(pair_columns(inputs, second_column), prepare, "similarity"), _both(first, second), inputs, output
    )


def next_sentence(
    inputs: InputFlags,
    output: OutputFlags,
    model: ModelFlags,
    first: Text = None,
    second: Second = None,
    second_column: SecondColumn = None,
    truncate: Truncate = False,
) -> None:
    """Give BERT's probability that the second text follows the first.

    Examples:
      mirada next-sentence "She opened the door." "The room was dark."
    """
    prepare = prepared(model, "next_sentence", lambda loaded, a, b: loaded.next_sentence(a, b, truncate=truncate))
    run_task(number_task(pair_columns(inputs, second_column), prepare, "follows"), _both(first, second), inputs, output)


def number_task(wanted: list[Column], prepare: Callable[..., Any], column: str) -> Task:
    return Task(wanted, prepare, [column], lambda number: [round(number, DIGITS)], lambda number: f"{number:.4f}")


def _both(first: str | None, second: str | None) -> list[str] | None:
    if first is not None and second is None:
        raise InputError("Give two texts, or a table with --input")
    return None if first is None or second is None else [first, second]


def _ranking(ranked: Any) -> str:
    return aligned([[label, f"{score:.4f}"] for label, score in ranked])
