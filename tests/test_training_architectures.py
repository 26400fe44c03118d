"""--arch and --attention: each kind learns, is stored so that nothing misreads it, and runs as it was trained."""

import json

import lessons
import numpy as np
import pytest
import torch
import training_processes
import transformers as hf
from lessons import SMALL
from test_browser import ALL_WEIGHTS, browser, click_through, visit  # noqa: F401 (fixtures)

import mirada

KINDS = {
    "sparse": {"window": 3, "global_tokens": 1, "stride": 2},
    "linear": {"attention": "linear"},
}
QUICK = {"hold_out": 0, "dropout": 0, **SMALL}


def trained(task, data, tmp_path, **options):
    """The objective, whose network gets random weights, and the model that was saved from it."""
    objective, learner = lessons.learner(task, data, tmp_path / "cache", **QUICK | options)
    generator = torch.Generator().manual_seed(0)
    for each in learner.network.parameters():
        each.data += 0.2 * torch.randn(each.shape, generator=generator)
    learner.network.eval()
    learner.export(tmp_path / "model")
    return objective, mirada.load(tmp_path / "model", threads=1)


def long_lines(folder):
    return lessons.written(folder / "text.txt", ["the cat meows and the dog barks " * count for count in (5, 1, 2)])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("task", ["lm", "mlm", "denoise", "translate", "summarize"])
def test_a_saved_model_computes_what_training_did(tmp_path, task, kind):
    """On sequences of several lengths, which are long enough for a stride to count."""
    data, languages = long_lines(tmp_path), {"source": "en", "target": "ca"} if task == "translate" else {}
    if task in ("translate", "summarize"):
        rows = (f"{line},{line[::-1]}" for line in data.read_text().splitlines())
        data = lessons.written(tmp_path / "pairs.csv", ["source,target", *rows])
    objective, model = trained(task, data, tmp_path, tokenizer="char", context=200, **KINDS[kind], **languages)
    samples = [objective.train.draw(number, 0) for number in range(objective.train.count)]
    with torch.no_grad():
        head = objective.model.heads["words"] if task == "mlm" else objective.next_token_logits
        rows = head(objective.hidden_states(samples))
    for sample, expected in zip(samples, rows.split([len(each.labels) for each in samples]), strict=True):
        logits = model.logits(sample.source[0], sample.inputs[0]) if sample.source else model.logits(sample.inputs[0])
        np.testing.assert_allclose(logits[sample.output_rows] if task == "mlm" else logits, expected, atol=2e-4)

    assert model.info()["attention"] == kind
    model.save(tmp_path / "again")
    for folder in (tmp_path / "model", tmp_path / "again"):
        stored = json.loads((folder / "config.json").read_text())
        assert stored["mirada_format"] == 1 and stored["architectures"][0].count("Mirada") == 1
        with pytest.raises(ValueError, match="mirada_"):
            hf.AutoModel.from_pretrained(folder)
    if task != "mlm":
        prompt = (samples[0].source or samples[0].inputs)[0][:140].tolist()
        new = model.generate(prompt, num_beams=1, max_new_tokens=8).token_ids
        logits = model.logits([*prompt, *new[:-1]]) if task == "lm" else model.logits(prompt, [0, *new[:-1]])
        assert logits[-len(new) :].argmax(1).tolist() == new


@pytest.mark.parametrize("options", [*KINDS.values(), {"attention": "sparse"}])
def test_each_kind_learns_the_next_token(tmp_path, options):
    result = mirada.train("lm", lessons.text(tmp_path), tmp_path / "out", context=32, steps=80, **QUICK, **options)
    model = mirada.load(result, threads=1)
    for beams in (1, 3):
        assert model.generate("the owl", max_new_tokens=6, num_beams=beams).text.startswith(" hoots")
    tuned = mirada.train("lm", tmp_path / "text.txt", tmp_path / "tuned", model=result.folder, steps=1, hold_out=0)
    assert mirada.load(tuned).info() | {"name": "", "threads": 0} == model.info() | {"name": "", "threads": 0}


@pytest.mark.parametrize("options", [{"window": 2}, KINDS["linear"]])
def test_a_classifier_sees_past_its_window_and_keeps_its_kind_under_a_new_head(tmp_path, options):
    result = mirada.train("classify", lessons.reviews(tmp_path), tmp_path / "out", steps=60, **QUICK, **options)
    model = mirada.load(result, threads=1)
    assert [model.classify(f"cat dog sun sea {word}")[0].label for word in ("good", "bad")] == ["glad", "sad"]
    tagger = mirada.train("entities", lessons.tagged(tmp_path, 5), tmp_path / "tagger", model=result.folder, steps=1)
    assert mirada.load(tagger).info()["attention"] == model.info()["attention"] != "full"


def test_a_causal_window_is_an_ordinary_mistral(tmp_path):
    _, model = trained("lm", lessons.text(tmp_path), tmp_path, window=3, context=32)
    ids = model.tokenizer.encode(text := "the cat meows . the owl hoots .")
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "model")(text)["input_ids"] == ids
    theirs = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert theirs.config.sliding_window == 3
    np.testing.assert_allclose(model.logits(ids), theirs(torch.tensor([ids])).logits[0].detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"mirada_format": 2}, "mirada_format"),
        ({"mirada_attention": None}, "mirada_attention is missing"),
        ({"mirada_attention": {"kind": "hashed"}}, "kind is 'hashed'"),
        ({"mirada_attention": {"kind": "linear", "window": 3}}, "'window'"),
        ({"mirada_attention": {"kind": "sparse", "window": 0, "block": 64}}, "window is 0"),
    ],
)
def test_an_unknown_pattern_is_refused(tmp_path, change, cause):
    trained("lm", lessons.text(tmp_path, 9), tmp_path, attention="linear")
    config = tmp_path / "model" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(mirada.CheckpointError, match=cause):
        mirada.load(config.parent)


@pytest.mark.parametrize(
    ("task", "options", "cause"),
    [
        ("lm", {"arch": "lstm"}, "is for translate and summarize"),
        ("translate", {"attention": "dot"}, "is for --arch rnn, lstm or gru"),
        ("translate", {"arch": "gru", "attention": "linear"}, "is for --arch transformer"),
        ("translate", {"arch": "gru", "heads": 2}, "--heads is for a Transformer"),
        ("translate", {"arch": "gru", "window": 2}, "--window is for a Transformer"),
        ("translate", {"arch": "gru", "width": 33}, "two directions"),
        ("translate", {"arch": "gru", "activation_checkpointing": True}, "recurrent model has none"),
        ("translate", {"attention": "linear", "global_tokens": 0}, "is for --attention sparse"),
        ("translate", {"attention": "sparse", "model": "other"}, "describes a new model"),
        ("classify", {"attention": "linear"}, "models of text"),
    ],
)
def test_flags_that_do_not_fit_are_refused(tmp_path, task, options, cause):
    data = lessons.pictures(tmp_path, 2) if task == "classify" else lessons.translations(tmp_path, 5)
    with pytest.raises(mirada.InputError, match=cause):
        mirada.train(task, data, tmp_path / "out", steps=1, **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", [{"arch": "lstm", "attention": "bahdanau"}, KINDS["linear"]])
def test_a_resumed_run_ends_with_the_same_bits(tmp_path, kind):
    data, options = lessons.translations(tmp_path, 30), {"steps": 8, "batch_size": 7, "hold_out": 0.2, **SMALL, **kind}
    training_processes.interrupted(data, tmp_path / "broken", task="translate", options=options)
    resumed = mirada.train("translate", data, tmp_path / "broken", resume=True)
    unbroken = mirada.train("translate", data, tmp_path / "unbroken", **options)
    torch.testing.assert_close(lessons.weights(resumed.folder), lessons.weights(unbroken.folder), rtol=0, atol=0)


@pytest.mark.parametrize("options", [{"accumulate": 3}, {"precision": "bfloat16"}])
@pytest.mark.parametrize(("arch", "attention"), [("gru", "additive"), ("lstm", "luong")])
def test_a_recurrent_step_has_one_gradient_however_it_is_padded(tmp_path, arch, attention, options):
    rows = [f"{'cat ' * source}dog\t{'gat ' * target}gos" for source, target in ((0, 5), (9, 1), (4, 12))]
    data, found = lessons.written(tmp_path / "pairs.tsv", ["en\tca", *rows]), []
    for more in ({}, options):
        _, learner = lessons.learner("translate", data, tmp_path, arch=arch, attention=attention, **QUICK, **more)
        learner.gradient(0)
        found.append(torch.cat([each.grad.flatten() for each in learner.network.parameters()]))
    torch.testing.assert_close(*found, rtol=0, atol=(0.1 if "precision" in options else 1e-5) * found[0].abs().max())


def test_a_recurrent_summariser_learns_and_is_fine_tuned(tmp_path):
    data = lessons.summaries(tmp_path)
    result = mirada.train("summarize", data, tmp_path / "out", arch="gru", steps=60, batch_size=32, **QUICK)
    tuned = mirada.train("summarize", data, tmp_path / "tuned", model=result.folder, steps=2, threads=1)
    assert mirada.load(tuned, threads=1).summarize("sun sea owl").text == "it hoots"
    with pytest.raises(mirada.InputError, match="recurrent model has none"):
        mirada.train("summarize", data, tmp_path / "adapted", model=result.folder, lora=True)


def test_smoothed_answers_do_not_count_padding(tmp_path):
    data, options = lessons.questions(tmp_path, 4, filler=9), {"label_smoothing": 0.1, "batch_size": 4, **QUICK}
    losses = [lessons.learner("answer", data, tmp_path, accumulate=n, **options)[1].gradient(0) for n in (1, 4)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.parametrize("options", [*KINDS.values(), {"arch": "gru"}])
def test_a_page_shows_the_weights_that_were_used(tmp_path, visit, options):  # noqa: F811
    _, model = trained("translate", lessons.translations(tmp_path, 9), tmp_path, tokenizer="char", **options)
    trace = model.trace("red cat " * 17, "gat roig " * 15)
    for kind in [kind for kind in trace.kinds if kind != "cross"]:  # from the weights, the block's output follows
        stack = getattr(model.network, kind)
        x, layer = torch.from_numpy(trace.hidden_states(kind)[0]), stack.blocks[0].attention
        mixed = torch.from_numpy(trace.attention(kind)[0] @ trace.values(kind)[0]).transpose(0, 1).flatten(1)
        torch.testing.assert_close(layer.output(mixed), layer(x), rtol=0, atol=1e-4)
    page = visit(trace + model.diagram())
    for kind in trace.kinds:
        found = np.array(page.evaluate(ALL_WEIGHTS, kind)).reshape(trace.attention(kind).shape)
        np.testing.assert_allclose(found, trace.attention(kind), atol=1e-4)
    assert {"steps", "alignment", "diagram"} <= set(click_through(page))
