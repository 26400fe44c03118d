"""Every objective learns, and leaves a folder that Mirada and transformers both read."""

import json

import lessons
import numpy as np
import pytest
import tiny
import torch
import transformers as hf
from lessons import SMALL
from PIL import Image

import mirada
from mirada.cli import run


def learn(task, data, tmp_path, **options):
    result = mirada.train(task, data, tmp_path / "out", validate_every=10**6, **{"threads": 1, **options})
    return result, mirada.load(result, threads=1)


def assert_transformers_agrees(folder, kind, text, target=None):
    """On the token ids and the logits, with no weight missing or left over."""
    theirs, loading = kind.from_pretrained(folder, output_loading_info=True)
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    ours = mirada.load(folder, threads=1)
    ids = ours.tokenizer.encode(text)
    assert hf.AutoTokenizer.from_pretrained(folder)(text)["input_ids"] == ids
    more = {} if target is None else {"decoder_input_ids": torch.tensor([target])}
    with torch.no_grad():
        output = theirs(torch.tensor([ids]), **more)
    logits = torch.stack([output.start_logits, output.end_logits], -1) if "start_logits" in output else output[0]
    tiny.assert_close(ours.logits(ids, target).squeeze(), logits.numpy().squeeze(), atol=1e-3)


@pytest.mark.parametrize("tokenizer", ["bpe", "char", "wordpiece"])
def test_next_token(tmp_path, tokenizer):
    options = {"tokenizer": tokenizer, "context": 32, "steps": 80, "hold_out": 0.1, **SMALL}
    result, model = learn("lm", lessons.text(tmp_path), tmp_path, **options)
    assert model.generate("the owl", max_new_tokens=6).text.startswith(" hoots")
    assert result.scores["valid_loss"] < 0.6
    assert_transformers_agrees(result.folder, hf.AutoModelForCausalLM, "the cat é meows")
    assert {file.name for file in result.folder.iterdir()} >= {"loss.png", "metrics.jsonl", "training.json"}
    assert not (result.folder / ".training").exists()


def test_masked_words(tmp_path):
    result, model = learn("mlm", lessons.text(tmp_path), tmp_path, steps=200, batch_size=32, dropout=0, **SMALL)
    assert model.fill_mask("the dog [MASK] .")[0][0].label == "barks"
    assert_transformers_agrees(result.folder, hf.AutoModelForMaskedLM, "the [MASK] moos")


def test_next_sentence(tmp_path):
    data = lessons.written(tmp_path / "text.txt", [f"{word} " * 4 for word in ("one", "two", "three")] * 60)
    options = {"next_sentence": True, "steps": 200, "batch_size": 24, "dropout": 0, **SMALL, "layers": 2}
    result, model = learn("mlm", data, tmp_path, **options)
    assert model.next_sentence("one " * 4, "two " * 4) > 0.5 > model.next_sentence("one " * 4, "three " * 4)
    assert_transformers_agrees(result.folder, hf.AutoModelForPreTraining, "one [MASK]")


def test_span_corruption(tmp_path):
    result, model = learn("denoise", lessons.text(tmp_path), tmp_path, steps=150, batch_size=32, **SMALL)
    assert model.generate("the cow<extra_id_0> .").text == " moos"
    assert_transformers_agrees(result.folder, hf.AutoModelForSeq2SeqLM, "the<extra_id_0> moos", [0, 3])


def test_translation_from_scratch(tmp_path):
    options = {"steps": 250, "batch_size": 32, "dropout": 0, **SMALL, "heads": 2}
    result, model = learn("translate", lessons.translations(tmp_path), tmp_path, **options)
    assert result.scores["bleu"] > 80
    assert model.translate("red sea cat sun").text == "roig mar gat sol"
    assert_transformers_agrees(result.folder, hf.AutoModelForSeq2SeqLM, "red sea", [0, 300 % len(model.tokenizer)])
    theirs = hf.AutoModelForSeq2SeqLM.from_pretrained(result.folder)
    written = theirs.generate(torch.tensor([model.tokenizer.encode("red sea cat sun")]))
    assert model.tokenizer.decode(written[0]) == "roig mar gat sol"


def test_summaries_from_scratch(tmp_path):
    result, model = learn("summarize", lessons.summaries(tmp_path), tmp_path, steps=80, batch_size=16, **SMALL)
    assert result.scores["rougeL"] > 80
    assert model.summarize("sun sea owl").text == "it hoots"
    assert_transformers_agrees(result.folder, hf.AutoModelForSeq2SeqLM, "sun sea owl", [0, 5])


@pytest.mark.parametrize(
    ("task", "start", "lora"),
    [("translate", "t5", False), ("translate", "marian-separate", True), ("summarize", "bart", False)],
)
def test_fine_tuned_encoder_decoders(tmp_path, saved, task, start, lora):
    data = lessons.translations(tmp_path, 16) if task == "translate" else lessons.summaries(tmp_path, 16)
    pair = {"source": "en", "target": "ca"} if start == "t5" else {}
    result, model = learn(task, data, tmp_path, model=saved(start)[0], lora=lora, steps=30, batch_size=4, **pair)
    losses = lessons.logged(result.folder)
    assert np.mean(losses[-4:]) < np.mean(losses[:4]) - 0.2
    assert task in model.info()["tasks"]
    if start == "t5":  # it was told its task in training, so it must be told the same in use
        declared = json.loads((result.folder / "config.json").read_text())["task_specific_params"]
        assert declared == {"translation_en_to_ca": {"prefix": "translate English to Catalan: "}}


@pytest.mark.parametrize("lora", [False, True])
def test_chat_learns_to_stop_when_padding_is_the_end_token(tmp_path, saved, lora):
    start = tiny.edited(saved("gpt2")[0], tmp_path / "start", pad_token_id=tiny.END)
    tiny.edited(start, tmp_path / "plain", "tokenizer_config.json", ["chat_template"], pad_token="</s>")
    options = {"lora": lora, "steps": 120, "batch_size": 4, "learning_rate": 0.01, "dropout": 0}
    result, model = learn("chat", lessons.chats(tmp_path), tmp_path, model=tmp_path / "plain", **options)
    reply = model.chat("owl", max_new_tokens=20)
    assert (reply.text, reply.finish_reason) == ("hoots", "stop")
    assert_transformers_agrees(result.folder, hf.AutoModelForCausalLM, "owl")
    before, after = lessons.weights(start), lessons.weights(result.folder)
    assert torch.equal(before["transformer.wte.weight"], after["transformer.wte.weight"]) == lora


def test_lora_changes_have_low_rank(tmp_path, saved):
    start = saved("llama")[0]
    result, _ = learn("lm", lessons.text(tmp_path, 20), tmp_path, model=start, lora_rank=2, steps=5, context=16)
    name = "model.layers.1.mlp.up_proj.weight"
    assert torch.linalg.matrix_rank(lessons.weights(result.folder)[name] - lessons.weights(start)[name], atol=1e-5) == 2


def test_classifying_text_from_scratch(tmp_path):
    result, model = learn("classify", lessons.reviews(tmp_path), tmp_path, steps=40, batch_size=16, **SMALL)
    assert result.scores["accuracy"] == 100
    assert model.classify("sun sea bad")[0].label == "sad"
    assert_transformers_agrees(result.folder, hf.AutoModelForSequenceClassification, "sun good")


def test_dna_needs_no_flags(tmp_path):
    result, model = learn("classify", lessons.genes(tmp_path), tmp_path, steps=40, batch_size=16)
    assert result.scores["accuracy"] >= 90
    tokens = model.tokenizer.tokens(model.tokenizer.encode("acg TTN\nGAUc"))
    assert tokens == ["[CLS]", "ACG", "T", "T", "N", "GAT", "C", "[SEP]"]


@pytest.mark.parametrize(
    ("task", "start"),
    [
        *(("classify", start) for start in ("bert", "distilbert-words", "bert-tokens", "esm-words", "bart")),
        *(("entities", start) for start in ("bert-pretraining", "xlm-roberta-sequence")),
        *(("answer", start) for start in ("roberta", "distilbert-sequence")),
        *(("mlm", start) for start in ("bert-sequence", "roberta-words")),
    ],
)
def test_any_encoder_takes_a_new_head(tmp_path, saved, task, start):
    make, kind = {
        "classify": (lessons.reviews, hf.AutoModelForSequenceClassification),
        "entities": (lessons.tagged, hf.AutoModelForTokenClassification),
        "answer": (lessons.questions, hf.AutoModelForQuestionAnswering),
        "mlm": (lessons.text, hf.AutoModelForMaskedLM),
    }[task]
    result, _ = learn(task, make(tmp_path, 8), tmp_path, model=saved(start)[0], steps=2)
    theirs, loading = kind.from_pretrained(result.folder, output_loading_info=True)
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    before = saved(start)[1].get_input_embeddings().weight
    assert 0 < (theirs.get_input_embeddings().weight - before).abs().max() < 0.01


def test_entities(tmp_path):
    result, model = learn("entities", lessons.tagged(tmp_path), tmp_path, steps=60, batch_size=16, context=8, **SMALL)
    assert result.scores["f1"] > 95
    found = model.entities("Jordi Puig sun La Paz")
    assert [(each.text, each.label) for each in found] == [("Jordi Puig", "PER"), ("La Paz", "LOC")]
    assert_transformers_agrees(result.folder, hf.AutoModelForTokenClassification, "Anna sun")


def test_answers_in_contexts_longer_than_the_model(tmp_path):
    options = {"steps": 80, "batch_size": 16, "context": 16, **SMALL}
    result, model = learn("answer", lessons.questions(tmp_path, filler=12), tmp_path, **options)
    assert result.scores["f1"] > 95
    assert model.answer("where", "sun " * 40 + "La Paz sea")[0].text == "La Paz"
    assert_transformers_agrees(result.folder, hf.AutoModelForQuestionAnswering, "where Vic")


@pytest.mark.parametrize("start", [None, "vit", "dinov2"])
def test_classifying_pictures(tmp_path, saved, start):
    data, options = lessons.pictures(tmp_path), {"model": saved(start)[0], "lora": True} if start else SMALL
    result, _ = learn("classify", data, tmp_path, valid=data, steps=15, batch_size=4, **options)
    assert result.scores["accuracy"] == 100
    _, loading = hf.AutoModelForImageClassification.from_pretrained(result.folder, output_loading_info=True)
    assert not loading["missing_keys"] and not loading["unexpected_keys"]


@pytest.mark.parametrize("start", [None, "dinov2"])
def test_segmentation(tmp_path, saved, start, capsys):
    data, options = lessons.masks(tmp_path), {"model": saved(start)[0], "learning_rate": 0.003} if start else SMALL
    result, model = learn("segment", data, tmp_path, valid=data, steps=25, batch_size=4, **options)
    assert result.scores["mean_iou"] > 85
    mask = model.segment(data / "images" / "1.jpg")
    assert mask.shape == (40, 60) and (mask[:, :20] == 1).all() and (mask[:, 40:] == 0).all()
    assert not hf.AutoModel.from_pretrained(result.folder, output_loading_info=True)[1]["mismatched_keys"]

    drawn, arguments = tmp_path / "drawn.png", ["segment", str(data / "images" / "1.jpg"), "-m", str(result.folder)]
    assert run([*arguments, "--out", str(drawn), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == pytest.approx({"red": 0.5, "dark": 0.5}, abs=0.1)
    with Image.open(drawn) as picture:
        assert picture.size == (60, 40) and picture.getpixel((5, 35))[1] > 80  # the tint, since no pixel is so green
    with pytest.raises(mirada.CheckpointError, match="mirada_format"):
        mirada.load(tiny.edited(result.folder, tmp_path / "later", mirada_format=2))
