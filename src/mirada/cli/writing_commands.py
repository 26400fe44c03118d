"""The commands that write text."""

from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument

from mirada.cli.flags import DecodingFlags, DraftedModelFlags, InputFlags, ModelFlags, OutputFlags, Truncate, flag
from mirada.cli.generations import marked_if_cut, whole_json
from mirada.cli.intervention_flags import InterventionFlags
from mirada.cli.output import opened
from mirada.cli.passages import in_passages, line_by_line
from mirada.cli.rows import Task, note_forgotten_input, open_input, run_task, text_column, writes_json, writes_table
from mirada.cli.terminal import show
from mirada.cli.viewing import deliver, label_language, one_text, saves_view
from mirada.errors import MiradaError
from mirada.tasks.failures import all_or_raise, attempted, results_or_errors

Text = Annotated[
    str | None, Argument(help="The input itself.  [default: --input, or standard input]", show_default=False)
]


def writing_task(
    inputs: InputFlags,
    options: dict[str, Any],
    column: str,
    load: Callable[[], Any],
    call: Callable[..., Any],
    whole: bool,
    check: Callable[..., Any] = whole_json,
) -> Task:
    """`call(model, texts, **options)` gives a `Generation` for each text."""
    more = options.get("num_return_sequences", 1) - 1

    def prepare(_: object) -> Callable[[list[tuple[str, ...]]], Any]:
        model = load()

        def compute(rows: list[tuple[str, ...]]) -> list[Any]:
            found = results_or_errors(call, model, [row[0] for row in rows], **options)
            return all_or_raise([x if isinstance(x, MiradaError) else attempted(check, x, options) for x in found])

        return compute

    def texts(result: Any) -> list[str]:
        found = [each.text for each in (result, *result.alternatives)]
        return found + [""] * (1 + more - len(found))

    columns = [column, *(f"{column}_{number + 2}" for number in range(more))]
    return Task(
        [text_column(inputs)], prepare, columns, texts, lambda r: "\n---\n".join(texts(r)), whole, first_batch=16
    )


def generate(
    inputs: InputFlags,
    output: OutputFlags,
    model: DraftedModelFlags,
    decoding: DecodingFlags,
    interventions: InterventionFlags,
    prompt: Text = None,
    explain: Annotated[
        bool,
        flag(
            "--explain", help="Show each step's candidate tokens, and compare strategies. --out may be .html or .png."
        ),
    ] = False,
) -> None:
    """Continue a prompt with a language model.

    All of standard input is one prompt. With --input, each line or row is a prompt.

    Examples:
      mirada generate "Once upon a time" --max-new-tokens 40 --temperature 0.7
      mirada generate "The meaning of life is" -m openai-community/gpt2 --explain
    """
    options = decoding.options() | interventions.options()
    if explain:
        return _explain(inputs, output, model, options, prompt)
    piped = inputs.input is None and inputs.format in (None, "text")
    if prompt is None and (piped if inputs.whole is None else inputs.whole):
        with open_input([text_column(inputs)], inputs, whole=True) as table:
            # The line break that ends a file or an echo is not part of the prompt.
            prompt, inputs = next((row.inputs[0] for row in table), "").removesuffix("\n"), InputFlags()
    several = options.get("num_return_sequences", 1) > 1
    if prompt is None or inputs.input or several or writes_json(output) or writes_table(output):
        task = writing_task(inputs, options, "generated", lambda: model.load("generate"), _generate, whole=False)
        task.wanted = [text_column(inputs, strip=False)]  # a prompt's indentation and last space are meant
        return run_task(task, None if prompt is None else [prompt], inputs, output)
    note_forgotten_input([prompt])
    with opened(output) as out:
        stream = model.load("generate").stream(prompt, **options)
        show(stream.lead if out.isatty() else "", out)  # a person wants to read on from the prompt
        for piece in stream:
            show(piece, out)
        show("\n", out)
        whole_json(stream.result, options)


def _explain(
    inputs: InputFlags, output: OutputFlags, model: ModelFlags, options: dict[str, Any], prompt: str | None
) -> None:
    from mirada.interpret.terminal import explained

    saves_view(output)
    prompt = one_text(prompt, inputs.input, inputs.encoding)
    explanation = model.load("generate").explain(prompt, **options)
    language = label_language(model.language)
    deliver(explanation, output, language, explanation.facts, lambda _: explained(explanation.runs, language))


def _generate(model: Any, prompts: list[str], **options: Any) -> Any:
    return model.generate(prompts, **options)


def translate(
    inputs: InputFlags,
    output: OutputFlags,
    model: ModelFlags,
    decoding: DecodingFlags,
    text: Text = None,
    source: Annotated[
        str | None, flag("--source", "--from", help="The language to translate from.  [default: detected]")
    ] = None,
    target: Annotated[
        str | None,
        flag("--target", "--to", help="The language to write, such as de or pt_BR.  [default: en, or the model's own]"),
    ] = None,
) -> None:
    """Translate a text, a document or a column of a table.

    Line breaks, URLs, tags and placeholders come through unchanged. A sentence that is wrapped over several lines
    is translated whole; pass --lines to translate each line by itself.

    Examples:
      mirada translate "The house is small." --to de
      mirada translate --input survey.xlsx --column Opinión --out english.xlsx
    """

    def call(loaded: Any, texts: list[str], **options: Any) -> Any:
        return loaded.translate(texts, source, target, **options)

    task = writing_task(
        inputs,
        decoding.options(),
        "translation",
        lambda: model.load("translate"),
        call,
        whole=False,
        check=marked_if_cut,
    )
    by_text = task.prepare
    task.in_context, task.prepare = in_passages, lambda table: line_by_line(by_text(table))
    run_task(task, None if text is None else [text], inputs, output)


def summarize(
    inputs: InputFlags,
    output: OutputFlags,
    model: ModelFlags,
    decoding: DecodingFlags,
    text: Text = None,
    truncate: Truncate = False,
) -> None:
    """Summarise a text or a document.

    A text that is too long for the model is cut into parts, and each part gets a paragraph of the summary. A text
    file, PDF or docx file is one text, unless you pass --lines.

    Examples:
      mirada summarize --input report.pdf
    """

    def call(loaded: Any, texts: list[str], **options: Any) -> Any:
        return loaded.summarize(texts, truncate=truncate, **options)

    task = writing_task(inputs, decoding.options(), "summary", lambda: model.load("summarize"), call, whole=True)
    task.first_batch = 4
    run_task(task, None if text is None else [text], inputs, output)
