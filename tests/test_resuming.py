"""However a run over a file stops, the same command goes on from its finished rows, and no other does."""

import errno
import json
import os
import shutil
import signal
import subprocess
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from filelock import FileLock
from PIL import Image
from test_cli import MIRADA, cli, on_posix, rows  # noqa: F401
from test_labelling_job import TEXTS, batches, content, export  # noqa: F401

CLASSIFY = "classify @bert-sequence -i in.csv"


@pytest.fixture
def interrupted(cli, batches):  # noqa: F811
    """Runs a command for two batches."""

    def run(command):
        batches.clear()
        batches.stop = 2
        assert cli(command).status == 130
        batches.clear()
        batches.stop = None

    export()
    return run


def files():
    found = (path for path in Path().rglob("*") if path.is_file() and path.name != "lock")
    return {str(path): path.read_bytes() for path in found}


def beside(name="out"):
    return sorted(path.name for path in Path().iterdir() if name in path.name)


def worked(seen):
    return sum(map(len, seen))


@on_posix
@pytest.mark.parametrize(("stop", "ending"), [("SIGHUP", "npy"), ("SIGKILL", "xlsx")])
def test_a_run_that_is_killed_goes_on(cli, batches, saved, stop, ending):  # noqa: F811
    lines = [f"Line {n}.\n" for n in range(100)]
    command = [*MIRADA, "embed", "-m", saved("bert")[0], "-o", f"out.{ending}"]
    journal = Path(f"out.partial.{ending}.resume/journal.jsonl")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdin.write("".join(lines))  # it does a batch of 64, and waits for the rest of the next
        process.stdin.flush()
        while process.poll() is None and not (journal.exists() and journal.read_bytes().count(b"\n") > 64):
            time.sleep(0.05)
        process.send_signal(getattr(signal, stop))
        assert process.wait(60) == {"SIGHUP": 130, "SIGKILL": -9}[stop]
    assert Path(f"out.partial.{ending}").exists() == (stop == "SIGHUP")
    assert cli(f"embed @bert -o out.{ending} --resume", "".join(lines)).status == 0
    assert (worked(batches), beside()) == (36, [f"out.{ending}"])
    cli("embed @bert -o whole.npy", "".join(lines))
    found = np.load("out.npy") if ending == "npy" else [json.loads(row[1]) for row in content("out.xlsx")[1:]]
    np.testing.assert_allclose(found, np.load("whole.npy"), atol=1e-5)


@on_posix
@pytest.mark.parametrize(("ending", "room"), [("xlsx", 6000), ("csv", 2000), ("json", 2000)])
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_full_disk_loses_no_row(cli, batches, ending, room):  # noqa: F811
    import resource

    export()
    cli(f"{CLASSIFY} -o whole.{ending}")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, usual[1]))
    try:
        status, _, err = cli(f"{CLASSIFY} -o out.{ending}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert status == 1 and "--resume" in err and "Can't write" in err and "Exception" not in err
    batches.clear()
    assert cli(f"{CLASSIFY} -o out.{ending} --resume").status == 0
    assert worked(batches) < len(TEXTS) - 10
    assert (content(f"out.{ending}"), beside()) == (content(f"whole.{ending}"), [f"out.{ending}"])


def test_a_workbook_with_no_room_to_be_zipped_needs_no_more_work(cli, batches, monkeypatch):  # noqa: F811
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    export()
    with monkeypatch.context() as patch:
        patch.setattr(zipfile.ZipFile, "write", full)
        assert "No space left" in cli(f"{CLASSIFY} -o out.xlsx").err
    batches.clear()
    assert cli(f"{CLASSIFY} -o out.xlsx --resume").status == 0
    assert (batches, len(content("out.xlsx")), beside()) == ([], 1 + len(TEXTS), ["out.xlsx"])


@pytest.mark.parametrize("cut", [1, 2, 30])
def test_a_journal_that_ends_in_mid_line(cli, batches, interrupted, cut):  # noqa: F811
    cli(f"{CLASSIFY} -o whole.csv")
    interrupted(f"{CLASSIFY} -o out.csv")
    Path("out.partial.csv").unlink()
    journal = Path("out.partial.csv.resume/journal.jsonl")
    journal.write_bytes(journal.read_bytes()[:-cut] + b"\0" * 9)
    assert cli(f"{CLASSIFY} -o out.csv --resume").status == 0
    assert (worked(batches), content("out.csv")) == (61, content("whole.csv"))


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (f"{CLASSIFY} -o out.csv", "classify @bart-sequence -i in.csv -o out.csv", "another model"),
        (f"{CLASSIFY} -o out.csv", f"{CLASSIFY} -o out.csv --precision int8", '--precision "float32"'),
        (f"{CLASSIFY} -o out.txt", f"{CLASSIFY} -o out.txt --top 2", "no --top"),
        (f"{CLASSIFY} -o out.txt", f"{CLASSIFY} -o out.txt --column ID", "line 3 of the input"),
        ("embed @bert -i in.txt -o out.npy", "embed @bert -i other.txt -o out.npy", "line 1 of the input"),
        ("embed @bert -i in.txt -o out.npy", "embed @bert -i short.txt -o out.npy", "more rows"),
        ("embed @bert -i in.txt -o out.csv --query a", "embed @bert -i in.txt -o out.csv --query b", '--query "a"'),
    ],
)
def test_another_job_is_refused_and_changes_nothing(cli, interrupted, first, second, words):  # noqa: F811
    Path("other.txt").write_text("\n".join(reversed(TEXTS)), "utf-8")
    Path("short.txt").write_text("\n".join(TEXTS[:9]), "utf-8")
    interrupted(first)
    before = files()
    status, _, err = cli(f"{second} --resume")
    assert status == 1 and words in err and files() == before
    assert cli(f"{first} --resume --threads 1").status == 0


def test_a_model_is_known_by_its_files(cli, saved, interrupted):  # noqa: F811
    interrupted(f"{CLASSIFY} -o out.csv")
    for name in ("moved", "retrained"):
        shutil.copytree(saved("bert-sequence")[0], name)
    weights = safetensors.numpy.load_file("retrained/model.safetensors")
    weights["classifier.bias"] = weights["classifier.bias"] + 1
    safetensors.numpy.save_file(weights, "retrained/model.safetensors", {"format": "pt"})
    assert "another model" in cli("classify -m retrained -i in.csv -o out.csv --resume").err
    assert cli("classify -m moved -i in.csv -o out.csv --resume").status == 0


def test_a_picture_is_known_by_its_content(cli, interrupted):  # noqa: F811
    for number in range(25):
        shutil.copy("pictures/a.png", f"pictures/{number}.png")
    command = "classify @vit-classifier -i pictures -o out.csv"
    interrupted(command)
    Image.new("RGB", (60, 45), "red").save("pictures/1.png")
    assert "line 2 of the input" in cli(f"{command} --resume").err


def test_a_ranking_goes_on_too(cli, batches, interrupted):  # noqa: F811
    command = "embed @bert -i in.txt --query Vic --top 0 -o"
    cli(f"{command} whole.txt")
    interrupted(f"{command} out.txt")
    assert cli(f"{command} out.txt --resume").status == 0
    assert (worked(batches), content("out.txt")) == (60, content("whole.txt"))
    assert sorted(
        line.split("\t")[0].lstrip("'") for line in Path("out.txt").read_text("utf-8").splitlines()[1:]
    ) == sorted(TEXTS)


def test_an_input_can_be_mended_where_it_stopped_the_run(cli, batches):  # noqa: F811
    Path("in.csv").write_text('text,n\nTea,1\n"Rice" pot,2\nOats,3\n"Milk,4\nSalt,5\n')
    assert cli(f"{CLASSIFY} -o out.csv").status == 1
    Path("in.csv").write_text("text,n\nTea,1\nRice pot,2\nOats,3\nMilk,4\nSalt,5\n")
    batches.clear()
    assert cli(f"{CLASSIFY} -o out.csv --resume").status == 0
    assert [text for batch in batches for (text,) in batch] == ["Rice pot", "Milk", "Salt"]
    assert all(row["label"] for row in rows("out.csv"))


def test_corrections_to_the_partial_file_are_kept(cli, interrupted):  # noqa: F811
    interrupted("classify @bert-sequence -i in.txt -o out.jsonl")
    partial = Path("out.partial.jsonl")
    first, *others = partial.read_text("utf-8").splitlines()
    partial.write_text("\n".join([json.dumps(json.loads(first) | {"label": "mine"}), *others]), "utf-8")
    os.utime(partial, (time.time() + 5,) * 2)
    assert "another model" in cli("classify @bart-sequence -i in.txt -o out.jsonl --resume").err
    assert cli("classify @bert-sequence -i in.txt -o out.jsonl --resume").status == 0
    assert json.loads(Path("out.jsonl").read_text("utf-8").splitlines()[0])["label"] == "mine"


@pytest.mark.parametrize(
    ("name", "kept"),
    [("out.partial.csv", "\ufefftext,label,score\nTea,old,0.5\n"), ("out.partial-2.txt", "old\t0.5\n")],
)
def test_a_partial_file_of_version_0_2_has_no_journal(cli, batches, name, kept):  # noqa: F811
    Path("in.csv").write_text("text\nTea\nRice\n")
    Path(name).write_text(kept, "utf-8")
    out = f"out{Path(name).suffix}"
    assert cli(f"{CLASSIFY} -o {out} --resume").status == 0
    assert Path(out).read_text("utf-8").startswith(kept) and (batches, beside()) == ([[("Rice",)]], [out])


def test_a_partial_file_that_is_the_input_is_left_alone(cli):  # noqa: F811
    Path("out.partial.txt").write_text("Tea\n")
    assert cli("classify @bert-sequence -i out.partial.txt -o out.txt --resume").status == 0
    assert Path("out.partial.txt").read_text() == "Tea\n" != Path("out.txt").read_text()


def test_runs_keep_out_of_each_others_way(cli, interrupted):  # noqa: F811
    interrupted(f"{CLASSIFY} -o out.csv")
    with FileLock("out.partial.csv.resume/lock"):
        assert "Another run" in cli(f"{CLASSIFY} -o out.csv --resume").err
    before = files()
    assert cli(f"{CLASSIFY} -o out.csv").status == 0
    assert files() == before | {"out.csv": content("out.csv")}


@pytest.mark.parametrize(("head", "words"), [('{"format": 2}\n', "newer version"), ("[", "damaged")])
def test_a_journal_that_cannot_be_read(cli, interrupted, head, words):  # noqa: F811
    interrupted(f"{CLASSIFY} -o out.csv")
    Path("out.partial.csv.resume/journal.jsonl").write_text(head)
    assert words in cli(f"{CLASSIFY} -o out.csv --resume").err and Path("out.partial.csv").exists()
