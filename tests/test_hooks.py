"""Hooks and users' own modules, against transformers: on the kernels and on PyTorch."""

import pickle
import threading
from contextlib import ExitStack

import numpy as np
import pytest
import tiny
import torch
from test_speed_paths import pretend_times, spy_on_steps
from tiny import END, START, assert_close, random_ids

import mirada

IDS = [START, *random_ids(40), END]
# For each model, one of our modules and the same one in transformers.
PLACES = [
    ("gpt2", "decoder.blocks.0.attention", "transformer.h.0.attn"),
    ("gpt2", "decoder.blocks.1.feed_forward", "transformer.h.1.mlp"),
    ("gpt2", "decoder.blocks.0", "transformer.h.0"),
    ("gpt2", "decoder.blocks.1.feed_forward.up", "transformer.h.1.mlp.c_fc"),
    ("gpt2", "decoder.embedding.positions", "transformer.wpe"),
    ("gpt2", "head", "lm_head"),
    ("llama", "decoder.blocks.1.attention", "model.layers.1.self_attn"),
    ("llama", "decoder.blocks.0.feed_forward", "model.layers.0.mlp"),
    ("llama", "decoder.blocks.0.feed_forward.gate", "model.layers.0.mlp.gate_proj"),
    ("llama", "decoder.blocks.0.attention.key", "model.layers.0.self_attn.k_proj"),
    ("llama", "decoder.blocks.1", "model.layers.1"),
    ("falcon", "decoder.blocks.0.attention", "transformer.h.0.self_attention"),
    ("bert-words", "encoder.blocks.0.attention", "bert.encoder.layer.0.attention.output.dense"),
    ("bert-words", "encoder.blocks.1", "bert.encoder.layer.1"),
    ("t5", "encoder.blocks.0.feed_forward", "encoder.block.0.layer.1.DenseReluDense"),
    ("t5", "decoder.blocks.1.cross_attention", "decoder.block.1.layer.1.EncDecAttention"),
    ("bart", "decoder.blocks.0", "model.decoder.layers.0"),
]


def steer(x):
    return 0.5 * x + torch.linspace(-1, 1, x.shape[-1])


def theirs(reference, path, function=steer):
    def hook(module, inputs, output):
        return (function(output[0]), *output[1:]) if isinstance(output, tuple) else function(output)

    more = {"decoder_input_ids": torch.tensor([IDS[:9]])} if reference.config.is_encoder_decoder else {}
    with torch.no_grad(), reference.get_submodule(path).register_forward_hook(hook):
        return reference(torch.tensor([IDS]), **more).logits[0].numpy()


def logits(model):
    return model.logits(IDS, IDS[:9] if model.info()["kind"] == "encoder-decoder" else None)


@pytest.mark.parametrize(("name", "path", "their_path"), PLACES)
def test_a_hook_gives_transformers_logits_on_both_paths(saved, name, path, their_path):
    folder, reference = saved(name)
    model, expected = mirada.load(folder), theirs(reference, their_path)
    before = logits(model)
    assert np.abs(before - expected).max() > 0.01
    with model.hook(path, steer):
        assert_close(logits(model), expected)
    assert "kernels" in repr(model) and np.array_equal(logits(model), before)

    network = model.network
    with model.hook(path, steer):
        assert_close(logits(model), expected)
    with network.get_submodule(path).register_forward_hook(lambda module, inputs, output: steer(output)):
        arguments = [IDS, IDS[:9]] if reference.config.is_encoder_decoder else [IDS]
        assert_close(network(*map(torch.tensor, arguments)).detach().numpy(), expected)
        assert_close(logits(model), expected)
        assert_close(logits(model.freeze()), expected)
    assert "kernels" in repr(model) and np.array_equal(logits(model), before)


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("name", ["qwen3", "t5", "esm-words", "dinov2-classifier", "detr", "bart-sequence"])
def test_reading_every_module_changes_no_bit(saved, name, precision):
    model, seen = mirada.load(saved(name)[0], precision=precision), {}
    inputs = torch.ones(3, 35, 35) if name in ("dinov2-classifier", "detr") else IDS
    expected = model.logits(inputs)
    with ExitStack() as hooks:
        for path, module in model._loaded.network.named_modules():
            if path and not path.startswith("backbone") and not isinstance(module, mirada.engine.hooks.NO_TOKEN_ROWS):
                hooks.enter_context(model.hook(path, lambda x, path=path: seen.update({path: x.shape})))
        np.testing.assert_array_equal(model.logits(inputs), expected)
    assert len(seen) > 30 and all(len(shape) == 2 for shape in seen.values())


def test_a_hook_acts_in_every_task_and_on_each_sequence_by_itself(saved):
    def last_only(x):
        x[-1] += 3

    cases = [
        ("llama", "decoder.blocks.0", lambda model, texts: model.generate(texts, max_new_tokens=5, num_beams=2)),
        ("llama", "decoder.blocks.0", lambda model, texts: model.chat(texts, max_new_tokens=5)),
        ("llama", "decoder.blocks.0", lambda model, texts: model.perplexity(texts)),
        ("t5", "encoder.blocks.0", lambda model, texts: model.generate(texts, max_new_tokens=5)),
        ("bert", "encoder.blocks.0", lambda model, texts: model.embed(texts).tolist()),
        ("bert-sequence", "encoder.blocks.0", lambda model, texts: model.classify(texts)),
        ("bert-words", "encoder.blocks.0", lambda model, texts: model.fill_mask([f"<mask> {x}" for x in texts])),
    ]
    for name, path, task in cases:
        model, texts = mirada.load(saved(name)[0]), ["ab", "The kettle"]
        before = task(model, texts)
        with model.hook(path, lambda x: last_only(x) or x * torch.linspace(0, 2, x.shape[1])):
            together = task(model, texts)
            assert together != before and together == [task(model, [text])[0] for text in texts]
        assert task(model, texts) == before


class Later:
    """Steers from its 60th token on, which no earlier call gives away."""

    tokens = 0

    def __call__(self, x):
        self.tokens += len(x)
        return x * 0.3 if self.tokens > 60 else None


@pytest.mark.parametrize("make", [lambda: steer, lambda: lambda x: None, lambda: torch.Tensor.zero_, Later])
def test_drafting_goes_on_under_hooks_which_see_each_real_token_once(saved, monkeypatch, make):
    pretend_times(monkeypatch, draft=0.1)
    model, results = mirada.load(saved("llama")[0]), []
    steps = spy_on_steps(model)
    for speculate in (False, True):
        early, late = [], []
        with (
            model.hook("decoder.blocks.0.attention", lambda x, seen=early: seen.append(x.clone())),
            model.hook("decoder.blocks.0.feed_forward", make()),
            model.hook("decoder.blocks.1", late.append),
        ):
            text = model.generate("ab", min_new_tokens=99, max_new_tokens=99, top_k=9, seed=1, speculate=speculate)
        results.append((text, [x.tolist() for x in early], [x.tolist() for x in late]))
    assert results[0] == results[1] and sum(map(len, results[0][1])) == 3 + 98
    assert -1 in steps and max(steps) > 2


def test_a_hook_neither_uses_nor_spoils_a_chats_cache(saved, llama):
    model, options = mirada.load(saved("llama")[0]), {"max_new_tokens": 6}
    with llama.hook("decoder.blocks.0", steer):
        steered = llama.chat(["Hello", "x"], **options)[0]
    plain = model.chat("Hello", **options)
    with model.hook("decoder.blocks.0", steer):
        assert model.chat("Hello", **options) == steered != plain
    assert model.chat("Hello", **options) == plain


def test_a_hook_belongs_to_its_thread_and_its_model(saved, llama):
    model, options, found = mirada.load(saved("llama")[0]), {"min_new_tokens": 30, "max_new_tokens": 30}, {}

    def work(scale):
        with model.hook("decoder.blocks.0", lambda x: x * scale):
            found[scale] = model.generate("ab", **options), llama.generate("ab", **options)

    threads = [threading.Thread(target=work, args=[scale]) for scale in (1, 2, 3, 4)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    together = dict(found)
    for scale in together:
        work(scale)
    assert together == found and found[2][0] != found[2][1] == found[1][0]


def test_bad_hooks_are_refused_and_leave_the_model_as_it_was(saved):
    model = mirada.load(saved("llama")[0])
    expected = model.generate("ab", max_new_tokens=4)
    for path, function, words in [
        ("decoder.blocks.0.mlp", steer, "nearest is 'decoder.blocks.0"),
        (5, steer, "no module"),
        ("decoder.blocks", steer, "no row for each token"),
        ("head", "steer", "A hook is a function"),
        ("decoder.blocks.0", lambda x: x[:, :5], "must return None, or a tensor of shape"),
        ("decoder.blocks.0", lambda x: "x", "must return"),
        ("decoder.blocks.0", lambda x: model.logits("a"), "can't call the model"),
    ]:
        with pytest.raises(mirada.InputError, match=words), model.hook(path, function):
            model.generate("ab", max_new_tokens=4)
    with pytest.raises(ZeroDivisionError), model.hook("head", lambda x: 1 / 0):
        model.generate(["a", "b"])
    assert model._loaded.runner.slots_in_use == 0 and model.generate("ab", max_new_tokens=4) == expected


def test_pytorchs_hooks_come_and_go_after_freezing(saved):
    model, shapes = mirada.load(saved("gpt2")[0]), []
    before, layer = model.logits(IDS), model.network.decoder.blocks[1].feed_forward
    model.freeze()
    with layer.register_forward_hook(lambda module, inputs, output: shapes.append((inputs[0].shape, output.shape))):
        model.generate([IDS[:3], IDS[:5]], max_new_tokens=1)
    assert shapes == [((1, 3, 42),) * 2, ((1, 5, 42),) * 2]
    with layer.register_forward_pre_hook(lambda module, inputs: steer(inputs[0])):
        assert_close(model.logits(IDS), theirs(saved("gpt2")[1], "transformer.h.1.ln_2"))
    assert "kernels" in repr(model) and np.array_equal(model.logits(IDS), before)


def test_a_network_that_the_user_kept_works_after_freezing(saved):
    model = mirada.load(saved("gpt2")[0])
    before, network = model.logits(IDS), model.network
    model.freeze()
    assert network.head.weight.shape == (tiny.VOCABULARY, 42) and "kernels" in repr(model)
    assert_close(network(torch.tensor(IDS)).detach().numpy(), before)
    model.freeze()
    network.decoder.norm.weight.data *= 2
    network.decoder.norm.bias.data *= 2
    assert_close(model.logits(IDS), 2 * before)
    model.freeze()
    with model.hook("decoder.norm", lambda x: x + 0 * network.head(x).sum()):
        assert_close(model.logits(IDS), 2 * before)
    assert "kernels" in repr(model)


class Sorting(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.mix, self.strength = inner, torch.nn.Linear(42, 42), 1.0

    def forward(self, x):
        batch, tokens, width = x.shape
        y = self.inner(x).view(batch * tokens, width).sort(dim=-1).values.view(x.shape)
        return self.strength * self.mix(y) if y.isfinite().all() else x


class Around(torch.nn.Module):
    """It holds attention, so it is traced."""

    def __init__(self, block):
        super().__init__()
        self.block, self.shift = block, torch.nn.Parameter(torch.randn(42))

    def forward(self, x, **others):
        y = self.block(x, **others)
        y += self.shift
        values, _ = y.topk(3)
        return torch.where(y > values[..., -1:], y.clamp(max=1), 1 - torch.sigmoid(y))


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_users_modules_run_between_the_kernels(saved, precision):
    model, prompts = mirada.load(saved("gpt2")[0], precision=precision), [IDS[:3], IDS[:20]]
    torch.manual_seed(0)
    blocks, inner = model.network.decoder.blocks, []
    blocks[0].feed_forward = own = Sorting(blocks[0].feed_forward)
    blocks[1] = Around(blocks[1])
    with model.hook("decoder.blocks.1.block", lambda x: inner.append(x.clone())):
        model.logits(IDS)
    expected = model.network(torch.tensor([IDS]))[0].detach().numpy()
    assert_close(model.logits(IDS), expected)
    tokens = [each.token_ids for each in model.generate(prompts, max_new_tokens=9)]

    found = model.freeze().logits(IDS)
    assert model.info()["runs_on"].startswith("CPU kernels")
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).logits(IDS), found)
    if precision == "int8":
        # Around jumps where two values tie, so the parts before and after it are each compared on the same input.
        with model.hook("decoder.blocks.1.block", lambda x: inner.append(x.clone()) or inner[0].clone()):
            after = model.logits(IDS)
        for rounded, exact in ((inner[1].numpy(), inner[0].numpy()), (after, expected)):
            assert 0 < np.linalg.norm(rounded - exact) < 0.05 * np.linalg.norm(exact)
    else:
        assert_close(found, expected)
        assert [each.token_ids for each in model.generate(prompts, max_new_tokens=9)] == tokens
    with model.hook("decoder.blocks.0.feed_forward.mix", torch.zeros_like):
        silenced = model.logits(IDS)
    own.strength = 0.0
    assert np.array_equal(model.logits(IDS), silenced) and not np.array_equal(silenced, found)
    assert "kernels" in repr(model)


class RunningMean(torch.nn.Module):
    def forward(self, x):
        return x.cumsum(-2) / 9


def test_a_module_that_mixes_tokens_runs_in_an_encoder_and_is_refused_in_a_decoder(saved):
    encoder, decoder = (mirada.load(saved(name)[0]) for name in ("bert", "gpt2"))
    encoder.network.encoder.blocks[0].feed_forward = decoder.network.decoder.blocks[0].feed_forward = RunningMean()
    expected = encoder.network(torch.tensor([IDS]))[0].detach().numpy()
    assert_close(encoder.freeze().logits(IDS), expected)
    with pytest.raises(mirada.InputError, match="depends on the other tokens"):
        decoder.generate("ab")
