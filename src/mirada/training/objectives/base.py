"""What every objective has: a model to start from, samples, a loss, and a way to compare two models."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mirada import nn
from mirada.checkpoints import Checkpoint
from mirada.checkpoints.config import Config
from mirada.checkpoints.families import decoder_heads, spec
from mirada.engine.placement import Placement
from mirada.errors import InputError
from mirada.evaluation.labels import SINGLE_LABEL
from mirada.evaluation.scoring import Progress
from mirada.storage import parse_settings
from mirada.tasks.loaded import LoadedModel
from mirada.training.chunked_loss import chunked_loss
from mirada.training.cluster import Cluster
from mirada.training.new_model import write_new_model
from mirada.training.settings import Settings
from mirada.training.unpadded import Layout, Sequences, laid_out, remove_padding

# transformers' name for each encoder that can take a new head.
CLASS_NAMES = spec.TEXT_ENCODERS | {"bart": "Bart", "vit": "ViT", "dinov2": "Dinov2"}
TEXT_ENCODERS, PICTURE_ENCODERS = tuple(spec.TEXT_ENCODERS), ("vit", "dinov2")
DECODERS: tuple[str, ...] = ()  # any family whose network is a decoder alone, so that a new one needs no entry here


@dataclass
class Sample:
    """One sequence, and the right outputs for it."""

    inputs: tuple[Any, ...]  # for the embedding, each with a row for every token
    labels: np.ndarray  # for the output rows
    output_rows: Any = None  # the rows that are scored; all by default
    source: tuple[Any, ...] = ()  # for the encoder, if `inputs` are for a decoder
    pixels: Tensor | None = None  # in place of `inputs`, which depend on weights for a picture
    tokens: int = 0

    def __post_init__(self) -> None:
        self.tokens = self.tokens or sum(len(side[0]) for side in (self.inputs, self.source) if side)


@dataclass
class Samples:
    count: int
    tokens: int
    draw: Callable[[int, int], Sample]  # from its number and the epoch, always the same


class Objective(ABC):
    family: str  # of a new model
    tunable: tuple[str, ...]  # the families that it can fine-tune
    heads: tuple[str, ...] = ()  # those of an encoder's that it trains
    metric: str | None = None  # the score that picks the best model; the loss, if there is none
    context = 512  # of a new model
    label_smoothing, least_epochs, muon_rate = 0.0, 2, 0.02
    table_pace = 1.0  # of a new model's embeddings, beside their usual rate
    global_tokens = 0  # of sparse attention, unless the user says: those that must see the whole text
    validation_effort = 1  # in forward passes over the validation data
    contrastive = False  # whether a step's examples are each other's wrong answers, so that its size changes the loss
    tuning_batches = (4, 32)  # the fewest and the most examples in a step
    tuning_steps: int | None = None  # what fine-tuning aims for, if not the usual number

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.files = [path for path in (settings.path, settings.data.valid) if path]

    def prepare(self, cache: Path) -> None:
        """Make or open the model, without its weights, and turn the data into samples for it."""
        settings, asked = self.settings, self.settings.data.context
        start = settings.model or (None if settings.asks_for_new_model else self.default_model())
        self.from_scratch = start is None
        if (rounded := settings.hardware.rounded) and not settings.lora_rank:
            raise InputError(f"Weights in {rounded} can't learn; add --lora, which learns a change to them in float32")
        if start is None and settings.lora_rank:
            raise InputError("LoRA changes a trained model; name one with --from")
        checkpoint = self._opened(start) if start else self._new(cache / "model", asked or self.context)
        self.model = LoadedModel(checkpoint, None)
        self.network = self.model.network
        remove_padding(self.network)
        self.width = self.model.width
        longest = checkpoint.spec.source_context if self.model.model_type in ("t5", "mt5") else self.model.context
        if asked and asked > longest:
            raise InputError(f"--context is {asked:,}, but the limit of {self.model.name} is {longest:,} tokens")
        self.limit = asked or self.model.context
        self.train, self.valid = self.samples(cache)

    @property
    def tunes_decoders(self) -> bool:
        """Whether it can also start from any decoder family."""
        return not self.tunable

    def default_model(self) -> str | None:
        """The checkpoint to start from if the user names none; None for a new model."""
        return None

    def head_settings(self, config: dict[str, Any]) -> dict[str, Any]:
        """What must change in config.json for the model to have the task's head."""
        return {}

    @abstractmethod
    def texts(self) -> Iterator[str]:
        """What a new tokenizer learns from."""

    @abstractmethod
    def samples(self, cache: Path) -> tuple[Samples, Samples | None]:
        """To train on, and to validate on."""

    def step_tokens(self, width: int) -> int:
        """In a step of a new model. Muon's work grows with the cube of the width, and fewer wouldn't repay it."""
        return 16 * width

    def targets(self, samples: Sequence[Sample]) -> list[int]:
        """How many predictions each term of the loss sums over."""
        return [sum(len(sample.labels) for sample in samples)]

    def preview(  # noqa: B027 (few need it)
        self, parts: list[tuple[list[Sample], float]], run: Callable[[int], Tensor], cluster: Cluster
    ) -> None:
        """Sees this process's parts of a step, with their weights. `run` calls `loss` on one, by its number."""

    def loss(self, samples: Sequence[Sample]) -> Tensor:
        """The terms of the loss, each summed over its predictions."""
        head = self.model.heads[self.heads[0]] if self.heads else self.network.head
        return self.head_loss(head, self.hidden_states(samples), samples)

    def score(self, folder: Path, placement: Placement, loss: float, progress: Progress) -> dict[str, Any]:
        """Of the model that is saved in `folder`. `progress` is called now and then, and may raise."""
        return {}

    @property
    def is_scored(self) -> bool:
        """Whether `score` runs the saved model."""
        return self.metric is not None

    def units(self) -> dict[Tensor, tuple[float, Tensor | float]]:
        """Parameters that are learnt in other units than they are saved in: saved = learnt × scale + shift."""
        return {}

    def is_better(self, scores: dict[str, Any], best: dict[str, Any] | None) -> bool:
        def rank(each: dict[str, Any]) -> tuple[float, float]:
            return each.get(self.metric or "", 0), -each["valid_loss"]

        return not scores or not best or rank(scores) > rank(best)

    def head_loss(self, head: torch.nn.Module, hidden: Tensor, samples: Sequence[Sample]) -> Tensor:
        """The cross-entropy of the logits that `head` gives for the output rows."""
        logits = head if self.heads else self.next_token_logits
        return chunked_loss(lambda x, y: self._cross_entropy(logits(x), y), head, hidden, self._joined_labels(samples))

    def next_token_logits(self, hidden: Tensor) -> Tensor:
        scale = getattr(self.network, "head_scale", 1)
        return self.network.head(hidden if scale == 1 else hidden * scale)

    def hidden_states(self, samples: Sequence[Sample]) -> Tensor:
        """[output row, width], for the samples laid end to end."""
        device, embedding = self._device, self.model.embedding
        inputs = [each.inputs if each.pixels is None else embedding.inputs(each.pixels.to(device)) for each in samples]
        arguments, sequences = self.joined(inputs)
        layout, memory = Layout(sequences), None
        if samples[0].source:
            source, layout.memory = self.joined([sample.source for sample in samples])
            with laid_out(Layout(layout.memory)):
                memory = self.network.encoder(*source)
        if samples[0].output_rows is not None:
            starts = np.cumsum([0, *(len(each[0]) for each in inputs)])
            rows = [np.add(sample.output_rows, start) for sample, start in zip(samples, starts, strict=False)]
            layout.output_rows = self.tensor(np.concatenate(rows))
        with laid_out(layout):
            hidden = (getattr(self.network, "decoder", None) or self.network.encoder)(*arguments, memory=memory)
        return hidden if layout.output_rows is None else hidden.index_select(0, layout.output_rows)

    def cross_entropy(self, logits: Tensor, samples: Sequence[Sample]) -> Tensor:
        return self._cross_entropy(logits, self._joined_labels(samples))

    def _joined_labels(self, samples: Sequence[Sample]) -> Tensor:
        return self.tensor(np.concatenate([sample.labels for sample in samples]))

    def _cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits.float(), labels, reduction="sum", label_smoothing=self.smoothing)[None]

    @property
    def smoothing(self) -> float:
        chosen = self.settings.recipe.label_smoothing
        return (self.label_smoothing if chosen is None else chosen) * self.network.training

    def tensor(self, array: Any) -> Tensor:
        tensor = torch.as_tensor(array)
        return tensor.to(self._device, torch.float32 if tensor.is_floating_point() else torch.int64)

    def revise(self, file: str, **changes: Any) -> None:
        """Change one of the JSON files that are saved with the model. None removes a setting."""
        values = self.model.checkpoint.settings(file) | changes
        kept = {key: value for key, value in values.items() if value is not None or key not in changes}
        self.model.checkpoint.files[file] = json.dumps(kept, indent=2).encode()

    def _new(self, folder: Path, context: int) -> Checkpoint:
        if not folder.exists():
            tokens = self.picture_tokens()
            write_new_model(folder, self.settings, self.family, context, self.texts, tokens, self.global_tokens)
        files = {file.name: file.read_bytes() for file in folder.iterdir()}
        config = parse_settings(files.pop("config.json", b""), str(folder / "config.json"))
        name = f"a new {config.get('cell') or config.get('model_type')} model"
        return Checkpoint.untrained(name, config | self.head_settings(config), files)

    def picture_tokens(self) -> int:
        """About how many the data has, if it has no text to count."""
        return 0

    def _opened(self, name: str) -> Checkpoint:
        self.check_tunable(name, checkpoint := Checkpoint(name))
        if changes := self.head_settings(checkpoint.config.values):
            checkpoint.change_head(changes)
        return checkpoint

    def check_tunable(self, name: str, checkpoint: Checkpoint) -> None:
        family = checkpoint.config.get("model_type")
        generates, reads = isinstance(checkpoint.network, nn.GPT), checkpoint.spec.from_decoder
        if not self.tunable and reads:
            cause = decoder_heads.why_not_a_language_model(checkpoint.config)
            raise InputError(f"{name} can't learn to write, as {cause}; use the language model that it was made from")
        if family not in self.tunable and not (self.tunes_decoders and (generates or reads)):
            kinds = [f"one of {', '.join(self.tunable)}"] * bool(self.tunable)
            fitting = ", or ".join(kinds + ["a decoder, such as gpt2 or llama"] * self.tunes_decoders)
            raise InputError(f"{name} is a {family} model; for {self.settings.task} on this data, use {fitting}")

    def joined(self, inputs: Sequence[tuple[Any, ...]]) -> tuple[list[Tensor], Sequences]:
        join: Any = torch.cat if isinstance(inputs[0][0], Tensor) else np.concatenate
        joined = [self.tensor(join(parts)) for parts in zip(*inputs, strict=True)]
        return joined, Sequences([len(each[0]) for each in inputs], self._device)

    @property
    def _device(self) -> torch.device:
        return next(self.network.parameters()).device


def with_head(
    config: dict[str, Any], ending: str, labels: Sequence[str] | None = None, problem_type: str | None = None
) -> dict[str, Any]:
    """The settings for a head; none if the model has that head already, and knows these labels."""
    known = [str(label) for label in (config.get("id2label") or {}).values()]
    same = (config.get("problem_type") or SINGLE_LABEL) == (problem_type or SINGLE_LABEL)
    if str((config.get("architectures") or [""])[0]).endswith(ending) and same and set(labels or ()) <= set(known):
        return {}
    stem = CLASS_NAMES.get(config["model_type"])
    settings: dict[str, Any] = {
        "architectures": [stem + ending if stem else spec.class_with_head(Config(config), ending)]
    }
    if problem_type:
        settings["problem_type"] = problem_type
    if labels:
        settings["id2label"] = {str(number): label for number, label in enumerate(labels)}
        settings["label2id"] = {label: number for number, label in enumerate(labels)}
    return settings
