"""Matching the labels in a file to a model's."""

import math
import operator
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from mirada.errors import InputError
from mirada.evaluation.cells import as_list, as_number
from mirada.evaluation.examples import Example, Span
from mirada.tables.cells import as_input
from mirada.tables.columns import find_name
from mirada.tables.rows import tell

# The values of problem_type in config.json.
SINGLE_LABEL, MULTI_LABEL, REGRESSION = "single_label_classification", "multi_label_classification", "regression"
MOST_LISTED = 20
ENTITY_SYNONYMS = [("per", "person"), ("loc", "location"), ("org", "organization", "organisation")]


def gold_labels(
    examples: Sequence[Example], labels: Sequence[str], rename: Mapping[str, str], separated: bool = False
) -> list[list[str]]:
    """Each example's labels as the model spells them."""
    lists = label_lists(examples, separated, [*labels, *rename])
    if is_multi_hot(lists) and len(lists[0]) == len(labels):
        lists = [[str(at) for at, bit in enumerate(bits) if as_number(bit)] for bits in lists]
        matched = {str(at): label for at, label in enumerate(labels) if str(at) not in rename}
    elif is_multi_hot(lists) and len(lists[0]) > 2:
        raise examples[0].error(f"it marks {len(lists[0])} labels with 0 or 1, but the model has {len(labels)}")
    else:
        matched = {}
    for example, names in zip(examples, lists, strict=True):
        for name in (name for name in names if name not in matched):
            if (label := _find_class(renamed := _renamed(name, rename), labels)) is None:
                numbered = _listing([f"{number} {label!r}" for number, label in enumerate(labels)])
                raise example.error(f"the model has no label {renamed[:40]!r}; it has {numbered} (see --rename)")
            matched[name] = label
    return [list(dict.fromkeys(matched[name] for name in names)) for names in lists]


def check_numbering(examples: Sequence[Example], gold: Sequence[str], predicted: Sequence[str]) -> None:
    """A file may number its classes in another order than the model. Another order then fits beyond all chance."""
    if not all(each.gold.isdecimal() and not label[:1].isdigit() for each, label in zip(examples, gold, strict=True)):
        return
    fitting, gain = dict[str, str](), -sum(map(operator.eq, gold, predicted))
    for (number, label), count in Counter(zip((each.gold for each in examples), predicted, strict=True)).most_common():
        if number not in fitting and label not in fitting.values():
            fitting[number], gain = label, gain + count
    if gain > max(3 * math.sqrt(len(gold)), len(gold) / 5):
        renames = " ".join(f"--rename {shlex.quote('='.join(pair))}" for pair in sorted(fitting.items())[:MOST_LISTED])
        raise InputError(f"The file seems to number its classes in another order than the model; if so, add {renames}")


def label_lists(examples: Sequence[Example], separated: bool, whole: Sequence[str] = ()) -> list[list[str]]:
    """A cell holds a label or a list, which if `separated` needs no brackets. The names in `whole` are no lists."""
    cells, names = {example.gold for example in examples}, {name.casefold() for name in whole}
    separator = separated and separator_in(cell for cell in cells if cell.casefold() not in names)

    def labels_in(cell: str) -> list[str]:
        if cell.casefold() in names:
            return [cell]
        if (listed := as_list(cell)) is None:
            listed = [part.strip() for part in cell.split(separator)] if separator else [cell]
        return list(filter(None, listed))

    lists = {cell: labels_in(cell) for cell in cells}
    return [lists[example.gold] for example in examples]


def separator_in(cells: Iterable[str]) -> str | None:
    text = "".join(cells)
    return next((each for each in ";|," if each in text), None)


def is_multi_hot(lists: Sequence[list[str]]) -> bool:
    """Whether each list has a 0 or a 1 for every label."""
    values = {as_number(item) for item in {item for each in lists for item in each}}
    return len(lists[0]) > 1 and all(len(each) == len(lists[0]) for each in lists) and values <= {0, 1}


def gold_score(example: Example) -> float:
    if (number := as_number(text := as_input(example.gold))) is None:
        raise example.error(f"the score {text[:40]!r} is not a number")
    return float(number)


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
    if (value := as_number(name)) is not None:
        values = list(map(as_number, labels))
        if value in values or None not in values:
            return labels[values.index(value)] if value in values else None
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
