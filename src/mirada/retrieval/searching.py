"""`Index`: finding the passages that are nearest to a query, reranking them, and answering from them."""

import itertools
import json
import os
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from mirada.errors import InputError
from mirada.inputs import languages
from mirada.retrieval.store import Passage, Settings, Store
from mirada.storage import as_path
from mirada.tables.cells import as_input
from mirada.tables.rows import tell

if TYPE_CHECKING:
    from mirada.model import Model
    from mirada.retrieval.encoder import Encoder

CANDIDATES = 30  # for a reranker to choose among
ANSWER_PASSAGES = 3
SCORES_AT_ONCE = 2**23
MAY_BE_FOREIGN = re.compile(r"[^\W\0-\x7f]|\b(?:el|l[aeo]s?|de[lrs]?|que|una?|en|es|com[oe]?|amb|und|das|il|di)\b")


@dataclass(frozen=True)
class Hit:
    text: str
    score: float
    file: str | None  # None in an index of a list
    place: str  # such as "page 3": a PDF's page, a Word document's paragraph, or a line or row, from 1
    number: int  # the number in `place`
    cells: dict[str, Any]  # the other columns of a table's row

    @property
    def source(self) -> str:
        return f"{self.file}, {self.place}" if self.file else self.place


@dataclass(frozen=True)
class SourcedAnswer:
    text: str
    score: float
    sources: list[Hit]  # the passage that it quotes, or all that the model read if it used words of its own

    @property
    def source(self) -> str:
        return "; ".join(dict.fromkeys(hit.source for hit in self.sources))


@dataclass
class Changes:
    """What one run of `mirada.index` did."""

    embedded: int = 0  # passages
    removed: int = 0
    failed: int = 0  # files and rows that could not be read
    problems: list[str] = field(default_factory=list)  # the first 100 of them


class Index:
    """An index that `mirada.index` made. It follows updates to its file, and threads may share it.

    `model` is needed only if the index's model has moved, or is already loaded.
    """

    changes: Changes | None = None

    def __init__(
        self,
        path: str | os.PathLike[str],
        model: Any = None,
        *,
        language: str | None = None,
        precision: str | None = None,
        device: str = "auto",
        threads: int | None = None,
    ) -> None:
        self.path, self._model, self._language = as_path(path), model, language
        if not self.path.is_file():
            raise InputError(f"{self.path} is not an index; make one with `mirada index SOURCE --out INDEX`")
        self._options: dict[str, Any] = {"precision": precision, "device": device, "threads": threads}
        self._store, self._folder, self._lock = Store(self.path), self.path.resolve().parent, threading.RLock()
        self._encoder: Encoder | None = None
        self._helpers: dict[tuple[str, Any], Model] = {}
        self._version, self._ids, self._vectors = -1, np.empty(0), np.empty(0)
        self._told: set[str] = set()
        with self._store.reading():
            self._settings = self._read_settings()

    def search(self, query: Any, top: int = 10, *, rerank: Any = False, candidates: int = CANDIDATES) -> Any:
        """The `top` `Hit`s, best first.

        `rerank` is True, or a cross-encoder or its name, to have that choose among the nearest `candidates`.
        """
        from mirada.tasks.prompts import checked_top, one_or_many, unpaired

        top, candidates = checked_top(top), checked_top(candidates, "candidates")
        return one_or_many(unpaired(query), lambda many: self._search(many, top, rerank, candidates), False, "search")

    def answer(
        self,
        question: Any,
        top: int = 1,
        *,
        model: Any = None,
        rerank: Any = False,
        passages: int = ANSWER_PASSAGES,
        **options: Any,
    ) -> Any:
        """The `top` `SourcedAnswer`s that `model` finds in the best `passages`, or none if they hold no answer."""
        from mirada.tasks.prompts import checked_top, one_or_many, unpaired

        top, passages = checked_top(top), checked_top(passages, "passages")

        def answers(questions: list[str]) -> list[list[SourcedAnswer]]:
            found = self._search(questions, passages, rerank, CANDIDATES)
            contexts = ["\n\n".join(hit.text for hit in hits) for hits in found]
            spans = self._helper("answer", model).answer(questions, contexts, top, **options)
            return [[_sourced(span, hits) for span in some] for some, hits in zip(spans, found, strict=True)]

        return one_or_many(unpaired(question), answers, False, "answer")

    def info(self) -> dict[str, Any]:
        """What it holds, and the model and the settings that made it."""
        with self._lock, self._store.reading():
            self._settings, (passages, files) = self._read_settings(), self._store.counts()
            facts = {"passages": passages, "files": files, "finished": not self._store.is_unfinished()}
        return facts | vars(self._settings) | {"source": self._file("")}

    def close(self) -> None:
        self._store.close()

    def __len__(self) -> int:
        return self.info()["passages"]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<mirada.Index {self.path} ({self._settings.model})>"

    @staticmethod
    def english_only(language: str) -> str:
        return f"The index's model reads only English; to change it, index again with --language {language} --overwrite"

    def _read_settings(self) -> Settings:
        if (settings := self._store.settings()) is None:
            raise InputError(f"{self.path} is empty; make the index with `mirada index SOURCE --out INDEX`")
        return settings

    def _search(self, queries: list[Any], top: int, rerank: Any, candidates: int) -> list[list[Hit]]:
        from mirada.inputs.tokenizer import checked_text

        queries = [as_input(checked_text(query)) for query in queries]
        if not all(queries):
            raise InputError("The query is empty")
        if not rerank:
            return self._nearest(queries, top)
        reranker, found = self._helper("rerank", rerank), self._nearest(queries, max(top, candidates))
        texts = [[hit.text for hit in hits] for hits in found]
        rankings = reranker.rerank(queries, texts, top, truncate=self._settings.truncate)
        return [
            [replace(hits[each.index], score=each.score) for each in ranked if np.isfinite(each.score)]
            for hits, ranked in zip(found, rankings, strict=True)
        ]

    def _nearest(self, queries: list[str], top: int) -> list[list[Hit]]:
        """Every vector is compared, so nothing is missed."""
        encoder = self._loaded_encoder()
        asked, found, file = encoder.queries(queries), [], cache(self._file)
        with self._lock, self._store.reading():
            self._refresh(encoder.width)
            step = max(1, SCORES_AT_ONCE // max(1, len(self._ids)))
            for start in range(0, len(asked), step):
                scores = _scores(asked[start : start + step], self._vectors, encoder.measure)
                found += [self._hits(row, top, file) for row in scores]
        if self._settings.language == "en" and "language" not in self._told:
            self._check_language(queries)
        return found

    def _loaded_encoder(self) -> "Encoder":
        from mirada.retrieval.encoder import Encoder

        with self._lock:
            self._encoder = self._encoder or Encoder.recorded(self._settings, self._model, **self._options)
            return self._encoder

    def _refresh(self, width: int) -> None:
        self._settings = self._read_settings()
        if self._version != (version := self._store.version()):
            self._ids = self._vectors = np.empty(0)  # so that two sets are never in memory
            (self._ids, self._vectors), self._version = self._store.vectors(width), version
            if self._store.is_unfinished():
                self._tell_once("unfinished", f"{self.path} is unfinished; `mirada index` goes on where it stopped.")

    def _hits(self, scores: np.ndarray, top: int, file: Callable[[str], str | None]) -> list[Hit]:
        best = np.argpartition(-scores, top)[:top] if top < len(scores) else np.arange(len(scores))
        hits: list[Hit] = []
        for at in best[np.lexsort((best, -scores[best]))]:
            if len(hits) < top:
                places = self._store.passages(int(self._ids[at]), top - len(hits))
                hits += [_hit(file(name), passage, float(scores[at])) for name, passage in places]
        return hits

    def _file(self, name: str) -> str | None:
        """As it is reached from the working folder."""
        if self._settings.source is None:
            return None
        path = Path(os.path.normpath(self._folder / self._settings.source / name))
        return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)

    def _helper(self, task: str, model: Any) -> "Model":
        """The reranker or the answering model, which is kept for later calls."""
        from mirada.model import Model, load

        if isinstance(model, Model):
            return model
        name = None if model is True else model
        if not isinstance(name, str | os.PathLike | None):
            raise InputError(f"Expected a model or its name for {task}, not {ascii(model)[:60]}")
        with self._lock:
            if (task, name) not in self._helpers:
                precision = self._options["precision"] or self._settings.usual_precision(self._options["device"])
                options: dict[str, Any] = self._options | {"precision": precision, "language": self._language}
                self._helpers[task, name] = load(name, task=task, **options)
            return self._helpers[task, name]

    def _check_language(self, queries: list[str]) -> None:
        """The detector is slow to load, so it sees only the queries that give a reason for doubt."""
        doubtful = list(filter(MAY_BE_FOREIGN.search, queries))
        if doubtful and (language := languages.of_collection(doubtful)) != "en":
            name = languages.name(language)
            self._tell_once("language", f"A query seems to be in {name}. {self.english_only(language)}")

    def _tell_once(self, topic: str, message: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            tell(message)


def _hit(file: str | None, passage: Passage, score: float) -> Hit:
    text, unit, number, cells = passage
    return Hit(text, score, file, f"{unit} {number}", number, json.loads(cells or "{}"))


def _scores(queries: np.ndarray, vectors: np.ndarray, measure: str) -> np.ndarray:
    """[query, text]. For the cosine, the vectors have length 1 already."""
    if measure in ("cosine", "dot"):
        return queries @ vectors.T
    parts = np.array_split(vectors, vectors.size // SCORES_AT_ONCE + 1)
    order = 1 if measure == "manhattan" else 2
    return -np.stack([np.concatenate([np.linalg.norm(part - query, order, 1) for part in parts]) for query in queries])


def _sourced(answer: Any, hits: list[Hit]) -> SourcedAnswer:
    """The model read the passages as one text, so that its scores for them can be compared."""
    if answer.start is not None:
        edges = itertools.pairwise(itertools.accumulate((len(hit.text) + 2 for hit in hits), initial=0))
        hits = [hit for hit, (start, end) in zip(hits, edges, strict=True) if start < answer.end and answer.start < end]
    return SourcedAnswer(answer.text, answer.score, hits)
