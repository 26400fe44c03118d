"""Recurrent encoder-decoders: against the papers' formulas written out, and then through every task."""

import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import lessons
import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

import mirada
from mirada.cli import run
from mirada.decoding import Feed
from mirada.engine.placement import Placement
from mirada.engine.recurrent import RecurrentRunner
from mirada.engine.weights import Weights
from mirada.nn.recurrent import ATTENTIONS, CELLS, RecurrentEncoderDecoder

KINDS = list(itertools.product(CELLS, ATTENTIONS))
VOCABULARY = 11
ids = st.lists(st.integers(0, VOCABULARY - 1), min_size=1, max_size=7)
pairs = st.lists(st.tuples(ids, ids), min_size=1, max_size=4)


def network(cell, attention, layers=2):
    torch.manual_seed(0)
    made = RecurrentEncoderDecoder(VOCABULARY, 6, layers, cell=cell, attention=attention).eval()
    for each in made.parameters():
        each.data.normal_(0, 0.5)
    return made


def cell_step(kind, module, x, states):
    """One word through every layer. Each layer's state is a list: [s], or for an LSTM, [s, memory cell]."""
    new = []
    for layer, (s, *kept) in enumerate(states):
        names = (f"{part}_{side}_l{layer}" for side in ("ih", "hh") for part in ("weight", "bias"))
        w, b, u, d = (getattr(module, name) for name in names)
        fresh, old = w @ x + b, u @ s + d
        if kind == "rnn":
            new.append([(fresh + old).tanh()])
        elif kind == "gru":
            reset, update, _ = (fresh + old).sigmoid().chunk(3)
            new.append([update * s + (1 - update) * (fresh.chunk(3)[2] + reset * old.chunk(3)[2]).tanh()])
        else:
            write, forget, value, show = (fresh + old).chunk(4)
            memory = forget.sigmoid() * kept[0] + write.sigmoid() * value.tanh()
            new.append([show.sigmoid() * memory.tanh(), memory])
        x = new[-1][0]
    return new


def by_the_papers(net, source, target):
    """Logits and attention weights, a vector at a time."""
    table, decoder, parts = net.head.weight * net.width**0.5, net.decoder, 2 if net.cell == "lstm" else 1

    def read(module, tokens):
        states, seen = [[table.new_zeros(net.width // 2)] * parts] * net.layers, []
        for token in tokens:
            seen.append((states := cell_step(net.cell, module, table[token], states))[-1][0])
        return seen

    forwards, backwards = read(net.encoder.forwards, source), read(net.encoder.backwards, source[::-1])[::-1]
    h = torch.stack([torch.cat(pair) for pair in zip(forwards, backwards, strict=True)])
    summary, a = torch.cat([forwards[-1], backwards[0]]), decoder.attention
    score = {
        "dot": lambda s, hj: s @ hj,
        "general": lambda s, hj: s @ a.key.weight @ hj,
        "additive": lambda s, hj: a.v.weight[0] @ (a.query.weight @ s + a.key.weight @ hj).tanh(),
        "concat": lambda s, hj: (
            a.v.weight[0] @ (torch.cat([a.query.weight, a.key.weight], 1) @ torch.cat([s, hj])).tanh()
        ),
    }.get(net.attention)
    logits, weights = [], []

    def context(s):
        if score is None:
            return summary
        e = torch.stack([score(s, hj) for hj in h]).exp()
        weights.append(e / e.sum())
        return weights[-1] @ h

    first = (decoder.bridge.weight @ summary + decoder.bridge.bias).tanh().view(parts, net.layers, -1)
    states = [list(first[:, layer]) for layer in range(net.layers)]
    for token in target:
        if net.attention in ("none", "additive"):
            c = context(states[-1][0])
            states = cell_step(net.cell, decoder.cell, torch.cat([table[token], c]), states)
        else:
            states = cell_step(net.cell, decoder.cell, table[token], states)
            c = context(states[-1][0])
        mixed = (decoder.output.weight @ torch.cat([states[-1][0], c]) + decoder.output.bias).tanh()
        logits.append(net.head.weight @ mixed + net.head.bias)
    return torch.stack(logits), weights


def padded(rows, filler=3):
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=filler)


@pytest.mark.parametrize(("cell", "attention"), KINDS)
@settings(max_examples=5)
@given(pairs)
def test_a_padded_batch_has_the_papers_logits_and_gradients(cell, attention, rows):
    net, (sources, targets) = network(cell, attention), zip(*rows, strict=True)
    batch = net(padded(sources), padded(targets), padded([[1] * len(each) for each in sources], 0))
    ours = torch.cat([logits[: len(target)] for logits, target in zip(batch, targets, strict=True)])
    theirs = torch.cat([by_the_papers(net, *row)[0] for row in rows])
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)
    gradients = (torch.autograd.grad(each.sin().mean(), list(net.parameters())) for each in (ours, theirs))
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("cell", "attention"), KINDS)
@settings(max_examples=6)
@given(pairs, st.randoms(use_true_random=False))
def test_steps_of_any_size_equal_one_pass(cell, attention, rows, draw):
    """Rows go at their own pace, and now and then one is forked, or wound back."""
    net = network(cell, attention)
    engine = RecurrentRunner(Weights(net, Placement.choose(device="cpu", threads=1)), 64)
    whole = [net(torch.tensor([source]), torch.tensor([target]))[0].detach().numpy() for source, target in rows]
    live = [(number, engine.start(np.array(source))) for number, (source, _) in enumerate(rows)]
    for turn in itertools.count():
        if turn in (1, 2):
            number, state = draw.choice(live)
            live.append((number, fork := state.fork()))
            fork.truncate(draw.randint(0, fork.length))
        feeds, expected = [], []
        for number, state in live:
            if tokens := rows[number][1][state.length :][: draw.randint(1, 3)]:
                feeds.append(Feed(state, np.array(tokens), wanted := draw.randint(0, len(tokens))))
                expected.append(whole[number][state.length + len(tokens) - wanted : state.length + len(tokens)])
        if feeds:
            np.testing.assert_allclose(engine.step(feeds), np.concatenate(expected), atol=1e-4)
        elif turn > 2:
            break


@pytest.mark.parametrize("mask", [[[0, 1, 1]], [[0, 0, 0]], [[1, 0, 1]]])
def test_padding_must_come_last(mask):
    with pytest.raises(mirada.InputError, match="padding must come last"):
        network("gru", "dot")(torch.tensor([[1, 2, 3]]), torch.tensor([[1]]), torch.tensor(mask))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """(cell, attention) -> the folder of a model that translates four words."""
    place, made = tmp_path_factory.mktemp("recurrent"), {}
    data = lessons.translations(place)

    def get(cell="gru", attention="additive"):
        if (cell, attention) not in made:
            options = {"steps": 120, "batch_size": 32, "hold_out": 0, "source": "en", "target": "ca", **lessons.SMALL}
            out = place / f"{cell}-{attention}"
            made[cell, attention] = mirada.train("translate", data, out, arch=cell, attention=attention, **options)
        return made[cell, attention].folder

    return get


SOME = [("gru", "additive"), ("lstm", "general"), ("rnn", "dot"), ("lstm", "concat"), ("gru", "none")]
TEXTS = ["cat sun red night", "bread sea dog cat", "sun", "red dog night sea cat sun bread"]


@pytest.mark.parametrize(("cell", "attention"), SOME)
def test_it_learns_and_decodes_in_every_way(trained, cell, attention):
    model = mirada.load(trained(cell, attention), threads=1)
    assert [each.text for each in model.translate(TEXTS[:2])] == ["gat sol roig nit", "pa mar gos gat"]
    for options in ({"num_beams": 1}, {"num_beams": 3, "length_penalty": 2}, {"num_beams": 1, "top_k": 5, "seed": 1}):
        options |= {"max_new_tokens": 9}
        for text, together in zip(TEXTS, model.generate(TEXTS, **options), strict=True):
            alone = model.generate(text, **options)
            assert alone.token_ids == together.token_ids and alone.score == pytest.approx(together.score, abs=1e-4)
        assert "".join(model.stream(text, **options)) == alone.text
    greedy = model.generate(TEXTS[0], num_beams=1)
    source, target = model.tokenizer.encode(TEXTS[0]), [0, *greedy.token_ids[:-1]]
    logits = model.logits(source, target)
    assert logits.argmax(1).tolist() == greedy.token_ids
    np.testing.assert_allclose(logits, by_the_papers(model.network, source, target)[0].detach(), atol=1e-4)


@pytest.mark.parametrize(("cell", "attention"), SOME[:-1])
def test_a_trace_shows_the_papers_weights(trained, tmp_path, cell, attention):
    model = mirada.load(trained(cell, attention), threads=1)
    trace = model.trace(TEXTS[0])
    logits, weights = by_the_papers(model.network, trace.ids, trace.target_ids)
    np.testing.assert_allclose(trace.attention("cross")[0, 0], torch.stack(weights).detach(), atol=1e-5)
    np.testing.assert_array_equal(trace.alignment(head="mean"), trace.attention("cross")[0, 0])
    np.testing.assert_allclose(trace.logits(), logits.detach(), atol=1e-4)
    assert trace.hidden_states("encoder").shape == (2, len(trace.ids), 32)
    assert trace.tab == "alignment" and trace.save(tmp_path / "alignment.svg").stat().st_size


def test_commands(trained, tmp_path, capsys, monkeypatch):
    def output(*words):
        assert run([*map(str, words), "-m", str(trained()), "--threads", "1"]) == 0
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    facts = json.loads(output("info", "--json"))
    assert (facts["cell"], facts["attention"], facts["tasks"]) == ("gru", "additive", ["generate", "translate"])
    assert "vᵀ tanh" in output("info", "--diagram")
    assert json.loads(output("evaluate", "translate", lessons.translations(tmp_path, 20), "--json"))["bleu"] > 90
    assert "gat" in output("generate", TEXTS[0], "--explain")
    output("look", TEXTS[0])
    assert '"additive"' in (tmp_path / "mirada.html").read_text()


@pytest.mark.parametrize(("cell", "attention"), SOME)
def test_the_diagram_counts_every_parameter(trained, cell, attention):
    diagram = mirada.load(trained(cell, attention)).diagram()
    parts = [part for column in diagram.columns for part in column.before + column.block + column.after]
    assert sum(part.parameters for part in parts) == diagram.parameters


def test_edits_are_used_and_saved(trained, tmp_path):
    model, text = mirada.load(trained("lstm", "general"), threads=1), [5, 6, 7, 1]
    before = model.logits(text, [0, 5])
    model.network.train().decoder.cell.weight_hh_l0.data.mul_(2)
    after = model.logits(text, [0, 5])
    assert not np.allclose(before, after) and model.network.training
    model.freeze().save(tmp_path / "edited")
    np.testing.assert_array_equal(mirada.load(tmp_path / "edited", threads=1).logits(text, [0, 5]), after)


def test_threads_share_a_model(trained):
    model = mirada.load(trained(), threads=1)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(model.translate, TEXTS)) == list(map(model.translate, TEXTS))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda get: mirada.load(get(), precision="int8"), "int8"),
        (lambda get: mirada.load(get("gru", "none")).trace("cat"), "one fixed vector"),
        (lambda get: mirada.load(get()).trace("cat", off=[("cross", 0, 0)]), "no heads"),
        (lambda get: mirada.load(get()).trace("cat", layers=[1]), "from 0 to 0"),
        (lambda get: mirada.load(get()).trace("cat").attention("encoder"), "must be 'cross'"),
        (lambda get: mirada.load(get()).positions(), "no position vectors"),
        (lambda get: mirada.load(get()).embed("cat"), "can't do embed"),
        (lambda get: mirada.load(get()).summarize("cat"), "can't do summarize"),
        (lambda get: mirada.load(get()).generate([5] * 300), "limit"),
        (lambda get: mirada.load(get()).logits([]), "empty"),
    ],
)
def test_what_does_not_apply_is_refused(trained, call, cause):
    with pytest.raises(mirada.InputError, match=cause):
        call(trained)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"mirada_format": 2}, "mirada_format"),
        ({"cell": "transformer"}, "cell is"),
        ({"cell": "lstm"}, "calls for"),
        ({"attention": "dot"}, "no place"),
        ({"hidden_size": 31}, "two directions"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(trained, tmp_path, change, cause):
    config = shutil.copytree(trained("lstm", "concat") if "attention" in change else trained(), tmp_path / "copy")
    (config / "config.json").write_text(json.dumps(json.loads((config / "config.json").read_text()) | change))
    with pytest.raises(mirada.CheckpointError, match=cause):
        mirada.load(config)


def test_transformers_refuses_the_folder(trained):
    with pytest.raises(ValueError, match="mirada_recurrent"):
        hf.AutoModelForSeq2SeqLM.from_pretrained(trained())
