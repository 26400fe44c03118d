"""A head on an encoder: a label for a whole text or picture, for each word or each pixel, or an answer's two ends."""

import itertools
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mirada import catalogue
from mirada.checkpoints.families.vit import SEGMENTER, SEGMENTER_FORMAT
from mirada.errors import InputError
from mirada.evaluation import Example
from mirada.evaluation.examples import as_written
from mirada.evaluation.labels import gold_classes
from mirada.evaluation.masks import IGNORED
from mirada.inputs.images import DEFAULTS
from mirada.inputs.tokenizer import Wrapped
from mirada.tasks import answer, pictures
from mirada.tasks.reading import overlapping, reading, windowed
from mirada.tasks.segment import stretched
from mirada.tasks.words import words_of
from mirada.training.objectives.base import PICTURE_ENCODERS, TEXT_ENCODERS, Sample, Samples, with_head
from mirada.training.objectives.examples import LANGUAGE_SAMPLE, OnExamples
from mirada.training.settings import Settings
from mirada.training.vocabulary import is_dna

MOST_LABELS = 10_000
PATCHES = 64  # in a new model's picture


class Labelling(OnExamples):
    family, global_tokens = "bert", 1
    tunable: tuple[str, ...] = TEXT_ENCODERS

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.sees_images = isinstance(self.examples[0].input, Path)
        if self.sees_images:
            self.family, self.tunable = "vit", PICTURE_ENCODERS

    def default_model(self) -> str | None:
        return catalogue.PICTURES_TO_FINE_TUNE if self.sees_images else super().default_model()

    def picture_tokens(self) -> int:
        return PATCHES * len(self.examples)

    def step_tokens(self, width: int) -> int:
        return 8 * width

    def encoded(self, examples: list[Example]) -> Samples:
        """Pictures are read when they are needed, since together they could fill the memory."""
        if not self.sees_images:
            return super().encoded(examples)
        tokens = self.encode(examples[0])[0].tokens
        return Samples(len(examples), tokens * len(examples), lambda number, _: self.encode(examples[number])[0])

    def text_sample(self, wrapped: Wrapped, labels: Any, wanted: Any = None) -> Sample:
        inputs, wanted, source = reading(self.model, wrapped.ids, wrapped.types, wanted)
        return Sample(inputs, np.array(labels), wanted, source)

    def picture_sample(self, path: Path, labels: Any, wanted: Any = None) -> Sample:
        pixels = pictures.prepared(self.model, path)[0]
        return Sample((), labels, wanted, pixels=pixels, tokens=1 + pixels[0].numel() // self.model.embedding.patch**2)


class Classify(Labelling):
    tunable, heads, metric = (*TEXT_ENCODERS, "bart"), ("sequence",), "accuracy"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        spellings = (example.gold for example in self.labelled)
        self._labels = sorted(set(spellings) if self.sees_images else _one_spelling_each(spellings), key=_natural)
        count, total = len(self._labels), len(self.labelled)
        if count < 2:
            raise InputError(f"Every example in {settings.path} has the label {self._labels[0][:40]!r}; it takes two")
        if count > MOST_LABELS or (count > 50 and count > total / 2):
            advice = "is --label-column right?"
            raise InputError(f"{settings.path} has {count:,} labels in {total:,} examples, too many to learn; {advice}")

    def default_model(self) -> str | None:
        """DNA gets a new model."""
        sample = itertools.islice(self.texts(), LANGUAGE_SAMPLE)
        return None if not self.sees_images and all(map(is_dna, sample)) else super().default_model()

    def head_settings(self, config: dict[str, Any]) -> dict[str, Any]:
        ending = "ForImageClassification" if self.sees_images else "ForSequenceClassification"
        return with_head(config, ending, self._labels)

    def samples(self, cache: Path) -> tuple[Samples, Samples | None]:
        examples, labels = self.examples + self.valid_examples, self.model.labels
        numbers = {label: number for number, label in enumerate(labels)}
        try:
            found = gold_classes(examples, labels, {})
        except InputError as error:
            cause = str(error).replace("the model has", "the training data has").removesuffix(" (see --rename)")
            raise InputError(cause) from None
        self._numbers = {example.gold: numbers[label] for example, label in zip(examples, found, strict=True)}
        return super().samples(cache)

    def encode(self, example: Example) -> list[Sample]:
        """Each window of a long text has its label, as the windows' scores are averaged in use."""
        label, pooling = np.array([self._numbers[example.gold]]), self.model.heads["sequence"].pooling
        if self.sees_images:
            return [self.picture_sample(example.input, label, [0] if pooling == "first" else None)]
        (parts,) = next(windowed(self.model, [example.input], self.limit, bool(self.settings.data.truncate)))
        return [self.text_sample(each, label, [0 if pooling == "first" else len(each.ids) - 1]) for each, _ in parts]

    def loss(self, samples: Sequence[Sample]) -> Tensor:
        if samples[0].wanted is not None:
            return super().loss(samples)
        head, (hidden, ops) = self.model.heads["sequence"], self.forward(self.network.hidden, samples)
        pooled = torch.stack([head.pool(rows) for rows in hidden.split([sample.tokens for sample in samples])])
        return self.cross_entropy(head(pooled, ops=ops), samples)


class Entities(Labelling):
    heads, metric = ("tokens",), "f1"

    def head_settings(self, config: dict[str, Any]) -> dict[str, Any]:
        kinds = sorted(_one_spelling_each(span.label for example in self.labelled for span in example.gold))
        if not kinds:
            raise InputError(f"{self.settings.path} has no entities, only the tag O")
        return with_head(config, "ForTokenClassification", ["O", *(f"{at}-{kind}" for kind in kinds for at in "BI")])

    def samples(self, cache: Path) -> tuple[Samples, Samples | None]:
        self._numbers = {label.casefold(): number for number, label in enumerate(self.model.labels)}
        return super().samples(cache)

    def encode(self, example: Example) -> list[Sample]:
        """Words are cut as `entities` will cut them, and each is tagged at its first token."""
        tokenizer, (text, starts) = self.model.tokenizer, as_written(example.input)
        pieces = tokenizer.split(text)
        spans = {at: span for span in example.gold for at in range(span.start, span.end)}
        tags, previous = np.full(len(pieces.ids), -1), None
        for word in words_of(text, pieces):
            span = spans.get(bisect_right(starts, word.start) - 1)
            tag = f"{'i' if span == previous else 'b'}-{span.label.casefold()}" if span else "o"
            if span and tag not in self._numbers:
                raise InputError(f"The training data has no entity of the type {span.label[:40]!r}")
            tags[word.first], previous = self._numbers[tag], span
        samples, room = [], self.limit - tokenizer.overhead(pair=False)
        for start, first, last in overlapping(len(pieces.ids), room):
            if len(tagged := first + np.flatnonzero(tags[first:last] >= 0)):
                wrapped = tokenizer.wrap(pieces.ids[start : start + room])
                samples.append(self.text_sample(wrapped, tags[tagged], tagged - start + wrapped.first_start))
        return samples


class Answer(Labelling):
    tunable, heads, metric, context = TEXT_ENCODERS[:-1], ("span",), "f1", answer.WINDOW
    global_tokens = 32  # the question

    def head_settings(self, config: dict[str, Any]) -> dict[str, Any]:
        return with_head(config, "ForQuestionAnswering")

    def encode(self, example: Example) -> list[Sample]:
        """A window that lacks the answer points at its first token, which teaches the model to score it low."""
        tokenizer, (question, context) = self.model.tokenizer, example.input
        limit = self.settings.data.context or min(self.limit, answer.WINDOW)
        asked, pieces = tokenizer.encode(question, special_tokens=False), tokenizer.split(context)
        self.model.check_length(len(asked), "The question", limit * 2 // 3)
        begin, end = _place(example.gold, context)
        inside = [token for token, (left, right) in enumerate(pieces.offsets) if left < end and right > begin]
        samples, room = [], max(1, limit - tokenizer.overhead(pair=True) - len(asked))
        for start, _, _ in overlapping(len(pieces.ids), room) if inside else ():
            wrapped, ends = tokenizer.wrap(asked, pieces.ids[start : start + room]), np.array(inside)[[0, -1]] - start
            samples.append(self.text_sample(wrapped, (ends + wrapped.second_start) * (ends[0] >= 0 and ends[1] < room)))
        return samples

    def loss(self, samples: Sequence[Sample]) -> Tensor:
        hidden, ops = self.forward(self.network.hidden, samples)
        logits = self.model.heads["span"](hidden, ops=ops).split([sample.tokens for sample in samples])  # [token, end]
        # One by one, since label smoothing would give a share to any padding.
        return torch.stack([self.cross_entropy(x.T, [each]) for x, each in zip(logits, samples, strict=True)]).sum(0)


class Segment(Labelling):
    heads, metric = ("patches",), "mean_iou"

    def head_settings(self, config: dict[str, Any]) -> dict[str, Any]:
        labels = list(self.examples[0].gold.classes.values())
        for example in self.valid_examples[:1]:
            if strange := set(example.gold.classes.values()) - set(labels):
                raise InputError(
                    f"{self.settings.data.valid} has the label {min(strange)}, which the training data lacks"
                )
        return (changes := with_head(config, SEGMENTER, labels)) and changes | {"mirada_format": SEGMENTER_FORMAT}

    def samples(self, cache: Path) -> tuple[Samples, Samples | None]:
        """A mask covers the whole picture, so none of it may be cropped."""
        if self.model.model_type == "dinov2":
            crop = self.model.checkpoint.settings("preprocessor_config.json").get("crop_size")
            crop = crop or DEFAULTS["dinov2"]["crop_size"]
            size = crop if isinstance(crop, dict) else {"height": crop, "width": crop}
            self.revise("preprocessor_config.json", size=size, do_center_crop=False)
        return super().samples(cache)

    def encode(self, example: Example) -> list[Sample]:
        labels = example.gold.pixels(self.model.labels)
        sample = self.picture_sample(example.input, labels)
        assert sample.pixels is not None
        sides = zip(sample.pixels.shape[1:], labels.shape, strict=True)
        sample.labels = labels[np.ix_(*((2 * np.arange(new) + 1) * old // (2 * new) for new, old in sides))].ravel()
        return [sample]

    def targets(self, samples: Sequence[Sample]) -> list[int]:
        return [sum(int((sample.labels != IGNORED).sum()) for sample in samples)]

    def loss(self, samples: Sequence[Sample]) -> Tensor:
        hidden, ops = self.forward(self.network.hidden, samples)
        scores = self.model.heads["patches"](hidden, ops=ops).split([sample.tokens for sample in samples])
        images: Iterator[Any] = (sample.pixels for sample in samples)
        patch = self.model.embedding.patch
        maps = [stretched(each.float(), x, patch, x.shape[1:]) for each, x in zip(scores, images, strict=True)]
        return self.cross_entropy(torch.cat([each.flatten(1).T for each in maps]), samples)


def _place(answers: list[Any], context: str) -> tuple[int, int]:
    """Where the first answer that is a quote stands. Reading may have moved the text, so the nearest match counts."""
    for quote, flags in itertools.product(answers, (0, re.IGNORECASE)):
        if found := [match.span() for match in re.finditer(re.escape(quote), context, flags)]:
            stated = getattr(quote, "start", None)
            if stated is not None:
                return min(found, key=lambda span: abs(span[0] - stated))
            return min(
                found, key=lambda span: context[span[0] - 1 : span[0]].isalnum() or context[span[1] :][:1].isalnum()
            )
    raise InputError(f"The answer {answers[0][:60]!r} is not in its context")


def _one_spelling_each(labels: Iterable[str]) -> list[str]:
    """Of labels that differ only in case, the commonest."""
    spellings: dict[str, str] = {}
    for label, _ in Counter(labels).most_common():
        spellings.setdefault(label.casefold(), label)
    return list(spellings.values())


def _natural(label: str) -> tuple[int, str]:
    """2 before 10."""
    return len(label) * label.isdecimal(), label
