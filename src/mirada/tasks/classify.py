"""Labels for texts, pairs and pictures: the model's own, or any that the user names."""

import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from mirada.errors import InputError
from mirada.inputs.tokenizer import checked_text
from mirada.tasks import pictures
from mirada.tasks.encoding import averaged, sequence_logits, sigmoid, softmax
from mirada.tasks.loaded import LoadedModel
from mirada.tasks.passages import by_input, input_windows, passage_logits
from mirada.tasks.recipe import Step, is_cross_encoder, recipe_of
from mirada.tasks.results import Label

HYPOTHESES = {"en": "This example is {}.", "es": "Este ejemplo es {}.", "ca": "Aquest exemple és {}."}
MAX_LABELS = 10_000
INVISIBLE = {"Cc", "Cf", "Zs", "Zl", "Zp"}  # Unicode's controls and spaces


def classify(model: LoadedModel, inputs: list[Any], multi_label: bool | None, truncate: bool) -> list[list[Label]]:
    problem = model.checkpoint.config.get("problem_type")
    independent = problem == "multi_label_classification" if multi_label is None else multi_label

    def to_scores(logits: np.ndarray) -> np.ndarray:
        if problem == "regression" and not independent:
            return logits
        return sigmoid(logits) if independent or logits.shape[1] == 1 else softmax(logits)

    if model.sees_images:
        scores = (to_scores(logits)[0] for logits in pictures.head_logits(model, inputs))
        return [_ranked(model.labels, row) for row in scores]
    yes, ranks = entailment(model), is_cross_encoder(model)

    def of_passages(logits: np.ndarray) -> np.ndarray:
        if yes is not None:
            return _verdict(to_scores(logits), yes)
        return (sigmoid if independent else recipe_of(model).activation)(logits).max(0)

    texts = [each for each in inputs if not is_blank(each)]
    searched = [_is_pair(each) and (ranks or yes is not None) for each in texts]
    pairs, others = ([each for each, it in zip(texts, searched, strict=True) if it == kind] for kind in (True, False))
    if others and model.scores_in_modules:
        raise InputError(f"{model.name} scores pairs of a query and a document, not single texts")
    found = map(of_passages, passage_logits(model, pairs, truncate))
    rest = text_scores(model, "sequence", others, to_scores, truncate, anywhere=independent)
    rows = (next(found if is_searched else rest) for is_searched in searched)
    return [[] if is_blank(each) else _ranked(model.labels, next(rows)) for each in inputs]


def check_hypothesis(hypothesis: str | None, labels: Any) -> None:
    if hypothesis is not None and labels is None:
        raise InputError("hypothesis needs labels to put in it; to test one claim, classify the pair of texts")


def hypothesis_for(language: str | None, given: str | None) -> str:
    return HYPOTHESES.get(language or "en", HYPOTHESES["en"]) if given is None else given


def zero_shot(
    model: LoadedModel, texts: list[Any], labels: Any, hypothesis: str, multi_label: bool | None, truncate: bool
) -> list[list[Label]]:
    """How strongly each text entails the hypothesis about each label (Yin et al. 2019)."""
    names = [name.strip() for name in labels.split(",")] if isinstance(labels, str) else labels
    names = list(names) if np.iterable(names) else []
    if not 0 < len(names) <= MAX_LABELS or not all(isinstance(name, str) and name.strip() for name in names):
        raise InputError(f"labels must be a list of 1 to {MAX_LABELS:,} names, none of them empty")
    if not isinstance(hypothesis, str) or "{}" not in hypothesis:
        raise InputError('hypothesis needs {} where the label goes, as in "This text is about {}."')
    names, yes = list(dict.fromkeys(names)), entailment(model)
    assert yes is not None
    no = next(
        (n for n, label in enumerate(model.labels) if label.lower().startswith("contradict")), -1 if yes == 0 else 0
    )
    pairs = ((text, hypothesis.replace("{}", name)) for text in texts if not is_blank(text) for name in names)
    if multi_label or len(names) == 1:
        scores = [sigmoid(x[:, yes] - x[:, no]).max() for x in passage_logits(model, pairs, truncate)]
        rows = iter(np.reshape(scores, (-1, len(names))))
    else:  # the labels compete for the text as a whole
        logits = list(text_scores(model, "sequence", pairs, lambda x: x[:, [yes]], truncate))
        rows = iter(map(softmax, np.reshape(logits, (-1, len(names)))))
    return [[] if is_blank(text) else _ranked(names, next(rows)) for text in texts]


def entailment(model: LoadedModel) -> int | None:
    """Which output means "entailment", if the model was trained for inference."""
    return next((number for number, label in enumerate(model.labels) if label.lower().startswith("entail")), None)


def next_sentence(model: LoadedModel, pairs: list[tuple[Any, Any]], truncate: bool) -> list[float | None]:
    rows = text_scores(model, "next_sentence", (pair for pair in pairs if not is_blank(pair)), softmax, truncate)
    return [None if is_blank(pair) else float(next(rows)[0]) for pair in pairs]


def pair_scores(model: LoadedModel, pairs: list[Any], truncate: bool, prompt: str | None = None) -> list[float]:
    """A cross-encoder's score. A long document matches as well as its best passage does (Dai and Callan 2019)."""
    activation = recipe_of(model).activation
    return [float(activation(logits).max()) for logits in passage_logits(model, pairs, truncate, prompt)]


def text_scores(
    model: LoadedModel, head: str, inputs: Iterable[Any], to_scores: Step, truncate: bool, anywhere: bool = False
) -> Iterator[np.ndarray]:
    """A long text's scores are the average of its windows', or their highest if a label may apply `anywhere` in it."""
    for groups in input_windows(model, inputs, model.context, truncate):
        rows = to_scores(sequence_logits(model, model.heads[head], groups))
        yield from (part.max(0) for part in by_input(rows, groups)) if anywhere else averaged(rows, groups)


def _verdict(scores: np.ndarray, entailed: int) -> np.ndarray:
    """[passage, label] -> [label]. A premise entails whatever one of its passages does."""
    best = scores[scores[:, entailed].argmax()]
    return best if best.argmax() == entailed else scores.mean(0)


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2


def is_blank(value: Any) -> bool:
    """A text with nothing to read, or a pair with such a text. A model would give it a confident label all the same."""
    texts = [checked_text(text) for text in (value if _is_pair(value) else [value])]
    return any(all(unicodedata.category(character) in INVISIBLE for character in text) for text in texts)


def _ranked(names: list[str], scores: np.ndarray) -> list[Label]:
    if len(scores) != len(names):
        raise InputError(f"The network gives {len(scores)} scores, but the model has {len(names)} labels")
    return sorted(map(Label, names, scores.tolist()), key=lambda label: -label.score)
