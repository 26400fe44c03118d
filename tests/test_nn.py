"""The public layers against the formulas and against PyTorch's own."""

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import mirada
from mirada import nn
from mirada.decoding import Feed
from mirada.engine.placement import Placement
from mirada.engine.runner import ModelRunner
from mirada.engine.weights import Weights
from mirada.nn import multi_head


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_attention_on_a_worked_example():
    q, k, v = [[1, 0]], [[1, 0], [0, 1]], [[10], [20]]
    output, weights = nn.attention(q, k, v, return_weights=True)
    first = 1 / (1 + np.exp(-1 / np.sqrt(2)))
    assert isinstance(output, np.ndarray) and output.dtype == np.float32
    np.testing.assert_allclose(weights, [[first, 1 - first]], rtol=1e-6)
    np.testing.assert_allclose(output, [[20 - 10 * first]], rtol=1e-6)


@given(st.lists(st.integers(1, 3), max_size=2), st.integers(1, 9), st.booleans(), st.sampled_from([None, 1.0, 0.0]))
def test_attention_equals_pytorchs(batch, tokens, causal, scale):
    q, k, v = torch.randn(3, *batch, tokens, 5, dtype=torch.float64)
    allowed = torch.ones(tokens, tokens, dtype=torch.bool).tril() if causal else None
    expected = F.scaled_dot_product_attention(q, k, v, allowed, scale=scale)
    assert_close(nn.attention(q, k, v, causal, scale), expected)
    assert_close(nn.attention(q[..., -1:, :], k, v, causal, scale), expected[..., -1:, :])


@pytest.mark.parametrize("shapes", [[(4,), (4,), (4,)], [(2, 3), (2, 4), (2, 4)], [(2, 3), (2, 3), (5, 3)]])
def test_attention_explains_shapes_that_dont_fit(shapes):
    with pytest.raises(mirada.MiradaError, match="q is"):
        nn.attention(*map(np.ones, shapes))


def test_positional_encoding_is_the_papers():
    table = nn.positional_encoding(60, 7)
    assert table.shape == (60, 7) and table.dtype == np.float32
    angle = 13 / 10_000 ** (4 / 7)
    np.testing.assert_allclose(table[13, 4:6], [np.sin(angle), np.cos(angle)], rtol=1e-6)


def test_rotary_scores_depend_only_on_distance():
    rotary = nn.RotaryPositions(8)
    scores = rotary(torch.randn(8).expand(20, 8)) @ rotary(torch.randn(8).expand(20, 8)).T
    assert_close(scores[3, 1], scores[19, 17])
    assert not torch.isclose(scores[3, 1], scores[3, 2])


def test_without_positions_attention_ignores_order():
    layer, x, order = nn.MultiHeadAttention(12, 6, kv_heads=2), torch.randn(7, 12), torch.randperm(7)
    assert_close(layer(x[order]), layer(x)[order])


def copy_attention(ours, theirs):
    parts = (ours.query, ours.key, ours.value)
    theirs.in_proj_weight.data = torch.cat([part.weight for part in parts])
    theirs.in_proj_bias.data = torch.cat([part.bias for part in parts])
    theirs.out_proj.load_state_dict(ours.output.state_dict())


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("norm_first", [False, True])
def test_the_2017_model_equals_pytorchs(norm_first):
    ours = nn.Transformer(50, width=12, heads=3, layers=2, hidden=20, norm_first=norm_first).eval()
    theirs = torch.nn.Transformer(12, 3, 2, 2, 20, dropout=0, batch_first=True, norm_first=norm_first)
    for stack, twin in ((ours.encoder, theirs.encoder), (ours.decoder, theirs.decoder)):
        twin.norm = twin.norm if norm_first else None
        for block, layer in zip(stack.blocks, twin.layers, strict=True):
            copy_attention(block.attention, layer.self_attn)
            if block.cross_attention:
                copy_attention(block.cross_attention, layer.multihead_attn)
            layer.linear1.load_state_dict(block.feed_forward.up.state_dict())
            layer.linear2.load_state_dict(block.feed_forward.down.state_dict())

    def embed(ids):
        return ours.head.weight[ids] * 12**0.5 + torch.from_numpy(nn.positional_encoding(ids.shape[1], 12))

    source, target = torch.randint(50, (2, 7)), torch.randint(50, (2, 5))
    real = torch.arange(7) < torch.tensor([[7], [4]])
    future = torch.ones(5, 5, dtype=torch.bool).triu(1)
    masks = {"tgt_mask": future, "src_key_padding_mask": ~real, "memory_key_padding_mask": ~real}
    assert_close(ours(source, target, real), theirs(embed(source), embed(target), **masks) @ ours.head.weight.T)


def test_the_2017_model_learns_to_reverse():
    model = nn.Transformer(12, width=32, heads=4, layers=1, dropout=0.05)
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(200):
        source = torch.randint(1, 12, (32, 4))
        target = F.pad(source.flip(1), (1, 0))
        logits = model.train()(source, target[:, :-1])
        optimiser.zero_grad()
        F.cross_entropy(logits.flatten(0, 1), target[:, 1:].flatten()).backward()
        optimiser.step()
    assert (model.eval()(source, target[:, :-1]).argmax(-1) == target[:, 1:]).float().mean() > 0.95


@pytest.mark.parametrize("plain", [False, True])
def test_the_2017_model_decodes_step_by_step_through_the_cache(plain):
    model = nn.Transformer(50, width=12, heads=3, layers=2).eval()
    sources, target = [torch.randint(50, (n,)) for n in (70, 3)], torch.randint(50, (4,))
    expected = torch.stack([model(source, target) for source in sources], dim=1).detach()
    weights = Weights(model, Placement.choose(device="cpu"))
    weights.fill((parameter, parameter.data) for parameter in model.parameters())
    if plain:
        weights.thaw()
    runner = ModelRunner(weights, 1024)
    states = [runner.start(source.numpy()) for source in sources]
    steps = [runner.step([Feed(state, np.array([token])) for state in states]) for token in target.tolist()]
    assert_close(torch.from_numpy(np.stack(steps)), expected)


@pytest.mark.parametrize("name", ["gpt2", "bert-words"])
def test_gpt_and_bert_are_the_networks_of_their_checkpoints(saved, tmp_path, name):
    sizes = {"gpt2": (nn.GPT, 42, 3, 200, {}), "bert-words": (nn.BERT, 60, 6, 90, {"intermediate_size": 240})}
    kind, width, heads, context, settings = sizes[name]
    reference = type(saved(name)[1])
    reference(reference.config_class(**tiny.MODELS[name][1] | settings, layer_norm_eps=1e-5)).save_pretrained(tmp_path)
    loaded, assembled = mirada.load(tmp_path).network, kind(tiny.VOCABULARY, width, heads, 2, context=context).eval()
    assembled.load_state_dict(loaded.state_dict())
    ids = torch.randint(256, (2, 9))
    assert type(loaded) is kind and torch.equal(assembled(ids), loaded(ids))


@pytest.mark.parametrize("name", ["llama", "bert", "t5"])
def test_models_call_the_formula_and_agree_with_the_tiled_one(saved, monkeypatch, name):
    network, calls, formula = mirada.load(saved(name)[0]).network, [], multi_head.scaled_dot_product_attention
    ids, mask = torch.randint(256, (2, 9)), torch.arange(9) >= torch.tensor([[0], [3]])
    inputs = {"llama": [ids], "bert": [ids, mask], "t5": [ids, ids, mask]}[name]
    monkeypatch.setattr(multi_head, "scaled_dot_product_attention", lambda *x: calls.append(1) or formula(*x))
    expected = network(*inputs)
    monkeypatch.setattr(multi_head, "LONG", 0)
    assert_close(network(*inputs), expected, atol=1e-4, rtol=1e-4)
    assert len(calls) == sum(isinstance(each, nn.MultiHeadAttention) for each in network.modules())


def test_a_gpt_learns_to_count():
    model = nn.GPT(10, width=32, heads=2, layers=1, context=8, dropout=0)
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    ids = (torch.arange(10)[:, None] + torch.arange(6)) % 10
    for _ in range(40):
        optimiser.zero_grad()
        F.cross_entropy(model(ids[:, :-1]).mT, ids[:, 1:]).backward()
        optimiser.step()
    assert torch.equal(model(ids[:, :-1]).argmax(-1), ids[:, 1:])
