"""Which model answers a call: the one that the user named, or the default for each input's language."""

import re
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from mirada import catalogue
from mirada.checkpoints import Checkpoint
from mirada.engine.placement import Placement
from mirada.errors import CheckpointError, InputError, MiradaError, ResourceError
from mirada.inputs import languages
from mirada.tasks.abilities import ABILITIES, require
from mirada.tasks.directions import check_target
from mirada.tasks.failures import all_or_raise, results_or_errors
from mirada.tasks.loaded import LoadedModel
from mirada.tasks.relatives import with_draft
from mirada.tasks.results import Label

# Does a task with one model, on some inputs, whose language may be known.
Work = Callable[[LoadedModel, list[Any], str | None], Any]
OTHERS = languages.NAMES.keys() - {"en"}
RETRY_SECONDS = 300  # before a default that failed to load is tried again


class Named:
    target = None

    def __init__(self, model: LoadedModel, language: str | None = None) -> None:
        self.main, self._language = model, language

    def run(self, task: str, inputs: list[Any], work: Work, source: Any = None, target: Any = None) -> Any:
        pictures = task in catalogue.FOR_PICTURES and any(_is_picture(each, by_name=False) for each in inputs[:1])
        require(self.main, task, pictures)
        return work(self.main, inputs, source or self._language)

    def for_input(self, value: Any) -> LoadedModel:
        return self.main

    def __str__(self) -> str:
        return f"{self.main.name} ({self.main.weights.backend.description})"


class Defaults:
    """Loads each model when an input first needs it."""

    def __init__(self, task: str, language: str | None, placement: Placement, draft: Any = None) -> None:
        self._task, self._placement, self._draft = catalogue.task_name(task), placement, draft
        self._language, self.target = _language_and_target(self._task, language)
        self._models: dict[str, LoadedModel] = {}
        self._failures: dict[str, tuple[float, MiradaError]] = {}
        self._latest: LoadedModel | None = None
        self._lock = threading.Lock()
        if self._language and self._task != "translate":
            catalogue.default_model(self._task, self._language)  # refuses now, not at the first call

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None, "_failures": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    @property
    def main(self) -> LoadedModel:
        """The model that answered last, or else the one that most likely will."""
        language = self._language or (None if self._task in catalogue.ONE_SPACE else "en")
        target = self.target or ("de" if language == "en" else "en")
        return self._latest or self._load(_default_model(self._task, language, target))

    def run(self, task: str, inputs: list[Any], work: Work, source: Any = None, target: Any = None) -> Any:
        language = languages.code(source) if source else self._language
        if target := target or self.target:
            languages.variety(target)  # a wrong target is no fault of any one text
        if not catalogue.related(task, self._task) or (not inputs and task == "embed"):
            return Named(self.main, language).run(task, inputs, work)
        if not inputs:  # nothing says which model to load, but one that is at hand can check the options
            return work(self._latest, [], language) if self._latest and ABILITIES[task](self._latest) else []
        pictures = task == "detect" or (
            task in (*catalogue.FOR_PICTURES, "zero_shot") and any(map(_is_picture, inputs))
        )
        if language or pictures or task in catalogue.ONE_SPACE:
            language = language or (None if pictures else _detected(task, inputs)[0])
            return work(self._load(_default_model(task, language, target, pictures)), inputs, language)
        return self._by_language(task, inputs, work, target)

    def _by_language(self, task: str, inputs: list[Any], work: Work, target: str | None) -> list[Any]:
        """The inputs in a language that has no default, or whose default can't be loaded, fail alone."""
        spoken, results = _detected(task, inputs), list[Any]([None] * len(inputs))
        for language in dict.fromkeys(spoken):
            places = [place for place, each in enumerate(spoken) if each == language]
            try:
                name = _default_model(task, language, target)
                model = self._load(name, detected=language)
            except MiradaError as error:
                done = [error] * len(places)
            else:
                done = results_or_errors(work, model, [inputs[place] for place in places], language)
                if task == "classify" and name in catalogue.SHARED_LABELS:
                    done = [_relabelled(result, catalogue.SHARED_LABELS[name]) for result in done]
            for place, result in zip(places, done, strict=True):
                results[place] = result
        return all_or_raise(results)

    def for_input(self, value: Any) -> LoadedModel:
        """The model that would do the task on this."""
        return self.run(self._task, [value], lambda model, *_: [model])[0]

    def __str__(self) -> str:
        return f"default for {self._task}"

    def _load(self, name: str, detected: str | None = None) -> LoadedModel:
        """A stray row can bring in another language's model, so the user is told why it is wanted."""
        why = f" for text that seems to be in {languages.name(detected or '')}" * (detected in OTHERS)
        with self._lock:
            if name in self._failures and time.monotonic() < self._failures[name][0]:
                raise self._failures[name][1].with_traceback(None)
            if name not in self._models:
                print(f"Using {name}{why}.", file=sys.stderr)
                try:
                    self._models[name] = with_draft(LoadedModel(Checkpoint(name), self._placement), self._draft)
                except (CheckpointError, ResourceError) as error:
                    advice = "name another model" + ", or set the language if that is wrong" * bool(why)
                    failure = type(error)(f"{error}. It is the default{why}; {advice}")
                    self._failures[name] = time.monotonic() + RETRY_SECONDS, failure
                    raise failure from None
            self._latest = self._models[name]
            return self._latest


def _default_model(task: str, language: str | None, target: str | None, pictures: bool = False) -> str:
    name = catalogue.default_model(task, language, languages.code(target) if target else None, pictures)
    if name == catalogue.M2M100 and target:  # it has no code for a script or a region, and takes 2 GB to download
        check_target(name, catalogue.M2M100_LANGUAGES.split(), target)
    return name


def _relabelled(result: Any, names: Mapping[str, str]) -> Any:
    """Only the labels that every language's default has, so that a list or a file has one set however it is batched."""
    if not isinstance(result, list):
        return result
    return [Label(names[label.lower()], score) for label, score in result if label.lower() in names] or result


def _language_and_target(task: str, language: Any) -> tuple[str | None, str | None]:
    """For translation, the language may be a pair such as "es-en" or "en-pt_BR"."""
    if language is None or language == catalogue.PROTEIN:
        return language, None
    if task == "translate" and (pair := re.fullmatch(r"([a-z]+)-((?!han[st])[a-z]+(?:_\w+)?)", str(language))):
        return languages.code(pair[1]), str(languages.variety(pair[2]))
    return languages.code(language), None


def _detected(task: str, inputs: list[Any]) -> list[Any]:
    if task == "rerank":
        return [languages.of_collection(documents, _text(query)) for query, documents in inputs]
    if catalogue.PROTEIN in catalogue.FOR_TEXT.get(task, {}) and all(map(_is_protein, inputs)):
        return [catalogue.PROTEIN] * len(inputs)
    return [None] * len(inputs) if task in catalogue.ONE_SPACE else languages.detect(list(map(_text, inputs)))


def _is_picture(value: Any, by_name: bool = True) -> bool:
    """With `by_name`, a string that is the path of a picture counts too."""
    value = value[0] if isinstance(value, tuple) and value else value
    if isinstance(value, str) and not by_name:
        return False
    from mirada.inputs.images import is_image

    return is_image(value)


def _is_protein(value: Any) -> bool:
    parts = value if isinstance(value, tuple) else [value]
    return all(isinstance(part, str) and catalogue.is_protein(part) for part in parts)


def _text(value: Any) -> str:
    if isinstance(value, Mapping):
        return _text(value.get("content"))
    if isinstance(value, tuple | list):
        if not all(isinstance(part, str | Mapping) for part in value):
            raise InputError("Token ids belong to one model, so name it instead of giving a task")
        return " ".join(map(_text, value))
    return value if isinstance(value, str) else ""
