"""What the defaults of fine-tuning gain on real data: each task's test score before and after.

python -m benchmarks.fine_tuning --data DATA [--threads 1] [TASK ...]

A run validates on a part of its training data, and never sees the test data. To try another recipe, add
`--split dev`, which scores on other examples than the test's, and `--set learning_rate=1e-4`.
"""

import argparse
import csv
import json
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import mirada
from benchmarks.report import table
from mirada.evaluation import evaluate, metrics

Rows = list[dict[str, Any]]


class Lesson(NamedTuple):
    model: str
    train: Rows
    dev: Rows
    test: Rows
    score: Callable[[mirada.Model, Rows], dict[str, Any]]
    shown: tuple[str, ...]  # of the scores
    options: dict[str, Any] = {}  # noqa: RUF012 (never changed)


def drawn(rows: Rows, count: int) -> Rows:
    return random.Random(0).sample(rows, count)


def papers(data: Path, split: str, count: int) -> Rows:
    """SciTLDR's abstracts. The first summary of each is its authors' own."""
    lines = (data / "scitldr" / f"{split}.jsonl").read_text("utf-8").splitlines()
    return [
        {"title": row["title"], "text": " ".join(map(str.strip, row["source"])), "summary": row["target"][0]}
        for row in drawn([json.loads(line) for line in lines], count)
    ]


def chat(data: Path) -> Lesson:
    def asked(split: str, count: int) -> Rows:
        question = 'In one sentence, what does the paper "{title}" do?'
        return [{"prompt": question.format(**row), "response": row["summary"]} for row in papers(data, split, count)]

    def score(model: mirada.Model, rows: Rows) -> dict[str, Any]:
        conversations = [[{"role": "user", "content": row["prompt"]}] for row in rows]
        replies = model.chat(conversations, max_new_tokens=60, temperature=0)
        return metrics.rouge([row["response"] for row in rows], [reply.text for reply in replies])

    splits = asked("train", 180), asked("dev", 100), asked("test", 100)
    return Lesson("HuggingFaceTB/SmolLM2-135M-Instruct", *splits, score, ("rouge1", "rougeL"))


def answer(data: Path) -> Lesson:
    """By article, so that no test paragraph is seen in training."""
    articles = json.loads((data / "xquad/xquad.en.json").read_text("utf-8"))["data"]

    def questions(some: Rows, count: int) -> Rows:
        rows = [
            {"context": paragraph["context"], "question": each["question"], "answer": each["answers"][0]["text"]}
            for article in some
            for paragraph in article["paragraphs"]
            for each in paragraph["qas"]
        ]
        return drawn(rows, count)

    splits = questions(articles[:30], 240), questions(articles[30:36], 100), questions(articles[36:], 200)
    return Lesson("distilbert/distilbert-base-uncased", *splits, scorer("answer"), ("exact_match", "f1"))


def summarize(data: Path) -> Lesson:
    splits = papers(data, "train", 180), papers(data, "dev", 100), papers(data, "test", 100)
    return Lesson(
        "google-t5/t5-small", *splits, scorer("summarize", truncate=True), ("rouge1", "rougeL"), {"truncate": True}
    )


def translate(data: Path) -> Lesson:
    def pairs(split: str, count: int) -> Rows:
        sides = [
            (data / "multi30k" / f"{split}.{side}").read_text("utf-8").strip().split("\n") for side in ("en", "de")
        ]
        return drawn([{"source": source, "target": target} for source, target in zip(*sides, strict=True)], count)

    train, languages = pairs("train", 1100), {"source": "en", "target": "de"}
    splits = train[:800], train[800:], pairs("val", 200)
    return Lesson("google-t5/t5-small", *splits, scorer("translate", **languages), ("bleu", "chrf"), languages)


def embed(data: Path) -> Lesson:
    """A customer's question must find the name of its topic, among 77. So most steps hold some topics twice."""

    def pairs(split: str, count: int) -> Rows:
        with (data / "banking77" / f"{split}.csv").open(encoding="utf-8", newline="") as file:
            rows = drawn(list(csv.DictReader(file)), count)
        return [{"query": row["text"], "document": row["category"].replace("_", " ")} for row in rows]

    train = pairs("train", 1600)
    splits = train[:600], train[600:], pairs("test", 3080)
    model = "sentence-transformers/all-MiniLM-L6-v2"
    return Lesson(model, *splits, scorer("retrieval"), ("accuracy_at_1", "ndcg_at_10"))


def scorer(task: str, **options: Any) -> Callable[[mirada.Model, Rows], dict[str, Any]]:
    return lambda model, rows: evaluate(model, task, rows, **options)


def measure(task: str, lesson: Lesson, split: str, options: dict[str, Any]) -> list[str]:
    rows, threads = getattr(lesson, split), options["threads"]
    with tempfile.TemporaryDirectory() as work:
        start: Any = lesson.model
        if task == "answer":  # the encoder has no head for it yet, so one step gives it a nearly untrained one
            start = mirada.train(task, lesson.train[:4], Path(work, "start"), model=start, steps=1, threads=threads)
        before = lesson.score(mirada.load(start, threads=threads, draft=None), rows)
        started = time.process_time()
        result = mirada.train(
            task, lesson.train, Path(work, "out"), **{"model": lesson.model} | lesson.options | options
        )
        seconds = time.process_time() - started
        after = lesson.score(mirada.load(result, threads=threads, draft=None), rows)
    scores = "; ".join(f"{name} {before[name]:.1f} → {after[name]:.1f}" for name in lesson.shown)
    sizes = f"{len(lesson.train):,} and {len(rows):,}"
    return [task, lesson.model, sizes, scores, f"{result.best_step} of {result.steps}", f"{seconds:.0f} s"]


LESSONS = {lesson.__name__: lesson for lesson in (chat, answer, summarize, translate, embed)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"{', '.join(LESSONS)}; all by default")
    parser.add_argument("--data", type=Path, required=True, help="holds scitldr/, xquad/, multi30k/ and banking77/")
    parser.add_argument("--split", choices=("test", "dev"), default="test")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--set", action="append", default=[], metavar="NAME=JSON", help="an option of mirada.train")
    asked = parser.parse_args()
    if unknown := set(asked.tasks) - set(LESSONS):
        parser.error(f"there is no task {min(unknown)}")
    options = {name: json.loads(value) for name, _, value in (each.partition("=") for each in asked.set)}
    options["threads"] = asked.threads
    lines = [measure(task, LESSONS[task](asked.data), asked.split, options) for task in asked.tasks or LESSONS]
    print(table(["Task", "Model", f"Examples to train and {asked.split} on", "Scores", "Best step", "CPU time"], lines))


if __name__ == "__main__":
    main()
