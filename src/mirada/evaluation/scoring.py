"""Running a model over examples, and scoring what it gives."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from statistics import mode
from typing import TYPE_CHECKING, Any

from mirada import catalogue
from mirada.errors import InputError, MiradaError
from mirada.evaluation import metrics
from mirada.evaluation.examples import Example, Layout, Span, as_written
from mirada.evaluation.in_memory import Data
from mirada.evaluation.labels import MULTI_LABEL, REGRESSION, check_numbering, gold_entities, gold_labels, gold_score
from mirada.evaluation.reading import read_examples
from mirada.inputs import languages
from mirada.tasks.failures import results_or_errors

if TYPE_CHECKING:
    from mirada.model import Model

Progress = Callable[[int], None]
BATCH = 128  # large enough to keep the kernels busy, and small enough for a progress bar to move
LANGUAGE_SAMPLE = 50
MODELS_TASK = {"retrieval": "embed"}  # what a model must be able to do, where that has another name
THRESHOLD = 0.5  # of a label that is scored by itself


def evaluate(
    model: "Model",
    task: str,
    path: Data,
    *,
    limit: int | None = None,
    rename: Mapping[str, str] | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> dict[str, Any]:
    """The model's scores on labelled data: a file, a DataFrame, a Dataset or a list of dicts.

    `options` are `Layout`'s fields, and those of the task's own method.
    """
    layout = Layout(**{field.name: options.pop(field.name) for field in fields(Layout) if field.name in options})
    return score(model, task, read_examples(task, path, layout, limit), rename=rename, progress=progress, **options)


def score(
    model: "Model",
    task: str,
    examples: Sequence[Example],
    *,
    rename: Mapping[str, str] | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> dict[str, Any]:
    """`rename` maps the file's labels to the model's. `progress` is told how many examples each batch finished."""
    if rename and task not in ("classify", "entities"):
        raise InputError(f"There are no labels to rename in {task}")
    run = _Run(model, examples, rename or {}, progress or (lambda _: None), options)
    scores = SCORERS[task](run) | ({"failed": run.failed} if run.failed else {})
    return {"task": task, "model": model.info()["name"], "examples": len(examples), **scores}


def default_model(task: str, examples: Sequence[Example], language: str | None, target: str | None = None) -> str:
    """One for the whole file, by its main language: a score that mixed several models would describe none."""
    task = MODELS_TASK.get(task, task)
    if isinstance(examples[0].input, Path):
        return catalogue.default_model(task, None, pictures=True)
    if language is None:
        inputs = [example.input for example in examples[:LANGUAGE_SAMPLE]]
        language = mode(languages.detect([each if isinstance(each, str) else " ".join(each) for each in inputs]))
    return catalogue.default_model(task, languages.code(language), target and languages.code(target))


@dataclass
class _Run:
    model: "Model"
    examples: Sequence[Example]
    rename: Mapping[str, str]
    progress: Progress
    options: dict[str, Any]
    failed: int = 0

    @property
    def gold(self) -> list[Any]:
        return [example.gold for example in self.examples]

    def predict(self, call: Callable[[list[Any]], Any]) -> list[Any]:
        results: list[Any] = []
        for start in range(0, len(self.examples), BATCH):
            batch = self.examples[start : start + BATCH]
            results += _blaming_the_example(call, batch)
            self.progress(len(batch))
        return results

    def texts(self, call: Callable[[list[Any]], Any], text: Callable[[Any], str] = lambda each: each.text) -> list[str]:
        """What the model writes. An input that it fails on is counted, and scored as an empty text."""
        found = self.predict(lambda inputs: results_or_errors(call, inputs))
        self.failed = sum(isinstance(each, MiradaError) for each in found)
        return ["" if isinstance(each, MiradaError) else text(each) for each in found]

    def labels(self, call: Callable[[list[Any]], Any]) -> list[str]:
        """One example goes first: it makes a default model load, and one without the right head say so."""
        _blaming_the_example(call, self.examples[:1])
        return self.model.info()["labels"]


def _blaming_the_example(call: Callable[[list[Any]], Any], batch: Sequence[Example]) -> list[Any]:
    try:
        return list(call([example.input for example in batch]))
    except InputError as error:
        call([])  # if this fails too, the fault is in the options or the model
        if len(batch) == 1:
            raise batch[0].error(str(error)) from None
        middle = len(batch) // 2
        return _blaming_the_example(call, batch[:middle]) + _blaming_the_example(call, batch[middle:])


def _classify(run: _Run) -> dict[str, Any]:
    """As the model was trained: for a score, for any number of labels, or for one."""
    options = dict(run.options)

    def ranked(inputs: list[Any]) -> list[Any]:
        if not all(found := run.model.classify(inputs, **options)):
            raise InputError("the text is empty")
        return found

    own, asked = run.labels(ranked), options.get("labels")
    problem = None if asked else run.model.info().get("problem_type")
    labels = [name.strip() for name in asked.split(",")] if isinstance(asked, str) else list(asked or own)
    several = options.get("multi_label", problem == MULTI_LABEL)
    if problem == REGRESSION and len(labels) == 1:
        gold_scores = list(map(gold_score, run.examples))
        return metrics.regression(gold_scores, [only.score for (only,) in run.predict(ranked)])
    if len(labels) < 2 and not several:
        raise InputError("With one label there is nothing to get wrong; for a model that gives a score, try similarity")
    gold = gold_labels(run.examples, labels, run.rename, separated=bool(several))
    if not several and all(len(each) == 1 for each in gold):
        right, best = [only for (only,) in gold], run.predict(lambda inputs: [r[0].label for r in ranked(inputs)])
        if not run.rename:
            check_numbering(run.examples, right, best)
        return metrics.classification(right, best)
    if asked:
        several = options.setdefault("multi_label", True)

    def chosen(inputs: list[Any]) -> list[list[str]]:
        return [
            [label for label, score in r if score >= THRESHOLD] if several else [r[0].label] for r in ranked(inputs)
        ]

    return metrics.multi_label(gold, run.predict(chosen))


def _entities(run: _Run) -> dict[str, Any]:
    def spans(sentences: list[list[str]]) -> list[list[Span]]:
        found = run.model.entities([as_written(words)[0] for words in sentences], **run.options)
        return [_word_spans(words, entities) for words, entities in zip(sentences, found, strict=True)]

    return metrics.entity_f1(gold_entities(run.examples, run.labels(spans), run.rename), run.predict(spans))


def _word_spans(words: list[str], entities: list[Any]) -> list[Span]:
    """An entity takes in every word that it touches, since the file's words may be coarser than the model's."""
    _, starts = as_written(words)
    return [Span(bisect_right(starts, each.start) - 1, bisect_left(starts, each.end), each.label) for each in entities]


def _answer(run: _Run) -> dict[str, Any]:
    def answers(pairs: list[tuple[str, str]]) -> Any:
        return run.model.answer(*_sides(pairs), **run.options)

    return metrics.squad(run.gold, run.texts(answers, lambda found: found[0].text if found else ""))


def _similarity(run: _Run) -> dict[str, Any]:
    return metrics.correlation(run.gold, run.predict(lambda pairs: run.model.similarity(*_sides(pairs), **run.options)))


def _retrieval(run: _Run) -> dict[str, Any]:
    from mirada.evaluation.ranking import rank_documents  # with NumPy, which `--help` does without

    return rank_documents(run.model, run.examples, run.progress, **run.options)


def _translate(run: _Run) -> dict[str, Any]:
    found, target = run.texts(lambda texts: run.model.translate(texts, **run.options)), run.options.get("target")
    return metrics.translation(run.gold, found, target and languages.code(target))


def _summarize(run: _Run) -> dict[str, Any]:
    return metrics.rouge(run.gold, run.texts(lambda texts: run.model.summarize(texts, **run.options)))


def _segment(run: _Run) -> dict[str, Any]:
    """A picture at a time, since a label for each pixel of all of them could fill the memory."""
    import numpy as np

    labels = run.labels(run.model.segment)
    names = list(dict.fromkeys([*labels, *(name for mask in run.gold for name in mask.classes.values())]))
    confusion = np.zeros(len(names) ** 2, np.int64)
    for example in run.examples:
        gold, (found,) = example.gold.pixels(names), _blaming_the_example(run.model.segment, [example])
        confusion += np.bincount((gold * len(names) + found)[gold >= 0], minlength=len(confusion))
        run.progress(1)
    return metrics.segmentation(confusion.reshape(len(names), -1))


def _perplexity(run: _Run) -> dict[str, Any]:
    found = run.predict(lambda texts: run.model.perplexity(texts, **run.options))
    return metrics.pooled_perplexity(found, [len(run.model.tokenizer.encode(each.input)) - 1 for each in run.examples])


def _fidelity(run: _Run) -> dict[str, Any]:
    from mirada.evaluation.fidelity import fidelity  # with NumPy, which `--help` does without

    if run.options:
        raise InputError(f"fidelity takes no option {next(iter(run.options))}")
    return fidelity(run.model, (example.input for example in run.examples), run.progress)


def _sides(pairs: list[tuple[str, str]]) -> tuple[list[str], list[str]]:
    return [first for first, _ in pairs], [second for _, second in pairs]


SCORERS: dict[str, Callable[[_Run], dict[str, Any]]] = {
    "classify": _classify,
    "entities": _entities,
    "answer": _answer,
    "similarity": _similarity,
    "retrieval": _retrieval,
    "translate": _translate,
    "summarize": _summarize,
    "segment": _segment,
    "perplexity": _perplexity,
    "fidelity": _fidelity,
}
