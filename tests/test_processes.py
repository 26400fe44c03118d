"""A model in other processes, forked or pickled, and a kernel cache that something has damaged."""

import copy
import multiprocessing
import pickle
import shutil

import numpy as np
import pytest
import torch
from test_targets import output, python
from tiny import random_ids

import mirada

POOL = """
import multiprocessing, sys, torch, mirada
model, ids = mirada.load(sys.argv[1], threads=2), list(range(3, 190))
def work(_):
    torch.ones(2**20).exp()  # large enough for OpenMP
    return [float(x.sum()) for x in (model.logits(ids), model.network(torch.tensor([ids])), model.logits(ids))]
torch.ones(2**20).exp()
with multiprocessing.get_context("fork").Pool(2) as pool:
    sums = pool.map_async(work, range(2)).get(120)
print(max(abs(each - float(model.logits(ids).sum())) for some in sums for each in some) < 0.1)
"""
ONE_KERNEL = "import numpy; from mirada.kernels import select; print(select.best(numpy.array([1, 3, 2], 'f4'), 2))"


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="this system can't fork")
def test_a_forked_pool_works_after_pytorch_has_used_its_threads(saved):
    assert output(python("-c", POOL, saved("llama")[0], OMP_NUM_THREADS="2")).endswith("True\n")


@pytest.mark.parametrize(("name", "precision"), [("llama", "float32"), ("t5", "int8"), ("bert-sequence", "float32")])
def test_a_pickled_model_gives_the_same_bits(saved, name, precision):
    model, ids = mirada.load(saved(name)[0], precision=precision), random_ids(30)
    pickled = pickle.dumps(model)
    assert len(pickled) < 2000
    np.testing.assert_array_equal(pickle.loads(pickled).logits(ids), model.logits(ids))


@pytest.mark.parametrize("frozen", [False, True])
def test_a_copy_keeps_edits_and_is_its_own(saved, tmp_path, frozen):
    model, ids = mirada.load(saved("llama")[0]), random_ids(30)
    model.network.head.weight.data *= 2
    edited = (model.freeze() if frozen else model).logits(ids)
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert repr(twin) == repr(model)
        np.testing.assert_array_equal(twin.logits(ids), edited)
        twin.save(tmp_path / "out", overwrite=True)
        np.testing.assert_allclose(mirada.load(tmp_path / "out").logits(ids), edited, atol=1e-4)
        torch.nn.init.zeros_(twin.network.head.weight)
        torch.nn.init.zeros_(twin.network.decoder.norm.weight)
        np.testing.assert_array_equal(model.logits(ids), edited)


def test_a_pickle_refuses_a_folder_whose_model_was_replaced(saved, llama, tmp_path):
    pickled = pickle.dumps(mirada.load(folder := shutil.copytree(saved("gpt2")[0], tmp_path / "model")))
    llama.save(folder, overwrite=True)
    with pytest.raises(mirada.CheckpointError, match="has changed"):
        pickle.loads(pickled)


def test_a_damaged_or_unwritable_kernel_cache_only_costs_time(tmp_path):
    def run(cache=tmp_path):
        text = output(python("-c", ONE_KERNEL, MIRADA_CACHE=str(cache)))
        assert text.endswith("[1 2]\n")
        return text

    run()
    for pattern, kept in (("*.nbi", 0), ("*.nbc", 100)):
        (file,) = tmp_path.rglob(pattern)
        file.write_bytes(file.read_bytes()[:kept])
        assert "Compiling" in run()
    assert "Compiling" not in run()
    file.unlink()
    file.mkdir()  # which nobody can write to, not even root
    assert "Can't write" in run() and "Can't write" in run(next(tmp_path.rglob("lock")))
