"""What each release stored still opens, with the results that it gave then. stored_formats.py wrote the archives."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import stored_formats as stored

import mirada
from mirada.cli import rows, run

RELEASES = ["0.2.0", "0.3.0"]
every_release = pytest.mark.parametrize("expected", RELEASES, indirect=True)


@pytest.fixture
def expected(request, tmp_path, monkeypatch):
    """Unpacks a release's files into the working folder."""
    shutil.unpack_archive(Path(__file__).with_name("stored") / f"{request.param}.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def assert_same_rows(found, wanted):
    """Each ends in a score, whose last digits depend on the processor."""
    assert wanted and [row[:-1] for row in found] == [row[:-1] for row in wanted]
    assert [float(row[-1]) for row in found] == pytest.approx([float(row[-1]) for row in wanted], abs=1e-4)


@every_release
@pytest.mark.parametrize("name", stored.MODELS)
def test_a_model_gives_the_same_outputs(expected, name):
    np.testing.assert_allclose(stored.outputs(stored.MODELS[name][0], name), expected[name], atol=1e-4)


@every_release
def test_a_finished_run_is_known_as_one(expected):
    weights = Path("lm/model.safetensors").read_bytes()
    assert mirada.train("lm", "text.txt", "lm", resume=True).steps == stored.BRIEF["steps"]
    assert Path("lm/model.safetensors").read_bytes() == weights


@every_release
@pytest.mark.parametrize("name", stored.UNFINISHED)
def test_an_unfinished_run_ends_as_it_would_have(expected, name, capsys):
    task, data, _ = stored.UNFINISHED[name]
    found = stored.outputs(task, mirada.train(task, data, name, resume=True).folder)
    assert "Resuming at step 2" in capsys.readouterr().err
    np.testing.assert_allclose(found, expected[name], atol=1e-3)


@every_release
def test_a_tagger_finds_the_same_entities(expected):
    if "mirada_entities" not in (config := json.loads(Path("tagger/config.json").read_text())):
        upgrade = {"mirada_entities": {"split_words": True, "window": 512}}  # the changelog's step for 0.2.0
        Path("tagger/config.json").write_text(json.dumps(config | upgrade))
    assert_same_rows(stored.entities(), expected["entities"])


@every_release
def test_a_stopped_command_does_only_the_rows_that_are_left(expected, monkeypatch):
    real, inputs = rows._attempt, []
    monkeypatch.setattr(rows, "_attempt", lambda compute, some: inputs.extend(some) or real(compute, some))
    assert run([*stored.CLASSIFY, "--resume"]) == 0
    found, wanted = (Path(name).read_text("utf-8").splitlines()[1:] for name in ("labelled.csv", "unbroken.csv"))
    assert_same_rows(list(csv.reader(found)), list(csv.reader(wanted)))
    assert len(inputs) == len(wanted) - 5


@pytest.mark.parametrize("expected", RELEASES[1:], indirect=True)  # 0.2.0 had no index
def test_an_index_gives_the_same_hits_and_needs_no_update(expected):
    assert_same_rows(stored.hits(), expected["hits"])
    with mirada.index("reviews.csv", "reviews.index", "linear") as index:
        assert (index.changes.embedded, index.changes.removed) == (0, 0)
