"""Labels for texts, pairs and pictures: the model's own, or any that the user names."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from mirada.errors import InputError
from mirada.tasks import pictures
from mirada.tasks.loaded import Loaded
from mirada.tasks.reading import averaged, sequence_logits, sigmoid, softmax, windowed
from mirada.tasks.results import Label

HYPOTHESES = {"en": "This example is {}.", "es": "Este ejemplo es {}.", "ca": "Aquest exemple és {}."}
MAX_LABELS = 10_000


def classify(model: Loaded, inputs: list[Any], multi_label: bool | None, truncate: bool) -> list[list[Label]]:
    problem = model.checkpoint.config.get("problem_type")
    independent = problem == "multi_label_classification" if multi_label is None else multi_label

    def to_scores(logits: np.ndarray) -> np.ndarray:
        if problem == "regression" and not independent:
            return logits
        return sigmoid(logits) if independent or logits.shape[1] == 1 else softmax(logits)

    if model.sees_images:
        scores = (to_scores(logits)[0] for logits in pictures.head_logits(model, inputs))
        return [_ranked(model.labels, row) for row in scores]
    return [_ranked(model.labels, row) for row in text_scores(model, "sequence", inputs, to_scores, truncate)]


def zero_shot(
    model: Loaded, texts: list[Any], labels: Any, hypothesis: str, multi_label: bool | None, truncate: bool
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
    pairs = ((text, hypothesis.replace("{}", name)) for text in texts for name in names)
    if multi_label or len(names) == 1:
        scores = np.array(text_scores(model, "sequence", pairs, lambda x: sigmoid(x[:, [yes]] - x[:, [no]]), truncate))
        return [_ranked(names, row) for row in scores.reshape(-1, len(names))]
    logits = np.array(text_scores(model, "sequence", pairs, lambda x: x[:, [yes]], truncate))
    return [_ranked(names, softmax(row)) for row in logits.reshape(-1, len(names))]


def entailment(model: Loaded) -> int | None:
    """Which output means "entailment", if the model was trained for inference."""
    return next((number for number, label in enumerate(model.labels) if label.lower().startswith("entail")), None)


def next_sentence(model: Loaded, pairs: list[tuple[Any, Any]], truncate: bool) -> list[float]:
    return [float(row[0]) for row in text_scores(model, "next_sentence", pairs, softmax, truncate)]


def text_scores(
    model: Loaded, head: str, inputs: Iterable[Any], to_scores: Callable[[np.ndarray], np.ndarray], truncate: bool
) -> list[np.ndarray]:
    """A long text's scores are the average of its windows'."""
    rows: list[np.ndarray] = []
    for groups in windowed(model, inputs, model.context, truncate):
        rows.extend(averaged(to_scores(sequence_logits(model, model.heads[head], groups)), groups))
    return rows


def _ranked(names: list[str], scores: np.ndarray) -> list[Label]:
    return sorted(map(Label, names, scores.tolist()), key=lambda label: -label.score)
