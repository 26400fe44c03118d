"""Each task through `Model`, on tiny checkpoints, for the mechanics."""

import io
import json
from functools import cache

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import save_file
from tiny import assert_close

import mirada
from mirada import Generation, InputError, catalogue
from mirada.inputs import languages
from mirada.inputs.images import open_image
from mirada.tasks import encoding, rewrite, routing

ENGLISH = "The kettle arrived late, but it works very well and I like it."
SPANISH = "La tetera llegó tarde, pero funciona muy bien y me gusta mucho."
CATALAN = "La tetera va arribar tard, però funciona molt bé i m'agrada molt."
GERMAN = "Der Wasserkocher kam zu spät, aber er funktioniert sehr gut und gefällt mir."
LONG = " ".join(f"Line {number} is here." for number in range(30))
TEXTS = ["Short.", "Dr. Ọlátúndé 🙂 flew to Saint-Malo.", LONG, "", "鰻 rice"]


@pytest.fixture(scope="session")
def small(saved):
    """Loads a tiny model once. Tests must not change it."""
    return cache(lambda name: mirada.load(saved(name)[0]))


@pytest.fixture
def prompts(monkeypatch):
    """Records what a writing model is asked, and has it reply in capitals."""
    asked = []

    def write(model, prompts, options, defaults):
        asked.extend(prompts)
        return [Generation(text, [1], text, "stop", -1.0) for text in map(str.upper, prompts)]

    monkeypatch.setattr(rewrite, "write", write)
    return asked


def picture(seed=0, size=(60, 45)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8))


def output(reference, ids, **inputs):
    with torch.no_grad():
        return reference(torch.tensor([ids]), **{name: torch.tensor([value]) for name, value in inputs.items()})


def by_name(labels):
    return np.array([score for _, score in sorted(labels)])


CALLS = {
    "classify": ("bert-sequence", lambda model, text: model.classify(text)),
    "zero_shot": ("bart-sequence", lambda model, text: model.classify(text, ["tea", "rice"])),
    "entities": ("roberta-tokens", lambda model, text: model.entities(text)),
    "answer": ("bert-span", lambda model, text: model.answer("Who?", text, top=3)),
    "embed": ("distilbert", lambda model, text: model.embed(text).tolist()),
    "similarity": ("bert", lambda model, text: model.similarity("Tea.", text)),
    "next_sentence": ("bert-next", lambda model, text: model.next_sentence("Tea.", text)),
    "translate": ("marian", lambda model, text: model.translate(text, max_new_tokens=3, num_beams=2)),
    "summarize": ("bart", lambda model, text: model.summarize(text, max_new_tokens=3)),
    "written answer": ("t5", lambda model, text: model.answer("Who?", text, max_new_tokens=3)),
}


@pytest.mark.parametrize(("name", "call"), CALLS.values(), ids=CALLS)
def test_a_batch_gives_the_same_bits_as_single_calls(small, name, call):
    assert call(small(name), TEXTS) == [call(small(name), text) for text in TEXTS]
    assert call(small(name), []) == []


@pytest.mark.parametrize(("name", "call"), CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("bad", [None, 3.5, ["fine", None], "half \ud83d", {"text": "a"}, ("a", "b", 3)], ids=ascii)
def test_what_is_not_text_is_refused(small, name, call, bad):
    with pytest.raises(InputError):
        call(small(name), bad)


@pytest.mark.parametrize(("name", "method"), [("bert-sequence", "classify"), ("bert", "embed")])
def test_the_end_of_a_long_text_counts_unless_it_is_truncated(small, name, method):
    call = getattr(small(name), method)
    assert not np.array_equal(call(LONG + " Good."), call(LONG + " Awful"))
    assert np.array_equal(call(LONG, truncate=True), call(LONG[:88]))


def test_a_long_text_scores_as_the_average_of_its_windows(small):
    model, halves = small("bert-sequence"), ["a" * 70, "b" * 70]
    assert_close(by_name(model.classify("".join(halves))), np.mean([by_name(model.classify(h)) for h in halves], 0))


def test_pairs_and_multiple_labels(saved, small, tmp_path):
    folder, reference = saved("bert-sequence")
    ids = small("bert-sequence").tokenizer.encode(("ab", "c"))
    logits = output(reference, ids, token_type_ids=[0, 0, 0, 0, 1, 1]).logits[0, [1, 2, 0]]  # calm, glad, sad
    assert_close(by_name(small("bert-sequence").classify(("ab", "c"))), logits.softmax(0).numpy())
    assert_close(by_name(small("bert-sequence").classify(("ab", "c"), multi_label=True)), logits.sigmoid().numpy())
    for problem, expected in (("multi_label_classification", logits.sigmoid()), ("regression", logits)):
        model = mirada.load(tiny.edited(folder, tmp_path / problem, problem_type=problem))
        assert_close(by_name(model.classify(("ab", "c"))), expected.numpy())


@pytest.mark.parametrize("name", ["bart-sequence", "xlm-roberta-sequence"])
def test_zero_shot_scores_how_well_each_hypothesis_follows(saved, small, name):
    model, labels = small(name), ["rice", "tea"]
    pairs = (model.tokenizer.encode(("Hot.", f"This example is {label}.")) for label in labels)
    logits = torch.cat([output(saved(name)[1], ids).logits for ids in pairs])
    assert_close(by_name(model.classify("Hot.", labels)), logits[:, 2].softmax(0).numpy())
    assert_close(by_name(model.classify("Hot.", labels, multi_label=True)), logits[:, ::2].softmax(1)[:, 1].numpy())
    for bad in ({"labels": []}, {"labels": ["a", ""]}, {"labels": labels, "hypothesis": "No gap"}):
        with pytest.raises(InputError, match=r"labels|hypothesis"):
            model.classify("Hot.", **bad)


def test_masks_are_filled_in_order_wherever_they_are(saved, small):
    model = small("bert-words")
    expected = output(saved("bert-words")[1], model.tokenizer.encode("a<mask>b<mask>")).logits[0, [2, 4]]
    found = model.fill_mask("a[MASK]b<mask>", top=2)
    assert_close([[score for _, score in labels] for labels in found], expected.softmax(-1).topk(2).values.numpy())
    assert len(model.fill_mask(f"<mask>{LONG}<mask>{LONG}<mask>")) == 3
    with pytest.raises(InputError, match="no <mask>"):
        model.fill_mask("Nothing is hidden.")


def sentence_transformer(source, folder, pooling, *modules):
    tiny.edited(source, folder)
    paths = {"Transformer": ""} | {kind: f"{n}_{kind}" for n, kind in enumerate(["Pooling", *modules], 1)}
    listed = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in paths.items()]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return folder


@pytest.mark.parametrize(
    ("pooling", "expected"),
    [
        ({"pooling_mode_mean_tokens": True}, lambda x: x.mean(0)),
        ({"pooling_mode": "cls"}, lambda x: x[0]),
        ({"pooling_mode_lasttoken": True}, lambda x: x[-1]),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, lambda x: x.sum(0) / 2),
        ({"pooling_mode_weightedmean_tokens": True}, lambda x: np.arange(1, 5) @ x / 10),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}, lambda x: [*x.max(0), *x.mean(0)]),
        ({"pooling_mode": ["mean", "cls"]}, lambda x: [*x.mean(0), *x[0]]),
    ],
)
def test_embeddings_pool_as_the_checkpoint_says(saved, pooling, expected, tmp_path):
    folder, reference = saved("bert")
    model = mirada.load(sentence_transformer(folder, tmp_path, pooling))
    hidden = output(reference, model.tokenizer.encode("ab")).last_hidden_state[0].numpy()
    assert_close(model.embed("ab"), expected(hidden))


def test_dense_and_normalising_modules_apply_and_survive_a_save(saved, small, tmp_path):
    folder = sentence_transformer(saved("bert")[0], tmp_path / "in", {"pooling_mode": "mean"}, "Dense", "Normalize")
    weight = torch.linspace(-0.1, 0.1, 7 * 60).reshape(7, 60)
    (folder / "2_Dense").mkdir()
    (folder / "2_Dense/config.json").write_text("{}")
    save_file({"linear.weight": weight}, folder / "2_Dense/model.safetensors")
    mirada.load(folder).save(tmp_path / "out")
    expected = np.tanh(weight.numpy() @ small("bert").embed("ab"))
    assert_close(mirada.load(tmp_path / "out").embed("ab"), expected / np.linalg.norm(expected))
    with pytest.raises(mirada.CheckpointError, match="LSTM"):
        mirada.load(sentence_transformer(saved("bert")[0], tmp_path / "odd", {"pooling_mode": "cls"}, "LSTM")).embed("")


def test_every_sentence_is_translated_and_the_rest_stays(small, prompts):
    text = "  Uno aquí. Dos allí.\r\n\r\n-----\n12\nTres.\n"
    assert small("t5").translate(text).text == text.upper()
    assert prompts == ["Uno aquí.", "Dos allí.", "Tres."]
    endless = ", ".join(["otra vez lo mismo"] * 60)
    assert small("t5").translate(endless).text == endless.upper()
    assert max(len(small("t5").tokenizer.encode(prompt)) for prompt in prompts) <= 90


def test_a_translator_refuses_a_pair_that_it_does_not_know(small):
    with pytest.raises(InputError, match="translates es to en, not es to de"):
        small("marian").translate("Hola.", target="German")
    with pytest.raises(InputError, match="target"):
        small("llama").translate("Hola.")


def test_a_long_text_is_summarised_in_parts(small, prompts):
    assert small("bart").summarize(LONG).text.split() == LONG.upper().split()
    assert len(prompts) > 1 and all(len(prompt) <= 88 and prompt.endswith("here.") for prompt in prompts)
    assert 30 < len(small("bart").summarize(LONG, truncate=True).text) <= 88


@given(st.lists(st.text(max_size=12), max_size=25).map(" ".join))
def test_entities_and_answers_are_slices_of_the_text(small, text):
    entities = small("bert-tokens").entities(text)
    for span in [*entities, *small("bert-span").answer("Who?", text, top=3)]:
        assert span.text == text[span.start : span.end] == span.text.strip() != ""
    edges = [edge for entity in entities for edge in (entity.start, entity.end)]
    assert edges == sorted(edges)


@given(st.integers(0, 300), st.integers(1, 70))
def test_windows_cover_every_token_once(length, room):
    windows, tokens = list(encoding.overlapping(length, room)), list(range(length))
    assert [token for _, first, last in windows for token in range(first, last)] == tokens
    assert all(start <= first and last <= start + room for start, first, last in windows)
    chunks = encoding.chunks(tokens, room)
    assert [token for chunk in chunks for token in chunk] == tokens and max(map(len, chunks)) <= room


@given(st.lists(st.text(max_size=6) | st.sampled_from(["Dr. Who", ". ", "\r\n", "。", "? A"])).map("".join))
def test_only_space_lies_between_sentences(text):
    edges = [0, *(edge for span in languages.sentences(text, "en") for edge in span), len(text)]
    assert edges == sorted(edges)
    assert not "".join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)).strip()


@pytest.mark.parametrize(
    ("name", "call", "message"),
    [
        ("bert-tokens", lambda m: m.classify("a"), "can't do classify; it can do entities.*try distilbert/"),
        ("bert-sequence", lambda m: m.classify("a", ["b"]), "try facebook/bart-large-mnli"),
        ("bert-sequence", lambda m: m.classify(picture()), "reads text, not pictures.*google/vit"),
        ("bert", lambda m: m.generate("a"), "can't do generate"),
        ("vit", lambda m: m.entities("a"), "it can do embed"),
        ("vit", lambda m: m.embed("A sentence."), "can't be read as a picture"),
        ("marian", lambda m: m.summarize("a"), "it can do generate, translate"),
        ("llama", lambda m: m.detect(picture()), "try facebook/detr"),
    ],
)
def test_the_wrong_task_names_the_right_ones_and_a_model_that_fits(small, name, call, message):
    with pytest.raises(InputError, match=message):
        call(small(name))


@pytest.fixture
def defaults(saved, monkeypatch):
    """Puts a tiny checkpoint in the place of every default model, and gives the list of those that were asked for."""

    def replace(name, folder=None):
        asked, real_checkpoint, folder = [], routing.Checkpoint, folder or saved(name)[0]
        monkeypatch.setattr(routing, "Checkpoint", lambda hub: asked.append(hub) or real_checkpoint(folder))
        return asked

    return replace


def test_each_text_goes_to_the_default_model_for_its_language(defaults, small):
    asked, texts = defaults("bert-tokens"), [CATALAN, ENGLISH, SPANISH, ENGLISH]
    assert mirada.load(task="entities").entities(texts) == small("bert-tokens").entities(texts)
    assert asked == [catalogue.FOR_TEXT["entities"][language] for language in ("ca", "en", "es")]
    mirada.load(task="entities", language="Catalan").entities(ENGLISH)
    assert asked[-1] == catalogue.FOR_TEXT["entities"]["ca"]


def test_a_language_with_no_default_is_refused_even_among_others(defaults):
    asked, model = defaults("bert-sequence"), mirada.load(task="classify")
    assert model.classify([]) == asked == []
    for texts in (GERMAN, [GERMAN, ENGLISH, ENGLISH]):
        with pytest.raises(InputError, match=r"language 'de'.*en, es, ca"):
            model.classify(texts)


def test_a_text_too_short_to_tell_goes_with_its_neighbours():
    assert languages.detect(["Hola", "10/10", "", SPANISH, SPANISH]) == ["es"] * 5
    assert languages.detect(["Molt bé, gràcies", ENGLISH, ENGLISH, "OK"]) == ["ca", "en", "en", "en"]


def test_translation_chooses_its_model_by_the_pair(defaults, saved, tmp_path):
    pairs = {f"translation_{pair}": {} for pair in ("es_to_en", "ca_to_en", "en_to_de", "en_to_ca")}
    asked = defaults("t5", tiny.edited(saved("t5")[0], tmp_path, task_specific_params=pairs))
    model = mirada.load(task="translate")
    model.translate([SPANISH, CATALAN], max_new_tokens=1)
    for target in ("de", "ca"):
        model.translate(ENGLISH, target=target, max_new_tokens=1)
    assert [name.removeprefix("Helsinki-NLP/opus-mt-") for name in asked] == ["es-en", "ca-en", "en-de", "en-ca"]
    with pytest.raises(InputError, match="which language"):
        model.translate(ENGLISH)


def test_vectors_of_all_languages_come_from_one_model_and_proteins_from_their_own(defaults):
    asked, model = defaults("bert"), mirada.load(task="embed")
    assert model.embed([ENGLISH, SPANISH, GERMAN]).shape == (3, 60)
    model.embed("MKTAYIAKQRQISFVKSHFSRQ")
    assert asked == [catalogue.MULTILINGUAL_EMBEDDER, catalogue.ESM]


def test_the_name_of_a_picture_is_never_read_as_a_text(defaults, tmp_path):
    asked, model = defaults("vit-classifier"), mirada.load(task="classify")
    picture().save(path := str(tmp_path / "cat.png"))
    assert model.classify(path) == model.classify(picture())
    with pytest.raises(InputError, match=r"missing\.png"):
        model.classify(["missing.png", path])
    with pytest.raises(InputError, match="only on text"):
        model.classify(path, ["cat", "dog"])
    assert asked == [catalogue.FOR_PICTURES["classify"]]


def encoded(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def test_pictures_become_upright_rgb():
    upright, exif = picture(), Image.Exif()
    exif[0x0112] = 6
    turned = encoded(upright.rotate(90, expand=True), "PNG", exif=exif)
    for source in (turned, encoded(upright.convert("CMYK"), "TIFF"), np.asarray(upright) / 255):
        np.testing.assert_array_equal(open_image(source), upright)
    grey = upright.convert("L")
    for each in (grey, Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)):
        np.testing.assert_array_equal(open_image(encoded(each, "PNG")), grey.convert("RGB"))


def test_pixels_hidden_by_transparency_do_not_matter(small):
    pictures = [picture(0), picture(1)]
    for each in pictures:
        each.putalpha(0)
        each.paste(picture(2, (30, 45)))
    np.testing.assert_array_equal(*small("dinov2").embed(pictures))


@pytest.mark.parametrize("bad", [b"text", encoded(picture(), "PNG")[:99], np.zeros((0, 4)), np.full((9, 9), 300), None])
def test_what_is_not_a_picture_is_refused(small, bad):
    with pytest.raises(InputError, match="picture"):
        small("vit-classifier").classify(bad)


@pytest.mark.parametrize(("name", "method"), [("dinov2-classifier", "classify"), ("vit", "embed"), ("detr", "detect")])
def test_a_batch_of_pictures_gives_the_same_bits_as_single_calls(small, name, method):
    call, pictures = getattr(small(name), method), [picture(0), picture(1, (33, 80))]
    options = {"threshold": 0} if method == "detect" else {}
    np.testing.assert_equal(list(call(pictures, **options)), [call(each, **options) for each in pictures])
