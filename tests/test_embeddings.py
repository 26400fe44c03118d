"""Embeddings and cross-encoders against sentence-transformers, which also saves the tiny checkpoints."""

import json
import shutil

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tiny import assert_close

import mirada
from mirada import CheckpointError, InputError
from mirada.tasks.embed import embed
from mirada.tasks.encoding import Tokenized

TEXTS = ["Tea.", "  spaces around \n", "", "ΟΔΟΣ <mask> 🍵", "A longer one, about rice."]
LONG = " ".join(f"Line {number} is here." for number in range(30))
PROMPTS = {"query": "Find: ", "document": "Text: ", "topic": "Topic of "}
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{{ task }}{{ mood }}{{ eos_token }}"
SETTINGS, TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"
INPUT_NAMES = ["input_ids", "token_type_ids", "attention_mask"]
RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
FILLER = "The weather stayed mild and the road was quiet. "


def with_template(source, folder, template):
    return str(tiny.edited(source, folder, "tokenizer_config.json", chat_template=template, pad_token="</s>"))


def both(folder):
    return mirada.load(folder), SentenceTransformer(str(folder), device="cpu")


@pytest.fixture
def made(saved, tmp_path):
    """Saves a network under a pooling and further modules, and gives the folder."""

    def make(*later, name="bert", pooling=None, template=None, transformer=None, safe=True, **settings):
        network = modules.Transformer(with_template(saved(name)[0], tmp_path / "in", template), **transformer or {})
        model = SentenceTransformer(modules=[network, modules.Pooling(60, **pooling or {}), *later], **settings)
        with torch.no_grad():
            for parameter in torch.nn.ModuleList(later).parameters():
                parameter.add_(torch.randn_like(parameter) * 0.1)
        model.save(str(tmp_path / "out"), create_model_card=False, safe_serialization=safe)
        return tmp_path / "out"

    return make


def changed(folder, file, **changes):
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    return folder


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize("name", ["bert", "qwen3"])
def test_prompts_with_every_pooling(made, name, include_prompt):
    pooling = {"pooling_mode": modules.Pooling.POOLING_MODES, "include_prompt": include_prompt}
    ours, theirs = both(made(name=name, pooling=pooling, prompts=PROMPTS, default_prompt_name="topic"))
    texts = [text for text in TEXTS if text or name == "bert"]  # with no end token, nothing would be left to pool
    assert_close(ours.embed(texts), theirs.encode(texts))
    assert_close(ours.embed(texts, prompt="query"), theirs.encode_query(texts))
    assert_close(ours.embed(texts, prompt="document"), theirs.encode_document(texts))
    for prompt in ("Say this: ", ""):
        assert_close(ours.embed(texts, prompt=prompt), theirs.encode(texts, prompt=prompt))
    assert_close(ours.embed(LONG, truncate=True), theirs.encode(LONG))
    with pytest.raises(InputError, match=r"no prompt named qeury.*query, document, topic"):
        ours.embed("Tea.", prompt="qeury")


def test_a_decoder_that_attends_both_ways(made):
    causal = mirada.load(folder := made(name="qwen3")).embed(TEXTS)
    ours, theirs = both(changed(folder, "config.json", is_causal=False))
    assert_close(ours.embed(TEXTS), theirs.encode(TEXTS))
    assert np.abs(ours.embed(TEXTS) - causal).max() > 0.01


@pytest.mark.parametrize("measure", ["cosine", "dot", "euclidean", "manhattan"])
def test_similarity_is_from_a_query_to_documents_by_the_declared_measure(made, measure):
    ours, theirs = both(made(prompts=PROMPTS, similarity_fn_name=measure))
    expected = theirs.similarity(theirs.encode_query("Tea?"), theirs.encode_document(TEXTS))[0]
    assert_close(ours.similarity("Tea?", TEXTS), expected.numpy())
    expected = theirs.similarity(*(theirs.encode(side, prompt_name="topic") for side in ("Tea?", TEXTS)))[0]
    assert_close(ours.similarity("Tea?", TEXTS, prompt="topic"), expected.numpy())


def test_a_passage_prompt_serves_for_documents_and_a_lone_default_for_both_sides(made):
    ours, theirs = both(folder := made(prompts={"query": "query: ", "passage": "passage: "}))
    assert_close(ours.embed("Tea.", prompt="document"), theirs.encode("Tea.", prompt_name="passage"))
    ours, theirs = both(changed(folder, SETTINGS, prompts={"topic": "Topic of "}, default_prompt_name="topic"))
    assert_close(ours.similarity("Tea.", "Rice."), theirs.similarity(*theirs.encode(["Tea.", "Rice."])).item())


@pytest.mark.parametrize("safe", [True, False], ids=["safetensors", "bin"])
def test_later_modules_and_truncate_dim_apply_and_survive_a_save(made, safe, tmp_path):
    later = [
        modules.Dense(60, 60, use_residual=True),
        modules.Dense(60, 33, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        modules.Dropout(),
        modules.LayerNorm(33),
        *(modules.Dense(33, 33, activation_function=kind()) for kind in (torch.nn.SiLU, torch.nn.ReLU)),
        modules.Normalize(),
    ]
    ours, theirs = both(made(*later, safe=safe, truncate_dim=20))
    assert theirs.encode(TEXTS).shape == (5, 20)
    assert_close(ours.embed(TEXTS), theirs.encode(TEXTS))
    np.testing.assert_array_equal(ours.embed(TEXTS), [ours.embed(text) for text in TEXTS])
    ours.save(tmp_path / "again")
    np.testing.assert_array_equal(mirada.load(tmp_path / "again").embed(TEXTS), ours.embed(TEXTS))


@pytest.mark.parametrize("structured", [False, True])
def test_inputs_go_through_the_chat_template(made, structured):
    template = TEMPLATE.replace("m.content", "m.content[0].text or m.content") if structured else TEMPLATE
    transformer = {"processing_kwargs": {"chat_template": {"mood": "calm"}}}
    folder = made(name="qwen3", template=template, transformer=transformer, prompts=PROMPTS)
    ours, theirs = both(folder)
    assert_close(ours.embed(TEXTS), theirs.encode(TEXTS))
    assert_close(ours.embed(TEXTS, prompt="query"), theirs.encode_query(TEXTS))
    assert_close(ours.embed(LONG, prompt="topic", truncate=True), theirs.encode(LONG, prompt_name="topic"))
    talk = [{"role": "user", "content": "Tea?"}, {"role": "assistant", "content": "Please."}]
    assert_close(ours.embed(talk), theirs.encode(talk))
    with pytest.raises(InputError, match="role"):
        ours.embed({"text": "Tea?"})


@pytest.mark.parametrize("template", [None, TEMPLATE])
def test_each_window_of_a_long_text_has_the_prompt(made, template):
    model, halves = mirada.load(made(template=template, prompts=PROMPTS)), ["a" * 50, "b" * 50]
    assert_close(model.embed("".join(halves), prompt="query"), model.embed(halves, prompt="query").mean(0))
    for text, prompt in (("Tea.", "Very long " * 9), (LONG, "Long " * 14)):
        with pytest.raises(InputError, match="leaves too little"):
            model.embed(text, prompt=prompt)


def test_token_ids_get_the_default_prompt_too(made):
    model = mirada.load(made(prompts=PROMPTS, default_prompt_name="topic"))
    ids = Tokenized(model.tokenizer.encode("Tea.", special_tokens=False))
    np.testing.assert_array_equal(embed(model._loaded, [ids], False)[0], model.embed("Tea."))


@pytest.mark.parametrize(
    "changes",
    [
        {"do_lower_case": True},
        {"max_seq_length": 12},
        {"query_length": 9, "document_length": 14},
        {"max_seq_length": 30, "tokenizer_args": {"model_max_length": 12, "padding_side": "right"}},
        {"processing_kwargs": {"text": {"max_length": 12}}},
    ],
    ids=str,
)
def test_settings_of_the_transformer_module(made, changes):
    ours, theirs = both(changed(made(), TRANSFORMER, **changes))
    for prompt, encode in ((None, theirs.encode), ("query", theirs.encode_query), ("document", theirs.encode_document)):
        assert_close(ours.embed(TEXTS, prompt=prompt, truncate=True), encode(TEXTS))


def test_what_is_not_implemented_is_refused_by_name(made, tmp_path):
    source = made(modules.Dense(60, 7))
    hidden = {"text": {"method": "forward", "method_output_name": ["hidden_states", 1]}}
    for file, changes, named in [
        (TRANSFORMER, {"query_expansion": {"length": 32}}, "query_expansion"),
        (TRANSFORMER, {"modality_config": hidden}, "hidden_states"),
        (TRANSFORMER, {"transformer_task": "fill-mask"}, "transformer_task"),
        (TRANSFORMER, {"config_args": {"num_hidden_layers": 1}}, "num_hidden_layers"),
        (TRANSFORMER, {"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_special_tokens"),
        (TRANSFORMER, {"processing_kwargs": {"chat_template": {"continue_final_message": True}}}, "continue_final"),
        (SETTINGS, {"model_type": "SparseEncoder"}, "SparseEncoder"),
        (SETTINGS, {"truncate_dim": -1}, "truncate_dim"),
        (SETTINGS, {"default_prompt_name": "lost"}, "lost"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("2_Dense/config.json", {"activation_function": "my.Tanh"}, "my.Tanh"),
    ]:
        with pytest.raises(CheckpointError, match=named):
            mirada.load(tiny.edited(source, tmp_path / "odd", file, **changes)).embed("Tea.")
    listed = (source / "modules.json").read_text()
    (source / "modules.json").write_text(listed.replace("sentence_transformers.base.modules.transformer", "custom_st"))
    with pytest.raises(CheckpointError, match=r"custom_st\.Transformer"):
        mirada.load(source).embed("Tea.")
    (source / "modules.json").write_text(listed)
    shutil.rmtree(source / "1_Pooling")
    with pytest.raises(CheckpointError, match=r"1_Pooling/config\.json is missing"):
        mirada.load(source).embed("Tea.")


@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "paraphrase-multilingual-MiniLM-L12-v2"])
def test_real_vectors_match_whatever_space_surrounds_the_text(real, name):
    ours = real(f"sentence-transformers/{name}")
    theirs = SentenceTransformer(str(ours._loaded.checkpoint.folder), device="cpu")

    @given(st.lists(st.sampled_from([" ", "\n", "\t", "\xa0", "tea", "Niño", "."]), max_size=6).map("".join))
    def check(text):
        assert_close(ours.embed(text), theirs.encode(text))

    check()


@pytest.fixture
def ranker(saved, tmp_path):
    """A folder with a tiny cross-encoder that declares no activation."""
    folder = with_template(saved("bert")[0], tmp_path / "ranker", None)
    torch.manual_seed(0)
    network = tiny.hf.BertForSequenceClassification.from_pretrained(folder, num_labels=1)
    network.classifier.weight.data.normal_()
    network.save_pretrained(folder)
    return changed(tmp_path / "ranker", "tokenizer_config.json", model_input_names=INPUT_NAMES)


@pytest.mark.parametrize(
    "declared",
    [
        {},
        {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"},
        {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}},
    ],
    ids=str,
)
def test_a_cross_encoder_has_the_activation_that_its_config_declares(ranker, declared):
    ours, theirs = mirada.load(changed(ranker, "config.json", **declared)), CrossEncoder(str(ranker), device="cpu")
    pairs = [("Tea?", text) for text in TEXTS if text]
    assert_close(ours.similarity(*zip(*pairs, strict=True)), theirs.predict(pairs))
    assert_close([labels[0].score for labels in ours.classify(pairs)], theirs.predict(pairs))


def test_a_newly_saved_cross_encoder_with_a_prompt_and_a_limit(ranker, tmp_path):
    options = {"prompts": PROMPTS, "default_prompt_name": "query", "max_length": 40}
    theirs = CrossEncoder(str(ranker), activation_fn=torch.nn.Identity(), device="cpu", **options)
    theirs.save(str(tmp_path / "out"), create_model_card=False)
    found = mirada.load(tmp_path / "out").similarity("Tea?", ["Rice.", LONG], truncate=True)
    assert_close(found, theirs.predict([("Tea?", "Rice."), ("Tea?", LONG)]))


def test_a_regression_model_gives_its_own_number(ranker):
    probability = mirada.load(ranker).similarity("Tea?", "Rice.")
    number = mirada.load(changed(ranker, "config.json", problem_type="regression")).similarity("Tea?", "Rice.")
    assert_close(1 / (1 + np.exp(-number)), probability)


def test_a_long_document_scores_as_its_best_window(ranker):
    model, document = mirada.load(ranker), LONG[:111]
    scores = model.similarity("?", [document[start : start + 45] for start in range(0, 67, 22)])
    assert model.similarity("?", document) == max(scores) == model.classify(["Alone", ("?", document)])[1][0].score
    assert np.isfinite(model.similarity(LONG, [LONG, "a", ""])).all()


def test_what_one_part_of_a_long_text_shows_is_not_averaged_away(saved):
    def scores(labels):
        return np.array([score for _, score in sorted(labels)])

    plain, halves = mirada.load(saved("bert-sequence")[0]), ["a" * 70, "b" * 70]
    each = list(map(scores, plain.classify(halves, multi_label=True)))
    assert_close(scores(plain.classify("".join(halves), multi_label=True)), np.max(each, 0))

    model, text = mirada.load(saved("bart-sequence")[0]), LONG[:111]
    passages = [text[start : start + 45] for start in range(0, 67, 22)]
    each = list(map(scores, model.classify(passages, ["rice", "tea"], multi_label=True)))
    assert_close(scores(model.classify(text, ["rice", "tea"], multi_label=True)), np.max(each, 0))


def test_a_long_premise_entails_what_one_passage_does(saved, monkeypatch):
    model, neutral, entailed = mirada.load(saved("bart-sequence")[0]), [0.1, 0.8, 0.1], [0.1, 0.2, 0.7]
    for passages, label, score in (([neutral] * 3 + [entailed], "entailment", 0.7), ([neutral] * 4, "neutral", 0.8)):
        monkeypatch.setattr("mirada.tasks.passages.sequence_logits", lambda *_, rows=passages: np.log(rows))
        assert model.classify((LONG[:111], "Tea."))[0] == (label, pytest.approx(score))


@pytest.mark.parametrize(
    ("question", "answer", "near_miss", "before"),
    [
        ("How many people live in Berlin?", "Berlin has 3.5 million inhabitants. ", "Berlin has many museums.", 0),
        ("Who built the bridge?", "The bridge was built by Marta Quarrington. ", "The bridge is long.", 100),
    ],
)
def test_a_real_cross_encoder_finds_the_answer_in_2500_words(real, question, answer, near_miss, before):
    ours = real(RANKER)
    theirs = CrossEncoder(str(ours._loaded.checkpoint.folder), device="cpu")
    document = FILLER * before + answer + FILLER * (280 - before)
    long, *short = ours.similarity(question, [document, answer, near_miss])
    assert_close(short, theirs.predict([(question, answer), (question, near_miss)]))
    assert long > short[1] and short[0] > 1
