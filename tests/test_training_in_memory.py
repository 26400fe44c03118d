"""DataFrames, Datasets and lists of dicts give what their file gives."""

import csv
import datetime
import json

import lessons
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lessons import SMALL
from PIL import Image
from training_processes import interrupted

import mirada
from mirada import InputError
from mirada.evaluation import evaluate, read_examples

ROWS = [{"text": "Añil, 🍵", "label": "glad"}, {"text": "two\nlines", "label": "sad"}]


class Dataset(list):
    """The little that Mirada asks of the `datasets` library's class."""

    def __init__(self, rows, **features):
        super().__init__(rows)
        self.features = features

    def with_format(self, _):
        return self


class ClassLabel(list):
    int2str = list.__getitem__


def contents(task, data):
    return [example[1:] for example in read_examples(task, data)]


@pytest.mark.parametrize(
    "data",
    [
        ROWS,
        iter(ROWS),
        pd.DataFrame(ROWS, index=[9, 3]).astype({"label": "category"}),
        pd.DataFrame([*ROWS, {"text": pd.NA, "label": np.nan}]).assign(features=pd.NaT),
        pd.DataFrame(ROWS).assign(when=datetime.datetime(2020, 1, 2), vector=[np.ones(2)] * 2),
        pa.Table.from_pylist(ROWS),
        {"text": [row["text"] for row in ROWS], "label": np.array(["glad", "sad"])},
        Dataset([row | {"label": 1 - n} for n, row in enumerate(ROWS)], label=ClassLabel(["sad", "glad"])),
    ],
    ids=lambda data: type(data).__name__,
)
def test_each_kind_gives_the_same_examples(data):
    assert contents("classify", data) == [(row["text"], row["label"]) for row in ROWS]


@settings(max_examples=25)
@given(st.lists(st.text().filter(str.strip), min_size=1, max_size=4))
def test_any_text_reads_as_from_a_file(tmp_path_factory, texts):
    rows = [{"text": text, "label": "a"} for text in texts]
    file = lessons.written(tmp_path_factory.getbasetemp() / "rows.jsonl", map(json.dumps, rows))
    assert contents("classify", rows) == contents("classify", file)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ([*ROWS, {"text": "a", "label": None}], r"^data, row 2 \(counting from 0\): the column 'label' is empty"),
        ([{"a": "b", "c": "d"}], "^data has no obvious text column"),
        ([("a", "b")], "row 0 .* expected a dict"),
        ([{"image": Image.new("RGB", (1, 1)), "label": 0}], "the column 'image' holds a value of the type Image"),
        ({"train": Dataset(ROWS), "test": Dataset(ROWS)}, r"give one, as in data\['train'\]"),
        (ROWS[0], "must be columns"),
        ({"text": ["good", "bad"], "label": {"glad", "sad"}}, "must be columns"),
        ({"text": np.array("good"), "label": np.array(1)}, "must be columns"),
        (np.array(7), "must be a path, a DataFrame"),
        ([__file__], "a list of files"),
        ([], "data has no rows"),
        (7, "must be a path, a DataFrame"),
    ],
)
def test_faults_name_the_row_and_leave_nothing(tmp_path, data, cause):
    with pytest.raises(InputError, match=cause):
        read_examples("classify", data)
    with pytest.raises(InputError, match=cause):
        mirada.train("classify", data, tmp_path / "out", **SMALL)
    assert not (tmp_path / "out").exists()


def test_notes_name_the_row(tmp_path, capsys):
    mirada.train("classify", [*ROWS, {"text": "long " * 9, "label": "sad"}], tmp_path, context=8, steps=1, **SMALL)
    assert "the first is data, row " in capsys.readouterr().err


def test_resuming_knows_the_rows_whatever_holds_them(tmp_path):
    file = lessons.reviews(tmp_path, 12)
    rows, options = list(csv.DictReader(file.read_text().splitlines())), {**SMALL, "steps": 6, "batch_size": 4}
    unbroken = mirada.train("classify", file, tmp_path / "unbroken", valid=file, **options)
    interrupted(rows, out := tmp_path / "out", 3, "classify", options | {"valid": rows})
    for data, valid in ((rows[1:], None), (rows, rows[::-1])):
        with pytest.raises(InputError, match="The data has changed"):
            mirada.train("classify", data, out, valid=valid, resume=True)
    result = mirada.train("classify", pd.DataFrame(rows), out, resume=True)
    assert (out / "model.safetensors").read_bytes() == (unbroken.folder / "model.safetensors").read_bytes()
    assert evaluate(mirada.load(result), "classify", rows)["accuracy"] == unbroken.scores["accuracy"]
    assert not (out / ".training").exists()


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ({"steps": 2}, "Raise --steps"),
        ({"max_seconds": 1e-6}, "Raise --max-seconds"),
        ({}, "more data"),
        ({"steps": 50}, None),
    ],
)
def test_a_run_with_too_few_steps_says_so(tmp_path, capsys, options, cure):
    mirada.train("classify", ROWS, tmp_path / "out", **SMALL, **options)
    notes = [line for line in capsys.readouterr().err.splitlines() if "probably learnt little" in line]
    assert [cure in note for note in notes] == [True] * bool(cure)
