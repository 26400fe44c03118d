"""What a user can ask of a run. Each option is declared once, for `mirada.train` and for the command line."""

import difflib
import math
import os
from dataclasses import dataclass, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args

from mirada.errors import InputError
from mirada.evaluation.examples import Layout
from mirada.storage import as_path

TASKS = (
    *("lm", "mlm", "denoise", "translate", "summarize", "chat"),
    *("classify", "entities", "answer", "segment", "embed"),
)
PRESETS = {"tiny": (2, 64), "small": (4, 128), "medium": (6, 256), "base": (12, 768), "large": (24, 1024)}
CELLS, REWRITING = ("rnn", "lstm", "gru"), ("translate", "summarize")
ROUNDED = ("int8", "int4")
OTHER_NAMES = {"bahdanau": "additive", "luong": "general"}
FOR_TRANSFORMERS = ("full", "sparse", "linear")
FOR_CELLS = ("none", "additive", "dot", "general", "concat", *OTHER_NAMES)
# Of training.json. A run that began in format 1 goes on with the data and the defaults that it had.
FORMAT = 2
TINY = 1e-12  # as a least value: anything above 0


class About(NamedTuple):
    help: str
    within: tuple[Any, ...] = ()  # a number's least and most, or a word's choices
    tasks: tuple[str, ...] = TASKS


@dataclass
class Data:
    valid: Annotated[Path | None, About("Data to validate on.  [default: a part of DATA]")] = None
    valid_reference: Annotated[Path | None, About("What --reference is to DATA.", (), ("translate", "summarize"))] = (
        None
    )
    hold_out: Annotated[float | None, About("The share of DATA to validate on; 0 for none.", (0, 0.5))] = None
    language: Annotated[str | None, About("The data's language, for the default of --from.  [default: detected]")] = (
        None
    )
    source: Annotated[str | None, About("The language to translate from.", (), ("translate",))] = None
    target: Annotated[str | None, About("The language to translate into.", (), ("translate",))] = None
    truncate: Annotated[
        bool | None, About("Learn only from the start of a long example.", (), (*REWRITING, "classify", "embed"))
    ] = None
    context: Annotated[int | None, About("The most tokens that are read at once.", (8, 2**16))] = None
    query_prompt: Annotated[
        str | None, About('What goes before a query, as in "query: ".  [default: the model\'s]', (), ("embed",))
    ] = None
    document_prompt: Annotated[str | None, About("What goes before a document.", (), ("embed",))] = None
    next_sentence: Annotated[bool | None, About("Learn next-sentence prediction too.", (), ("mlm",))] = None
    problem_type: Annotated[
        str | None,
        About(
            "What the labels are.  [default: detected]", ("single_label", "multi_label", "regression"), ("classify",)
        ),
    ] = None


@dataclass
class Shape:
    """Any of these asks for a new model."""

    arch: Annotated[
        str | None, About("The last three are recurrent, to translate or summarize.", ("transformer", *CELLS))
    ] = None
    attention: Annotated[
        str | None,
        About(
            "A Transformer's is full, sparse or linear. [default: full; additive if recurrent]",
            (*FOR_TRANSFORMERS, *FOR_CELLS),
        ),
    ] = None
    window: Annotated[int | None, About("Sparse attention sees tokens nearer than this.", (1, 2**16))] = None
    global_tokens: Annotated[int | None, About("And this many first tokens, which see all.", (0, 2**16))] = None
    stride: Annotated[int | None, About("And every block of 64 that is a multiple of this away.", (1, 2**10))] = None
    preset: Annotated[str | None, About("A new model's size.  [default: by the data and time]", (*PRESETS,))] = None
    layers: Annotated[int | None, About("Blocks in each stack of a new model.", (1, 1024))] = None
    width: Annotated[int | None, About("Numbers for each token.", (2, 2**14))] = None
    heads: Annotated[int | None, About("Attention heads.", (1, 1024))] = None
    tokenizer: Annotated[str | None, About("The kind to train on the data.", ("bpe", "wordpiece", "char", "kmer"))] = (
        None
    )
    vocab_size: Annotated[int | None, About("The most tokens for bpe and wordpiece.", (16, 2**20))] = None
    kmer: Annotated[int | None, About("Letters of DNA in a token.  [default: 3]", (1, 8))] = None

    @property
    def recurrent(self) -> bool:
        return self.arch in CELLS

    @property
    def sparse(self) -> bool:
        return self.attention == "sparse" or (self.window, self.global_tokens, self.stride) != (None, None, None)


@dataclass
class Recipe:
    steps: Annotated[int | None, About("Train for this many steps.", (1, 10**12))] = None
    epochs: Annotated[float | None, About("Or for this many passes over the data.", (TINY, 10**6))] = None
    max_seconds: Annotated[float | None, About("Or for this long, from the first step.", (TINY, 10**9))] = None
    batch_size: Annotated[int | None, About("Examples in a step, over all processes.", (1, 2**24))] = None
    learning_rate: Annotated[float | None, About("The peak rate.", (TINY, 1e30))] = None
    optimizer: Annotated[str | None, About("[default: muon for a new model, else adamw]", ("muon", "adamw"))] = None
    weight_decay: Annotated[float | None, About("For the matrices.", (0, 100))] = None
    dropout: Annotated[float | None, About("After each sublayer.  [default: the model's]", (0, 0.9))] = None
    label_smoothing: Annotated[float | None, About("[default: 0.1 to translate or summarize, else 0]", (0, 0.9))] = None
    lora: Annotated[bool | None, About("Learn only a low-rank change to each matrix.")] = None
    lora_rank: Annotated[int | None, About("Its rank.  [default: 16]", (1, 4096))] = None
    adapter: Annotated[bool | None, About("Use LoRA, and save only its change, as a PEFT adapter.")] = None
    temperature: Annotated[float | None, About("Divides the cosines.  [default: 0.05]", (1e-3, 10), ("embed",))] = None
    seed: Annotated[int | None, About("[default: 0]", (0, 2**63 - 1))] = None
    validate_every: Annotated[int | None, About("Steps.  [default: by what validation costs]", (1, 10**12))] = None


@dataclass
class Hardware:
    """These may change when a run is resumed."""

    device: Annotated[str | None, About("auto, cpu, cuda, cuda:N or mps.")] = None
    threads: Annotated[int | None, About("For each process.  [default: the usable cores]", (1, 1024))] = None
    precision: Annotated[
        str | None,
        About(
            "Of the products. With --lora, int8 and int4 also shrink the frozen weights.",
            ("float32", "bfloat16", *ROUNDED),
        ),
    ] = None
    parallel: Annotated[str | None, About("Under torchrun: copy the model, or shard it.", ("ddp", "fsdp"))] = None
    accumulate: Annotated[int | None, About("Work through each step in this many parts.", (1, 2**20))] = None
    activation_checkpointing: Annotated[bool | None, About("Save memory by computing each block twice.")] = None
    save_every: Annotated[int | None, About("Steps between checkpoints.  [default: by time]", (1, 10**12))] = None

    @property
    def rounded(self) -> str | None:
        """The precision of a frozen base model that is not exact."""
        return self.precision if self.precision in ROUNDED else None


GROUPS = (Data, Shape, Recipe, Hardware)
DECLARED = {field.name: get_args(field.type) for group in GROUPS for field in fields(group)}
LAYOUT = [field.name for field in fields(Layout)]
PATHS = ("data", "valid", "reference", "valid_reference")
CHANGEABLE = (*(field.name for field in fields(Hardware)), "learning_rate")


class Settings:
    """`given` holds only what the user chose, as JSON's types. All else is None, for whoever knows its default."""

    def __init__(self, options: dict[str, Any], format: int = FORMAT) -> None:
        self.format = format
        chosen = {name: value for name, value in options.items() if value is not None}
        self.task: str = chosen.get("task", "")
        if self.task not in TASKS:
            raise InputError(f"Can't train {self.task!r}; choose from {', '.join(TASKS)}")
        checked = {name: self._checked(name, value) for name, value in ({"data": None} | chosen).items()}
        unset = [name for name, value in checked.items() if value is (name == "header")]  # switches at their default
        self.given = {name: value for name, value in checked.items() if name not in unset}
        values = {name: Path(value) if name in PATHS else value for name, value in self.given.items()}
        self.path: Path = values["data"]
        self.model: str | None = self.given.get("model")
        self.data: Data = _group(Data, values)
        self.shape: Shape = _group(Shape, values)
        self.recipe: Recipe = _group(Recipe, values)
        self.hardware: Hardware = _group(Hardware, values)
        self.layout: Layout = _group(Layout, values)
        self.seed = self.recipe.seed or 0
        self.lora_rank = self.recipe.lora_rank or (16 if self.recipe.lora or self.recipe.adapter else 0)
        # A change that was learnt over rounded weights has no exact matrix to be merged into.
        self.saves_adapter = bool(self.lora_rank and (self.recipe.adapter or self.hardware.rounded))
        self._check_together()

    @property
    def asks_for_new_model(self) -> bool:
        return self.shape != Shape()

    def _checked(self, name: str, value: Any) -> Any:
        if name in (*PATHS, "model"):
            if not isinstance(value, str | os.PathLike):
                raise InputError(f"{flag(name)} must be a path, not {repr(value)[:60]}")
            value = os.fspath(value) if name == "model" else str(as_path(value))
        if name == "tag_names" and isinstance(value, tuple):
            value = list(value)
        if name not in DECLARED:
            if name not in ("task", "data", "model", *LAYOUT):
                near = difflib.get_close_matches(name, [*DECLARED, *LAYOUT, "model"], 1)
                raise InputError(f"Training has no option {name}" + "".join(f"; did you mean {n}?" for n in near))
            return value
        kind, about = get_args(DECLARED[name][0])[0], DECLARED[name][1]
        if self.task not in about.tasks and value is not False:
            raise InputError(f"{flag(name)} is for {' and '.join(about.tasks)}, not {self.task}")
        if kind in (int, float):
            least, most = about.within
            number = isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
            if not (number and least <= value <= most and value < math.inf):
                span = f"above 0, up to {most:g}" if least == TINY else f"from {least} to {most:,}"
                raise InputError(f"{flag(name)} must be a {'whole ' * (kind is int)}number {span}, not {value!r}")
            return kind(value)
        if about.within and value not in about.within:
            raise InputError(f"{flag(name)} must be one of {', '.join(about.within)}, not {value!r}")
        return bool(value) if kind is bool else value

    def _check_together(self) -> None:
        shaping = [field.name for field in fields(Shape)]
        clashes = [("steps", "epochs"), ("valid", "hold_out"), *(("model", name) for name in shaping)]
        clashes += [(lora, name) for lora in ("lora", "lora_rank", "adapter") for name in shaping]
        for first, second in clashes:
            if first in self.given and second in self.given:
                reason = f", since {flag(second)} describes a new model" if second in shaping else ""
                raise InputError(f"{flag(first)} and {flag(second)} can't go together{reason}")
        if self.data.valid_reference and not self.data.valid:
            raise InputError("--valid-reference needs --valid")
        if self.hardware.rounded and self.hardware.parallel == "fsdp":
            raise InputError(f"--parallel fsdp can't shard weights in {self.hardware.rounded}; use ddp")
        self._check_architecture()

    def _check_architecture(self) -> None:
        shape = self.shape
        if shape.recurrent and self.task not in REWRITING:
            raise InputError(f"--arch {shape.arch} is for {' and '.join(REWRITING)}, not {self.task}")
        if shape.attention in (FOR_TRANSFORMERS if shape.recurrent else FOR_CELLS):
            fitting = "transformer" if shape.recurrent else "rnn, lstm or gru"
            choices = ", ".join(FOR_CELLS if shape.recurrent else FOR_TRANSFORMERS)
            cause = f"--attention {shape.attention} is for --arch {fitting}"
            raise InputError(f"{cause}; for {shape.arch or 'transformer'}, choose from {choices}")
        for name in ("window", "global_tokens", "stride", "heads"):
            if name in self.given and shape.recurrent:
                raise InputError(f"{flag(name)} is for a Transformer, not --arch {shape.arch}")
            if name in self.given and name != "heads" and shape.attention not in (None, "sparse"):
                raise InputError(f"{flag(name)} is for --attention sparse, not {shape.attention}")


def flag(name: str) -> str:
    special = {"model": "--from", "task": "TASK", "data": "DATA", "header": "--no-header"}
    return special.get(name, "--" + name.replace("_", "-"))


def _group(kind: Any, values: dict[str, Any]) -> Any:
    return kind(**{field.name: values[field.name] for field in fields(kind) if field.name in values})
