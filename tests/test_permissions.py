"""What Mirada writes gets the permissions that the umask gives any new file."""

import os
import sys

import lessons
import numpy as np
import pytest

import mirada
from mirada.checkpoints import tensors
from mirada.cli import run
from mirada.training.snapshots import Snapshots

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")


@pytest.fixture(params=[0o002, 0o027], ids=oct)
def follows_umask(request):
    """Sets the umask, and gives a check of everything in a folder, which returns the names that it saw."""

    def check(folder):
        modes = {path: path.stat().st_mode & 0o777 for path in folder.rglob("*")}
        assert modes == {path: (0o777 if path.is_dir() else 0o666) & ~request.param for path in modes}
        return {path.name for path in modes}

    before = os.umask(request.param)
    yield check
    os.umask(before)


def test_a_saved_model(llama, tmp_path, monkeypatch, follows_umask):
    llama.save(tmp_path / "whole")
    (tmp_path / "whole" / "model.safetensors").chmod(0o600)  # as 0.2.0 left it
    llama.save(tmp_path / "whole", overwrite=True)
    monkeypatch.setattr(tensors, "SHARD_BYTES", 50_000)
    llama.save(tmp_path / "shards")
    assert {"model.safetensors", "model.safetensors.index.json"} <= follows_umask(tmp_path)


def test_a_training_run_and_its_checkpoints(tmp_path, monkeypatch, follows_umask):
    seen, save = set(), Snapshots.save

    def checked(*arguments):
        save(*arguments)
        seen.update(follows_umask(tmp_path / "out" / ".training" / "checkpoints"))

    monkeypatch.setattr(Snapshots, "save", checked)
    mirada.train("classify", lessons.reviews(tmp_path, 40), tmp_path / "out", steps=4, save_every=2, **lessons.SMALL)
    assert {"shard-0.safetensors", "model.safetensors", "training.json"} <= seen | follows_umask(tmp_path)


def test_tables_vectors_and_views(saved, tmp_path, follows_umask):
    rows = lessons.reviews(tmp_path, 2)
    for task, name in (("classify", "a.csv"), ("classify", "a.xlsx"), ("embed", "a.npy")):
        flags = ["-m", saved("bert-sequence")[0], "-i", rows, "-o", tmp_path / name, "--threads", 1]
        assert run([task, *map(str, flags)]) == 0
    for name in ("a.html", "a.svg"):
        mirada.views.heatmap(np.eye(2)).save(tmp_path / name)
    assert {"a.csv", "a.xlsx", "a.npy", "a.html", "a.svg"} <= follows_umask(tmp_path)
