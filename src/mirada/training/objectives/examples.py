"""What the objectives with labelled examples share. They read and score as `mirada evaluate` does."""

import hashlib
from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from statistics import mode
from typing import Any

from mirada import catalogue, evaluation
from mirada.checkpoints import Checkpoint
from mirada.engine.placement import Placement
from mirada.errors import InputError
from mirada.evaluation import Example
from mirada.evaluation.in_memory import renamed
from mirada.evaluation.scoring import Progress
from mirada.inputs import languages
from mirada.machine import require_memory
from mirada.model import Model
from mirada.tables.rows import tell
from mirada.tasks.loaded import LoadedModel
from mirada.tasks.routing import Named
from mirada.training.folder import rows_name
from mirada.training.objectives.base import Objective, Sample, Samples
from mirada.training.settings import Settings

HELD_OUT, FEWEST_TO_HOLD_OUT, MOST_HELD_OUT = 0.1, 100, 500
BYTES_IN_MEMORY = 12  # for each byte of a file of examples
LANGUAGE_SAMPLE = 50


class OnExamples(Objective):
    validation_effort = 2
    scored_as: str | None = None  # the task of `mirada evaluate`, if it has another name

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        for path in self.files:
            require_memory(BYTES_IN_MEMORY * path.stat().st_size, f"Reading {path}", "train on a part of it")
        self.examples = self._placed(settings.path)
        self.valid_examples = self._placed(settings.data.valid) if settings.data.valid else []
        self.labelled = self.examples  # all of DATA, held out or not
        if not settings.data.valid:
            self._hold_out(settings.data.hold_out)

    def read(self, path: Path) -> list[Example]:
        return evaluation.read_examples(self.settings.task, path, self.settings.layout)

    @abstractmethod
    def encode(self, example: Example) -> list[Sample]:
        """One sample, or several if the example is too long for the model."""

    def texts(self) -> Iterator[str]:
        return (_text(example.input) for example in self.examples)

    def default_model(self) -> str | None:
        language, sample = self.settings.data.language, [_text(each.input) for each in self.examples[:LANGUAGE_SAMPLE]]
        if language is None:
            language = catalogue.PROTEIN if all(map(catalogue.is_protein, sample)) else mode(languages.detect(sample))
        choices = self.starting_models()
        return choices.get(language if language == catalogue.PROTEIN else languages.code(language), choices[None])

    def starting_models(self) -> dict[str | None, str]:
        """By language, with None for any other."""
        return catalogue.TO_FINE_TUNE[self.settings.task]

    def samples(self, cache: Path) -> tuple[Samples, Samples | None]:
        return self.encoded(self.examples), self.encoded(self.valid_examples) if self.valid_examples else None

    def encoded(self, examples: list[Example]) -> Samples:
        samples, long = list[Sample](), []
        for example in examples:
            try:
                samples += (some := self.encode(example))
            except InputError as error:
                raise example.error(str(error)[0].lower() + str(error)[1:]) from None
            if not some:
                raise example.error("the tokenizer finds no text in it")
            long += [example.place] * (len(some) > 1)
        if long:
            tell(f"Examples that don't fit at once are learnt in parts ({len(long):,}; the first is {long[0]}).")
        return Samples(len(samples), sum(sample.tokens for sample in samples), lambda number, _: samples[number])

    def scoring_options(self) -> dict[str, Any]:
        return {"truncate": True} if self.settings.data.truncate else {}

    def score(self, folder: Path, placement: Placement, loss: float, progress: Progress) -> dict[str, Any]:
        if not self.is_scored:
            return {}
        model = Model(Named(LoadedModel(Checkpoint(folder), placement, temporary=True)))
        scores = evaluation.score(
            model,
            self.scored_as or self.settings.task,
            self.valid_examples,
            progress=progress,
            **self.scoring_options(),
        )
        return {name: value for name, value in scores.items() if name not in ("task", "model", "examples")}

    def _placed(self, path: Path) -> list[Example]:
        """Notes about data that came from memory name its rows, and not the lines of its copy."""
        examples, name = self.read(path), rows_name(path)
        return [each._replace(place=renamed(each.place, path, name)) for each in examples] if name else examples

    def _hold_out(self, share: float | None) -> None:
        """By a hash of the input, so that an example and its duplicates fall on the same side."""
        total = len(self.examples)
        usual = min(HELD_OUT * total, MOST_HELD_OUT) if total >= FEWEST_TO_HOLD_OUT else 0
        keys = [hashlib.sha256(_text(each.input).encode(errors="replace")).digest() for each in self.examples]
        distinct = sorted(set(keys))
        held = set(distinct[: round(len(distinct) * (usual / total if share is None else share))][: len(distinct) - 1])
        self.valid_examples = [each for each, key in zip(self.labelled, keys, strict=True) if key in held]
        self.examples = [each for each, key in zip(self.labelled, keys, strict=True) if key not in held]
        if held:
            tell(f"{len(self.valid_examples):,} of the {total:,} examples are held out to validate on.")


def _text(value: Any) -> str:
    """An example's input, whatever its form. A picture goes by its name and its folder's."""
    if isinstance(value, Path):
        return "/".join(value.parts[-2:])
    if isinstance(value, dict):
        return _text(value.get("content") or "")
    return value if isinstance(value, str) else " ".join(map(_text, value))
