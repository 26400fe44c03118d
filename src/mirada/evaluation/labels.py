"""Matching the labels in a file to a model's."""

import re
from collections.abc import Mapping, Sequence

from mirada.errors import InputError
from mirada.evaluation.examples import Example, Span
from mirada.tables.columns import find_name
from mirada.tables.rows import tell

MOST_LISTED = 20
ENTITY_SYNONYMS = [("per", "person"), ("loc", "location"), ("org", "organization", "organisation")]


def gold_classes(examples: Sequence[Example], labels: Sequence[str], rename: Mapping[str, str]) -> list[str]:
    """Each example's label as the model spells it."""
    matched: dict[str, str] = {}
    for example in examples:
        if example.gold not in matched:
            name = _renamed(example.gold, rename)
            if (label := _find_class(name, labels)) is None:
                numbered = _listing([f"{number} {label!r}" for number, label in enumerate(labels)])
                raise example.error(f"the model has no label {name[:40]!r}; it has {numbered} (see --rename)")
            matched[example.gold] = label
    return [matched[example.gold] for example in examples]


def gold_entities(examples: Sequence[Example], tags: Sequence[str], rename: Mapping[str, str]) -> list[list[Span]]:
    """Corpora seldom share all their types with a model, so one that it lacks only counts as missed."""
    types = list(dict.fromkeys(re.sub(r"^[BIELSU][-_]", "", tag) for tag in tags if tag != "O"))
    names = {span.label: _renamed(span.label, rename) for example in examples for span in example.gold}
    matched = {label: _find_type(name, types) for label, name in names.items()}
    if lacking := sorted({names[label] for label, found in matched.items() if found is None}):
        cause = f"the model has no entity type {_listing(lacking)}; it has {_listing(types)} (see --rename)"
        if not any(matched.values()):
            raise next(example for example in examples if example.gold).error(cause)
        tell(f"Some entities count as missed: {cause}.")
    return [[span._replace(label=matched[span.label] or names[span.label]) for span in e.gold] for e in examples]


def parse_renames(pairs: Sequence[str]) -> dict[str, str]:
    split = [pair.partition("=") for pair in pairs]
    if not all(theirs.strip() and ours.strip() for theirs, _, ours in split):
        raise InputError("--rename takes the file's label and the model's, as in --rename corporation=ORG")
    return {theirs.strip(): ours.strip() for theirs, _, ours in split}


def _renamed(name: str, rename: Mapping[str, str]) -> str:
    return name if (key := find_name(name, list(rename))) is None else rename[key]


def _find_class(name: str, labels: Sequence[str]) -> str | None:
    if (label := find_name(name, labels)) is not None:
        return label
    if number := re.fullmatch(r"(\d{1,9})([.,]0*)?", name):
        # Where the labels themselves are numbers, as in "1 star", a position would be off by one.
        if all(re.match(r"\d+\b", label) for label in labels):
            return next((label for label in labels if re.match(rf"0*{int(number[1])}\b", label)), None)
        return labels[int(number[1])] if int(number[1]) < len(labels) else None
    # ImageNet's labels are lists of synonyms, and folders are named like tabby_cat.
    fitting = {label for label in labels if find_name(name.replace("_", " "), label.split(","))}
    return fitting.pop() if len(fitting) == 1 else None


def _find_type(name: str, types: Sequence[str]) -> str | None:
    synonyms = next((group for group in ENTITY_SYNONYMS if name.casefold() in group), ())
    return next((found for each in (name, *synonyms) if (found := find_name(each, types))), None)


def _listing(names: Sequence[str]) -> str:
    more = f" and {len(names) - MOST_LISTED:,} more" if len(names) > MOST_LISTED else ""
    return ", ".join(names[:MOST_LISTED]) + more
