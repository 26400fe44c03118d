"""Writes a tiny file of each stored format with the Mirada that is being imported, and notes what each gives.

    python tests/stored_formats.py tests/stored/VERSION.zip

Run it once for each release, with that release's code. test_stored_formats.py opens them all with today's.
"""

import itertools
import json
import shutil
import signal
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest import mock

import lessons
from training_processes import interrupted

import mirada
from mirada.cli import rows, run

TEXT, PICTURE = "Anna the cat meows in Vic", "scenes/images/0.jpg"
BRIEF = {"steps": 6, "hold_out": 0, "batch_size": 4, "dropout": 0, "threads": 1}
NEW = BRIEF | {"layers": 1, "width": 8, "heads": 2}
LETTERS = NEW | {"tokenizer": "char", "context": 48}
SPARSE = {"attention": "sparse", "window": 3, "global_tokens": 1}
MODELS = {
    "lm": ("lm", "text.txt", LETTERS),
    "sparse": ("lm", "text.txt", LETTERS | SPARSE),
    "linear": ("classify", "reviews.csv", LETTERS | {"attention": "linear"}),
    "sparse-translator": ("translate", "pairs.tsv", LETTERS | SPARSE),
    "lstm": ("translate", "pairs.tsv", LETTERS | {"arch": "lstm", "heads": None}),
    "gru": ("translate", "pairs.tsv", LETTERS | {"arch": "gru", "attention": "general", "heads": None}),
    "tagger": ("entities", "tagged.conll", LETTERS),
    "segmenter": ("segment", "scenes", NEW),
}
UNFINISHED = {
    "lm-run": ("lm", "text.txt", LETTERS),
    "lora-run": ("lm", "text.txt", BRIEF | {"model": "lm", "lora_rank": 2, "learning_rate": 0.01}),
}
CLASSIFY = ["classify", "--model", "linear", "--input", "reviews.csv", "--out", "labelled.csv"]


def outputs(task, folder):
    model = mirada.load(folder, threads=1)
    if task == "segment":
        return model.segment(PICTURE).tolist()
    ids = model.tokenizer.encode(TEXT)
    return model.logits(ids, ids[:5] if task == "translate" else None).tolist()


def entities():
    return [list(each) for each in mirada.load("tagger", threads=1).entities(TEXT)]


def hits():
    with mirada.Index("reviews.index", "linear", threads=1) as index:
        return [[hit.text, hit.source, hit.cells, hit.score] for hit in index.search("cat good", top=3)]


def _label_five_rows():
    def batches(table, _):
        yield list(itertools.islice(table, 5))
        raise KeyboardInterrupt

    with mock.patch.object(rows, "_batches", batches):
        assert run(CLASSIFY) == 130


def _write_all():
    here, expected = Path(), {}
    for write in (lessons.text, lessons.reviews, lessons.translations, lessons.tagged):
        write(here, 12)
    lessons.masks(here, 2)
    for name, (task, data, options) in MODELS.items():
        expected[name] = outputs(task, mirada.train(task, data, name, **options).folder)
    for name, (task, data, options) in UNFINISHED.items():
        interrupted(data, name, 2, task, options)
        expected[name] = outputs(task, mirada.train(task, data, shutil.copytree(name, "copy"), resume=True).folder)
        shutil.rmtree("copy")
    assert run([*CLASSIFY[:-1], "unbroken.csv"]) == 0
    _label_five_rows()
    expected["entities"] = entities()
    if hasattr(mirada, "index"):
        mirada.index("reviews.csv", "reviews.index", "linear", column="text").close()
        expected["hits"] = hits()
    Path("expected.json").write_text(json.dumps(expected))
    for picture in here.glob("*/loss.png"):
        picture.unlink()
    for record in here.glob("*/training.json"):  # so that the runs go on wherever they are unpacked
        record.write_text(record.read_text().replace(f"{Path.cwd()}/", ""))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    archive = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        _write_all()
        shutil.make_archive(str(archive.with_suffix("")), "zip")
