"""The commands that look inside a model."""

import itertools
import os
import re
import signal
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from mirada import catalogue
from mirada.cli.flags import InputFlags, ModelFlags, OutputFlags, flag
from mirada.cli.intervention_flags import Ablation, Off, off_options
from mirada.cli.rows import names_picture, writes_json
from mirada.cli.terminal import tell
from mirada.cli.viewing import deliver, label_language, one_text, saves_view
from mirada.errors import InputError
from mirada.tables.formats import input_format

if TYPE_CHECKING:
    from mirada.interpret.attribution import Attribution
    from mirada.interpret.trace import Trace
    from mirada.model import Model

# Small and much studied, so that what one sees can be checked against papers and tutorials.
ENGLISH, MULTILINGUAL = "openai-community/gpt2", "google-bert/bert-base-multilingual-cased"
T5, FOR_PICTURES = "google-t5/t5-small", "google/vit-base-patch16-224"
T5_INSTRUCTION = re.compile(r"(translate \w+ to \w+|summarize|question):")
USUAL_PAGE, USUAL_PORT = Path("mirada.html"), 7340
VIEWS = (
    "overview, head, steps, alignment, picture, layers, effects, neurons, experts, tokens, merges, positions or diagram"
)
MOST_JSON_WEIGHTS = 20_000_000
LAB_SHUTDOWN_SECONDS = 2

InputFile = Annotated[Path | None, flag("--input", "-i", help="Read the text from this file, as one input.")]
Explain = Annotated[
    bool, flag("--explain", help="Show how much each token counted towards the result. --out may be .html or .png.")
]


def look(
    output: OutputFlags,
    model: ModelFlags,
    text: Annotated[str | None, Argument(help="A text, or a picture's path.", show_default=False)] = None,
    second: Annotated[str | None, Argument(help="The second text of a pair.", show_default=False)] = None,
    input: InputFile = None,
    target: Annotated[
        str | None, flag(help="For an encoder-decoder, the output text to trace.  [default: the model's own]")
    ] = None,
    layers: Annotated[str | None, flag(help="The layers to trace, as in 0,5-7.  [default: all]")] = None,
    off: Off = None,
    ablation: Ablation = None,
    view: Annotated[str | None, flag(help=f"The view to open first, or to draw as a picture: {VIEWS}.")] = None,
    kind: Annotated[
        str | None, flag(help="Which of an encoder-decoder's attention: encoder, decoder or cross.")
    ] = None,
    layer: Annotated[int | None, flag(help="The layer to show first, from 0.")] = None,
    head: Annotated[int | None, flag(help="The head to show first, from 0.")] = None,
    token: Annotated[int | None, flag(help="The position of the token to show first, from 0.")] = None,
    watch: Annotated[
        str | None, flag(help='The token or label that the layers and effects views follow, such as " Mary".')
    ] = None,
    open: Annotated[bool, flag("--open", help="Open the page in a browser.")] = False,
) -> None:
    """Save a web page of a model's attention and predictions on one text or picture.

    The page is one file that needs no network: mirada.html, unless you pass --out. An --out that ends in .png or
    .svg gets a picture of one view, and .json gets the attention weights.

    The default model is GPT-2 for English, multilingual BERT for other languages, and ViT for a picture. --language
    also sets the language of the labels.

    Examples:
      mirada look "The cat sat on the mat" --open
      mirada look "The cat sat on the mat" --layer 4 --head 11 --out head.png
    """
    from mirada.interpret.choices import layer_numbers

    if not output.json:
        output.out = output.out or (USUAL_PAGE if output.overwrite else _free_page())
    as_json = not saves_view(output)
    if as_json and not writes_json(output):
        raise InputError("--out takes a name that ends in .html, .png, .svg or .json")
    chosen = {"layers": None if layers is None else layer_numbers(layers), **off_options(off, ablation)}
    if input and text is None and names_picture(str(input)):
        text, input = str(input), None
    if view in ("positions", "diagram") and text is None and input is None and not as_json:
        loaded = _load(model, None, target)
        return _save(_parts(loaded, view).view(view), output, model, open)

    text = one_text(text, input)
    if target and not (model.model or model.revision or names_picture(text) or T5_INSTRUCTION.match(text)):
        loaded, text, target = _load_translator(model, text, target)
    else:
        loaded = _load(model, text, target)
    if names_picture(text) and "context" in loaded.info():
        raise InputError(f"{loaded.name} reads text, not pictures. For pictures, try {FOR_PICTURES}")
    subject = text if second is None else (text, second)
    trace = loaded.trace(subject, target, **chosen)
    if as_json:
        return deliver(trace, output, None, lambda: _arrays(trace), str)
    places: dict[str, Any] = {"kind": kind, "layer": layer, "head": head, "token": token, "watch": watch}
    if view in trace.tabs or any(each is not None for each in places.values()):
        usual = "layers" if watch is not None else "picture" if "picture" in trace.tabs else "head"
        trace = trace.view(view or usual, **places)
    page: Any = trace + _parts(loaded, view)
    if trace.ids:
        from mirada.views import tokens

        page += tokens(subject, loaded)
    _save(page if view is None or view in trace.tabs else page.view(view), output, model, open)


def _free_page() -> Path:
    """One looks at several texts in a row, and nobody chose this name."""
    numbered = (USUAL_PAGE.with_stem(f"{USUAL_PAGE.stem}-{number}") for number in itertools.count(2))
    return next(itertools.filterfalse(os.path.lexists, itertools.chain([USUAL_PAGE], numbered)))


def _parts(loaded: "Model", view: str | None) -> Any:
    """A recurrent model has no positions to show, and says so if they are asked for."""
    if "cell" in loaded.info() and view != "positions":
        return loaded.diagram()
    return loaded.positions() + loaded.diagram()


def _load(model: ModelFlags, text: str | None, target: str | None) -> "Model":
    """With no model named: one for pictures, for a target, or for the text's language."""
    if model.model is None and not model.revision:
        from mirada.inputs import languages

        if text and names_picture(text):
            model.model = FOR_PICTURES
        else:
            language = languages.code(model.language) if model.language else languages.detect([text or ""])[0]
            model.model = T5 if target else ENGLISH if language == "en" else MULTILINGUAL
        tell(f"Using {model.model}.")
    return model.load("generate")


def _load_translator(model: ModelFlags, text: str, target: str) -> tuple["Model", str, str]:
    """The one that `translate` would take for these two languages, and both texts with any tags that it needs."""
    from mirada.inputs import languages
    from mirada.tasks.directions import direction, language_code

    source, written = (languages.detect([each])[0] for each in (text, target))
    if source == written:
        raise InputError(f"The text and its target both seem to be in {languages.name(source)}; name a model with -m")
    model.model = catalogue.default_model("translate", source, written)
    tell(f"Using {model.model}.")
    loaded = model.load("generate")
    if codes := loaded._loaded.language_codes:
        target = f"{language_code(loaded._loaded, codes, written, 'target')} {target}"
    return loaded, direction(loaded._loaded, source, written).prefix + text, target


def _save(view: Any, output: OutputFlags, model: ModelFlags, opens: bool) -> None:
    deliver(view, output, model.language, dict, str)
    if opens and output.out:
        import webbrowser

        webbrowser.open(output.out.resolve().as_uri())


def _arrays(trace: "Trace") -> dict[str, Any]:
    weights = {kind: trace.attention(kind) for kind in trace.kinds}
    if (count := sum(each.size for each in weights.values())) > MOST_JSON_WEIGHTS:
        raise InputError(f"JSON takes at most {MOST_JSON_WEIGHTS:,} weights, not {count:,}; choose some with --layers")
    layers = {kind: trace.layers(kind) for kind in trace.kinds}
    return {"tokens": trace.tokens, "target_tokens": trace.target_tokens, "layers": layers, "attention": weights}


def show_attribution(
    task: str, inputs: InputFlags, output: OutputFlags, model: ModelFlags, texts: list[Any], **options: Any
) -> None:
    """--explain, for one input. The last of `texts` may be left to --input or standard input."""
    saves_view(output)
    *firsts, last = texts
    if inputs.input and last is None and names_picture(str(inputs.input)):
        last = str(inputs.input)
    elif inputs.column or inputs.whole is False or input_format(inputs.input, inputs.format) != "text":
        raise InputError("--explain is for one input: give it as an argument, or as a plain text file")
    else:
        last = one_text(last, inputs.input, inputs.encoding)
    subject = (*firsts, last) if firsts else Path(last) if task == "classify" and names_picture(last) else last
    _deliver_attribution(model.load(task).attribute(subject, **options), output, model)


def _deliver_attribution(attribution: "Attribution", output: OutputFlags, model: ModelFlags) -> None:
    from mirada.interpret.terminal import attributed

    language = label_language(model.language)
    deliver(attribution, output, language, attribution.facts, lambda _: attributed(attribution, language))


def attribute(
    output: OutputFlags,
    model: ModelFlags,
    text: Annotated[str | None, Argument(help="A text, or a picture's path.", show_default=False)] = None,
    second: Annotated[str | None, Argument(help="The second text of a pair.", show_default=False)] = None,
    input: InputFile = None,
    target: Annotated[
        str | None, flag(help="The label or continuation to explain.  [default: the model's own]")
    ] = None,
    method: Annotated[
        str | None, flag(help="occlusion or integrated_gradients.  [default: occlusion, but not for a picture]")
    ] = None,
    baseline: Annotated[
        str | None, flag(help="The token that replaces a hidden one, such as [MASK].  [default: a zero vector]")
    ] = None,
    steps: Annotated[int, Option(help="The number of steps of integrated gradients.")] = 32,
) -> None:
    """Show how much each token, or each part of a picture, counted towards a model's output.

    A positive score counted for the output, and a negative one against it. The default models are those of `mirada
    look`. --out may be .html, .png, .svg or .json.

    Examples:
      mirada attribute "The Eiffel Tower is located in the city of"
      mirada attribute cat.png --out why.png
    """
    saves_view(output)
    text = one_text(text, input)
    subject = text if second is None else (text, second)
    _deliver_attribution(
        _load(model, text, None).attribute(subject, target, method=method, baseline=baseline, steps=steps),
        output,
        model,
    )


def patch(
    output: OutputFlags,
    model: ModelFlags,
    clean: Annotated[str, Argument(help="A text that leads to the answer.", show_default=False)],
    corrupt: Annotated[
        str, Argument(help="A text with the same number of tokens that leads elsewhere.", show_default=False)
    ],
    answer: Annotated[
        str | None, flag(help='The token or label to restore, such as " Mary".  [default: the clean text\'s top one]')
    ] = None,
    against: Annotated[
        str | None, flag(help="The token or label to compare it with.  [default: the corrupt text's top one]")
    ] = None,
    at: Annotated[str, Option(help="Which activations to copy: heads, attention, feed_forward or residual.")] = "heads",
    kind: Annotated[
        str | None, flag(help="Which of an encoder-decoder's attention: encoder, decoder or cross.")
    ] = None,
    position: Annotated[
        int | None, flag(help="The position at which the answer is predicted.  [default: the last, or the first mask]")
    ] = None,
    target: Annotated[
        str | None, flag(help="For an encoder-decoder, the output text that comes before the answer.")
    ] = None,
) -> None:
    """Find the heads or layers that carry an answer, by activation patching.

    The model runs on the corrupt text many times, each with one activation copied from its run on the clean text.
    An effect of 1 means that this activation alone restores the clean answer, and 0 that it changes nothing. The
    default models are those of `mirada look`. --out may be .html, .png, .svg or .json.

    Examples:
      mirada patch "The capital of France is" "The capital of Italy is" --answer " Paris" --against " Rome"
    """
    saves_view(output)
    loaded, language = _load(model, clean, target), label_language(model.language)
    found = loaded.patch(clean, corrupt, answer, against, at=at, kind=kind, position=position, target=target)
    from mirada.interpret.terminal import patched

    deliver(found, output, language, found.facts, lambda _: patched(found, language))


def tokenize(
    output: OutputFlags,
    text: Annotated[
        str | None, Argument(help="The text to split.  [default: --input, or standard input]", show_default=False)
    ] = None,
    model: Annotated[
        list[str] | None,
        flag("--model", "-m", help="A Hub name, a folder or gpt-4. Repeat it to compare tokenizers.  [default: gpt2]"),
    ] = None,
    input: InputFile = None,
    merges: Annotated[bool, flag("--merges", help="Show the byte-pair merges that build each word.")] = False,
    language: Annotated[str | None, flag(help="The language of a saved page's labels: en, es or ca.")] = None,
) -> None:
    """Show a text's tokens and their ids.

    This downloads only the tokenizer, not the model's weights.

    Examples:
      mirada tokenize "intel·ligència artificial" -m gpt2 -m FacebookAI/xlm-roberta-base
    """
    saves_view(output)
    text = one_text(text, input)
    from mirada.views import tokens

    view = tokens(text, model or []).view("merges" if merges else "tokens")

    def facts() -> Any:
        found = [split.facts(merges) for split in view.splits]
        return found if len(found) > 1 else found[0]

    deliver(view, output, language, facts, lambda width: view.terminal(width, merges))


def lab(
    model: ModelFlags,
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on; 0 takes any free one.")] = USUAL_PORT,
    open: Annotated[bool | None, flag(help="Open the lab in a browser.  [default: if run from a terminal]")] = None,
    keep_token: Annotated[
        bool, flag("--keep-token", help="Keep the same access token at each start, so that bookmarks go on working.")
    ] = False,
) -> None:
    """Explore a model in your browser, with every view updated as you type.

    The lab starts with GPT-2, and you can load another model from the page. It listens only on this machine, at an
    address with a secret token, which it prints. --language sets the language of the labels.

    Examples:
      mirada lab
      mirada lab -m google-bert/bert-base-multilingual-cased --language ca
    """
    from mirada.engine.placement import Placement
    from mirada.lab import kept_token, lab_application, opened_in_browser
    from mirada.server import TokenAccess, exit_soon, serve

    Placement.choose(model.precision, model.device, model.threads)  # refuses now, not in the page

    def load(name: str) -> "Model":
        return replace(model, model=name, revision=model.revision if name == model.model else None).load("generate")

    def ready(address: str) -> None:
        tell(f"The lab is at {address}{access.query} (Ctrl-C stops it).")
        if sys.stderr.isatty() if open is None else open:
            stack.enter_context(opened_in_browser(address + access.query))

    def stopped() -> None:
        stack.close()
        exit_soon(128 + signal.SIGINT)

    access = TokenAccess(kept_token() if keep_token else None)
    app = lab_application(load, access, model.model or ENGLISH, label_language(model.language))
    with ExitStack() as stack:
        serve(app, access, port, ready, stopped, LAB_SHUTDOWN_SECONDS)
