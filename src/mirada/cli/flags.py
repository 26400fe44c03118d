"""Flags that several commands share. A command takes a whole group as one parameter."""

import gc
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import cache, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from typer import Option

from mirada.cli import invocation
from mirada.errors import InputError, first_line
from mirada.storage import as_path

if TYPE_CHECKING:
    from mirada.model import Model

LARGEST_SCHEMA_FILE = 2**22

Truncate = Annotated[bool, Option("--truncate", help="Read only the start of a text that is too long for the model.")]


def flag(*names: str, help: str, metavar: str | None = None) -> Any:
    return Option(*names, help=help, metavar=metavar, show_default=False)


Precision = Annotated[
    str, Option(help="float32 is exact. int8 and int4 are faster on a CPU, and bfloat16 and float16 on a GPU.")
]
Device = Annotated[str, Option(help="cpu, cuda, cuda:N or mps. auto takes a CUDA GPU if there is one.")]
Threads = Annotated[int | None, flag(help="The number of CPU threads.  [default: the usable physical cores]")]


Draft = Annotated[
    str | None,
    flag(
        help="What drafts tokens for speculative decoding: a small model's name, int4 for a copy of the model itself, "
        "none or auto.  [default: auto]"
    ),
]


@dataclass
class ModelFlags:
    heading: ClassVar = "Model"
    model: Annotated[
        str | None,
        flag(
            "--model", "-m", help="A Hugging Face Hub name, a folder or a GGUF file.  [default: by task and language]"
        ),
    ] = None
    language: Annotated[
        str | None, flag(help="The language that picks the default model: en, es or ca.  [default: detected]")
    ] = None
    precision: Precision = "float32"
    device: Device = "auto"
    threads: Threads = None
    revision: Annotated[str | None, flag(help="The branch, tag or commit of --model on the Hub.")] = None

    def load(self, task: str) -> "Model":
        if self.revision and not self.model:
            raise InputError("--revision needs --model")
        settings = {field.name: getattr(self, field.name) for field in fields(self)}
        return model_loader()(settings.pop("model"), task=task, **settings)


@dataclass
class DraftedModelFlags(ModelFlags):
    draft: Draft = "auto"

    def __post_init__(self) -> None:
        self.draft = None if self.draft == "none" else self.draft


@cache
def model_loader() -> Callable[..., "Model"]:
    """The imports make many objects that never die. Looking for garbage among them slows the start."""
    gc.disable()
    try:
        from mirada.model import load
    finally:
        gc.freeze()
        gc.enable()
    return load


@dataclass
class OutputFlags:
    heading: ClassVar = "Output"
    out: Annotated[Path | None, flag("--out", "-o", help="Write to this file. Its suffix sets the format.")] = None
    overwrite: Annotated[bool, flag("--overwrite", help="Replace --out if it exists.")] = False
    json: Annotated[bool, flag("--json", help="Write the results as JSON, one line for each input.")] = False


@dataclass
class InputFlags:
    heading: ClassVar = "Input from a file"
    input: Annotated[
        Path | None,
        flag(
            "--input", "-i", help="A text, PDF, docx, CSV, TSV, xlsx, JSON Lines, Parquet or FASTA file, or pictures."
        ),
    ] = None
    column: Annotated[
        str | None, flag(help="The column to read, by name or by number from 1.  [default: a usual name, such as text]")
    ] = None
    format: Annotated[
        str | None, flag(help="The file's format, such as csv, jsonl or text.  [default: from its suffix]")
    ] = None
    encoding: Annotated[str | None, flag(help="The file's text encoding, such as cp1252.  [default: utf-8]")] = None
    sheet: Annotated[str | None, flag(help="The sheet of an xlsx workbook, by name or number.")] = None
    no_header: Annotated[bool, flag("--no-header", help="The table's first row is data, not column names.")] = False
    whole: Annotated[
        bool | None, flag("--whole/--lines", help="Take a text file as one input, or each of its lines as an input.")
    ] = None
    resume: Annotated[bool, flag("--resume", help="Continue an interrupted run that had the same --out.")] = False


@dataclass
class DecodingFlags:
    heading: ClassVar = "Decoding"
    max_new_tokens: Annotated[
        int | None, flag(help="The most tokens to generate.  [default: until the end token or the model's limit]")
    ] = None
    min_new_tokens: Annotated[
        int | None, flag(help="The fewest tokens to generate before the end token is allowed.")
    ] = None
    max_length: Annotated[int | None, flag(help="Like --max-new-tokens, but counting the prompt's tokens too.")] = None
    min_length: Annotated[int | None, flag(help="Like --min-new-tokens, but counting the prompt's tokens too.")] = None
    max_time: Annotated[float | None, flag(help="Stop a text this many seconds after its first token.")] = None
    do_sample: Annotated[
        bool | None, flag(help="Sample each token. Any of the next four flags also turns sampling on.")
    ] = None
    temperature: Annotated[
        float | None, flag(help="Divides the logits: lower is more predictable, and 0 is greedy.")
    ] = None
    top_k: Annotated[int | None, flag(help="Sample from the k most probable tokens. 0 turns this off.")] = None
    top_p: Annotated[
        float | None, flag(help="Sample from the most probable tokens whose probabilities add up to p.")
    ] = None
    min_p: Annotated[
        float | None, flag(help="Drop tokens whose probability is under this share of the top token's.")
    ] = None
    seed: Annotated[int | None, flag(help="The random seed. The same seed gives the same text.")] = None
    num_beams: Annotated[int | None, flag(help="Use beam search, with this many beams.")] = None
    length_penalty: Annotated[float | None, flag(help="In beam search, a higher value favours longer texts.")] = None
    early_stopping: Annotated[bool | None, flag(help="End beam search as soon as enough beams have finished.")] = None
    no_repeat_ngram_size: Annotated[int | None, flag(help="Never repeat a run of this many tokens.")] = None
    repetition_penalty: Annotated[
        float | None, flag(help="Above 1, discourages tokens that are in the prompt or the output.")
    ] = None
    presence_penalty: Annotated[
        float | None, flag(help="Subtracted once from the logit of each token already generated; -2 to 2.")
    ] = None
    frequency_penalty: Annotated[
        float | None, flag(help="Subtracted from a token's logit for each time that it was generated; -2 to 2.")
    ] = None
    logit_bias: Annotated[
        list[str] | None, flag(help="Add -100 to 100 to the logit of a token id. May be repeated.", metavar="ID=AMOUNT")
    ] = None
    schema: Annotated[str | None, flag(help="Generate JSON that fits this JSON schema.", metavar="FILE|JSON")] = None
    num_return_sequences: Annotated[int | None, flag(help="Return this many samples or beams.")] = None
    decoder_start_token_id: Annotated[
        int | None, flag(help="The id of the token that an encoder-decoder's decoder starts from.")
    ] = None
    forced_bos_token_id: Annotated[int | None, flag(help="The id of a token to generate first.")] = None
    forced_eos_token_id: Annotated[
        int | None, flag(help="The id of a token to generate last, at the length limit.")
    ] = None
    stop: Annotated[list[str] | None, flag(help="Stop just before this text. May be repeated.")] = None
    speculate: Annotated[
        bool | None, flag(help="Speculative decoding, which gives the same text sooner.  [default: on]")
    ] = None

    def options(self) -> dict[str, Any]:
        """Checked before any model is loaded."""
        model_loader()  # PyTorch comes with the options, and is imported quickest there
        from mirada.decoding import Options

        chosen = {name: value for name, value in vars(self).items() if value is not None and value != []}
        if self.logit_bias:
            chosen["logit_bias"] = dict(map(_bias, self.logit_bias))
        if self.schema is not None and not self.schema.lstrip().startswith("{"):
            chosen["schema"] = invocation.current.flags["schema"] = _schema_file(Path(self.schema))
        Options.check(chosen)
        return chosen


def _bias(written: str) -> tuple[int, float]:
    token, _, amount = written.partition("=")
    try:
        return int(token), float(amount)
    except ValueError:
        raise InputError(f"--logit-bias takes a token id and an amount, as in 50256=-100, not {written!r}") from None


def _schema_file(path: Path) -> Any:
    try:
        with as_path(path).open("rb") as file:
            return json.loads(file.read(LARGEST_SCHEMA_FILE))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a JSON schema: {first_line(error)}") from None


def flag_headings(command: Callable[..., Any]) -> dict[str, str]:
    """Where --help lists each flag whose group has a `heading`."""
    groups = (each.annotation for each in inspect.signature(command).parameters.values())
    return {field.name: group.heading for group in groups if hasattr(group, "heading") for field in fields(group)}


def expanded(command: Callable[..., Any]) -> Callable[..., Any]:
    """The command as Typer needs it, with a parameter for each field of its groups."""
    parameters = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {each.name: each.annotation for each in parameters if is_dataclass(each.annotation)}
    flat = [each for each in parameters if each.name not in groups]
    flat += [field for group in groups.values() for field in inspect.signature(group).parameters.values()]

    @wraps(command)
    def call(**values: Any) -> Any:
        invocation.current = invocation.Invocation(command.__name__.replace("_", "-"), dict(values))
        invocation.current.protect_arguments()
        built = {name: group(*(values.pop(field.name) for field in fields(group))) for name, group in groups.items()}
        return command(**built, **values)

    call.__signature__ = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in flat])  # type: ignore[attr-defined]
    call.__annotations__ = {each.name: each.annotation for each in flat}
    return call
