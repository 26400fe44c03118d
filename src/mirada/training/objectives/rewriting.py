"""From one text to another, with an encoder-decoder."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mode
from typing import Any

import torch
from torch import Tensor

from mirada import evaluation, nn
from mirada.checkpoints import Checkpoint
from mirada.checkpoints.families.recurrent import RECURRENT
from mirada.decoding.options import FIELDS
from mirada.errors import InputError
from mirada.evaluation import Example, Layout
from mirada.evaluation.labelled_tables import language_columns
from mirada.inputs import languages
from mirada.inputs.language_codes import LanguageCodes
from mirada.inputs.unspellable import check_spelling, unspellable
from mirada.tables.formats import input_format
from mirada.tables.rows import tell
from mirada.tasks import directions, stand_ins
from mirada.tasks.failures import attempted
from mirada.tasks.loaded import LoadedModel
from mirada.tasks.summarize import SHORT
from mirada.training.objectives.base import Sample, Samples
from mirada.training.objectives.examples import LANGUAGE_SAMPLE, OnExamples
from mirada.training.settings import Settings

T5 = ("t5", "mt5")
OLD_LENGTHS = dict.fromkeys(("min_length", "min_new_tokens", "max_new_tokens"))  # they suited other data
MOST_UNSPELT = 0.02  # of the examples
KEPT_SETTINGS = {*FIELDS, "bos_token_id", "pad_token_id"}


def rewriting_sample(model: LoadedModel, source: list[int], target: list[int]) -> Sample:
    """The decoder reads the right text, one token behind."""
    labels = model.checked_ids(target, target=True)
    return Sample((model.shifted(labels),), labels, source=(model.checked_ids(source),))


class Rewriting(OnExamples):
    label_smoothing, validation_effort = 0.1, 6
    tuning_steps = 100
    prefix = ""  # what tells T5 its task

    def check_tunable(self, name: str, checkpoint: Checkpoint) -> None:
        task, family = self.settings.task, checkpoint.config.get("model_type")
        has_source = isinstance(checkpoint.network, nn.Transformer | nn.RecurrentEncoderDecoder)
        if not has_source or task not in ("translate", *checkpoint.spec.rewrites):
            raise InputError(f"{name} is a {family} model; for {task}, use an encoder-decoder, such as t5 or bart")

    def read(self, path: Path) -> list[Example]:
        layout = self.layout_of(path)
        reference = layout.reference if path is self.settings.path else self.settings.data.valid_reference
        if reference is None and path.is_file() and input_format(path, layout.format) == "text":
            reference = self.reference_beside(path)
            if reference is None and path is not self.settings.path:
                raise InputError(f"Give the right results for {path}, line by line, with --valid-reference")
        examples = evaluation.read_examples(self.settings.task, path, replace(layout, reference=reference))
        self.files += [Path(reference)] if reference else []
        if path is self.settings.path:
            self.reference = Path(reference) if reference else None
        return examples

    def layout_of(self, path: Path) -> Layout:
        return self.settings.layout

    def reference_beside(self, path: Path) -> Path | None:
        """val.de for val.en, if train.de is for train.en."""
        if path is self.settings.path or self.reference is None or self.reference.suffix in ("", path.suffix):
            return None
        return other if (other := path.with_suffix(self.reference.suffix)).is_file() else None

    def texts(self) -> Iterator[str]:
        return (text for example in self.examples for text in (example.input, example.gold))

    def declare(self, task: str | None, settings: dict[str, Any]) -> None:
        """Save with the model what it is now for, so that it needs no flags."""
        config, lengths = self.model.checkpoint.config.values, {**OLD_LENGTHS, "max_length": self.model.context}
        self.prefix = str(settings.get("prefix", self.prefix))
        if task:
            config["task_specific_params"] = {task: {k: v for k, v in settings.items() if k not in lengths}}
        if "generation_config.json" in self.model.checkpoint.files:
            self.revise("generation_config.json", **lengths)
        for name in lengths:
            config.pop(name, None)

    def declare_codes(self, codes: LanguageCodes, source: str, target: str) -> None:
        """Where transformers looks for the two languages too."""
        model = self.model
        reads = directions.language_code(model, codes, source, "source")
        writes = directions.language_code(model, codes, target, "target")
        self.revise("tokenizer_config.json", src_lang=codes.name(reads), tgt_lang=codes.name(writes))
        first = {"forced_bos_token_id": None, **codes.first_token(writes)}
        if "generation_config.json" not in model.checkpoint.files:  # config.json can no longer hold these
            kept = {name: value for name, value in model.generation_settings.items() if name in KEPT_SETTINGS}
            self.revise("generation_config.json", **kept)
        self.revise("generation_config.json", **first)
        for name in ("task_specific_params", *first):
            model.checkpoint.config.values.pop(name, None)
        for name in ("tokenizer", "generation_settings", "task_settings", "decoder_start"):  # cached from those files
            vars(model).pop(name, None)

    def spelt(self, example: Example) -> tuple[str, str]:
        """The text and its result, with the stand-ins that the tasks use for words that the vocabulary lacks."""
        model = self.model
        if self.from_scratch:  # its vocabulary was made from these examples
            return example.input, example.gold
        text, word_of = stand_ins.masked(model, example.input)
        name_of, gold = {word: name for name, word in word_of.items()}, example.gold
        copied = [(a, b) for a, b in unspellable(model.tokenizer, gold, target=True) if gold[a:b] in name_of]
        gold = stand_ins.swapped(gold, copied, name_of)
        advice = "start from a model that knows this language, or leave out --from to train a new one"
        check_spelling(model.tokenizer, gold, model.name, advice, target=True)
        return text, gold

    def encoded(self, examples: list[Example]) -> Samples:
        """A rare letter, such as Ä for T5, costs only its examples. If many fail, the model is the wrong one."""
        found = [attempted(self.spelt, example) for example in examples]
        lost = [(each, error) for each, error in zip(examples, found, strict=True) if isinstance(error, InputError)]
        most = min(MOST_UNSPELT * (len(self.examples) + len(self.valid_examples)), len(examples) - 1)
        if not 0 < len(lost) <= most:
            return super().encoded(examples)
        first = f"the first is {lost[0][0].place}: {str(lost[0][1]).rpartition(';')[0]}"
        tell(f"Examples that the model couldn't write are left out ({len(lost):,}; {first}).")
        return super().encoded([each for each, x in zip(examples, found, strict=True) if not isinstance(x, InputError)])

    def encode(self, example: Example) -> list[Sample]:
        tokenizer, sides, (text, gold) = self.model.tokenizer, [], self.spelt(example)
        texts = {"text": tokenizer.encode(self.prefix + text), "result": self.model.labels_of(gold)}
        ending = 2 if tokenizer.language_codes and tokenizer.language_codes.come_last else 1
        for side, ids in texts.items():
            if len(ids) > self.limit and not self.settings.data.truncate:
                advice = (
                    "to learn from the start of such examples, add --truncate"
                    + self.from_scratch * ", or raise --context"
                )
                raise InputError(f"The {side} has {len(ids):,} tokens, but the limit is {self.limit:,}; {advice}")
            sides.append(ids if len(ids) <= self.limit else ids[: self.limit - ending] + ids[-ending:])
        return [rewriting_sample(self.model, *sides)]

    def loss(self, samples: Sequence[Sample]) -> Tensor:
        """A recurrent network takes its rows side by side, so it pads; only the output layer doesn't."""
        if not self.model.recurrent:
            return super().loss(samples)
        (source,), sources = self.joined([sample.source for sample in samples])
        (target,), targets = self.joined([sample.inputs for sample in samples])
        with torch.autocast(source.device.type, enabled=False):  # on many CPUs, PyTorch has no LSTM in 16 bits
            memory = self.network.encode(sources.padded(source), sources.attention_mask)
            hidden = targets.unpadded(self.network.hidden(targets.padded(target), memory))
        return self.cross_entropy(self.network.head(hidden), samples)

    def scoring_options(self) -> dict[str, Any]:
        """A model that can't stop yet would otherwise write to the end of its context."""
        assert self.valid
        longest = max(len(self.valid.draw(number, 0).labels) for number in range(self.valid.count))
        return {"max_new_tokens": longest * 3 // 2 + 8}


class Translate(Rewriting):
    family, metric, context = "marian", "bleu", 256

    def __init__(self, settings: Settings) -> None:
        asked = (settings.data.source, settings.data.target)
        self._source, self.target = (language and languages.code(language) for language in asked)
        super().__init__(settings)
        self._source = self._source or _language_of(settings.path)
        self.target = self.target or _language_of(self.reference)

    def layout_of(self, path: Path) -> Layout:
        """Where a header names two languages, --source or --target says which way to go."""
        layout = self.settings.layout
        if not (names := language_columns(path, layout)):
            return layout
        if self._source == languages.code(names[1]) or self.target == languages.code(names[0]):
            names.reverse()
        self._source, self.target = map(languages.code, names)
        tell(f"{path}: the column {names[1]!r} is taken as the translation of {names[0]!r}.")
        return replace(layout, column=names[0], label_column=names[1])

    def reference_beside(self, path: Path) -> Path | None:
        if path is not self.settings.path:
            return super().reference_beside(path)
        endings = [self.target] if self.target else languages.NAMES if _language_of(path) else []
        others = [other for ending in endings if (other := path.with_suffix(f".{ending}")).is_file() and other != path]
        if len(others) != 1:
            return None
        tell(f"{others[0]} is taken as the translation of {path}.")
        return others[0]

    def default_model(self) -> None:
        return None

    def samples(self, cache: Path) -> tuple[Samples, Samples | None]:
        model, some = self.model, self.examples[:LANGUAGE_SAMPLE]
        pairs, target = directions.known_pairs(model), self.settings.data.target or self.target
        named = directions.marian_languages(model)[1] or directions.target_tags(model)
        if model.model_type in ("marian", RECURRENT) and not self.from_scratch and not pairs and (named or not target):
            self.prefix = directions.direction(model, self._source, target).prefix  # may name the target language
            self.declare(None, {})
            return super().samples(cache)
        source = self._source or mode(languages.detect([example.input for example in some]))
        wanted = languages.variety(target or mode(languages.detect([example.gold for example in some])))
        if model.language_codes:
            self.declare_codes(model.language_codes, self.settings.data.source or source, target or str(wanted))
            self.declare(None, {})
            return super().samples(cache)
        request = f"translate {languages.name(source)} to {languages.name(wanted.language)}: "
        tag = str(wanted).replace("-", "_")
        usual = pairs.get((source, tag), {"prefix": request * (model.model_type in T5)})
        self.declare(None if self.from_scratch and not target else f"translation_{source}_to_{tag}", usual)
        return super().samples(cache)

    def scoring_options(self) -> dict[str, Any]:
        return super().scoring_options() | {"target": self.settings.data.target or self.target}


class Summarize(Rewriting):
    family, metric, context = "bart", "rougeL", 1024

    def samples(self, cache: Path) -> tuple[Samples, Samples | None]:
        usual = {"prefix": "summarize: "} if self.model.model_type in T5 else {}
        usual = self.model.task_settings.get("summarization", usual)
        if (codes := self.model.language_codes) and not (codes.target or self.model.forced_code):
            sides = zip(*((each.input, each.gold) for each in self.examples[:LANGUAGE_SAMPLE]), strict=True)
            source, target = (self.settings.data.language or mode(languages.detect(list(side))) for side in sides)
            self.declare_codes(codes, source, target)
        self.declare("summarization", usual)
        some = self.model.tokenizer.encode_many([example.input for example in self.examples[:1000]])
        if sum(len(ids) <= SHORT for ids in some) > len(some) / 20:  # or `summarize` would return them as they are
            self.model.checkpoint.config.values["task_specific_params"]["summarization"]["min_new_tokens"] = 0
        return super().samples(cache)

    def scoring_options(self) -> dict[str, Any]:
        return super().scoring_options() | {"truncate": bool(self.settings.data.truncate)}


def _language_of(path: Path | None) -> str | None:
    return ending if path and (ending := path.suffix[1:].lower()) in languages.NAMES else None
