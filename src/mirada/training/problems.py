"""What a column of labels asks to be learnt: one class, any number of classes, or a score."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import NamedTuple

from mirada.errors import InputError
from mirada.evaluation import Example
from mirada.evaluation.cells import as_list, as_number
from mirada.evaluation.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, is_multi_hot, label_lists, separator_in

PROBLEM_TYPES = {"single_label": SINGLE_LABEL, "multi_label": MULTI_LABEL, "regression": REGRESSION}
MOST_NUMBERED_CLASSES = 20  # unless they are numbered without gaps
THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


class Problem(NamedTuple):
    type: str  # config.json's problem_type
    labels: list[str]


def problem_of(examples: Sequence[Example], asked: str | None) -> Problem:
    kind = PROBLEM_TYPES[asked] if asked else _detected(examples)
    if kind == REGRESSION:
        return Problem(kind, ["score"])
    lists = label_lists(examples, separated=kind == MULTI_LABEL)
    if is_multi_hot(lists):
        return Problem(kind, [str(position) for position in range(len(lists[0]))])
    return Problem(kind, class_names(label for labels in lists for label in labels))


def class_names(labels: Iterable[str]) -> list[str]:
    """One for each value, in its commonest spelling: case makes no difference, and 1.0 is 1."""
    names: dict[Decimal | str, str] = {}
    for label, _ in Counter(labels).most_common():
        if (number := as_number(label)) is None:
            names.setdefault(label.casefold(), label)
        else:
            names.setdefault(number, re.sub(r"(?<=\d)[.,]0*$", "", label))
    numbers = sorted(value for value in names if isinstance(value, Decimal))
    return [names[value] for value in numbers] + sorted(names[value] for value in names if isinstance(value, str))


def spelt_classes(examples: Sequence[Example], any_case: bool) -> Problem:
    """As in a run of format 1, whose head has a row for each spelling."""
    names: dict[str, str] = {}
    for label, _ in Counter(example.gold for example in examples).most_common():
        names.setdefault(label.casefold() if any_case else label, label)
    return Problem(SINGLE_LABEL, sorted(names.values(), key=lambda label: (len(label) * label.isdecimal(), label)))


def _detected(examples: Sequence[Example]) -> str:
    cells = {example.gold for example in examples}
    if any(as_list(cell) is not None for cell in cells):
        lists = label_lists(examples, separated=False)
        for example, labels in zip(examples, lists, strict=True):
            if any(_is_fraction(as_number(label)) for label in labels):
                raise example.error("a list of scores can't be learnt; give one score, or a list of labels")
        counts = (sum(map(bool, map(as_number, each))) for each in lists) if is_multi_hot(lists) else map(len, lists)
        return SINGLE_LABEL if set(counts) == {1} else MULTI_LABEL
    numbers = {cell: as_number(cell) for cell in cells}
    # "joy;anger" is a list if joy and anger are labels too.
    separator = separator_in(cells)
    parts = ({part.strip() for part in cell.split(separator)} for cell in cells if separator and separator in cell)
    listed = any(each <= cells for each in parts)
    if None in numbers.values():
        scores = sum(_is_fraction(numbers[example.gold]) for example in examples)
        strays = [example for example in examples if numbers[example.gold] is None]
        if scores > len(strays) and not listed:
            raise strays[0].error(f"{strays[0].gold[:40]!r} stands among scores; correct it, or give --problem-type")
        return MULTI_LABEL if listed else SINGLE_LABEL
    if commas := [example for example in examples if "," in example.gold]:
        if all(THOUSANDS.fullmatch(example.gold) for example in commas):
            raise commas[0].error(f"the comma in {commas[0].gold} may mark thousands or decimals; write it without")
        if listed:
            raise commas[0].error(f"{commas[0].gold} may be a score or two labels; say which with --problem-type")
    return _of_numbers({number for number in numbers.values() if number is not None}, len(examples))


def _of_numbers(values: set[Decimal], examples: int) -> str:
    if any(map(_is_fraction, values)):
        return REGRESSION
    if len(values) <= MOST_NUMBERED_CLASSES:
        return SINGLE_LABEL
    if len(values) > examples / 2:
        return REGRESSION
    if min(values) in (0, 1) and max(values) - min(values) < len(values):
        return SINGLE_LABEL
    cause = f"The labels are {len(values):,} whole numbers from {min(values)} to {max(values)}"
    raise InputError(f"{cause}; say what they are with --problem-type regression or --problem-type single_label")


def _is_fraction(number: Decimal | None) -> bool:
    return number is not None and number != number.to_integral_value()
