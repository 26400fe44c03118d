"""Scores from right answers and predictions. All but perplexity and errors are out of 100, as papers give them."""

import math
import re
import statistics
import string
import unicodedata
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

from mirada.errors import InputError
from mirada.evaluation.examples import Span

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def classification(gold: Sequence[Any], predicted: Sequence[Any]) -> dict[str, float]:
    """Macro F1 is the mean over the labels that occur on either side."""
    right = Counter(label for label, guess in zip(gold, predicted, strict=True) if label == guess)
    scores = [_percent(2 * right[label], count) for label, count in Counter([*gold, *predicted]).items()]
    return {"accuracy": _percent(right.total(), len(gold)), "macro_f1": statistics.fmean(scores)}


def multi_label(gold: Sequence[Iterable[str]], predicted: Sequence[Iterable[str]]) -> dict[str, Any]:
    """Accuracy is the share of examples whose labels are all right. Macro F1 is as in `classification`."""
    scores = entity_f1(*([[Span(0, 0, label) for label in each] for each in side] for side in (gold, predicted)))
    right = sum(set(labels) == set(guesses) for labels, guesses in zip(gold, predicted, strict=True))
    return {
        "accuracy": _percent(right, len(gold)),
        "micro_f1": scores.pop("f1"),
        "macro_f1": statistics.fmean(scores["f1_by_label"].values() or [0]),
        **scores,
    }


def regression(gold: Sequence[float], predicted: Sequence[float]) -> dict[str, float]:
    """The errors are in the scores' own unit. Scores that are all equal have no correlation."""
    errors = [abs(right - guess) for right, guess in zip(gold, predicted, strict=True)]
    scores = {"rmse": math.sqrt(statistics.fmean(error**2 for error in errors)), "mae": statistics.fmean(errors)}
    return scores | (correlation(gold, predicted) if min(len(set(gold)), len(set(predicted))) > 1 else {})


def entity_f1(gold: Sequence[Iterable[Span]], predicted: Sequence[Iterable[Span]]) -> dict[str, Any]:
    """As in CoNLL, an entity is right only if its words and its label all are."""
    wanted, found = ({(n, span) for n, spans in enumerate(side) for span in spans} for side in (gold, predicted))
    right, in_gold, in_found = (Counter(span.label for _, span in side) for side in (wanted & found, wanted, found))
    return {
        "f1": _percent(2 * right.total(), len(wanted) + len(found)),
        "precision": _percent(right.total(), len(found)),
        "recall": _percent(right.total(), len(wanted)),
        "f1_by_label": {label: _percent(2 * right[label], n) for label, n in sorted((in_gold + in_found).items())},
    }


def squad(gold: Sequence[Sequence[str]], predicted: Sequence[str]) -> dict[str, float]:
    """SQuAD 2.0's definitions. A question counts its best match among the accepted answers; with none, "" is right."""
    exact, overlap = [], []
    for answers, answer in zip(gold, predicted, strict=True):
        accepted, words = list(filter(None, map(_answer_words, answers))) or [[]], _answer_words(answer)
        shared = ((Counter(each) & Counter(words)).total() for each in accepted)
        f1 = max(_percent(2 * n, len(each) + len(words)) for n, each in zip(shared, accepted, strict=True))
        exact.append(100 * (words in accepted))
        overlap.append(max(f1, exact[-1]))
    scores = {"exact_match": statistics.fmean(exact), "f1": statistics.fmean(overlap)}
    if any(gold) and not all(gold):
        for name, wanted in (("has_answer_f1", True), ("no_answer_f1", False)):
            scores[name] = statistics.fmean(f1 for f1, each in zip(overlap, gold, strict=True) if bool(each) == wanted)
    return scores


def correlation(gold: Sequence[float], predicted: Sequence[float]) -> dict[str, float]:
    for side, values in (("right", gold), ("predicted", predicted)):
        if len(set(values)) < 2:
            raise InputError(f"A correlation needs at least two different scores, and the {side} ones are all equal")
    return {
        "spearman": 100 * statistics.correlation(_ranks(gold), _ranks(predicted)),
        "pearson": 100 * statistics.correlation(gold, predicted),
    }


def retrieval(ranks: Sequence[Sequence[int]]) -> dict[str, float]:
    """From the places, counted from 1 and in order, at which each query's right documents were found."""

    def gain(places: Iterable[int]) -> float:
        return sum(1 / math.log2(place + 1) for place in places if place <= 10)

    return {
        "ndcg_at_10": statistics.fmean(_percent(gain(each), gain(range(1, len(each) + 1))) for each in ranks),
        "mrr_at_10": statistics.fmean(100 / each[0] * (each[0] <= 10) for each in ranks),
        "accuracy_at_1": statistics.fmean(100 * (each[0] == 1) for each in ranks),
    }


def translation(gold: Sequence[str], predicted: Sequence[str], language: str | None = None) -> dict[str, Any]:
    from sacrebleu.metrics import BLEU, CHRF

    # sacreBLEU's own choices for Japanese and Korean need MeCab.
    bleu = BLEU(tokenize={"zh": "zh", "ja": "char", "ko": "char"}.get(language or "", "13a"))
    return {
        "bleu": bleu.corpus_score(predicted, [gold]).score,
        "chrf": CHRF().corpus_score(predicted, [gold]).score,
        "bleu_signature": str(bleu.get_signature()),
    }


def rouge(gold: Sequence[str], predicted: Sequence[str]) -> dict[str, float]:
    """The mean F1 of shared words, word pairs and the longest common subsequence (Lin 2004), in any alphabet."""
    totals = dict.fromkeys(("rouge1", "rouge2", "rougeL"), 0.0)
    for texts in zip(gold, predicted, strict=True):
        wanted, found = map(_summary_words, texts)
        for name, grams in (("rouge1", list), ("rouge2", pairwise)):
            theirs, ours = Counter(grams(wanted)), Counter(grams(found))
            totals[name] += _percent(2 * (theirs & ours).total(), theirs.total() + ours.total())
        totals["rougeL"] += _percent(2 * _longest_common(wanted, found), len(wanted) + len(found))
    return {name: total / len(gold) for name, total in totals.items()}


def segmentation(confusion: Any) -> dict[str, float]:
    """From counts of pixels [right label, predicted label]. The mean is over the labels that occur on either side."""
    right = confusion.diagonal()
    either = confusion.sum(0) + confusion.sum(1) - right
    return {
        "mean_iou": _percent(float((right / either.clip(1)).sum()), int((either > 0).sum())),
        "pixel_accuracy": _percent(int(right.sum()), int(confusion.sum())),
    }


def pooled_perplexity(perplexities: Sequence[float], tokens: Sequence[int]) -> dict[str, float]:
    """Of several texts together, so that each scored token counts the same."""
    loss = sum(math.log(perplexity) * count for perplexity, count in zip(perplexities, tokens, strict=True))
    return {"perplexity": math.exp(loss / sum(tokens)), "tokens": sum(tokens)}


def _longest_common(first: list[str], second: list[str]) -> int:
    above = [0] * (len(second) + 1)
    for word in first:
        row = [0]
        for at, other in enumerate(second):
            row.append(above[at] + 1 if word == other else max(above[at + 1], row[at]))
        above = row
    return above[-1]


def _summary_words(text: str) -> list[str]:
    """Marks belong to their letters. Wide characters are written without spaces, so each is a word."""

    def spaced(character: str) -> str:
        if unicodedata.category(character)[0] not in "LMN" and character != "_":
            return " "
        return f" {character} " if unicodedata.east_asian_width(character) == "W" else character

    return "".join(map(spaced, text.lower())).split()


def _answer_words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def _ranks(values: Sequence[float]) -> list[float]:
    """Equal values share the mean of their places."""
    ordered = sorted(values)
    return [(bisect_left(ordered, value) + bisect_right(ordered, value)) / 2 for value in values]


def _percent(part: float, whole: float) -> float:
    return 100 * part / whole if whole else 0.0
