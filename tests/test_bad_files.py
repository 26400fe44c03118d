"""Users' files, and a run's own, with random damage: each is read, or refused in words."""

import json
import random
import shutil
import unicodedata
from contextlib import suppress

import lessons
import openpyxl
import pytest

import mirada
from mirada import InputError
from mirada.evaluation.examples import Layout
from mirada.evaluation.reading import read_examples
from mirada.tables import Column, read_table
from mirada.tables.cells import as_input
from mirada.training import loop
from mirada.training.conversations import read_conversations

MARKS = [*(bytes([mark]) for mark in b'"\n\r\t,;\0\xff{}[]># '), b"\\ud800", b"1e999", b"null", b"9" * 5000]


def damaged(data, draw):
    data = bytearray(data)
    for _ in range(draw.choice([1, 1, 2, 5])):
        start = draw.randrange(len(data) + 1)
        end = start + draw.choice([0, 1, 3, 20, len(data)])
        data[start:end] = draw.choice([b"", data[start:end] * 3, draw.choice(MARKS), draw.choice(MARKS)])
    return data


def workbook(folder, rows=2, text="la nit"):
    book = openpyxl.Workbook()
    for row in [["text", "label"], *[[text, "sad"]] * rows]:
        book.active.append(row)
    book.save(folder / "book.xlsx")
    return folder / "book.xlsx"


def proteins(folder, rows):
    return lessons.written(folder / "proteins.fasta", [">one", "MKTAY", "IAKQ"] * rows)


def texts(path):
    with read_table(path, wanted=[Column("text", None, ("text",))]) as table:
        return [row.inputs[0] for row in table]


@pytest.mark.parametrize(
    ("write", "read"),
    [
        (lessons.text, texts),
        (proteins, texts),
        (workbook, texts),
        (lessons.reviews, lambda path: read_examples("classify", path)),
        (lessons.translations, lambda path: read_examples("translate", path)),
        (lessons.tagged, lambda path: read_examples("entities", path)),
        (lessons.questions, lambda path: read_examples("answer", path)),
        (lessons.chats, lambda path: read_conversations(path, Layout())),
    ],
)
def test_a_damaged_file_is_read_or_refused(tmp_path, write, read):
    draw, path, outcomes = random.Random(0), write(tmp_path, 4), 0
    whole = path.read_bytes()
    for _ in range(100):
        path.write_bytes(damaged(whole, draw))
        with suppress(InputError):
            read(path)
            outcomes += 1
    assert outcomes > 0


def test_a_workbook_escapes_an_emoji_in_two_halves(tmp_path):
    assert texts(workbook(tmp_path, 1, "_xD83D__xDE42_ and _xD83D_")) == ["🙂 and \ufffd"]


def test_an_answer_that_is_nested_without_end(tmp_path):
    row = {"context": "a", "question": "b", "answers": '["a", ' + "[" * 700 + "]" * 701}
    assert read_examples("answer", lessons.written(tmp_path / "a.jsonl", [json.dumps(row)]))[0].gold == ["a"]


def test_a_flood_of_accents_is_kept_and_the_rest_is_normalised():
    text = as_input("e\u0301 x" + "\u0301\u0316" * 200_000 + " n\u0303")
    assert (text[0], text[-1], sum(map(bool, map(unicodedata.combining, text)))) == ("é", "ñ", 400_000)


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """A run that has made its last checkpoint, and has not ended."""
    folder, validate = tmp_path_factory.mktemp("stopped"), loop.Loop._validate

    def stop(self, progress):
        validate(self, progress)
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop.Loop, "_validate", stop)
        mirada.train("lm", lessons.text(folder, 60), folder / "run", steps=2, save_every=1, context=8, **lessons.SMALL)
    return folder


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("training.json", {"best": "x"}),
        ("training.json", {"best": {"step": 1, "valid_loss": None}}),
        ("training.json", {"finished": {"steps": 1}}),
        ("training.json", {"finished": {"steps": 1, "seconds": 1}, "best": None}),
        ("state.json", {"step": -1}),
        ("state.json", {"step": float("inf")}),
        ("state.json", {"seconds": float("nan")}),
        ("state.json", {"log_bytes": 10**400}),
    ],
)
def test_a_damaged_run_is_not_resumed(stopped, tmp_path, file, changes):
    (path,) = shutil.copytree(stopped / "run", tmp_path / "run").rglob(file)
    stored = json.loads(path.read_text())
    stored.get("position", stored).update(changes)
    path.write_text(json.dumps(stored))
    with pytest.raises(mirada.CheckpointError, match="damaged"):
        mirada.train("lm", stopped / "text.txt", tmp_path / "run", resume=True)


@pytest.mark.parametrize("file", ["tokens", "edges", "metrics.jsonl"])
def test_a_run_goes_on_when_only_its_tokens_or_its_log_are_damaged(stopped, tmp_path, file):
    for path in shutil.copytree(stopped / "run", tmp_path / "run").rglob(file):
        path.write_bytes(b"\xff" * path.stat().st_size)
    mirada.train("lm", stopped / "text.txt", tmp_path / "run", resume=True)
    weights, unbroken = lessons.weights(tmp_path / "run"), lessons.weights(stopped / "run")
    assert all(weights[name].equal(unbroken[name]) for name in unbroken)
