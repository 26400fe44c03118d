"""A network that its user has edited gives the tasks what it gives when called directly, or is refused."""

import gc
import itertools
import threading
import weakref

import numpy as np
import pytest
import torch
from tiny import START, assert_close, random_ids

import mirada

IDS = [START, *random_ids(12)]


class Wrapper(torch.nn.Module):
    def __init__(self, inner, after=lambda y: y):
        super().__init__()
        self.inner, self.after = inner, after

    def forward(self, *args, **kwargs):
        return self.after(self.inner(*args, **kwargs))


def directly(model, ids=IDS):
    with torch.no_grad():
        return model.network(torch.tensor([ids]))[0].numpy()


def wrap(network, path, *after):
    network.set_submodule(path, Wrapper(network.get_submodule(path), *after))


def test_inference_mode_changes_nothing(saved):
    folder, _ = saved("gpt2")
    expected, model = mirada.load(folder).logits(IDS), mirada.load(folder)
    with torch.inference_mode():
        assert np.array_equal(model.logits(IDS), expected)
        assert np.array_equal(mirada.load(folder).logits(IDS), expected)
        network = model.network
    network(torch.tensor([IDS])).sum().backward()
    assert network.head.weight.grad.any()


def test_a_repeated_block_has_a_cache_for_each_use(saved):
    model = mirada.load(saved("gpt2")[0])
    blocks = model.network.decoder.blocks
    blocks.insert(1, blocks[0])
    seen = []
    with model.freeze().hook("head", lambda x: seen.append(x[-1].numpy().copy())):
        written = model.generate(IDS, max_new_tokens=6, min_new_tokens=6, do_sample=False).token_ids
    assert_close(np.stack(seen), directly(model, [*IDS, *written[:-1]])[-6:])


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda n: setattr(n.head, "weight", torch.nn.Parameter(2 * n.head.weight)), "head.weight"),
        (lambda n: setattr(n.decoder.blocks[0].feed_forward, "activation", torch.nn.ReLU()), "activation"),
        (lambda n: setattr(n.decoder.norm, "eps", 1.0), "decoder.norm"),
    ],
)
def test_an_edit_that_a_checkpoint_would_lose_is_not_saved(saved, tmp_path, edit, cause):
    model = mirada.load(saved("gpt2")[0])
    edit(model.network)
    with pytest.raises(mirada.InputError, match=cause):
        model.save(tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_a_block_wrapper_sees_its_tensors_change_and_keeps_its_casts(saved):
    model = mirada.load(saved("gpt2")[0])
    vector = torch.zeros(model.info()["width"])
    wrap(
        model.network,
        "decoder.blocks.0",
        lambda y: y.view(y.shape).to(torch.int8).to(torch.bfloat16).float() + 2 * vector,
    )
    before = model.freeze().logits(IDS)
    vector += torch.linspace(-1, 1, len(vector))
    after = model.logits(IDS)
    assert "kernels" in repr(model) and np.abs(after - before).max() > 0.01
    assert_close(after, directly(model))


def setting(token):
    def change(y):
        y[:, token] = 1
        return y

    return change


@pytest.mark.parametrize(
    "after",
    [
        setting(0),
        setting(-1),
        lambda y: y.cumsum(1),
        lambda y: y / y.shape[1],
        lambda y: y * y.size(1) ** 0.5,
        lambda y: y + torch.ones(y.shape),
    ],
)
def test_a_block_wrapper_that_depends_on_the_other_tokens_is_refused(saved, after):
    model = mirada.load(saved("gpt2")[0])
    wrap(model.network, "decoder.blocks.0", after)
    with pytest.raises(mirada.InputError, match="tokens"):
        model.freeze().logits(IDS)


def test_a_patched_forward_that_hides_attention_is_refused(saved):
    model = mirada.load(saved("gpt2")[0])
    block = model.network.decoder.blocks[0]
    block.forward = lambda x, original=block.forward, **more: 2 * original(x, **more)
    with pytest.raises(mirada.InputError, match="wrap the block"):
        model.logits(IDS)


BLOCK = "decoder.blocks.0"
PARTS = ["", ".attention", ".attention.query", ".attention_norm", ".feed_forward.up"]


@pytest.mark.parametrize(
    "path", [*(BLOCK + part for part in PARTS), "head", "decoder.embedding", "decoder.embedding.tokens"]
)
def test_wrapping_a_module_changes_no_result(saved, path):
    plain, model = (mirada.load(saved("gpt2")[0]) for _ in range(2))
    wrap(model.network, path)
    model.freeze()
    assert_close(model.logits(IDS), plain.logits(IDS))
    assert model.generate(IDS, max_new_tokens=4).token_ids == plain.generate(IDS, max_new_tokens=4).token_ids
    assert_close(model.trace(IDS).attention(), plain.trace(IDS).attention())
    assert model.info() == plain.info() and model.diagram().columns == plain.diagram().columns
    assert_close(model.positions(5).tables[0].values, plain.positions(5).tables[0].values)


def test_a_hook_inside_a_users_module_sees_only_real_tokens(saved):
    model, seen = mirada.load(saved("gpt2")[0]), []
    model.network.decoder.blocks[0].feed_forward.register_forward_hook(lambda *call: seen.append(call[-1].shape[1]))
    wrap(model.network, f"{BLOCK}.feed_forward")
    model.freeze().logits(IDS)
    assert seen == [len(IDS)]


def test_a_head_with_other_classes_than_the_labels_is_refused(saved):
    model = mirada.load(saved("bert-sequence")[0])
    head = model.network.heads["sequence"]
    head[-1] = torch.nn.Linear(head[-1].in_features, 7)
    with pytest.raises(mirada.InputError, match="7 scores"):
        model.classify("a b")


def test_a_hook_gets_each_prompt_of_a_large_batch_whole(saved):
    model, lengths = mirada.load(saved("gpt2")[0]), []
    with model.hook(BLOCK, lambda x: lengths.append(len(x))):
        model.generate([IDS] * 70, max_new_tokens=1)
    assert lengths == [len(IDS)] * 70


def test_a_hook_that_advances_its_own_models_stream_is_refused(saved):
    model = mirada.load(saved("gpt2")[0])
    stream = iter(model.stream(IDS, max_new_tokens=20, min_new_tokens=20, speculate=False))
    next(stream)
    with model.hook(BLOCK, lambda x: list(stream)), pytest.raises(mirada.InputError, match="running in"):
        model.logits(IDS)


def test_a_hook_ends_with_its_block_in_whichever_thread(saved):
    model = mirada.load(saved("gpt2")[0])
    before = model.logits(IDS)

    def hooking():
        with model.hook(BLOCK, torch.zeros_like):
            yield from itertools.count()

    next(generator := hooking())
    (thread := threading.Thread(target=generator.close)).start()
    thread.join()
    assert np.array_equal(model.logits(IDS), before)


def test_thawing_frees_the_packed_weights(saved):
    model = mirada.load(saved("gpt2")[0])
    model.logits(IDS)
    packed = weakref.ref(model._loaded.weights.backend)
    assert model.network
    gc.collect()
    assert packed() is None


def test_a_forced_end_token_is_no_natural_stop(saved):
    model = mirada.load(saved("gpt2")[0])
    options = {"max_new_tokens": 4, "eos_token_id": 2, "forced_eos_token_id": 2, "min_new_tokens": 3}
    assert model.generate(IDS, **options).finish_reason == "length"


def test_a_pre_hook_that_changes_a_keyword_argument_is_refused(saved):
    model = mirada.load(saved("gpt2")[0])
    block = model.network.get_submodule(BLOCK)
    block.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs), with_kwargs=True)
    assert_close(model.logits(IDS), directly(model))
    block.register_forward_pre_hook(lambda _, args, kwargs: kwargs.update(mask=torch.ones(1, 1)), with_kwargs=True)
    with pytest.raises(mirada.InputError, match="keyword arguments"):
        model.logits(IDS)
