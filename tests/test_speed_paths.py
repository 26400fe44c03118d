"""What makes Mirada fast must not change what it says: drafting, 8 bits, replayed GPU steps and 16 bits."""

import shutil
from contextlib import ExitStack

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import random_ids
from torch.fx.experimental.proxy_tensor import make_fx

import mirada
from mirada.backends.cuda_graphs import CudaGraphs
from mirada.backends.executable import NO_HOOKS
from mirada.checkpoints import Checkpoint
from mirada.decoding import Speculation
from mirada.decoding.speculation import Rest
from mirada.engine import runner
from mirada.engine.placement import Placement
from mirada.tasks.loaded import LoadedModel
from mirada.tasks.routing import Named

WRITERS = ["gpt2", "qwen2", "falcon-alibi", "t5", "bart"]


def pretend_times(patch, draft):
    """A tiny model's real times would never make guessing worth it."""
    patch.setattr(Speculation, "_time", lambda _, what: {"plain": 1.0, "row": 0.02, "draft": draft}[what])
    patch.setattr(runner, "SMALLEST_DRAFT", 0)


def exact_and_rounded_logits(folder, precision, ids):
    """Both use the same experts. A random router is often near a tie, where any rounding swaps two unrelated ones."""
    exact, rounded = mirada.load(folder), mirada.load(folder, precision=precision)
    scores = {path: [] for path, _ in exact._loaded.network.named_modules() if path.endswith(".router")}
    with ExitStack() as stack:
        for path, kept in scores.items():
            stack.enter_context(exact.hook(path, lambda x, kept=kept: kept.append(x.clone())))
            stack.enter_context(rounded.hook(path, lambda _, kept=kept: kept.pop(0)))
        return exact.logits(ids), rounded.logits(ids)


def spy_on_steps(model):
    """Each step's number of wanted rows, negative for a draft."""
    steps, step = [], model._loaded.runner.step

    def spy(feeds, draft=False, hooks=NO_HOOKS):
        steps.append(-1 if draft else feeds[0].logit_count)
        return step(feeds, draft, hooks)

    model._loaded.runner.step = spy
    return steps


@pytest.mark.parametrize("name", WRITERS)
def test_drafting_never_changes_the_result(saved, name, monkeypatch):
    pretend_times(monkeypatch, draft=0.1)
    model = mirada.load(saved(name)[0])
    steps = spy_on_steps(model)
    choices = [{}, {"top_k": 20}, {"temperature": 0.6, "top_p": 0.9}, {"repetition_penalty": 1.4}]
    choices += [{"no_repeat_ngram_size": 2, "forced_eos_token_id": 5}, {"do_sample": True, "eos_token_id": [9, 70, 99]}]

    @given(st.sampled_from(choices), st.integers(0, 999), st.integers(1, 60))
    def check(options, seed, count):
        prompt, options = random_ids(1 + seed % 9, seed), {"max_new_tokens": count, "seed": seed, **options}
        assert model.generate(prompt, **options) == model.generate(prompt, speculate=False, **options)

    check()
    assert -1 in steps and max(steps) > 4
    assert model._loaded.runner.slots_in_use == 0


def test_drafting_streams_stops_and_keeps_a_chats_cache_exact(saved, llama, monkeypatch):
    pretend_times(monkeypatch, draft=0.1)
    model, messages = mirada.load(saved("llama")[0]), []
    options = {"max_new_tokens": 40, "suppress_tokens": list(range(94, 263)), "top_k": 9, "seed": 1}
    for turn in "abc":
        messages.append({"role": "user", "content": turn})
        stop = llama.chat(messages, speculate=False, **options).text[25:28]
        expected, stream = (
            llama.chat(messages, speculate=False, stop=stop, **options),
            model.stream(messages, stop=stop, **options),
        )
        assert "".join(stream) == expected.text and stream.result == expected
        messages.append({"role": "assistant", "content": expected.text})


def test_the_first_tokens_and_short_texts_wait_for_no_draft(saved, monkeypatch):
    pretend_times(monkeypatch, draft=0.1)
    model = mirada.load(saved("llama")[0])
    steps = spy_on_steps(model)
    model.generate("a", min_new_tokens=20, max_new_tokens=20)
    assert -1 not in steps
    for _ in range(2):
        steps.clear()
        model.generate("a", min_new_tokens=99, max_new_tokens=99)
        assert steps[0] == 1 and -1 in steps


@pytest.mark.parametrize("obstacle", ["slow", "memory"])
def test_drafting_switches_itself_off(saved, monkeypatch, obstacle):
    pretend_times(monkeypatch, draft=1.0 if obstacle == "slow" else 0.1)
    model = mirada.load(saved("llama")[0])
    if obstacle == "memory":
        monkeypatch.setattr(runner, "free_memory", lambda: 1000)
    steps = spy_on_steps(model)
    model.generate("a", min_new_tokens=190, do_sample=True, seed=0)
    assert steps.count(-1) <= (12 if obstacle == "slow" else 0)


def test_a_drafter_that_does_not_pay_is_tried_less_and_less_often():
    rest = Rest()
    tries = [number for number in range(1, 10_000) if rest.is_over()]
    assert np.diff([0, *tries]).tolist() == [64, 256, 1024, 4096, 4096]


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_text_that_repeats_is_guessed_from_itself(saved, monkeypatch, precision):
    pretend_times(monkeypatch, draft=1.0)
    model = mirada.load(saved("llama")[0], precision=precision)
    options = {"max_new_tokens": 150, "repetition_penalty": 0.01, "min_new_tokens": 150}
    expected, steps = model.generate("ab", speculate=False, **options), spy_on_steps(model)
    assert model.generate("ab", **options) == expected
    assert len(steps) < 120


@pytest.mark.parametrize("name", [*tiny.DECODERS, *tiny.ENCODERS, *tiny.ENCODER_DECODERS, *tiny.REREADERS])
def test_int8_is_close_to_float32(saved, name):
    ids = [*random_ids(30), 2]
    exact, rough = exact_and_rounded_logits(saved(name)[0], "int8", ids)
    assert 0 < np.linalg.norm(rough - exact) < 0.15 * np.linalg.norm(exact)


def test_int8_gives_a_row_the_same_bits_alone_and_in_a_batch(saved):
    prompts, options = ["The kettle", "x" * 150, *map(str, range(9))], {"max_new_tokens": 9, "num_beams": 2}
    alone, together = (mirada.load(saved("llama")[0], precision="int8", threads=threads) for threads in (1, 3))
    assert [alone.generate(prompt, **options) for prompt in prompts] == together.generate(prompts, **options)


def test_an_int8_model_saves_and_edits_its_exact_weights(saved, tmp_path):
    ids, exact = random_ids(9), mirada.load(saved("gpt2")[0]).logits(random_ids(9))
    model = mirada.load(saved("gpt2")[0], precision="int8")
    rough = model.logits(ids)
    model.save(tmp_path / "out")
    np.testing.assert_array_equal(mirada.load(tmp_path / "out").logits(ids), exact)
    weight = model.network.decoder.blocks[0].attention.key.weight
    tiny.assert_close(model.logits(ids), exact)
    np.testing.assert_array_equal(model.freeze().logits(ids), rough)
    assert model.network
    weight.data += 1
    edited = weight.detach().clone()
    assert torch.equal(model.freeze().network.decoder.blocks[0].attention.key.weight, edited)


def test_an_int8_model_refuses_to_reload_a_checkpoint_that_changed(saved, llama, tmp_path):
    folder = shutil.copytree(saved("gpt2")[0], tmp_path / "model")
    model = mirada.load(folder, precision="int8")
    llama.save(folder, overwrite=True)
    with pytest.raises(mirada.MiradaError, match="has changed"):
        model.save(tmp_path / "out")
    assert model.generate("a", max_new_tokens=2).token_ids


def on_pytorch(folder, precision="float32"):
    """The GPU's path, on the CPU."""
    model = mirada.Model(Named(LoadedModel(Checkpoint(folder), Placement(precision, torch.device("cpu"), 1))))
    assert model.network
    return model


@pytest.mark.parametrize("name", WRITERS)
def test_replayed_steps_give_the_same_tokens(saved, name):
    """Like a CUDA graph, a traced graph keeps the tensors that it saw, and runs none of our Python again."""
    traces = []

    def capture(step, _):
        step()
        traces.append(make_fx(step)())
        return traces[-1]

    model, prompts = on_pytorch(saved(name)[0]), [random_ids(n, n) for n in (3, 20, 70)]
    model._loaded.weights.backend.graphs = CudaGraphs(torch.device("cpu"), capture)
    for options in ({"min_new_tokens": 12}, {"num_beams": 3}):
        expected = mirada.load(saved(name)[0]).generate(prompts, max_new_tokens=12, **options)
        assert [g.token_ids for g in model.generate(prompts, max_new_tokens=12, **options)] == [
            g.token_ids for g in expected
        ]
    assert 0 < len(traces) < 9


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", WRITERS)
def test_16_bits_on_pytorch(saved, name, precision):
    ids = random_ids(20)
    exact, rough = mirada.load(saved(name)[0]).logits(ids), on_pytorch(saved(name)[0], precision).logits(ids)
    assert 0 < np.linalg.norm(rough - exact) < 0.1 * np.linalg.norm(exact)


def test_t5_stays_finite_in_float16(saved, tmp_path):
    model, ids = mirada.load(saved("t5")[0]), random_ids(20)
    model.network.encoder.blocks[0].feed_forward.down.weight.data *= 3e4  # real T5s reach 1e5 here
    model.save(tmp_path / "loud")
    exact, narrow = model.logits(ids), on_pytorch(tmp_path / "loud", "float16")
    eager = narrow.network(torch.tensor(ids), torch.tensor([0])).detach().numpy()
    for rough in (narrow.logits(ids), eager):
        assert np.linalg.norm(rough - exact) < 0.1 * np.linalg.norm(exact)
