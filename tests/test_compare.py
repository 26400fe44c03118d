"""`mirada compare`: its tables and files, and the quality experiment on a budget of moments."""

import csv
import json
from importlib import import_module

import lessons
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import mirada
from mirada.cli import run
from mirada.comparing.quality import ATTENTIONS, length_groups
from mirada.comparing.result import Chart, Comparison
from mirada.comparing.synthetic_translation import shopping_lists

BRIEF = ["--max-seconds", "0.2", "--width", "16", "--layers", "1", "--threads", "1"]


def test_a_result_prints_and_saves(tmp_path):
    rows = [{"kind": kind, "n": n, "ms": ms} for kind, n, ms in (("=a", 2048, 1234.5), ("=a", 8, 0.25), ("b", 8, None))]
    result = Comparison("cost", rows, [Chart("Time", "kind", "n", "ms", log=True)], ["A note."])
    assert str(result) == "Time (ms)\nn      8  2,048\n=a  0.25  1,234\nb      –      –\n\nA note."
    table, picture = result.save(tmp_path / "new")
    assert table.read_text("utf-8-sig").splitlines() == ["kind,n,ms", "'=a,2048,1234.5", "'=a,8,0.25", "b,8,"]
    assert Image.open(picture).width > 400
    with pytest.raises(mirada.InputError, match="already exists"):
        result.save(tmp_path / "new")
    assert result.save(tmp_path / "new", overwrite=True) == [table, picture]


@given(st.lists(st.integers(1, 30), min_size=1, max_size=300))
def test_each_length_is_in_one_group(lengths):
    groups = length_groups(np.array(lengths))
    assert all(sum(least <= length <= most for least, most in groups) == 1 for length in lengths)
    assert {edge for group in groups for edge in group} <= set(lengths)


def test_shopping_lists_differ_and_agree():
    pairs = dict(shopping_lists(3000, 0))
    assert len(pairs) == 3000 and {len(text.split()) for text in pairs} == set(range(6, 40, 3))
    assert all(
        text.startswith("dues cadires velles") for key, text in pairs.items() if key.startswith("two old chairs")
    )


def test_quality_on_a_users_text(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for side, lines in zip(("en", "ca"), zip(*shopping_lists(160, 1), strict=True), strict=True):
        lessons.written(tmp_path / f"lists.{side}", lines)
    assert run(["compare", "quality", "lists.en", "--hold-out", "0.25", "--arch", "lstm", "--json", *BRIEF]) == 0
    facts = json.loads(capsys.readouterr().out)
    for name in ATTENTIONS:
        rows = [row for row in facts["rows"] if row["model"] == name]
        assert len(rows) == 2 and sum(row["examples"] for row in rows) == 40 and rows[0]["steps"] > 0
    assert "120 pairs of lists.en" in facts["notes"][0]
    with (tmp_path / "comparison" / "quality.csv").open(encoding="utf-8-sig") as file:
        assert [float(row["chrF"]) for row in csv.DictReader(file)] == [row["chrF"] for row in facts["rows"]]
    assert run(["compare", "quality"]) != 0
    assert "quality.csv already exists" in capsys.readouterr().err


def test_quality_on_the_built_in_task(monkeypatch, tmp_path):
    for name, value in {"BUILT_IN_EXAMPLES": 100, "BUILT_IN_TESTS": 20}.items():
        monkeypatch.setattr(import_module("mirada.comparing.quality"), name, value)
    result = mirada.compare("quality", out=tmp_path, max_seconds=0.1, width=16, threads=1)
    assert [row["model"] for row in result.rows] == list(ATTENTIONS) and "Bahdanau" in str(result)
    assert {file.name for file in tmp_path.iterdir()} == {"quality.csv", "quality.png"}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("speed", "choose from cost, quality"),
        ("quality --lengths 8", "no option --lengths"),
        ("cost --lengths 8,many", "whole numbers"),
        ("cost --arch gru", "takes no --arch"),
        ("cost few.tsv", "takes no DATA"),
        ("quality --arch transformer", "cell"),
        ("quality --max-seconds 0", "above 0"),
        ("quality --column 2", "your own data"),
        ("quality missing.tsv", "no such file"),
        ("quality few.tsv", "no examples to test on"),
        ("quality long.tsv --valid few.tsv", "line 2: a text has 5,000 bytes"),
        ("quality --out few.tsv", "is a file"),
        ("quality --out few.tsv/below", "Can't write"),
        ("quality --width 30 --threads 0", "--threads"),
    ],
)
def test_bad_requests_are_refused_before_any_work(tmp_path, monkeypatch, capsys, words, cause):
    monkeypatch.chdir(tmp_path)
    lessons.written(tmp_path / "few.tsv", ["source\ttarget", "cat\tgat"])
    lessons.written(tmp_path / "long.tsv", ["source\ttarget", "a" * 5000 + "\tb"])
    assert run(["compare", *words.split()]) != 0
    assert cause in capsys.readouterr().err and not (tmp_path / "comparison").exists()
