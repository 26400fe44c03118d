"""A head on an encoder: a label for each word or each pixel, or an answer's two ends."""

import itertools
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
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
from mirada.evaluation.masks import IGNORED
from mirada.inputs.images import DEFAULTS
from mirada.inputs.tokenizer import Wrapped
from mirada.tasks import answer, entities, pictures
from mirada.tasks.encoding import encoder_input, overlapping
from mirada.tasks.segment import stretched
from mirada.tasks.words import words_of
from mirada.training.objectives.base import PICTURE_ENCODERS, TEXT_ENCODERS, Sample, Samples, with_head
from mirada.training.objectives.examples import OnExamples
from mirada.training.problems import class_names
from mirada.training.settings import Settings

USUAL_LENGTHS = 0.99  # the share of samples whose lengths a model gets used to
PATCHES = 64  # in a new model's picture


class Labelling(OnExamples):
    family, global_tokens = "bert", 1
    tunable: tuple[str, ...] = TEXT_ENCODERS

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.sees_images = isinstance(self.examples[0].input, Path)
        if self.sees_images:
            self.family, self.tunable = "vit", PICTURE_ENCODERS

    @property
    def tunes_decoders(self) -> bool:
        return not self.sees_images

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

    def text_sample(self, wrapped: Wrapped, labels: Any, output_rows: Any = None) -> Sample:
        inputs, output_rows, source = encoder_input(self.model, wrapped.ids, wrapped.types, output_rows)
        return Sample(inputs, np.array(labels), output_rows, source)

    def picture_sample(self, path: Path, labels: Any, output_rows: Any = None) -> Sample:
        pixels = pictures.prepared(self.model, path)[0]
        return Sample(
            (), labels, output_rows, pixels=pixels, tokens=1 + pixels[0].numel() // self.model.embedding.patch**2
        )


class Entities(Labelling):
    heads, metric = ("tokens",), "f1"

    def head_settings(self, config: dict[str, Any]) -> dict[str, Any]:
        kinds = sorted(class_names(span.label for example in self.labelled for span in example.gold))
        if not kinds:
            raise InputError(f"{self.settings.path} has no entities, only the tag O")
        return with_head(config, "ForTokenClassification", ["O", *(f"{at}-{kind}" for kind in kinds for at in "BI")])

    def samples(self, cache: Path) -> tuple[Samples, Samples | None]:
        self._numbers = {label.casefold(): number for number, label in enumerate(self.model.labels)}
        self._split_words = False
        train, valid = super().samples(cache)
        self._record_habits([train.draw(number, 0).tokens for number in range(train.count)])
        return train, valid

    def _record_habits(self, lengths: list[int]) -> None:
        """A model handles texts as long as those that it has often seen, here or before."""
        earlier, window = entities.Habits.of(self.model), int(np.quantile(lengths, USUAL_LENGTHS))
        self.model.checkpoint.config.values[entities.SETTING] = {
            "mirada_format": entities.FORMAT,
            "window": max(window, entities.SHORTEST_WINDOW if self.from_scratch else earlier.window),
            "split_words": self._split_words or earlier.split_words,
        }

    def encode(self, example: Example) -> list[Sample]:
        """Each word, and each part of a compound, is tagged at its first token."""
        tokenizer, (text, starts) = self.model.tokenizer, as_written(example.input)
        pieces = tokenizer.split(text)
        spans = {at: span for span in example.gold for at in range(span.start, span.end)}
        tags, previous, words = np.full(len(pieces.ids), -1), None, []
        for word in words_of(text, pieces):
            span = spans.get(bisect_right(starts, word.start) - 1)
            tag = f"{'i' if span == previous else 'b'}-{span.label.casefold()}" if span else "o"
            if span and tag not in self._numbers:
                raise InputError(f"The training data has no entity of the type {span.label[:40]!r}")
            tags[word.first], previous = self._numbers[tag], span
            words.append(entities.Tagged(word, *entities.parse_tag(self.model.labels[self._numbers[tag]])))
        self._split_words |= entities.spans(text, words, True) != entities.spans(text, words, False)
        samples, room = [], self.limit - tokenizer.overhead(pair=False)
        for start, first, last in overlapping(len(pieces.ids), room):
            if len(tagged := first + np.flatnonzero(tags[first:last] >= 0)):
                wrapped = tokenizer.wrap(pieces.ids[start : start + room])
                samples.append(self.text_sample(wrapped, tags[tagged], tagged - start + wrapped.first_start))
        return samples


class Answer(Labelling):
    tunable = tuple(name for name in TEXT_ENCODERS if name != "esm")  # transformers has no such class for it
    heads, metric, context = ("span",), "f1", answer.WINDOW
    global_tokens = 32  # the question
    tuning_steps = 100

    def head_settings(self, config: dict[str, Any]) -> dict[str, Any]:
        return with_head(config, "ForQuestionAnswering")

    def read(self, path: Path) -> list[Example]:
        return [example for example in super().read(path) if example.gold or self.settings.format > 1]

    def encode(self, example: Example) -> list[Sample]:
        """A window that lacks the answer points at its first token, which is how the model says that there is none."""
        tokenizer, (question, context) = self.model.tokenizer, example.input
        limit = self.settings.data.context or min(self.limit, answer.WINDOW)
        asked, pieces = tokenizer.encode(question, special_tokens=False), tokenizer.split(context)
        self.model.check_length(len(asked), "The question", limit * 2 // 3)
        inside = [-1]  # before every window
        if example.gold:
            begin, end = _place(example.gold, context)
            inside = [token for token, (left, right) in enumerate(pieces.offsets) if left < end and right > begin]
        samples, room = [], max(1, limit - tokenizer.overhead(pair=True) - len(asked))
        for start, _, _ in overlapping(len(pieces.ids), room) if inside else ():
            wrapped, ends = tokenizer.wrap(asked, pieces.ids[start : start + room]), np.array(inside)[[0, -1]] - start
            samples.append(self.text_sample(wrapped, (ends + wrapped.second_start) * (ends[0] >= 0 and ends[1] < room)))
        return samples

    def loss(self, samples: Sequence[Sample]) -> Tensor:
        hidden = self.hidden_states(samples)
        logits = self.model.heads["span"](hidden).split([sample.tokens for sample in samples])  # [token, end]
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
        hidden = self.hidden_states(samples)
        scores = self.model.heads["patches"](hidden).split([sample.tokens for sample in samples])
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
