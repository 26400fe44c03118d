"""Why attention won: four translators get the same data and the same time, and are scored by the source's length."""

import itertools
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from mirada.comparing.result import Chart, Comparison
from mirada.comparing.synthetic_translation import shopping_lists
from mirada.engine.placement import Placement
from mirada.errors import InputError
from mirada.evaluation import Example, metrics
from mirada.model import Model, load
from mirada.tables.rows import tell
from mirada.training.objectives.examples import FEWEST_TO_HOLD_OUT
from mirada.training.objectives.rewriting import Translate
from mirada.training.run import check_data, train
from mirada.training.settings import CELLS, LAYOUT, Settings, flag

ATTENTIONS = {"fixed vector": "none", "Bahdanau": "additive", "Luong": "general", "Transformer": "full"}
FOR_TRAINING = ("max_seconds", "layers", "width", "seed", "device", "threads")
FOR_DATA = ("valid", "valid_reference", "hold_out", "source", "target", *LAYOUT)
USUAL_SECONDS = 45.0  # for each model
BUILT_IN_EXAMPLES, BUILT_IN_TESTS = 20_000, 600
MOST_GROUPS, FEWEST_IN_A_GROUP = 6, 20
LONGEST_TEXT = 4000  # bytes; a text has no more tokens than that
LENGTH = "source tokens"

Task = tuple[list[Example], list[Example], str | None]  # to train on, to test on, and the target language


def quality(data: str | os.PathLike[str] | None = None, *, arch: str = "gru", **options: Any) -> Comparison:
    """`data` is parallel text, as `train translate` takes it. `max_seconds` is each model's time to train."""
    if arch not in CELLS:
        raise InputError(f"--arch names the recurrent models' cell, {' or '.join(CELLS)}, not {arch!r}")
    if strange := options.keys() - {*FOR_TRAINING, *FOR_DATA}:
        raise InputError(f"The experiment quality has no option {flag(min(strange))}")
    settings = Settings({"max_seconds": USUAL_SECONDS, **options, "task": "translate", "data": data or ""})
    shared = {name: settings.given[name] for name in FOR_TRAINING if name in settings.given}
    where = {name: shared[name] for name in ("device", "threads") if name in shared}
    placement = Placement.choose(**where)
    examples, tests, language = _built_in(settings) if data is None else _own(settings)
    shared |= {"context": 8 + max(map(_bytes, examples + tests)) * 2, "hold_out": 0}

    rows = []
    with tempfile.TemporaryDirectory(prefix="mirada-") as work:
        lines = (json.dumps({"source": each.input, "target": each.gold}) + "\n" for each in examples)
        (pairs := Path(work, "pairs.jsonl")).write_text("".join(lines))
        for number, (name, attention) in enumerate(ATTENTIONS.items(), 1):
            tell(f"{number} of {len(ATTENTIONS)}: {name}")
            kind = "transformer" if attention == "full" else arch
            try:
                trained = train("translate", pairs, Path(work, attention), arch=kind, attention=attention, **shared)
            except KeyboardInterrupt:
                tell("That run was part of a comparison, which keeps no models, and so starts again.")
                raise
            model = load(trained, **where)
            facts = {"steps": trained.steps, "parameters": model.info()["parameters"]}
            rows += [{"model": name, **row, **facts} for row in _by_length(model, tests, language)]

    charts = [
        Chart(
            "Words in common with the right text", "model", LENGTH, "BLEU", beside=("all BLEU", "steps", "parameters")
        ),
        Chart("Letters in common with the right text", "model", LENGTH, "chrF", beside=("all chrF",)),
    ]
    task = "shopping lists, from English to Catalan" if data is None else f"pairs of {settings.path.name}"
    hardware = f"{placement.threads} CPU threads" if placement.device.type == "cpu" else placement.device
    notes = [
        f"Each model trained for {shared['max_seconds']:g} seconds on {hardware}, on {len(examples):,} {task}.",
        f"The recurrent ones are {arch.upper()}s. Scores are of greedy decoding, on {len(tests):,} other examples.",
    ]
    return Comparison("quality", rows, charts, notes)


def _built_in(settings: Settings) -> Task:
    if needless := settings.given.keys() & set(FOR_DATA):
        raise InputError(f"{flag(min(needless))} describes your own data; give that as DATA")
    examples = [Example("", *pair) for pair in shopping_lists(BUILT_IN_EXAMPLES + BUILT_IN_TESTS, settings.seed)]
    return examples[BUILT_IN_TESTS:], examples[:BUILT_IN_TESTS], "ca"


def _own(settings: Settings) -> Task:
    """What training would validate on is kept for the test, so no model is chosen by it."""
    check_data(settings)
    read = Translate(settings)
    if not read.valid_examples:
        advice = f"give at least {FEWEST_TO_HOLD_OUT} examples, a larger --hold-out, or --valid"
        raise InputError(f"{settings.path} leaves no examples to test on; {advice}")
    for example in read.examples + read.valid_examples:
        if _bytes(example) > LONGEST_TEXT:
            raise example.error(f"a text has {_bytes(example):,} bytes, and the limit is {LONGEST_TEXT:,}")
    return read.examples, read.valid_examples, read.target


def _bytes(example: Example) -> int:
    return max(len(text.encode(errors="replace")) for text in (example.input, example.gold))


def _by_length(model: Model, tests: list[Example], language: str | None) -> list[dict[str, Any]]:
    """Each source goes in whole, since `translate` would cut it into sentences. All models have the same tokenizer."""
    lengths = np.array([len(ids) for ids in model.tokenizer.encode_many([each.input for each in tests])])
    groups, gold, written = [], list[str](), list[str]()
    for least, most in length_groups(lengths):
        some = [each for each, length in zip(tests, lengths, strict=True) if least <= length <= most]
        right = [each.gold for each in some]
        room = max(map(len, model.tokenizer.encode_many(right))) * 3 // 2 + 8
        found = [each.text for each in model.generate([each.input for each in some], num_beams=1, max_new_tokens=room)]
        span = f"{least}–{most}" if least < most else str(least)
        groups.append({LENGTH: span, "examples": len(some), **_scores(right, found, language)})
        gold, written = gold + right, written + found
    overall = {f"all {name}": value for name, value in _scores(gold, written, language).items()}
    return [group | overall for group in groups]


def length_groups(lengths: np.ndarray) -> list[tuple[int, int]]:
    """The least and the most of each group. Groups are about equally large, and equal lengths stay together."""
    count, ordered = int(np.clip(len(lengths) // FEWEST_IN_A_GROUP, 1, MOST_GROUPS)), np.sort(lengths)
    starts = np.unique(np.searchsorted(ordered, ordered[np.arange(count) * len(ordered) // count])).tolist()
    return [(int(ordered[start]), int(ordered[end - 1])) for start, end in itertools.pairwise([*starts, len(ordered)])]


def _scores(gold: list[str], written: list[str], language: str | None) -> dict[str, float]:
    scores = metrics.translation(gold, written, language)
    return {"BLEU": round(scores["bleu"], 2), "chrF": round(scores["chrf"], 2)}
