"""The real GPU path, against transformers and the CPU kernels. `make test-gpu` runs these; `make test` skips them."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import lessons
import numpy as np
import pytest
import tiny
import torch
from formulas import dense
from tiny import END, START, assert_close, random_ids

import mirada

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU, and `make test-gpu`")
WRITERS = [*tiny.DECODERS, *tiny.ENCODER_DECODERS]


@pytest.fixture(autouse=True)
def with_graphs(monkeypatch):
    monkeypatch.setenv("MIRADA_CUDA_GRAPHS", "1")


def both(folder):
    cpu, gpu = mirada.load(folder, device="cpu"), mirada.load(folder)
    assert "cuda" in repr(gpu)
    return cpu, gpu


def some_input(name):
    if tiny.MODELS[name][0].main_input_name == "pixel_values":
        return torch.randn(3, 35, 35, generator=torch.Generator().manual_seed(0))
    return [START, *random_ids(70), END]


@pytest.mark.parametrize("name", tiny.MODELS)
def test_logits_match_the_kernels(saved, name):
    cpu, gpu = both(saved(name)[0])
    assert_close(gpu.logits(some_input(name)), cpu.logits(some_input(name)))


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", tiny.MODELS)
def test_16_bits_are_close(saved, name, precision):
    exact = mirada.load(saved(name)[0], device="cpu").logits(some_input(name))
    model = mirada.load(saved(name)[0], precision=precision)
    assert 0 < np.linalg.norm(model.logits(some_input(name)) - exact) < 0.1 * np.linalg.norm(exact)
    if name in WRITERS:
        assert np.isfinite(model.generate(random_ids(9), max_new_tokens=5, num_beams=2).score)


@pytest.mark.parametrize("name", WRITERS)
def test_replayed_steps_give_the_tokens_of_transformers(saved, name):
    folder, reference = saved(name)
    model, prompts = mirada.load(folder), [random_ids(length, length) for length in (1, 5, 70)]
    for options in ({"max_new_tokens": 18}, {"max_new_tokens": 9, "num_beams": 3, "no_repeat_ngram_size": 2}):
        expected = [reference.generate(torch.tensor([ids]), **options)[0].tolist() for ids in prompts]
        expected = [new[len(ids) if name in tiny.DECODERS else 1 :] for ids, new in zip(prompts, expected, strict=True)]
        assert [each.token_ids for each in model.generate(prompts, **options)] == expected


def test_steps_survive_a_cache_that_grows_and_a_seed_gives_the_same_samples(saved):
    cpu, gpu = both(saved("mistral")[0])
    prompts = [random_ids(3 + 2 * number, number) for number in range(40)]
    options = {"min_new_tokens": 100, "max_new_tokens": 100, "top_k": 5, "seed": 1}
    same = [
        a.token_ids == b.token_ids for a, b in zip(*(m.generate(prompts, **options) for m in (cpu, gpu)), strict=True)
    ]
    assert sum(same) >= 38  # a near tie may fall either way


def test_models_capture_at_once_on_every_device(saved):
    folder, options = saved("llama")[0], {"min_new_tokens": 20, "max_new_tokens": 20}
    models = [mirada.load(folder, device=f"cuda:{number}") for number in [0, *range(torch.cuda.device_count())]]
    with ThreadPoolExecutor(len(models)) as pool:
        written = list(pool.map(lambda model: model.generate("ab", **options).token_ids, models))
    assert written == [mirada.load(folder, device="cpu").generate("ab", **options).token_ids] * len(models)


def test_texts_of_all_lengths_in_one_batch(saved):
    cpu, gpu = both(saved("bert-sequence")[0])
    texts = ["a" * length for length in range(1, 300, 7)]
    assert_close(gpu.embed(texts), cpu.embed(texts))


@pytest.mark.parametrize(("name", "kind"), [("llama", "self"), ("t5", "encoder"), ("bert", "self")])
def test_traces_match(saved, name, kind):
    cpu, gpu = both(saved(name)[0])
    assert_close(gpu.trace("The cat sat").attention(kind), cpu.trace("The cat sat").attention(kind))


def test_edits_are_seen_and_saved(saved, tmp_path):
    model, ids = mirada.load(saved("llama")[0]), random_ids(9)
    before = model.generate(ids, max_new_tokens=9).token_ids
    model.network.head.weight.data = -model.network.head.weight.data
    after = model.generate(ids, max_new_tokens=9).token_ids
    model.freeze().save(tmp_path / "out")
    assert before != after == model.generate(ids, max_new_tokens=9).token_ids
    assert mirada.load(tmp_path / "out", device="cpu").generate(ids, max_new_tokens=9).token_ids == after


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("task", "data"),
    [
        ("lm", lessons.text),
        ("mlm", lessons.text),
        ("denoise", lessons.text),
        ("translate", lessons.translations),
        ("classify", lessons.pictures),
        ("entities", lessons.tagged),
        ("answer", lessons.questions),
        ("segment", lessons.masks),
    ],
)
def test_training_follows_the_cpu(tmp_path, task, data, precision):
    options = {**lessons.SMALL, "steps": 20, "dropout": 0, "optimizer": "adamw", "hold_out": 0.1}
    examples = data(tmp_path)
    mirada.train(task, examples, tmp_path / "cpu", device="cpu", **options)
    mirada.train(task, examples, tmp_path / "gpu", precision=precision, **options)
    expected = lessons.logged(tmp_path / "cpu")
    np.testing.assert_allclose(lessons.logged(tmp_path / "gpu"), expected, atol=0.01 if precision == "float32" else 0.1)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("kind", [{}, {"window": 70}, {"window": 9, "global_tokens": 2, "stride": 3}, {"linear": True}])
def test_each_kind_of_attention_equals_its_formula(kind, causal):
    torch.manual_seed(0)
    qkv = [torch.randn(2, heads, 2100, 24, requires_grad=True) for heads in (4, 2, 2)]
    attend = mirada.nn.linear_attention if "linear" in kind else partial(mirada.nn.attention, **kind)
    outputs = attend(*(x.cuda() for x in qkv), causal=causal).cpu(), dense(*qkv, causal, **kind).float()
    ours, expected = ((output, *torch.autograd.grad(output.square().sum(), qkv)) for output in outputs)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "design",
    [
        {"attention": "linear"},
        {"window": 3, "global_tokens": 1, "stride": 2},
        {"arch": "gru", "attention": "bahdanau"},
        {"arch": "lstm", "attention": "general"},
    ],
)
def test_other_designs_train_here_and_translate_as_on_the_cpu(tmp_path, design):
    options = {**lessons.SMALL, **design, "steps": 200, "batch_size": 32, "hold_out": 0, "source": "en", "target": "ca"}
    mirada.train("translate", lessons.translations(tmp_path), tmp_path / "out", **options)
    losses = lessons.logged(tmp_path / "out")
    assert losses[-1] < losses[0] / 2
    cpu, gpu = (model.translate(["cat dog sun sea", "red bread night cat"]) for model in both(tmp_path / "out"))
    assert list(map(str, gpu)) == list(map(str, cpu))
