"""Training's kernels against PyTorch's own operations, and the loss in chunks against the loss at once."""

import threading

import lessons
import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from test_training_gradients import assert_same, gradients

import mirada
from mirada.backends.pytorch import torch_threads
from mirada.efficient_attention import AttentionConfig, Mask
from mirada.kernels.training import rowwise
from mirada.kernels.training.adamw import RUN, adamw
from mirada.kernels.training.attention import Attending
from mirada.kernels.training.launch import empty, openmp
from mirada.nn.feed_forward import activation_layer
from mirada.training import busy_machine, chunked_loss, looked_up, on_kernels

LENGTHS = st.lists(st.sampled_from([1, 2, 7, 16, 17, 63, 64, 65, 140]), min_size=1, max_size=3)


def starts(lengths):
    return np.cumsum([0, *lengths])


def drawn(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes]


@given(LENGTHS, st.sampled_from(["causal", "full", "cross"]), st.sampled_from([3, 16, 40, 80]), st.sampled_from([1, 2]))
def test_attention_and_its_gradient(lengths, kind, size, kv_heads):
    keys = [length + 5 for length in lengths[::-1]] if kind == "cross" else lengths
    q, dy, k, v = drawn(*[(sum(lengths), 4, size)] * 2, *[(sum(keys), kv_heads, size)] * 2)
    options = {"is_causal": kind == "causal", "scale": 0.3, "enable_gqa": True}
    each = zip(*(x.transpose(0, 1).split(n, 1) for x, n in ((q, lengths), (k, keys), (v, keys))), strict=True)
    expected = torch.cat([F.scaled_dot_product_attention(*own, **options) for own in each], 1).transpose(0, 1)

    attending = Attending(
        AttentionConfig(4, kv_heads, size, 0.3, Mask(kind == "causal")), starts(lengths), starts(keys)
    )
    with torch_threads(kv_heads):
        y, log_sums = attending.forward(q, k, v)
        found = [y, *attending.backward(q, k, v, y, log_sums, dy)]
    torch.testing.assert_close(found, [expected, *torch.autograd.grad(expected, (q, k, v), dy)], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("rate", [0.1, 0.6])
def test_attention_drops_the_same_weights_both_ways(rate):
    """Values that are one-hot show each weight."""
    count = 80
    q, k, dy = drawn(*[(count, 2, count)] * 3)
    v = torch.eye(count)[:, None].repeat(1, 2, 1).requires_grad_()
    attending = Attending(AttentionConfig(2, 2, count, 0.1, Mask()), starts([count]), starts([count]), rate, seed=5)
    y, log_sums = attending.forward(q, k, v)
    kept, other = y != 0, attending._replace(seed=2**40).forward(q, k, v)[0] != 0
    assert kept.float().mean() == pytest.approx(1 - rate, abs=0.015)
    for a, b in ((kept, other), (kept[1:], kept[:-1]), (kept[:, 0], kept[:, 1]), (kept[..., 1:], kept[..., :-1])):
        assert (a & b).float().mean() == pytest.approx((1 - rate) ** 2, abs=0.025)

    weights = (torch.einsum("qhc,khc->qhk", q, k) * 0.1).softmax(-1) * kept / (1 - rate)
    expected = torch.einsum("qhk,khc->qhc", weights, v)
    found = [y, *attending.backward(q, k, v, y, log_sums, dy)]
    torch.testing.assert_close(found, [expected, *torch.autograd.grad(expected, (q, k, v), dy)], rtol=1e-4, atol=1e-5)


@settings(max_examples=20)
@given(st.sampled_from([0, 1, 17, 101, 800]), *[st.sampled_from([64, 192, 832])] * 2, st.booleans())
def test_a_linear_layer_and_its_gradients(rows, inputs, outputs, biased):
    x, g, weight, bias = drawn((rows, inputs), (rows, outputs), (outputs, inputs), (outputs,))
    arguments = x, weight, bias if biased else None
    ours, theirs = (
        [y, *torch.autograd.grad(y, arguments[: 2 + biased], g)]
        for y in (on_kernels._Linear.apply(*arguments), F.linear(*arguments))
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-3)


def test_steps_are_the_same_with_all_that_only_large_models_get(tmp_path, monkeypatch):
    found, data = [], lessons.reviews(tmp_path, 24)
    monkeypatch.setattr(on_kernels, "PRODUCTS_WIN", True)
    for fewest in (2**30, 0):
        for module in (on_kernels, looked_up):
            monkeypatch.setattr(module, "FEWEST_WEIGHTS", fewest)
        options = {"layers": 2, "width": 64, "batch_size": 4, "accumulate": 2, "optimizer": "adamw"}
        _, learner = lessons.learner("classify", data, tmp_path, **options)
        for step in range(5):
            found += [learner.gradient(step), norm := learner.optimiser.gradient_norm()]
            learner.optimiser.update(step, 0.3, norm)
    assert learner.network.encoder.embedding.tokens.sparse
    assert found[10:] == pytest.approx(found[:10], rel=1e-4)


@given(st.integers(0, 40), st.integers(1, 70), st.sampled_from(rowwise.GATE_ACTIVATIONS))
def test_a_frozen_norm_and_the_gate(rows, width, activation):
    x, up, g, weight = drawn(*[(rows, width)] * 3, (width,))
    ours, theirs = on_kernels._FrozenNorm.apply(x, weight.detach(), 0.1), F.rms_norm(x, [width], weight, 0.1)
    torch.testing.assert_close(*([y, *torch.autograd.grad(y, x, g)] for y in (ours, theirs)), rtol=1e-4, atol=1e-5)

    gate, again = 3 * x, g.detach().clone()
    hidden, kept = rowwise.gated(gate, up, activation)
    torch.testing.assert_close(hidden, expected := activation_layer(activation)(gate) * up)
    found = [*rowwise.gated_gradient(kept, again, activation), again]
    torch.testing.assert_close(found, [*torch.autograd.grad(expected, (gate, up), g), expected], rtol=0.01, atol=0.01)


@given(st.integers(1, 3 * RUN), st.sampled_from([0.0, 0.1]), st.sampled_from([1.0, 0.2]))
def test_adamw(count, decay, clip):
    """The gradient is 0 in a run that moves in the second step, and in one that moves only then."""
    weight, *steps = (each.detach() for each in drawn(*[(count,)] * 4))
    for step, gradient in enumerate(steps):
        gradient[: RUN + 1 - 2 * (step == 1)] = 0
    theirs, mean, square = weight.clone(), torch.zeros(count), torch.zeros(count)
    state = torch.zeros(count), torch.zeros(count)
    for step, gradient in enumerate(steps):
        adamw(weight, gradient, mean, square, step=step, rate=0.1, decay=decay, betas=(0.8, 0.95), eps=1e-8, clip=clip)
        state = state[0].lerp(clip * gradient, 0.2), state[1].lerp((clip * gradient) ** 2, 0.05)
        corrected = state[0] / (1 - 0.8 ** (step + 1)), state[1] / (1 - 0.95 ** (step + 1))
        theirs = theirs * (1 - 0.1 * decay) - 0.1 * corrected[0] / (corrected[1].sqrt() + 1e-8)
    torch.testing.assert_close([weight, mean, square], [theirs, *state])


@pytest.mark.parametrize(("task", "start"), [("chat", "gemma2"), ("mlm", "roberta-words"), ("translate", "t5")])
def test_chunks_give_the_same_loss_and_gradient(tmp_path, saved, monkeypatch, task, start):
    data = {"chat": lessons.uneven_chats, "mlm": lessons.text, "translate": lessons.translations}[task](tmp_path)
    options = {"model": saved(start)[0]} | ({"source": "en", "target": "ca"} if task == "translate" else {})
    _, loss, whole = gradients(task, data, tmp_path, **options)

    rows, cross_entropy = [], F.cross_entropy
    monkeypatch.setattr(chunked_loss, "CPU_LOGITS", 0)
    monkeypatch.setattr(chunked_loss, "FEWEST_ROWS", 3)
    monkeypatch.setattr(F, "cross_entropy", lambda x, *a, **k: rows.append(len(x)) or cross_entropy(x, *a, **k))
    objective, chunked, in_chunks = gradients(task, data, tmp_path, **options)
    assert len(rows) > 1 and max(rows) <= 3
    assert chunked == pytest.approx(loss, rel=1e-5)
    assert_same(in_chunks, whole)
    samples = [objective.train.draw(number, 0) for number in range(4)]
    torch.testing.assert_close(torch.no_grad()(objective.loss)(samples), objective.loss(samples))


def test_a_kernels_tensor_that_does_not_fit_gets_the_usual_advice(tmp_path, monkeypatch):
    monkeypatch.setattr("mirada.training.learner.Learner.gradient", lambda *_: empty(2**58))
    with pytest.raises(mirada.ResourceError, match="out of memory; try --accumulate"):
        mirada.train("classify", lessons.reviews(tmp_path, 8), tmp_path / "out", **lessons.SMALL)


@pytest.mark.skipif(not openmp(), reason="PyTorch has no GNU OpenMP here")
def test_threads_stop_spinning_only_while_the_machine_is_busy(monkeypatch):
    """Sleepers are added for that, until there are more threads than processors."""
    loads, sleepers, done = [1.0, 1.2, 2.0, 1.9, 1.0, 1.0], [], threading.Event()
    before = {each.id for each in psutil.Process().threads()}

    def available(_, ended):
        if not loads:
            done.set()
            return ended.wait()
        ours = {each.native_id for each in threading.enumerate()}
        starter = any(
            each.name.startswith("ThreadPool") and each.native_id not in before for each in threading.enumerate()
        )
        sleepers.append(len({each.id for each in psutil.Process().threads()} - before - ours) * starter)
        return loads.pop(0)

    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(busy_machine, "available_cores", available)
    with busy_machine.giving_way(2):
        assert done.wait(60)
    assert [count > 0 and 2 + count > openmp().omp_get_num_procs() for count in sleepers] == [1, 1, 1, 0, 0, 1]
    assert not any(each.name == "mirada-load" for each in threading.enumerate())
