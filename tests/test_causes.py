"""Patching, attribution, steering and the parts of a trace, against hooks on transformers and plain reruns."""

import json

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from test_cli import assert_refused, cli  # noqa: F401
from tiny import END, MASK, START, assert_close, random_ids

import mirada
from mirada.interpret.interventions import Direction

CLEAN = "When Mary and John went to the store, John gave a drink to"
CORRUPT = "When Mary and John went to the store, Mary gave a drink to"
# One of each kind of block, cache and mixer.
DECODERS = ["gpt2", "qwen2", "falcon-alibi", "granite-moe", "gemma4", "qwen3.5-moe", "lfm2", "olmo2", "gpt-neox"]
POINTS = {"heads": ".attention.dot_product", "attention": ".attention", "feed_forward": ".feed_forward"}
PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8))


@pytest.fixture(scope="module")
def load(saved):
    models = {}
    return lambda name: models.get(name) or models.setdefault(name, mirada.load(saved(name)[0], threads=1))


def pair(length=13, changed=(5, 8)):
    clean = [START, *random_ids(length - 2), END]
    return clean, [7 + at if at in changed else token for at, token in enumerate(clean)]


def patched_by_hand(model, run, clean, corrupt, path, block):
    """One cell of `effects`, with the public hook."""
    seen = []
    with model.hook(path, seen.append):
        high = run(clean)

    def restore(x):
        x[block] = seen[0][block]

    with model.hook(path, restore):
        middle = run(corrupt)
    return (middle - run(corrupt)) / (high - run(corrupt))


@pytest.mark.parametrize("name", DECODERS)
def test_patching_equals_a_whole_run_for_each_cell(load, name):
    model, (clean, corrupt) = load(name), pair()

    def run(ids):
        return np.subtract(*model.logits(ids)[-1, [40, 50]])

    found = model.patch(clean, corrupt, 40, 50)
    assert found.layers == model.trace(clean).layers()
    heads = model._loaded.network.decoder.blocks[found.layers[0]].attention.config
    path = f"decoder.blocks.{found.layers[0]}.attention.dot_product"
    expected = patched_by_hand(model, run, clean, corrupt, path, np.s_[:, heads.head_size : 2 * heads.head_size])
    assert found.effects[0, 1] == pytest.approx(expected, abs=1e-4) and abs(expected) > 1e-4
    for at, path, layer in (
        ("feed_forward", "0.feed_forward", 0),
        ("attention", "0.attention", 0),
        ("residual", "0", 1),
    ):
        effects = model.patch(clean, corrupt, 40, 50, at=at).effects
        expected = patched_by_hand(model, run, clean, corrupt, f"decoder.blocks.{path}", 8)
        assert effects[layer, 8] == pytest.approx(expected, abs=1e-4) and not effects[:, :5].any()
    assert "kernels" in repr(model) and not model._loaded.runner.slots_in_use


@pytest.mark.parametrize(
    ("name", "kind", "path"),
    [
        ("t5", "encoder", "encoder.blocks.0.attention"),
        ("t5", "cross", "decoder.blocks.0.cross_attention"),
        ("bart-sequence", "encoder", "encoder.blocks.0.attention"),
        ("deberta-v3-sequence", "self", "encoder.blocks.0.attention"),
        ("bert-words", "self", "encoder.blocks.0.attention"),
    ],
)
def test_patching_encoders_and_encoder_decoders(load, name, kind, path):
    model, (clean, corrupt) = load(name), pair()
    clean[3] = corrupt[3] = MASK
    target, row = [0, 9, 11] if name == "t5" else None, 3 if name == "bert-words" else -1
    found = model.patch(clean, corrupt, 1, 2, at="attention", kind=kind, target=target)
    expected = patched_by_hand(
        model, lambda ids: np.subtract(*model.logits(ids, target)[row, [1, 2]]), clean, corrupt, path, 2
    )
    assert found.effects[0, 2] == pytest.approx(expected, abs=2e-4)


@settings(max_examples=8)
@given(st.integers(4, 100), st.data())
def test_restoring_the_only_changed_token_restores_everything(load, length, data):
    changed = data.draw(st.integers(1, length - 1))
    effects = load("qwen2").patch(*pair(length, [changed]), at="residual").effects  # it has a window of 9
    assert_close(effects[0], np.arange(length) == changed, 1e-3)


def test_gpt2s_published_heads_as_hooks_on_transformers_find_them(real):
    found = real("openai-community/gpt2").patch(CLEAN, CORRUPT, answer=" Mary", against=" John")
    strongest = {(layer, head): effect for layer, head, effect in found.strongest(12)}
    assert all(strongest[head] > 0.05 for head in [(5, 5), (7, 9), (8, 6), (8, 10), (9, 9)])
    assert strongest[10, 7] < -0.1 and found.effects[11, 10] < -0.05  # the negative name movers
    theirs, tokenizer = (kind.from_pretrained(found.title) for kind in (hf.GPT2LMHeadModel, hf.AutoTokenizer))
    ids, names = torch.tensor(tokenizer([CLEAN, CORRUPT, CORRUPT]).input_ids), tokenizer(" Mary John").input_ids
    for layer, head in [(8, 6), (10, 7)]:

        def restore(_, inputs, columns=slice(64 * head, 64 * head + 64)):
            inputs[0][2, :, columns] = inputs[0][0, :, columns]

        with torch.no_grad(), theirs.transformer.h[layer].attn.c_proj.register_forward_pre_hook(restore):
            low, high = theirs(ids, logits_to_keep=1).logits[:, -1, names].T
        clean, corrupt, patched = (low - high).tolist()
        assert found.effects[layer, head] == pytest.approx((patched - corrupt) / (clean - corrupt), abs=1e-3)


def log_odds(logits, output):
    others = torch.cat([logits[..., :output], logits[..., output + 1 :]], -1)
    return logits[..., output] - others.logsumexp(-1)


def with_presence(reference, ids, presence, baseline=None, **inputs):
    """transformers' logits, with each token's vector that far from the baseline."""
    table = reference.get_input_embeddings()
    start = 0 if baseline is None else table(torch.tensor(baseline))
    with table.register_forward_hook(lambda _, __, x: start + presence[..., None] * (x - start)):
        return reference(torch.tensor(ids).expand(len(presence), -1), **inputs).logits


@pytest.mark.parametrize("name", ["gpt2", "qwen2", "granite-moe", "lfm2", "bert-sequence", "esm-sequence"])
def test_attributions_follow_their_definitions_on_transformers(load, saved, name):
    model, reference, ids = load(name), saved(name)[1], pair()[0]

    def measure(presence):
        logits = with_presence(reference, ids, presence, baseline=9)
        return log_odds(logits if logits.ndim == 2 else logits[:, -1], 1)

    ordinary = torch.tensor([token not in (START, END) for token in ids])
    with torch.no_grad():
        expected = measure(torch.ones(1, len(ids))) - measure(1 - torch.diag(ordinary.float()))
    assert_close(model.attribute(ids, 1, baseline=9).scores, expected.numpy())

    nodes, weights = (torch.tensor(x).float() for x in np.polynomial.legendre.leggauss(6))
    presence = torch.where(ordinary, (nodes[:, None] + 1) / 2, 1).requires_grad_()
    expected = torch.autograd.grad(weights / 2 @ measure(presence), presence)[0].sum(0) * ordinary
    found = model.attribute(ids, 1, method="integrated_gradients", baseline=9, steps=6)
    assert_close(found.scores, expected.numpy(), 1e-3)
    assert "kernels" in repr(model) and found.tokens == model.trace(ids).tokens


@pytest.mark.parametrize("name", ["gemma4", "qwen3.5-moe", "t5", "bart-sequence", "vit-classifier"])
def test_both_methods_agree_on_one_token_and_gradients_add_up(load, name):
    model = load(name)
    if name == "vit-classifier":
        found = model.attribute(PICTURE, method="integrated_gradients")
        assert found.unexplained < 0.01 and len(found.tokens) == len(model.attribute(PICTURE).scores) == 25
        return
    inputs, options = [START, 70, END], {"baseline": 71, "target": 1, "steps": 200}
    occluded, integrated = (model.attribute(inputs, method=m, **options) for m in ("occlusion", "integrated_gradients"))
    logits = [torch.tensor(model.logits([START, token, END])[-1]) for token in (70, 71)]
    assert occluded.scores[1] == pytest.approx(float(log_odds(logits[0], 1) - log_odds(logits[1], 1)), abs=1e-4)
    if name != "qwen3.5-moe":  # a router's choices jump, which no gradient shows
        assert_close(integrated.scores, occluded.scores, 0.01)


def test_each_written_token_is_explained_as_it_would_be_alone(load):
    model, prompt = load("llama"), "Tea "
    found = model.attribute(prompt, "añ")
    assert found.targets == ["a", "ñ⟨1/2⟩", "ñ⟨2/2⟩"] and found.tokens[-2:] == found.targets[:2]
    alone = model.attribute(prompt + "a", model.tokenizer.encode("ñ")[1])
    assert_close(found.by_target[1], [*alone.scores, 0])
    assert model.attribute(prompt).probabilities == pytest.approx([model.next_tokens(prompt)[0].score], abs=1e-5)


def test_the_outputs_of_each_task_can_be_explained(load):
    text = "Ana vive en Vic"
    best = load("bert-sequence").classify(text)[0]
    found = load("bert-sequence").attribute(text)
    assert (found.target, *found.probabilities) == (best.label, pytest.approx(best.score, abs=1e-5))
    entities = load("bert-tokens").entities(text)
    assert load("bert-tokens").attribute(text).targets == [f"{each.text} ({each.label})" for each in entities]
    long = load("bert-span").attribute(("On?", "x " * 200 + text + " y" * 200), "Vic")  # far past the model's limit
    assert len(long.tokens) <= 90 and text in "".join(long.tokens) and long.scores.any()
    assert load("bert-words").attribute("a [MASK] b <mask>").by_target.shape[0] == 2
    inference = load("xlm-roberta-sequence")
    assert inference.attribute(text, labels=["a", "b"]).target == inference.classify(text, ["a", "b"])[0].label


@pytest.mark.parametrize("name", ["gpt2", "qwen3.5-moe"])
def test_heads_that_are_off_in_generation_are_those_of_a_trace(load, name):
    model, ids, off = load(name), random_ids(9), [(1, 0), (1, 2)]
    plain = model.generate(ids, max_new_tokens=6)
    for options in ({}, {"ablation": "mean"}, {"ablation": "mean", "reference": ["ab", "cde"]}):
        written = model.generate(ids, max_new_tokens=6, off=off, **options)
        logits = model.trace([*ids, *written.token_ids[:-1]], off=off, **options).logits()[len(ids) - 1 :]
        assert written.token_ids == logits.argmax(-1).tolist() and written.score != plain.score
    assert model.generate(ids, max_new_tokens=6) == plain


def test_a_head_off_by_the_mean_gives_its_mean_output(load):
    model, texts = load("gpt2"), ["abc", "defgh"]
    mean = np.concatenate([model.trace(text).head_outputs()[1, 2] for text in texts]).mean(0)
    trace = model.trace("xy", off=[(1, 2)], ablation="mean", reference=texts)
    assert_close(trace.head_outputs()[1, 2], np.tile(mean, (3, 1)))
    with model.off([(1, 2)], ablation="mean", reference=texts):
        after = dict(model.next_tokens("xy", top=263))["q"]
    assert trace.before_and_after("q") == pytest.approx((dict(model.next_tokens("xy", top=263))["q"], after), abs=1e-6)


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_steering_adds_the_difference_of_two_means(load, name):
    model, options = load(name), {"max_new_tokens": 8, "temperature": 1.0, "seed": 3}
    direction = model.direction(["ab", "cde"], "xyz", layer=0)
    ab, cde, xyz = (model.trace(text).hidden_states()[1, 1:].mean(0) for text in ("ab", "cde", "xyz"))
    assert_close(direction.vector, (ab + cde) / 2 - xyz)
    with model.hook("decoder.blocks.0", lambda x: x + torch.tensor(direction.vector * 3)):
        expected, reply = model.generate("Tea", **options), model.chat("Tea", **options)
    assert model.generate("Tea", steer=3 * direction, **options) == expected != model.generate("Tea", **options)
    assert "".join(model.stream("Tea", steer=direction * 3, **options)) == expected.text
    assert model.explain("Tea", compare=False, steer=direction * 3, **options).token_ids == expected.token_ids
    assert (
        model.chat("Tea", steer={"towards": ["ab", "cde"], "away": "xyz", "layer": 0, "strength": 3}, **options)
        == reply
    )
    expected = model.generate("Tea", steer=-direction, **options)
    with model.steer(-direction), model.steer(direction * 0):
        assert model.generate("Tea", **options) == expected


@pytest.mark.parametrize("name", [*DECODERS, "gemma3", "gemma4-moe", "t5", "bart", "vit-classifier"])
def test_direct_effects_add_up_to_the_logit(load, name):
    """What the sublayers leave is the embedding's and the norms' biases, found here by PyTorch's gradient instead."""
    model = load(name)
    ids, target = PICTURE if "vit" in name else random_ids(11), [0, 5, 9] if name in ("t5", "bart") else None
    trace, kind = model.trace(ids, target), "cross" if target else "self"
    network = model._loaded.weights.copy_of_network().float()
    stack, outputs = network.encoder if "vit" in name else network.decoder, {}

    def held_norm(norm, inputs, y):  # the same value, but the divisor passes no gradient
        x = inputs[0] - inputs[0].mean(-1, keepdim=True) * isinstance(norm, torch.nn.LayerNorm)
        divisor = (x.square().mean(-1, keepdim=True) + norm.eps).sqrt()
        shifted = y - (0 if getattr(norm, "bias", None) is None else norm.bias)
        return y + shifted * (divisor / divisor.detach() - 1)

    def cut(sublayer, _, y):
        return outputs.setdefault(sublayer, y.detach().requires_grad_())

    sublayers = [getattr(b, part) for b in stack.blocks for part in ("attention", "cross_attention", "feed_forward")]
    for module in [*stack.modules()]:
        if module in sublayers or isinstance(module, torch.nn.LayerNorm | torch.nn.RMSNorm):
            module.register_forward_hook(cut if module in sublayers else held_norm)
    for block in stack.blocks:
        if getattr(block, "layer_input", None):
            block.layer_input.register_forward_hook(cut)
    head = getattr(network, "head", None)
    if getattr(head, "softcap", None):
        head.softcap = None
    inputs = (
        [model._loaded and mirada.tasks.pictures.prepared(model._loaded, ids)[0]] if "vit" in name else [ids, target]
    )
    logits = network(*(torch.as_tensor(x)[None] for x in inputs if x is not None)).flatten(0, -2)[-1]
    (logits[1] - logits[2]).backward()
    for at, part in (("feed_forward",) * 2, ("attention", "cross_attention" if target else "attention")):
        expected = [(y := outputs[getattr(block, part)]).grad.mul(y).sum().item() for block in stack.blocks]
        assert_close(trace.direct_effects(1, 2, at=at, kind=kind), expected)
    layers = [getattr(stack.blocks[number], part) for number in trace.layers(kind)]
    by_head = trace.head_outputs(kind)
    expected = [np.einsum("htw,tw->h", h, outputs[layer].grad[0]) for h, layer in zip(by_head, layers, strict=True)]
    assert_close(trace.direct_effects(1, 2, kind=kind), expected)
    bias = layers[0].output.bias
    assert_close(by_head[0].sum(0), (outputs[layers[0]][0] - (0 if bias is None else bias)).detach().numpy())


def test_activations_and_routing_are_those_of_transformers(load, saved):
    ids, reference, seen = random_ids(9), saved("qwen3-moe")[1], []
    trace = load("qwen3-moe").trace(ids)
    with (
        torch.no_grad(),
        reference.model.layers[1].mlp.down_proj.register_forward_pre_hook(lambda _, x: seen.extend(x)),
    ):
        scores = torch.stack(reference(torch.tensor([ids]), output_router_logits=True).router_logits).softmax(-1)
    assert (trace.layers(having="neurons"), trace.layers(having="experts")) == ([1], [0, 2])
    assert_close(trace.activations(), seen[0].numpy())
    assert_close(trace.routing(), (scores * (scores >= scores.topk(3).values[..., -1:])).numpy(), 1e-5)


@pytest.mark.parametrize(
    ("name", "call", "words"),
    [
        ("gpt2", lambda m: m.patch("abc", "ab"), "4 tokens and the corrupt one has 3"),
        ("gpt2", lambda m: m.patch("ab", "ab"), "nothing to restore"),
        ("gpt2", lambda m: m.patch("ab", "ac", "xy"), "'xy' must be one token, but the model reads it as x y"),
        ("gpt2", lambda m: m.patch("ab", "ac", "x", "x"), "are the same"),
        ("gpt2", lambda m: m.patch("ab", "ac", at="mlp"), "at must be one of heads"),
        ("gpt2", lambda m: m.patch("ab", "ac", position=9), "positions are numbered from 0 to 2"),
        ("gpt2", lambda m: m.attribute(" "), "The text is empty"),
        ("gpt2", lambda m: m.attribute(["a", "b"]), "one input"),
        ("gpt2", lambda m: m.attribute("a" * 300), "301 tokens"),
        ("gpt2", lambda m: m.attribute("a", method="shap"), "occlusion or integrated_gradients"),
        ("gpt2", lambda m: m.attribute("a", baseline="xy"), "baseline must be one token"),
        ("gpt2", lambda m: m.generate("a", off=[(0, 9)]), "heads are numbered from 0 to 2"),
        ("gpt2", lambda m: m.generate("a", off=[(0, 0)], ablation="median"), "'zero' or 'mean'"),
        ("gpt2", lambda m: m.generate("a", off=[(0, 0)], reference="a"), 'needs ablation="mean"'),
        ("gpt2", lambda m: m.generate("a", steer="happy"), "steer must be a result of model.direction"),
        ("gpt2", lambda m: m.generate("a", steer=Direction(np.ones(3), 0)), "3 numbers, but .* is 42 wide"),
        ("gpt2", lambda m: m.direction([], "a"), "towards must be a text"),
        ("gpt2", lambda m: m.direction("a", "b") * float("nan"), "finite number"),
        ("gpt2", lambda m: m.trace("a").routing(), "no mixture of experts"),
        ("granite-moe", lambda m: m.trace("a").activations(), "for a mixture of experts, see routing"),
        ("lfm2", lambda m: m.generate("a", off=[(0, 0)]), "Layer 0 has no attention"),
        ("bert", lambda m: m.attribute("a"), "needs a model that chooses a token or a label"),
        ("bert-words", lambda m: m.attribute("a"), "no <mask> to fill"),
        ("bert-words", lambda m: m.trace("a").direct_effects(), "output layer is not linear"),
        ("bert-sequence", lambda m: m.attribute("a", "happy"), "no label 'happy'; the nearest are"),
        ("bert-tokens", lambda m: m.patch("a", "b"), "give the position"),
        ("bert-tokens", lambda m: m.attribute("a", np.arange(2)), "target must be an entity"),
        ("bert-sequence", lambda m: m.attribute("a", hypothesis="It is {}."), "hypothesis needs labels"),
        ("gpt2", lambda m: m.generate("a", off=np.array(3)), "must be .layer, head."),
        ("bert-span", lambda m: m.attribute("a"), "give a pair"),
        ("t5", lambda m: m.trace("a", "b").direct_effects(kind="encoder"), "only through the decoder"),
        ("detr", lambda m: m.attribute(PICTURE), "finds objects"),
    ],
)
def test_mistakes_are_named(load, name, call, words):
    with pytest.raises(mirada.InputError, match=words):
        call(load(name))


def test_a_users_hooks_act_in_each_run_and_stop_gradients(load):
    model, (clean, corrupt) = load("gpt2"), pair()
    with model.off([(0, 1)]):
        assert model.patch(clean, corrupt).effects[0, 1] == 0
        with pytest.raises(mirada.InputError, match="can't pass through hooks"):
            model.attribute(clean, method="integrated_gradients")


def test_patching_on_pytorch_and_in_8_bits(load, saved):
    clean, corrupt = pair()
    expected, thawed = load("qwen2").patch(clean, corrupt, 40, 50).effects, mirada.load(saved("qwen2")[0])
    assert thawed.network is not None and "PyTorch" in repr(thawed)
    assert_close(thawed.patch(clean, corrupt, 40, 50).effects, expected, 1e-3)
    rounded = mirada.load(saved("qwen2")[0], precision="int8")
    assert rounded.patch(*pair(changed=[4]), at="residual").effects[0, 4] == pytest.approx(1, abs=1e-6)


def test_the_commands(cli, load):  # noqa: F811
    found = json.loads(cli("classify @bert-sequence Tea --explain --json").out)
    assert_close(found["scores"], load("bert-sequence").attribute("Tea").scores)
    assert "log-odds" in cli("entities @bert-tokens --explain", stdin="Ana vive en Vic\n").out
    assert "El blau" in cli("answer @llama On? Vic --explain --language ca").out
    assert cli("attribute @llama Tea --target ab -o why.png").status == 0
    assert "restored" in cli("patch @llama Tea Toa --at residual").out
    steer = {"towards": ["a", "b"], "away": ["c"], "strength": 4}
    expected = load("llama").generate("Tea", max_new_tokens=5, steer=steer, off=[(0, 1)], ablation="mean")
    flags = "--max-new-tokens 5 --towards a --towards b --away c --strength 4 --off 0.1 --ablation mean --json"
    assert json.loads(cli(f"generate @llama Tea {flags}").out)["token_ids"] == expected.token_ids
    assert cli(f"chat @llama Tea {flags}").status == 0
    assert_refused(cli("generate @llama Tea --towards a"), "both --towards and --away")
    assert_refused(cli("classify @bert-sequence --explain -i reviews.csv"), "for one input")
