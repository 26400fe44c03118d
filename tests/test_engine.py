"""The compiler's rewrites, the caches, and the scheduler that threads and streams share."""

import threading
from collections import Counter

import numpy as np
import pytest
from serving import LETTERS, Gate, until
from tiny import random_ids

import mirada
from mirada.backends import pool
from mirada.backends.batch import FULL
from mirada.compiler.builder import GraphBuilder
from mirada.compiler.graph import SELECTED
from mirada.compiler.rewriting import optimised
from mirada.compiler.tracing import Tracer
from mirada.engine.runner import hidden_states, next_token_logits

LONG = {"max_new_tokens": 40, **LETTERS}


def graph_of(folder, forward, widths=(0,), source=()):
    weights = mirada.load(folder)._loaded.weights
    tracer = Tracer(GraphBuilder(weights.backend.like, weights.backend.constant, cached=True), ())
    return optimised(tracer.trace(weights.network, forward, widths, source), select_rows=True)


@pytest.mark.parametrize("name", ["gpt2", "qwen3", "falcon", "bart"])
def test_every_activation_gate_and_residual_is_fused(saved, name):
    nodes = graph_of(saved(name)[0], next_token_logits, source=(0,) * (name == "bart")).nodes
    assert not {node.op for node in nodes} & {"elementwise", "call", "hook"}


def test_after_the_last_attention_only_the_wanted_rows_are_computed(saved):
    nodes = graph_of(saved("bert")[0], hidden_states, (0, 0)).nodes
    last = max(number for number, node in enumerate(nodes) if node.op == "attend")
    assert Counter(node.op for node in nodes[last + 1 :]) == {"select": 2, "linear": 3, "norm": 2}
    assert all(node.rows == SELECTED for node in nodes[last + 1 :])


def test_a_window_frees_its_old_keys_and_a_chat_still_goes_on_from_its_cache(saved):
    model = mirada.load(saved("ministral")[0])
    runner, stream = model._loaded.runner, model.stream("a", max_new_tokens=195, speculate=False, **LETTERS)
    for _ in range(190):
        next(stream)
    held = {kind: each.slots_in_use for kind, each in runner.own_pools.items()}
    assert held.pop(FULL) > 190 and max(held.values()) < 9 + 64 + 2 * 16
    stream.close()

    messages = [{"role": "user", "content": "x" * 30}]
    messages += [{"role": "assistant", "content": model.chat(messages, max_new_tokens=99, **LETTERS).text}]
    for reply in (messages[1]["content"], "Another reply"):
        turn = [messages[0], {"role": "assistant", "content": reply}, {"role": "user", "content": "y"}]
        model.chat(messages[:1], max_new_tokens=99, **LETTERS)
        before = model._loaded.scheduler.tokens["cached"]
        assert model.chat(turn, max_new_tokens=5) == model.chat([turn, turn], max_new_tokens=5)[0]
        assert model._loaded.scheduler.tokens["cached"] - before > (130 if len(reply) == 99 else 40)


def test_the_pool_shrinks_after_a_peak_while_a_chat_and_a_stream_keep_their_keys(saved, llama, monkeypatch):
    monkeypatch.setattr(pool, "SPARE_BYTES", 0)
    model, messages = mirada.load(saved("llama")[0]), [{"role": "user", "content": "hi"}]
    keys = model._loaded.runner.pools[FULL]
    model.generate("a", **LONG)
    stream = model.stream("The kettle", **LONG)
    first = next(stream)
    messages += [
        {"role": "assistant", "content": model.chat(messages, **LONG).text},
        {"role": "user", "content": "and"},
    ]
    model.generate([random_ids(100, seed) for seed in range(30)], max_new_tokens=3)
    assert 60 < keys.slots_in_use < keys.capacity < 200
    assert first + "".join(stream) == llama.generate("The kettle", **LONG).text
    assert model.chat(messages, **LONG) == llama.chat([messages] * 2, **LONG)[0]


def test_a_refused_or_dropped_request_holds_no_slots(saved):
    model = mirada.load(saved("llama")[0])
    messages = [{"role": "user", "content": "hi"}]
    model.chat(messages, max_new_tokens=3)
    for options in ({"num_return_sequences": 2, "do_sample": True}, {"schema": {"type": "nothing"}}):
        with pytest.raises(mirada.InputError):
            model.stream(messages, **options)
    with pytest.raises(mirada.InputError):
        model.generate(["ab", "x" * 500])
    model.stream(messages)
    next(model.stream(messages, **LONG))
    model._loaded.scheduler.batcher.prefixes.clear()
    assert model._loaded.runner.slots_in_use == 0 and not model._loaded.scheduler.jobs


def test_a_stream_that_nobody_reads_takes_no_steps(llama):
    stream = llama.stream("ab", speculate=False, **LONG)
    first = next(stream)
    llama.generate("cd", **LONG)
    assert len(first + next(stream)) == 2


@pytest.mark.parametrize("interrupted", [False, True])
def test_threads_share_steps_and_ctrl_c_stops_only_its_own(saved, llama, monkeypatch, interrupted):
    model, found = mirada.load(saved("llama")[0]), {}
    runner, real = model._loaded.runner, model._loaded.runner.step

    def step(feeds, *others, **options):
        logits = real(feeds, *others, **options)
        if interrupted and len(gate.calls) == 5:
            raise KeyboardInterrupt
        return logits

    def work(prompt, options):
        try:
            found[prompt] = model.generate(prompt, **LONG, **options)
        except KeyboardInterrupt:
            found[prompt] = None

    monkeypatch.setattr(runner, "step", step)
    gate, jobs = Gate(monkeypatch, runner), {"a": {}, "bc": {"num_beams": 2}, "def": {"top_k": 5, "seed": 1}}
    threads = [threading.Thread(target=work, args=job) for job in jobs.items()]
    for count, thread in enumerate(threads, 1):
        thread.start()
        until(lambda count=count: gate.calls and len(model._loaded.scheduler.jobs) == count)
    gate.open()
    for thread in threads:
        thread.join()
    expected = {prompt: llama.generate(prompt, **LONG, **options) for prompt, options in jobs.items()}
    assert found == expected | ({"a": None} if interrupted else {})
    assert len(gate.calls[2]) == 4 and runner.slots_in_use == 0


def test_a_long_text_is_scored_the_same_under_a_hook(saved, monkeypatch):
    model, ids = mirada.load(saved("qwen2")[0]), random_ids(199)
    with model.hook("decoder.blocks.0", lambda x: x * 0.5):
        expected = model.logits(ids)
        monkeypatch.setattr(model._loaded.runner, "chunk_rows", 37)
        np.testing.assert_array_equal(model.logits(ids), expected)
