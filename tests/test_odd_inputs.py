"""Tuples, empty texts and options that would have no effect."""

import numpy as np
import pytest
from PIL import Image

import mirada
from mirada import InputError

BLANKS = ["", " \r\n\t", "\u200b\ufeff\xa0"]


@pytest.fixture
def small(saved):
    return lambda name: mirada.load(saved(name)[0])


@pytest.mark.parametrize("texts", [("a", "b"), ("Tea.",), ("Tea.", "Rice.", "Salt."), ()])
def test_a_tuple_of_texts_gives_a_vector_or_a_score_for_each(small, texts):
    model = small("bert")
    assert model.embed(texts).shape == (len(texts), 60)
    np.testing.assert_array_equal(model.embed(texts), model.embed(list(texts)))
    assert model.similarity("Tea?", texts) == [model.similarity("Tea?", text) for text in texts]
    assert model.similarity(texts, texts) == model.similarity(list(texts), list(texts))


def test_a_tuple_of_pictures_gives_a_vector_for_each_and_takes_no_prompt(small):
    pictures = (Image.new("RGB", (40, 40), "teal"), Image.new("RGB", (40, 40), "tan"))
    assert small("vit").embed(pictures).shape == (2, 42)
    with pytest.raises(InputError, match="no prompt"):
        small("vit").embed(pictures, prompt="query")


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("bert-sequence", lambda model, pair: model.classify((*pair, "c"))),
        ("bart-sequence", lambda model, pair: model.classify(pair, ["tea", "rice"])),
        ("bert-tokens", lambda model, pair: model.entities(pair)),
        ("bert-span", lambda model, pair: model.answer("Who?", pair)),
        ("bert-next", lambda model, pair: model.next_sentence("Tea.", pair)),
        ("bert-words", lambda model, pair: model.fill_mask(pair)),
        ("marian", lambda model, pair: model.translate(pair)),
        ("bart", lambda model, pair: model.summarize(pair)),
        ("llama", lambda model, pair: model.generate(pair, max_new_tokens=1)),
        ("llama", lambda model, pair: model.perplexity(pair)),
    ],
)
def test_no_other_task_joins_the_texts_of_a_tuple(small, name, call):
    with pytest.raises(InputError):
        call(small(name), ("a <mask>", "b <mask>"))


@pytest.mark.parametrize("blank", BLANKS, ids=ascii)
def test_an_empty_text_gets_an_empty_result(small, blank):
    plain, inference, following = map(small, ("bert-sequence", "bart-sequence", "bert-next"))
    assert plain.classify([blank, "Tea.", ("Tea.", blank)]) == [[], plain.classify("Tea."), []]
    assert plain.classify(blank) == inference.classify(blank, ["hot", "cold"]) == []
    for options in ({}, {"multi_label": True}):
        alone = inference.classify("Tea.", ["hot", "cold"], **options)
        assert inference.classify([blank, "Tea."], ["hot", "cold"], **options) == [[], alone]
    assert following.next_sentence("Tea.", [blank, "Rice."]) == [None, following.next_sentence("Tea.", "Rice.")]


@pytest.mark.parametrize("blank", BLANKS[:2], ids=ascii)
def test_nothing_is_found_in_an_empty_text_or_written_about_it(small, blank):
    assert small("bert-tokens").entities(blank) == small("bert-span").answer("Who?", blank) == []
    assert small("marian").translate(blank).text == blank and not small("bart").summarize(blank).text.strip()


def test_a_hypothesis_is_used_or_refused(small):
    for model in (small("bart-sequence"), mirada.load(task="classify")):
        for texts in ("Tea.", []):
            with pytest.raises(InputError, match="hypothesis needs labels"):
                model.classify(texts, hypothesis="It is about {}.")
    with pytest.raises(InputError, match=r"hypothesis needs \{\}"):
        small("bart-sequence").classify("Tea.", ["hot"], hypothesis="")
