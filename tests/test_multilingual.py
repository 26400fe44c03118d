"""M2M100, NLLB and mBART with their own tokenizers: language codes in every task, against transformers."""

import itertools
import json
import shutil
from functools import cache

import lessons
import pytest
import sentencepiece
import tiny
import torch
import transformers as hf
from serving import serving
from test_tokenizer import PLAIN_TEXTS, as_json, downloaded, ours, theirs, without  # noqa: F401
from tiny import assert_close
from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES as NLLB_CODES

import mirada
from mirada import CheckpointError, InputError, catalogue
from mirada.cli import run
from mirada.inputs import languages
from mirada.tasks import directions, routing

pytestmark = pytest.mark.filterwarnings("ignore:Recommended")

LETTERS = "abcdefghijklmnopqrstuvwxyzñé.,"
KINDS = ("m2m100", "nllb", "mbart", "mbart50")
NAMES = {  # of English, Spanish and German, for transformers
    "m2m100": ("en", "es", "de"),
    "nllb": ("eng_Latn", "spa_Latn", "deu_Latn"),
    **dict.fromkeys(("mbart", "mbart50"), ("en_XX", "es_XX", "de_DE")),
}
SPANISH, ENGLISH = "el niño bebe café en la cocina de su casa.", "the child is drinking coffee in the kitchen."
SEARCH = {"max_new_tokens": 7, "no_repeat_ngram_size": 1, "suppress_tokens": [1, 3]}  # neither padding nor <unk>


@cache
def pieces(model_type):
    return tiny.trained_pieces(LETTERS, model_type=model_type, unk_id=0, bos_id=1, eos_id=2)


def tokenizer_files(kind, **settings):
    """Laid out as in Facebook's repositories, which name their tokenizer's class in different places or in none."""
    config = {"model_type": "mbart" if kind.startswith("mbart") else "m2m_100"}
    files = {"sentencepiece.bpe.model": pieces("unigram" if kind.startswith("mbart") else "bpe")}
    if kind == "m2m100":
        processor = sentencepiece.SentencePieceProcessor(model_proto=files["sentencepiece.bpe.model"])
        listed = ["<s>", "<pad>", "</s>", "<unk>", *sorted(map(processor.id_to_piece, range(3, len(processor))))]
        files["vocab.json"] = as_json({piece: number for number, piece in enumerate(listed)})
        codes = [f"__{language}__" for language in catalogue.M2M100_LANGUAGES.split()]
        files["special_tokens_map.json"] = as_json({"additional_special_tokens": codes})
    elif kind == "nllb":
        added = {number: {"content": text, "special": True} for number, text in enumerate([*NLLB_CODES, "<mask>"], 121)}
        settings |= {"tokenizer_class": "NllbTokenizer", "added_tokens_decoder": added}
        settings["additional_special_tokens"] = NLLB_CODES
    elif kind == "mbart50":
        config["tokenizer_class"] = "MBart50Tokenizer"
    return files | {"config.json": as_json(config), "tokenizer_config.json": as_json(settings)}


@pytest.fixture(scope="module")
def coded(tmp_path_factory):
    """kind -> a tiny checkpoint's folder, and transformers' model."""

    @cache
    def make(kind):
        folder, files = tmp_path_factory.mktemp(kind), tokenizer_files(kind)
        network, settings = tiny.MODELS["mbart" if kind.startswith("mbart") else "m2m100"]
        settings = settings | {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "forced_eos_token_id": None}
        settings |= {"vocab_size": len(ours(files)), "decoder_start_token_id": None if kind == "mbart" else 2}
        torch.manual_seed(0)
        model = network(network.config_class(**settings, init_std=0.2)).eval()
        model.save_pretrained(folder)
        for name, data in without(files, "config.json").items():
            (folder / name).write_bytes(data)
        return tiny.edited(folder, tmp_path_factory.mktemp(kind), **json.loads(files["config.json"])), model

    return make


def code_of(kind, name):
    return f"__{name}__" if kind == "m2m100" else name


def translated(reference, folder, kind, text, source, target, **options):
    """The ids that each model's card gives."""
    tokenizer = hf.AutoTokenizer.from_pretrained(folder, src_lang=source)
    option = "decoder_start_token_id" if kind == "mbart" else "forced_bos_token_id"
    options[option] = tokenizer.convert_tokens_to_ids(code_of(kind, target))
    return reference.generate(**tokenizer(text, return_tensors="pt"), **SEARCH, **options)[0, 1:].tolist()


def assert_same_ids(tokenizer, oracle, texts):
    for text in texts:
        assert tokenizer.encode(text) == oracle(text).input_ids, text
        assert tokenizer.encode_target(text) == oracle(text_target=text).input_ids, text
    assert tokenizer.encode(("the cat", "sat")) == oracle("the cat", "sat").input_ids
    ids = tokenizer.encode("the cat sat.")
    assert tokenizer.decode(ids) == oracle.decode(ids, skip_special_tokens=True) == "the cat sat."


@pytest.mark.parametrize(("kind", "extra"), [*((kind, {}) for kind in KINDS), ("nllb", {"legacy_behaviour": True})])
def test_ids_match_transformers_before_and_after_it_saves_the_tokenizer(kind, extra, theirs, tmp_path):  # noqa: F811
    files = tokenizer_files(kind, src_lang=NAMES[kind][1], tgt_lang=NAMES[kind][2], **extra)
    oracle, texts = theirs(files), [*PLAIN_TEXTS, SPANISH, ">>de<< a", "a</s> b"]
    assert_same_ids(tokenizer := ours(files), oracle, texts)
    codes = tokenizer.language_codes.ids
    assert len(codes) == {"m2m100": 100, "nllb": 202, "mbart": 25, "mbart50": 52}[kind]
    assert list(codes.values()) == oracle.convert_tokens_to_ids(list(codes))
    oracle.save_pretrained(tmp_path / "again")
    again = {file.name: file.read_bytes() for file in (tmp_path / "again").iterdir()}
    assert_same_ids(ours(again | {"config.json": files["config.json"]}), oracle, texts)


@pytest.mark.parametrize("kind", ["mbart", "mbart50"])
def test_mbart_on_its_real_pieces_which_are_those_of_xlm_roberta(kind, theirs):  # noqa: F811
    name = "sentencepiece.bpe.model"
    files = tokenizer_files(kind, tgt_lang="ro_RO") | {name: downloaded("FacebookAI/xlm-roberta-base")[name]}
    assert_same_ids(tokenizer := ours(files), theirs(files), PLAIN_TEXTS)
    assert (tokenizer.token_id("en_XX"), tokenizer.token_id("ro_RO")) == (250004, 250020)


def test_a_piece_that_m2m100s_vocabulary_lacks_is_spelt_in_smaller_ones():
    files = tokenizer_files("m2m100")
    vocabulary = json.loads(files["vocab.json"])
    longest = max(vocabulary, key=lambda piece: piece.startswith("▁") * len(piece))
    vocabulary["something else"] = vocabulary.pop(longest)
    tokenizer, word = ours(files | {"vocab.json": as_json(vocabulary)}), longest[1:]
    assert len(ours(files).encode(word)) == 3 and tokenizer.decode(tokenizer.encode(word)) == word


def test_the_original_nllb_files_list_their_codes_without_ids():
    files = tokenizer_files("nllb")
    bare = files | {"special_tokens_map.json": as_json({"additional_special_tokens": NLLB_CODES})}
    bare["tokenizer_config.json"] = as_json({"additional_special_tokens": None, "src_lang": None})
    assert ours(bare).backend.get_vocab() == ours(files).backend.get_vocab()
    assert ours(bare).encode(SPANISH) == ours(files).encode(SPANISH)


@pytest.mark.parametrize("place", ["config.json", "tokenizer_config.json", None])
def test_bart_with_a_barthez_tokenizer_keeps_the_pieces_own_ids(place, theirs):  # noqa: F811
    model = tiny.trained_pieces(LETTERS, bos_id=0, pad_id=1, eos_id=2, unk_id=3)
    named = {"model_type": "bart", "tokenizer_class": "BarthezTokenizer"}
    files = {"sentencepiece.bpe.model": model, "config.json": as_json({"model_type": "bart"})}
    oracle, tokenizer = theirs(files | {"config.json": as_json(named)}), ours(files | {place or "x": as_json(named)})
    for text in [*PLAIN_TEXTS, SPANISH]:  # transformers 5 leaves out the start and the end, which such models expect
        assert tokenizer.encode(text) == [0, *oracle(text, add_special_tokens=False).input_ids, 2]
    assert tokenizer.decode(tokenizer.encode(SPANISH)) == SPANISH


def test_a_tokenizer_class_that_only_the_config_names_is_not_taken_for_mbarts(coded, tmp_path):
    model = mirada.load(tiny.edited(coded("mbart")[0], tmp_path, tokenizer_class="BartphoTokenizer"))
    with pytest.raises(CheckpointError, match="Bartpho"):
        model.generate("xin")


@pytest.mark.parametrize("kind", KINDS)
def test_translations_match_transformers_and_each_texts_language_is_detected(coded, kind):
    (folder, reference), (english, spanish, german) = coded(kind), NAMES[kind]
    model = mirada.load(folder)
    for beams in (1, 3):
        expected = [
            translated(reference, folder, kind, text, source, german, num_beams=beams)
            for text, source in ((SPANISH, spanish), (ENGLISH, english))
        ]
        results = model.translate([SPANISH, ENGLISH], target="de", num_beams=beams, **SEARCH)
        assert [each.token_ids for each in results] == expected
        assert model.translate(SPANISH, spanish, german, num_beams=beams, **SEARCH) == results[0]
    assert model.translate(SPANISH, **SEARCH) == model.translate(SPANISH, "es", "English", **SEARCH)
    assert code_of(kind, german) not in results[0].text and "kernels" in repr(model)
    assert mirada.load(folder, precision="int8").translate(SPANISH, **SEARCH).token_ids


@pytest.mark.parametrize("kind", KINDS)
def test_a_leading_code_names_the_language_for_generate_logits_and_trace(coded, kind):
    (folder, reference), (_, spanish, german) = coded(kind), NAMES[kind]
    model, tokenizer = mirada.load(folder), hf.AutoTokenizer.from_pretrained(folder, src_lang=spanish, tgt_lang=german)
    source, code = f"{code_of(kind, spanish)} {SPANISH}", code_of(kind, german)
    option = {"decoder_start_token_id" if kind == "mbart" else "forced_bos_token_id": model.tokenizer.token_id(code)}
    expected = translated(reference, folder, kind, SPANISH, spanish, german)
    assert model.generate(source, **option, **SEARCH).token_ids == expected
    with torch.no_grad():
        logits = reference(**tokenizer(SPANISH, text_target="das kind", return_tensors="pt")).logits[0].numpy()
    assert_close(model.logits(source, f"{code} das kind"), logits)
    for target in (code, f"{code} das kind"):
        assert model.trace(source, target).target_tokens[kind != "mbart"] == code


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("nllb", "zh=zho_Hans zh-TW=zho_Hant ar=arb_Arab no=nob_Latn fa=pes_Arab sw=swh_Latn ms=zsm_Latn tl=tgl_Latn"),
        ("nllb", "sq=als_Latn lv=lvs_Latn sr=srp_Cyrl ja=jpn_Jpan ko=kor_Hang ary_Arab=ary_Arab es-MX=spa_Latn"),
        ("m2m100", "nb=__no__ Chinese=__zh__ he=__he__ jv=__jv__ fil=__tl__ ast=__ast__ ns=__ns__ __ko__=__ko__"),
        ("mbart50", "ar=ar_AR zh=zh_CN pt=pt_XX gl=gl_ES en-GB=en_XX"),
    ],
)
def test_a_language_finds_its_code(coded, kind, expected):
    model, wanted = mirada.load(coded(kind)[0])._loaded, dict(pair.split("=") for pair in expected.split())
    assert {tag: directions.language_code(model, model.language_codes, tag, "target") for tag in wanted} == wanted


def test_what_a_model_can_not_be_told_is_refused(coded, tmp_path):
    folder = coded("mbart50")[0]
    model = mirada.load(folder)
    for options, cause in (
        ({"target": "ca"}, "no target language ca; it has af_ZA"),
        ({"target": "zh-TW"}, "no target language zh-Hant"),
        ({}, "say which language"),
        ({"target": "de", "forced_bos_token_id": 5}, "target says which language"),
    ):
        with pytest.raises(InputError, match=cause):
            model.translate(ENGLISH, **options)
    with pytest.raises(InputError, match=r"Input 2 of 2: .*no source language ca") as caught:
        model.translate([ENGLISH, "la tetera va arribar tard, i no funciona gens bé."], target="de", **SEARCH)
    with pytest.raises(InputError, match=r"Input 1 of 3: Expected text.*also failed: 3"):
        model.translate([None, ENGLISH, "a\ud800"], target="de", **SEARCH)
    assert caught.value.results[0] == model.translate(ENGLISH, target="de", **SEARCH)
    forced = model.tokenizer.token_id("en_XX")
    into_english = mirada.load(tiny.edited(folder, tmp_path, "generation_config.json", forced_bos_token_id=forced))
    assert into_english.translate(SPANISH, **SEARCH) == model.translate(SPANISH, **SEARCH)
    with pytest.raises(InputError, match="made to write en_XX, not de"):
        into_english.translate(SPANISH, target="de")
    assert "summarize" not in mirada.load(coded("nllb")[0]).info()["tasks"]


def test_a_sentence_in_which_the_model_writes_unk_is_written_again_without_it(coded):
    model, options = mirada.load(coded("m2m100")[0]), {**SEARCH, "suppress_tokens": [1], "logit_bias": {3: 100}}
    assert 3 in model.generate(SPANISH, **options).token_ids
    assert model.translate(SPANISH, **options).token_ids == model.translate(SPANISH, **SEARCH).token_ids


def test_a_model_is_fine_tuned_only_for_what_its_kind_can_do(coded, saved, tmp_path):
    for task, folder in (("summarize", coded("nllb")[0]), ("translate", saved("bart-sequence")[0])):
        data = lessons.summaries(tmp_path, 20) if task == "summarize" else lessons.translations(tmp_path, 20)
        with pytest.raises(InputError, match="use an encoder-decoder"):
            mirada.train(task, data, tmp_path / task, model=folder, steps=1)


def test_decoder_start_token_id_is_checked(coded, llama):
    for model, token in ((llama, 5), (mirada.load(coded("mbart")[0]), 10**6)):
        with pytest.raises(InputError, match=r"decoder_start_token_id|outside"):
            model.generate([5, 6], decoder_start_token_id=token)


@pytest.mark.parametrize("kind", ["mbart", "mbart50"])
def test_a_summariser_takes_its_languages_from_its_settings(coded, kind, tmp_path):
    folder, reference = coded(kind)
    folder = tiny.edited(folder, tmp_path / "a", "tokenizer_config.json", src_lang="es_XX", tgt_lang="es_XX")
    if kind == "mbart50":
        spanish = mirada.load(folder).tokenizer.token_id("es_XX")
        folder = tiny.edited(folder, tmp_path / "b", "generation_config.json", forced_bos_token_id=spanish)
    text = f"{SPANISH} {SPANISH}"
    expected = translated(reference, folder, kind, text, "es_XX", "es_XX")
    assert mirada.load(folder).summarize(text, **SEARCH).token_ids == expected


def test_the_server_translates_and_names_the_text_that_fails(coded):
    model = mirada.load(coded("m2m100")[0])
    with serving({"m2m": model}) as site:
        replies = site.post("translate", input=[SPANISH, ENGLISH], target="ko", **SEARCH)["data"]
        assert [each["text"] for each in replies] == [
            each.text for each in model.translate([SPANISH, ENGLISH], target="ko", **SEARCH)
        ]
        refused = site.ask("/v1/translate", {"input": [SPANISH, "Это очень хороший чайник."], "target": "ko", **SEARCH})
        error = refused.body["error"]
        assert (refused.status, error["param"]) == (400, "input[1]") and error["message"].startswith("Input 2 of 2")


@pytest.mark.parametrize(("kind", "task"), [*((kind, "translate") for kind in KINDS), ("mbart", "summarize")])
def test_a_fine_tuned_model_needs_no_flags_here_or_in_transformers(coded, kind, task, tmp_path):
    folder, (english, spanish, _) = shutil.copytree(coded(kind)[0], tmp_path / "start"), NAMES[kind]
    if kind == "nllb":
        (folder / "generation_config.json").unlink()
    data, pair = lessons.summaries(tmp_path, 20), {"language": "es"}
    if task == "translate":
        data, pair = lessons.translations(tmp_path, 20), {"source": "en", "target": "es"}
    out = mirada.train(task, data, tmp_path / "out", model=folder, steps=2, hold_out=0, threads=1, **pair).folder
    tokenizer, reference = hf.AutoTokenizer.from_pretrained(out), hf.AutoModelForSeq2SeqLM.from_pretrained(out)
    assert (tokenizer.src_lang, tokenizer.tgt_lang) == (english if task == "translate" else spanish, spanish)
    expected = reference.generate(**tokenizer("cat sun", return_tensors="pt"), **SEARCH)[0].tolist()
    assert expected[kind != "mbart"] == tokenizer.convert_tokens_to_ids(code_of(kind, spanish))
    assert getattr(mirada.load(out), task)("cat sun", **SEARCH).token_ids == expected[1:]


def test_every_pair_of_the_common_languages_has_a_default():
    common = {*languages.NAMES, *"bn cs da el fa fi he hu id ms no sw ta th tl ur vi".split()} - {"eu"}  # noqa: SIM905
    chosen = {pair: catalogue.default_model("translate", *pair) for pair in itertools.permutations(common, 2)}
    assert chosen["en", "ko"] == chosen["ca", "ja"] == catalogue.M2M100 and "opus-mt-en-de" in chosen["en", "de"]
    assert all(name == catalogue.M2M100 or name.startswith("Helsinki-NLP/") for name in chosen.values())


@pytest.mark.parametrize("target", ["zh-TW", "pt_BR", "sr-Latn"])
def test_a_variety_that_the_default_lacks_is_refused_before_its_download(monkeypatch, target):
    monkeypatch.setattr(routing, "Checkpoint", lambda name: pytest.fail(f"{name} was loaded"))
    for source in ("ko", None):
        with pytest.raises(InputError, match=f"m2m100_418M.*can't be told to write {target[:2]}-"):
            mirada.load(task="translate").translate("주전자가 늦게 도착했고 전혀 작동하지 않습니다.", source, target)


def test_the_commands_tell_the_default_both_languages(coded, monkeypatch, capsys):
    folder, checkpoint = coded("m2m100")[0], routing.Checkpoint
    monkeypatch.setattr(routing, "Checkpoint", lambda name: checkpoint({catalogue.M2M100: folder}[name]))
    assert run(["translate", SPANISH, "--to", "ko", "--max-new-tokens", "5"]) == 0
    expected = mirada.load(folder).translate(SPANISH, "es", "ko", max_new_tokens=5).text
    assert capsys.readouterr().out.strip() == expected.strip()
    monkeypatch.setattr(catalogue, "default_model", lambda *_: str(folder))
    assert run(["look", SPANISH, "--target", ENGLISH, "--json"]) == 0
    seen = json.loads(capsys.readouterr().out)
    assert (seen["tokens"][0], seen["target_tokens"][1]) == ("__es__", "__en__")
