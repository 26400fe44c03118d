"""Labelling a spreadsheet's export: being interrupted, going on, correcting the output, and learning from it."""

import json
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_cli import assert_refused, cli  # noqa: F401

import mirada
from mirada.cli import rows as running
from mirada.evaluation import Layout, evaluate, read_examples
from mirada.evaluation.examples import as_written
from mirada.tasks import routing

TEXTS = [f"{name} és a {place}; {n}." for n in range(20) for name in ("Ada", "=Zoë") for place in ("Vic", "L'Escala")]
TEXTS[3] = ""
COMMANDS = {"classify": "@bert-sequence", "entities": "@bert-tokens", "embed": "@bert"}


def export(texts=TEXTS):
    lines = ["Survey;;", "ID;Comment;Amount", *(f'{n};"{text}";1,5' for n, text in enumerate(texts))]
    Path("in.csv").write_text("\r\n".join(lines), "utf-8-sig")
    Path("in.txt").write_text("\n".join(texts), "utf-8")


@pytest.fixture
def batches(monkeypatch):
    """Works in batches of ten. Holds the inputs of each, and presses Ctrl-C in place of the one numbered `stop`."""
    attempt = running._attempt

    class Seen(list):
        stop = None

    def watched(compute, inputs):
        if len(seen) == seen.stop:
            raise KeyboardInterrupt
        seen.extend([inputs] * bool(inputs))
        return attempt(compute, inputs)

    seen, batched = Seen(), running._batches
    monkeypatch.setattr(running, "LARGEST_BATCH", 10)
    monkeypatch.setattr(running, "_batches", lambda table, _: batched(table, 10))
    monkeypatch.setattr(running, "_attempt", watched)
    return seen


def content(name):
    if name.endswith("xlsx"):
        return list(openpyxl.load_workbook(name).active.values)
    return Path(name).read_bytes()


@pytest.mark.parametrize(
    ("task", "source", "ending"),
    [
        *(("classify", "csv", ending) for ending in ("csv", "tsv", "xlsx", "json", "txt")),
        *(("entities", source, ending) for source in ("csv", "txt") for ending in ("csv", "jsonl")),
        ("embed", "txt", "npy"),
    ],
)
def test_resuming_twice_gives_the_unbroken_file_and_repeats_no_work(cli, batches, task, source, ending):  # noqa: F811
    export()
    command = f"{task} {COMMANDS[task]} -i in.{source} --resume -o"
    assert cli(f"{command} whole.{ending}").status == 0
    batches.clear()
    for batches.stop in (2, 5):
        status, _, err = cli(f"{command} out.{ending}")
        assert status == 130 and "add --resume" in err
        assert {file.name for file in Path().glob("out.*")} == {f"out.partial.{ending}", f"out.partial.{ending}.resume"}
    batches.stop = None
    assert cli(f"{command} out.{ending}").status == 0
    assert [text for batch in batches for (text,) in batch] == list(filter(None, TEXTS))
    assert content(f"out.{ending}") == content(f"whole.{ending}")
    assert [file.name for file in Path().glob("out.*")] == [f"out.{ending}"]


def test_the_rows_of_another_job_are_not_taken_or_lost(cli, batches):  # noqa: F811
    export()
    batches.stop = 2
    cli("classify @bert-sequence -i in.csv -o out.csv")
    kept, batches.stop = content("out.partial.csv"), None
    assert "`mirada classify`" in cli("entities @bert-tokens -i in.csv -o out.csv --resume").err
    export([*TEXTS[:5], "Another", *TEXTS[6:]])
    assert "line 8 of the input is not" in cli("classify @bert-sequence -i in.csv -o out.csv --resume").err
    assert [content(file.name) for file in Path().glob("out.*.csv")] == [kept]
    assert_refused(cli("classify @bert-sequence -i in.csv --resume"), "needs the --out")


@pytest.mark.parametrize("ending", ["csv", "tsv", "xlsx", "jsonl"])
@pytest.mark.parametrize("task", ["classify", "entities"])
def test_a_model_scores_100_on_its_own_output(cli, saved, task, ending):  # noqa: F811
    export()
    assert cli(f"{task} {COMMANDS[task]} -i in.csv -o out.{ending}").status == 0
    scores = evaluate(mirada.load(saved(COMMANDS[task][1:])[0]), task, f"out.{ending}")
    assert (scores["examples"], scores.get("f1", scores.get("accuracy"))) == (len(TEXTS) - 1, 100)


def test_corrected_entities_are_learnt(cli):  # noqa: F811
    lines = [f'"{text}";"{text.split()[0].strip("=")} (PER); {text.split()[3][:-1]} (TOWN)"' for text in TEXTS if text]
    Path("fixed.csv").write_text("\n".join(["text;entities", *lines]), "utf-8")
    assert cli("train entities fixed.csv -o own --preset tiny --steps 40").status == 0
    found = mirada.load("own").entities("=Zoë és a L'Escala; 7.")
    assert [(each.text, each.label) for each in found] == [("Zoë", "PER"), ("L'Escala", "TOWN")]


def test_a_second_column_of_labels_is_pointed_out(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("text,label,label_2\nfine,old,new\n")
    assert read_examples("classify", tmp_path / "a.csv")[0].gold == "old"
    assert "'label' is read, not 'label_2'" in capsys.readouterr().err


def marked(folder, layout=None, **cells):
    (folder / "a.jsonl").write_text(json.dumps(cells))
    (example,) = read_examples("entities", folder / "a.jsonl", layout)
    text, starts = as_written(example.input)
    assert text == cells["text"]
    return [(starts[s], starts[e - 1] + len(example.input[e - 1]), label) for s, e, label in example.gold]


def span(start, end, label="PER"):
    return {"start": start, "end": end, "label": label}


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ({"text": "Adam met Ada.", "entities": "ada (PER);"}, [(9, 12, "PER")]),
        ({"text": "Vic left Vic", "entities": "Vic (PER); Vic(LOC)"}, [(0, 3, "PER"), (9, 12, "LOC")]),
        ({"text": "Vic left Vic", "entities": "Vic (LOC)", "entity_spans": [span(9, 12)]}, [(9, 12, "LOC")]),
        ({"text": "Vic left Vic", "entities": "", "entity_spans": [span(9, 12)]}, []),
        ({"text": "Ada saw Vic", "entities": "Vic (LOC)\nAda (PER)"}, [(0, 3, "PER"), (8, 11, "LOC")]),
        ({"text": "At Pi (UK); Co.", "entities": "Pi (UK) (ORG)"}, [(3, 10, "ORG")]),
        ({"text": "我在北京住", "entities": "北京 (LOC)"}, [(2, 4, "LOC")]),
        ({"text": "Ada saw Vic", "entities": [span(8, 11), span(0, 3)]}, [(0, 3, "PER"), (8, 11, "PER")]),
    ],
)
def test_where_a_listed_entity_is(tmp_path, cells, expected):
    assert marked(tmp_path, **cells) == expected


def test_the_places_can_be_read_instead_of_the_list(tmp_path):
    cells = {"text": "Ada saw Vic", "entities": "Ada (PER)", "entity_spans": [span(8, 11)]}
    assert marked(tmp_path, Layout(label_column="entity_spans"), **cells) == [(8, 11, "PER")]


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("Ada", "expected names and types"),
        ("Ad (PER)", "'Ad' is not in the text"),
        ("Ada King (PER); King (PER)", "'King' overlaps"),
        ([span(0, 99)], "from 0 to 99"),
        ([span("0", 3)], "from '0' to 3"),
        ([{"start": 0}], "expected a JSON list"),
    ],
)
def test_a_wrong_correction_is_named_with_its_line(tmp_path, cell, words):
    with pytest.raises(mirada.InputError, match=f"line 1: .*{words}"):
        marked(tmp_path, text="Ada King", entities=cell)


@given(st.text("ab (;)é[{", min_size=1, max_size=12).filter(str.strip), st.text("ab (;)é[{", max_size=12))
def test_any_cell_is_read_or_refused(tmp_path_factory, text, cell):
    try:
        found = marked(tmp_path_factory.getbasetemp(), text=text.strip(), entities=cell)
    except mirada.InputError as error:
        assert "line 1" in str(error)
    else:
        assert np.all(np.diff([at for start, end, _ in found for at in (start, end)]) >= 0)


def test_a_default_that_cannot_be_loaded_says_why_it_was_wanted(monkeypatch):
    def missing(name):
        raise mirada.CheckpointError(f"{name} is not on this machine")

    monkeypatch.setattr(routing, "Checkpoint", missing)
    with pytest.raises(mirada.CheckpointError, match=r"seems to be in Catalan; name another model, or set the lang"):
        mirada.load(task="classify").classify("Aquest bullidor és molt bo, i el faig servir cada dia.")
