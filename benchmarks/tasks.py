"""Each task, from text or picture to result, against transformers at its best. The target is twice its speed.

python -m benchmarks.tasks --data DATA [--only classify,detect]
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

import mirada
from benchmarks.parity import CHECKPOINTS, command_line, table
from benchmarks.quality import Reference
from mirada.evaluation import read_examples

TARGET = 2.0
TOPICS = ["politics", "sport", "science"]
SHORT_SECONDS = 0.3  # one short input is repeated for about this long in each round


class Rival(Reference):
    """The rest of the tasks, without the overhead of transformers' pipelines."""

    def zero_shot(self, texts: list[str]) -> list[str]:
        pairs = [(text, f"This example is {topic}.") for text in texts for topic in TOPICS]
        entailment = self.batched(lambda batch: self.model(**batch).logits[:, -1].tolist(), self.tokenizer(pairs))
        return [TOPICS[best] for best in torch.tensor(entailment).view(len(texts), -1).softmax(-1).argmax(-1)]

    def entities(self, texts: list[str]) -> list[list[list[Any]]]:
        encoded, found = self.tokenizer(texts), []
        tagged = self.batched(lambda batch: self.model(**batch).logits.softmax(-1).argmax(-1).tolist(), encoded)
        names = self.model.config.id2label
        for tokens, tags in zip(encoded.encodings, tagged, strict=True):
            spans: list[list[Any]] = []
            previous, tag = None, "O"
            for word, (start, end), best in zip(tokens.word_ids, tokens.offsets, tags, strict=False):
                if word != previous:
                    before, tag = tag, "O" if word is None else names[best]
                    if tag != "O" and (tag[0] == "B" or tag[2:] != before[2:]):
                        spans.append([tag[2:], start, end])
                if tag != "O":
                    spans[-1][2] = end
                previous = word
            found.append(spans)
        return found

    def fill_mask(self, texts: list[str]) -> list[list[str]]:
        def candidates(batch: Any) -> list[list[int]]:  # the head runs only where the masks are
            hidden = self.model.base_model(**batch)[0][batch.input_ids == self.tokenizer.mask_token_id]
            return self.model.lm_head(hidden).softmax(-1).topk(5).indices.tolist()

        return [[self.tokenizer.decode(t) for t in best] for best in self.batched(candidates, self.tokenizer(texts))]

    def summarize(self, texts: list[str]) -> list[str]:
        return self.rewrite(texts, "summarization")

    def perplexity(self, texts: list[str]) -> list[float]:
        encoded = (self.tokenizer(text, return_tensors="pt").input_ids for text in texts)
        return [self.model(ids, labels=ids, use_cache=False).loss.exp().item() for ids in encoded]

    def look(self, paths: list[Path]) -> list[torch.Tensor]:
        return [self.model(**self.pixels(paths[start : start + 4]))[0] for start in range(0, len(paths), 4)]

    def classify_pictures(self, paths: list[Path]) -> list[int]:
        return torch.cat(self.look(paths)).softmax(-1).argmax(-1).tolist()

    def embed_pictures(self, paths: list[Path]) -> torch.Tensor:
        return torch.cat(self.look(paths))[:, 0]

    def detect(self, paths: list[Path]) -> list[Any]:
        """One at a time, because pictures of different shapes would be padded."""
        return [self.processor.post_process_object_detection(self.model(**self.pixels([p])), 0.9) for p in paths]


class Task(NamedTuple):
    model: str
    inputs: str
    batch: int
    ours: Callable[[Any, list[Any]], Any]
    theirs: Callable[[Any, list[Any]], Any]
    kind: str | None = None  # transformers' class, if not the checkpoint's own


def _on_pairs(method: str) -> Callable[[Any, list[Any]], Any]:
    return lambda model, pairs: getattr(model, method)(*map(list, zip(*pairs, strict=True)))


Model = mirada.Model
TASKS = {
    "classify": Task("distilbert-base-uncased-finetuned-sst-2-english", "reviews", 128, Model.classify, Rival.classify),
    "zero-shot": Task("bart-large-mnli", "news", 6, lambda model, x: model.classify(x, TOPICS), Rival.zero_shot),
    "entities": Task("bert-base-NER", "news", 64, Model.entities, Rival.entities),
    "answer": Task("distilbert-base-cased-distilled-squad", "questions", 24, _on_pairs("answer"), Rival.answer),
    "fill-mask": Task("roberta-base", "masked", 64, Model.fill_mask, Rival.fill_mask),
    "embed": Task("all-MiniLM-L6-v2", "news", 400, Model.embed, Rival.embed),
    "similarity": Task("all-MiniLM-L6-v2", "pairs", 300, _on_pairs("similarity"), Rival.similarity),
    "next-sentence": Task(
        "bert-base-uncased", "pairs", 48, _on_pairs("next_sentence"), Rival.classify, "BertForNextSentencePrediction"
    ),
    "translate": Task("t5-small", "captions", 32, lambda model, x: model.translate(x, "en", "de"), Rival.translate),
    "summarize": Task("t5-small", "paragraphs", 6, Model.summarize, Rival.summarize),
    "perplexity": Task("gpt2", "paragraphs", 8, Model.perplexity, Rival.perplexity),
    "classify-picture": Task("vit-base-patch16-224", "pictures", 8, Model.classify, Rival.classify_pictures),
    "embed-picture": Task("dinov2-small", "pictures", 16, Model.embed, Rival.embed_pictures),
    "detect": Task("detr-resnet-50", "pictures", 2, Model.detect, Rival.detect),
}


def pools(data: Path) -> dict[str, list[Any]]:
    def inputs(task: str, file: str) -> list[Any]:
        return [example.input for example in read_examples(task, data / file)]

    news = (data / "parallel/ntrex.en").read_text("utf-8").splitlines()
    articles = json.loads((data / "xquad/xquad.en.json").read_bytes())["data"]
    paragraphs = [paragraph["context"] for article in articles for paragraph in article["paragraphs"]]
    return {
        "news": news,
        "masked": [line.replace(" the ", " <mask> ", 1) for line in news if " the " in line],
        "reviews": inputs("classify", "sst2/dev.tsv"),
        "pairs": inputs("similarity", "stsb/stsb-en-dev.csv"),
        "questions": inputs("answer", "xquad/xquad.en.json"),
        "captions": (data / "multi30k/val.en").read_text("utf-8").splitlines(),
        "paragraphs": [text for text in paragraphs if 400 < len(text) < 1500],  # neither side cuts or skips these
        "pictures": sorted((data / "images").iterdir()) * 4,
    }


def race(sides: list[Callable[[], Any]], rounds: int, least_seconds: float) -> tuple[float, float, float]:
    """Median seconds for Mirada and for transformers, and the median of the rounds' ratios."""
    times: list[list[float]] = [[], []]
    for turn in range(rounds):
        for side in (turn % 2, 1 - turn % 2):
            time.sleep(0.05)  # the other side's threads stop spinning
            started, calls = time.perf_counter(), 0
            while not calls or time.perf_counter() - started < least_seconds:
                sides[side]()
                calls += 1
            times[side].append((time.perf_counter() - started) / calls)
    ratios = [theirs / ours for ours, theirs in zip(*times, strict=True)]
    return statistics.median(times[0]), statistics.median(times[1]), statistics.median(ratios)


def measure(task: Task, pool: list[Any], rounds: int, threads: int | None) -> list[str]:
    model, rival = mirada.load(CHECKPOINTS[task.model], threads=threads), Rival(CHECKPOINTS[task.model], task.kind)
    theirs = torch.inference_mode()(task.theirs)

    def sides(inputs: list[Any]) -> list[Callable[[], Any]]:
        return [lambda: task.ours(model, inputs), lambda: theirs(rival, inputs)]

    short = [sorted(pool, key=lambda each: len(str(each)))[len(pool) // 4]]
    batch = pool[:: len(pool) // task.batch][: task.batch]
    assert rival.model is not None  # loaded outside inference mode, as a user would
    for warm_up in sides(short):
        warm_up()
    cells = []
    for inputs, least_seconds in ((short, SHORT_SECONDS), (batch, 0)):
        our_seconds, their_seconds, ratio = race(sides(inputs), rounds, least_seconds)
        shown = f"{ratio:.2f}×" if ratio >= TARGET else f"**{ratio:.2f}×**"
        cells += [f"{1000 * our_seconds:,.1f} / {1000 * their_seconds:,.1f}", shown]
    return [*cells[:2], str(len(batch)), *cells[2:]]


def main() -> int:
    parser = command_line(__doc__, TASKS)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    inputs, times = pools(arguments.data), "Mirada / transformers, ms"
    row = table("Task", "Model", f"One input: {times}", "Ratio", "Batch", times, "Ratio")
    for name in arguments.only:
        task = TASKS[name]
        row(name, task.model, *measure(task, inputs[task.inputs], arguments.rounds, arguments.threads))
    print(f"\nRatios in bold are below the target of {TARGET:g}×.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
