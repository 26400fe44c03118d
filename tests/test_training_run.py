"""A run's length, its folder, and that nothing is lost when it stops."""

import errno
import json
import random
import signal
import subprocess
import sys
import time

import lessons
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lessons import SMALL
from training_processes import interrupted

import mirada
from mirada import evaluation
from mirada.cli import run
from mirada.training import snapshots
from mirada.training.folder import RunFolder
from mirada.training.objectives.text import NextToken
from mirada.training.plan import Plan

LM = {**SMALL, "tokenizer": "char", "context": 16, "batch_size": 8, "hold_out": 0.1, "dropout": 0.1}


@pytest.fixture
def text(tmp_path):
    return lessons.text(tmp_path, 60)


def flags(options):
    return [part for name, value in options.items() for part in ("--" + name.replace("_", "-"), str(value))]


def assert_same_run(ours, theirs):
    assert (ours / "model.safetensors").read_bytes() == (theirs / "model.safetensors").read_bytes()
    for key in ("step", "loss", "valid_loss"):
        assert lessons.logged(ours, key) == lessons.logged(theirs, key)


@pytest.mark.parametrize("task", ["lm", "denoise", "classify"])
def test_resuming_in_mid_epoch_with_dropout_gives_the_same_weights(tmp_path, saved, text, task):
    options = {"epochs": 2, "validate_every": 4, "threads": 2}
    if task == "classify":
        text, options = (
            lessons.reviews(tmp_path, 40),
            {**options, "model": saved("bert")[0], "lora": True, "batch_size": 6},
        )
    else:
        options = LM | options | {"tokenizer": "char" if task == "lm" else "wordpiece"}
    unbroken = mirada.train(task, text, tmp_path / "unbroken", **options)
    interrupted(text, tmp_path / "broken", 3, task, options)
    interrupted(text, tmp_path / "broken", 9, task, {"resume": True})
    resumed = mirada.train(task, text, tmp_path / "broken", resume=True, **options)
    assert (resumed.steps, resumed.scores) == (unbroken.steps, unbroken.scores)
    assert_same_run(resumed.folder, unbroken.folder)


def test_ctrl_c_in_validation_loses_nothing(tmp_path, monkeypatch):
    data, options, score = lessons.reviews(tmp_path), {**SMALL, "steps": 6, "validate_every": 3}, evaluation.score
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(evaluation, "score", lambda *x, **y: signal.raise_signal(signal.SIGINT) or score(*x, **y))
        mirada.train("classify", data, tmp_path / "out", **options)
    assert lessons.logged(tmp_path / "out", "step") == [1, 2, 3]
    mirada.train("classify", data, tmp_path / "out", resume=True)
    assert_same_run(tmp_path / "out", mirada.train("classify", data, tmp_path / "unbroken", **options).folder)


def test_a_killed_run_resumes_to_the_same_weights(tmp_path, text):
    options, out, draw = LM | {"steps": 150, "validate_every": 10}, tmp_path / "killed", random.Random(0)
    command = [
        sys.executable,
        "-m",
        "mirada",
        "train",
        "lm",
        str(text),
        "--out",
        str(out),
        "--resume",
        "--save-every=2",
    ]
    for lines, stop in ((5, signal.SIGKILL), (30, signal.SIGKILL), (60, signal.SIGINT)):
        with subprocess.Popen([*command, *flags(options)], stderr=subprocess.PIPE, text=True) as process:
            while not (out / "metrics.jsonl").exists() or (out / "metrics.jsonl").read_text().count("\n") < lines:
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.005)
            time.sleep(draw.uniform(0, 0.03))
            process.send_signal(stop)
            said = process.stderr.read()
    assert process.returncode == 130 and "add --resume" in said and "Traceback" not in said
    mirada.train("lm", text, out, resume=True)
    assert_same_run(out, mirada.train("lm", text, tmp_path / "unbroken", **options).folder)


def test_a_timed_run_resumes_with_the_time_left(tmp_path, text):
    interrupted(text, tmp_path / "out", options=LM | {"max_seconds": 1000})
    (state,) = (tmp_path / "out").glob(".training/checkpoints/*/state.json")
    stored = json.loads(state.read_text())
    stored["position"] |= {"seconds": 999.5, "validation_seconds": 0.01}
    state.write_text(json.dumps(stored))
    result = mirada.train("lm", text, tmp_path / "out", resume=True)
    assert result.steps > 5 and 999.9 < result.seconds < 1020
    assert lessons.logged(result.folder, "learning_rate")[-1] < 1e-4


def test_the_best_weights_are_kept(tmp_path):
    """The validation text follows another rule, so learning the training text only makes its loss worse."""
    data, valid = lessons.written(tmp_path / "a.txt", ["abc" * 99]), lessons.written(tmp_path / "b.txt", ["cba" * 5])
    result = mirada.train(
        "lm", data, tmp_path / "out", **LM | {"hold_out": None}, valid=valid, steps=20, validate_every=5
    )
    assert result.best_step == 5 and result.scores["valid_loss"] == min(lessons.logged(result.folder, "valid_loss"))
    model = mirada.load(result)
    ids = model.tokenizer.encode(valid.read_text() + "<|endoftext|>")
    logits = torch.tensor(model.logits(ids[:-1]))
    assert torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:])) == pytest.approx(
        result.scores["valid_loss"], rel=1e-4
    )


def test_a_nan_stops_the_run_and_leaves_a_good_checkpoint(tmp_path, text, monkeypatch):
    loss, calls = NextToken.loss, iter(range(100))
    with monkeypatch.context() as patch:
        patch.setattr(NextToken, "loss", lambda *x: loss(*x) * (torch.nan if next(calls) == 7 else 1))
        with pytest.raises(
            mirada.TrainingError, match=r"NaN or infinite at step 8\. The checkpoint of step 6 is intact"
        ):
            mirada.train("lm", text, tmp_path / "out", **LM, steps=10, save_every=3, validate_every=100)
    result = mirada.train("lm", text, tmp_path / "out", resume=True, learning_rate=0.001)
    assert result.steps == len(lessons.logged(result.folder)) == 10


def test_a_diverging_run_saves_no_model(tmp_path, text):
    with pytest.raises(mirada.TrainingError, match="--learning-rate below"):
        mirada.train("lm", text, tmp_path / "out", **LM, steps=30, learning_rate=1e30)
    assert not (tmp_path / "out" / "model.safetensors").exists()


def test_a_full_disk_stops_the_run_and_leaves_a_good_checkpoint(tmp_path, text, monkeypatch):
    save, calls = snapshots.write_safetensors, iter(range(100))

    def filling(file, tensors):
        if next(calls) == 2:
            file.write_bytes(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        save(file, tensors)

    with monkeypatch.context() as patch:
        patch.setattr(snapshots, "write_safetensors", filling)
        with pytest.raises(mirada.ResourceError, match=r"No space left on device\. The checkpoint of step 4 is intact"):
            mirada.train("lm", text, tmp_path / "out", **LM, steps=10, save_every=2)
    mirada.train("lm", text, tmp_path / "out", resume=True)
    assert_same_run(tmp_path / "out", mirada.train("lm", text, tmp_path / "unbroken", **LM, steps=10).folder)


def test_a_folder_is_not_overwritten_unasked(tmp_path, text):
    (out := tmp_path / "out").mkdir()
    (out / "notes.txt").write_text("mine")
    for resume in (False, True):
        with pytest.raises(mirada.InputError, match="already exists"):
            mirada.train("lm", text, out, resume=resume, **LM, steps=2)
    assert [file.name for file in out.iterdir()] == ["notes.txt"]
    first = mirada.train("lm", text, out, overwrite=True, **LM, steps=2)
    before = (out / "model.safetensors").read_bytes()
    with pytest.raises(mirada.InputError, match="no text"):
        mirada.train("lm", lessons.written(tmp_path / "empty.txt", []), out, overwrite=True)
    assert mirada.train("lm", text, out, resume=True).scores == first.scores  # it has ended, and stays as it is
    assert (out / "model.safetensors").read_bytes() == before
    mirada.train("lm", text, out, overwrite=True, **LM, steps=3)
    assert len(lessons.logged(out)) == 3 and (out / "notes.txt").read_text() == "mine"
    with pytest.raises(mirada.InputError, match="must differ from --from"):
        mirada.train("lm", text, out, model=out, overwrite=True)
    with RunFolder(tmp_path / "busy").locked(), pytest.raises(mirada.InputError, match="Another run"):
        mirada.train("lm", text, tmp_path / "busy")


def test_resuming_refuses_what_would_make_it_another_run(tmp_path, text):
    out = tmp_path / "out"
    interrupted(text, out, options=LM | {"steps": 8})
    with pytest.raises(mirada.InputError, match="began with --steps 8"):
        mirada.train("lm", text, out, resume=True, steps=9)
    with pytest.raises(mirada.InputError, match="data has changed"):
        mirada.train("lm", lessons.written(tmp_path / "other.txt", ["the end"]), out, resume=True)
    (state,) = out.glob(".training/checkpoints/*/state.json")
    (state.parent / "shard-0.safetensors").write_bytes(b"cut")
    with pytest.raises(mirada.CheckpointError, match="is damaged"):
        mirada.train("lm", text, out, resume=True)
    state.write_text('{"format": 2}')
    with pytest.raises(mirada.CheckpointError, match="has format 2"):
        mirada.train("lm", text, out, resume=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "--steps must be a whole number from 1"),
        ({"max_seconds": float("nan")}, "--max-seconds must be a number above 0"),
        ({"steps": 1, "epochs": 1}, "can't go together"),
        ({"model": "x", "layers": 2}, "describes a new model"),
        ({"lora": True}, "name one with --from"),
        ({"next_sentence": True}, "is for mlm, not lm"),
        ({"tokenizer": "words"}, "must be one of bpe"),
        ({"epoch": 1}, "did you mean epochs"),
        ({"width": 30, "heads": 4}, "can't be split into 4 heads"),
        ({"layers": 500, "width": 16384}, "needs .* GB of memory"),
        ({"valid": "nowhere.txt"}, "no such file"),
    ],
)
def test_bad_options_are_refused_and_leave_nothing(tmp_path, text, options, message):
    with pytest.raises(mirada.MiradaError, match=message):
        mirada.train("lm", text, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_the_command_line(tmp_path, text, saved, capsys):
    threads, noise = torch.get_num_threads(), torch.get_rng_state()
    assert run(["train", "lm", str(text), "--out", str(tmp_path / "out"), "--json", *flags(LM | {"steps": 3})]) == 0
    assert json.loads(capsys.readouterr().out).keys() >= {"model", "steps", "valid_loss", "perplexity"}
    assert torch.get_num_threads() == threads and torch.equal(torch.get_rng_state(), noise)
    assert run(["train", "mlm", str(text), "--out", str(tmp_path / "other"), "--from", str(saved("gpt2")[0])]) == 1
    assert "is a gpt2 model; for mlm" in capsys.readouterr().err


@pytest.fixture(scope="module")
def objective(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plan")
    return lessons.objective("lm", lessons.text(folder, 60), folder, **LM)


@given(batch=st.none() | st.integers(1, 80), epoch=st.integers(0, 3), steps=st.integers(1, 300))
def test_an_epoch_has_each_example_once_and_the_schedule_fits_the_run(objective, batch, epoch, steps):
    objective.settings.recipe.batch_size, objective.settings.recipe.steps = batch, steps
    plan = Plan(objective)
    drawn = [plan.batch_at(epoch * plan.epoch_steps + step)[1].tolist() for step in range(plan.epoch_steps)]
    assert all(drawn) and sorted(number for some in drawn for number in some) == list(range(objective.train.count))
    shares = [plan.share(step, plan.progress(step, 0, 0)) for step in range(steps)]
    assert min(shares) > 0 and max(shares) == 1 and shares[-1] <= 2 / steps
