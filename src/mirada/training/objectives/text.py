"""Learning from plain text, which is its own answer: the next token, masked words, or left-out spans."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mirada.engine.placement import Placement
from mirada.errors import InputError
from mirada.evaluation.scoring import Progress
from mirada.inputs.unspellable import check_spelling, unknown_id
from mirada.tables.rows import tell
from mirada.tasks.encoding import chunks, encoder_input
from mirada.training import corpus
from mirada.training.corpus import Corpus
from mirada.training.objectives.base import DECODERS, TEXT_ENCODERS, Objective, Sample, Samples, with_head
from mirada.training.objectives.rewriting import rewriting_sample
from mirada.training.settings import Settings
from mirada.training.vocabulary import SENTINELS

HELD_OUT, HELD_OUT_IF_SHORT = 0.05, 0.1  # shares of the tokens
ENOUGH_HELD_OUT, FEWEST_PREDICTIONS = 500, 32  # on fewer, the best weights would be chosen by luck
MOST_HELD_OUT = {True: 100_000, False: 10_000}  # for a new model, and for a pretrained one, which is larger
TUNING_CONTEXT = 512
HIDDEN_SHARE, MEAN_SPAN = 0.15, 3


class OnText(Objective):
    """Text is cut into passages that fit the model, unless a subclass says otherwise."""

    predicted_share = HIDDEN_SHARE  # of a text's tokens

    least_epochs = 1

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._parts = [corpus.text_files(path) for path in self.files]

    def texts(self) -> Iterator[str]:
        return (piece.text for piece in corpus.pieces(self._parts[0], self.settings.layout))

    def samples(self, cache: Path) -> tuple[Samples, Samples | None]:
        self.limit = self.settings.data.context or min(self.limit, TUNING_CONTEXT)
        corpora = []
        for name, path, files in zip(("train", "valid"), self.files, self._parts, strict=False):
            runs = self.runs(corpus.pieces(files, self.settings.layout))
            corpora.append(corpus.mapped(cache / name, runs, len(self.model.embedding.tokens.weight)))
            if len(corpora[-1].tokens) < 3:
                raise InputError(f"{path} holds no text, or too little to learn from")
        train, valid = corpora if len(corpora) == 2 else self._held_out(corpora[0])
        return self.drawn(train, training=True), None if valid is None else self.drawn(valid, training=False)

    def runs(self, pieces: Iterator[corpus.Piece]) -> Iterator[list[int]]:
        for ids, _ in self.encoded(corpus.passages(pieces)):
            yield from chunks(self.model.checked_ids(ids).tolist(), self.room())

    def encoded(self, pieces: Iterator[corpus.Piece]) -> Iterator[tuple[list[int], bool]]:
        """A pretrained model that writes must be able to spell the text, or it would learn to leave gaps."""
        tokenizer, (pieces, again) = self.model.tokenizer, itertools.tee(pieces)
        unknown = None if self.from_scratch or self.heads else unknown_id(tokenizer)
        for (ids, last), piece in zip(corpus.encoded(pieces, tokenizer), again, strict=True):
            if unknown is not None and unknown in ids:
                advice = "take that out of the text, or start from another model"
                check_spelling(
                    tokenizer, piece.text.replace(tokenizer.special["unk_token"], " "), self.model.name, advice
                )
            yield ids, last

    def room(self) -> int:
        return self.limit - self.model.tokenizer.overhead(pair=False)

    def drawn(self, text: Corpus, training: bool) -> Samples:
        def draw(number: int, epoch: int) -> Sample:
            return self.hide(text, number, np.random.default_rng([self.settings.seed, epoch, number, training]))

        return Samples(len(text.edges) - 1, int(text.edges[-1] - text.edges[0]), draw)

    def hide(self, text: Corpus, number: int, chance: np.random.Generator) -> Sample:
        """A passage with some of it hidden, differently in each epoch."""
        raise NotImplementedError

    def split(self, text: Corpus, at: int) -> tuple[Corpus, Corpus | None]:
        if not 0 < (run := int(np.searchsorted(text.edges, at, "right")) - 1) < len(text.edges) - 1:
            return text, None
        return Corpus(text.tokens, text.edges[: run + 1]), Corpus(text.tokens, text.edges[run:])

    def _held_out(self, text: Corpus) -> tuple[Corpus, Corpus | None]:
        share, total = self.settings.data.hold_out, len(text.tokens)
        held = int(min(HELD_OUT * total, MOST_HELD_OUT[self.from_scratch]) if share is None else share * total)
        if share is None and held < ENOUGH_HELD_OUT:  # a short text is the soonest to be learnt by heart
            held = min(ENOUGH_HELD_OUT, int(HELD_OUT_IF_SHORT * total)) if self.settings.format > 1 else 0
        if held < (FEWEST_PREDICTIONS / self.predicted_share if share is None else 3):
            return text, None
        train, valid = self.split(text, total - held)
        if valid is not None:
            tell(f"The last {held / total:.1%} of the text is held out to validate on.")
        return train, valid


class NextToken(OnText):
    predicted_share = 1.0
    family, tunable, context, muon_rate = "llama", DECODERS, 256, 0.04

    def runs(self, pieces: Iterator[corpus.Piece]) -> Iterator[list[int]]:
        """Each document ends in the end token, so the model learns to stop."""
        tokenizer, starting = self.model.tokenizer, True
        wrapped, end = tokenizer.wrap([0]), tokenizer.special_id("eos_token")
        for ids, last in self.encoded(pieces):
            ids = wrapped.ids[: wrapped.first_start] * starting + ids + ([end] if last and end is not None else [])
            yield self.model.checked_ids(ids).tolist()
            starting = last

    def split(self, text: Corpus, at: int) -> tuple[Corpus, Corpus | None]:
        return text._replace(tokens=text.tokens[:at]), text._replace(tokens=text.tokens[at:])

    def drawn(self, text: Corpus, training: bool) -> Samples:
        """Windows side by side. For training the text is a ring, and each epoch cuts it at other places."""
        tokens, window = text.tokens, min(self.limit, len(text.tokens) - 1)

        def draw(number: int, epoch: int) -> Sample:
            start = number * window + int(epoch * 0.618 * window) % window
            end = start + window + 1
            ids = np.concatenate([tokens[start:end], tokens[: max(0, end - len(tokens)) * training]], dtype=np.int64)
            return Sample((ids[: window + 1][:-1],), ids[1 : window + 1])

        return Samples(math.ceil((len(tokens) - 1) / window), len(tokens), draw)

    def score(self, folder: Path, placement: Placement, loss: float, progress: Progress) -> dict[str, Any]:
        return {"perplexity": math.exp(min(loss, 700))}


class MaskedWords(OnText):
    """BERT's (Devlin et al. 2019). With next-sentence prediction, half of the pairs are two passages in a row."""

    family, tunable, context, global_tokens = "bert", TEXT_ENCODERS, 128, 1
    table_pace = 0.25  # few tokens are predicted, so the gradient is noisier than a decoder's

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._pairs = bool(settings.data.next_sentence)
        self.heads = ("words", "next_sentence") if self._pairs else ("words",)

    def head_settings(self, config: dict[str, Any]) -> dict[str, Any]:
        if self._pairs and config["model_type"] != "bert":
            raise InputError(f"Only BERT has a head for --next-sentence, and this is a {config['model_type']} model")
        return with_head(config, "ForPreTraining" if self._pairs else "ForMaskedLM")

    def room(self) -> int:
        return (self.limit - self.model.tokenizer.overhead(pair=True)) // 2 if self._pairs else super().room()

    def drawn(self, text: Corpus, training: bool) -> Samples:
        if self.model.tokenizer.special_id("mask_token") is None:
            raise InputError(f"The tokenizer of {self.model.name} has no mask token")
        if self._pairs and len(text.edges) < 4:
            raise InputError("--next-sentence needs at least three lines of text, for training and for validation")
        samples = super().drawn(text, training)
        return replace(samples, count=samples.count - 1, tokens=2 * samples.tokens) if self._pairs else samples

    def hide(self, text: Corpus, number: int, chance: np.random.Generator) -> Sample:
        tokenizer, count, apart = self.model.tokenizer, len(text.edges) - 1, int(chance.random() < 0.5)
        texts = [text.run(number).tolist()]
        if self._pairs:
            texts.append(text.run((number + 1 + apart * int(chance.integers(1, count - 1))) % count).tolist())
        wrapped = tokenizer.wrap(*texts)
        starts = zip((wrapped.first_start, wrapped.second_start), texts, strict=False)
        places = np.concatenate([start + np.arange(len(ids)) for start, ids in starts])
        hidden = np.sort(chance.choice(places, max(1, round(HIDDEN_SHARE * len(places))), replace=False))
        ids, lot = np.array(wrapped.ids), chance.random(len(hidden))
        labels, strangers = ids[hidden], text.tokens[chance.integers(len(text.tokens), size=len(hidden))]
        # Some stay as they are or turn into other words, since the model will meet no masks in use.
        ids[hidden] = np.where(
            lot < 0.8, tokenizer.special_id("mask_token") or 0, np.where(lot < 0.9, strangers, labels)
        )
        if self._pairs:
            hidden, labels = np.append(0, hidden), np.append(apart, labels)
        return Sample(encoder_input(self.model, ids, wrapped.types).inputs, labels, hidden)

    def targets(self, samples: Sequence[Sample]) -> list[int]:
        (total,) = super().targets(samples)
        return [total - len(samples), len(samples)] if self._pairs else [total]

    def loss(self, samples: Sequence[Sample]) -> Tensor:
        if not self._pairs:
            return super().loss(samples)
        hidden = self.hidden_states(samples)
        rows, terms = hidden.split([len(sample.labels) for sample in samples]), []
        for head, part in zip(self.heads, (slice(1, None), slice(1)), strict=True):  # the first row is the pair's
            labelled = [replace(each, labels=each.labels[part]) for each in samples]
            terms.append(self.head_loss(self.model.heads[head], torch.cat([each[part] for each in rows]), labelled))
        return torch.cat(terms)


class Denoise(OnText):
    """T5's span corruption (Raffel et al. 2020): a sentinel stands for each left-out span, which the decoder writes."""

    family, tunable, context = "t5", ("t5", "mt5"), 128

    def drawn(self, text: Corpus, training: bool) -> Samples:
        tokenizer = self.model.tokenizer
        found = (tokenizer.token_id(name) or tokenizer.token_id("▁" + name) for name in SENTINELS)
        self._sentinels = [token for token in found if token is not None]
        if not self._sentinels:
            raise InputError(f"The tokenizer of {self.model.name} has no sentinel tokens, such as {SENTINELS[0]}")
        return super().drawn(text, training)

    def hide(self, text: Corpus, number: int, chance: np.random.Generator) -> Sample:
        ids = text.run(number).tolist()
        source, target = corrupted(ids, self._sentinels, chance)
        return rewriting_sample(self.model, *(self.model.tokenizer.wrap(side).ids for side in (source, target)))


def corrupted(ids: list[int], sentinels: list[int], chance: np.random.Generator) -> tuple[list[int], list[int]]:
    """What the encoder reads, and what the decoder writes."""
    hidden = max(1, round(HIDDEN_SHARE * len(ids)))
    spans = min(max(1, round(hidden / MEAN_SPAN)), len(sentinels))
    lengths = np.diff([0, *np.sort(chance.choice(hidden - 1, spans - 1, replace=False)) + 1, hidden])
    gaps = np.diff(np.sort(chance.choice(len(ids) - hidden + 1, spans, replace=False)), prepend=0)
    source, target, at = list[int](), list[int](), 0
    for gap, length, sentinel in zip(gaps.tolist(), lengths.tolist(), sentinels, strict=False):
        source += [*ids[at : at + gap], sentinel]
        target += [sentinel, *ids[at + gap : at + gap + length]]
        at += gap + length
    return source + ids[at:], target
