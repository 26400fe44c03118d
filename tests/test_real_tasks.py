"""Each task through `Model`, on real checkpoints, where the meaning matters."""

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image, ImageDraw, ImageFont
from tiny import assert_close

import mirada
from mirada import InputError

ENGLISH = "The kettle arrived late, but it works very well and I like it."
FILLER = "The weather stayed mild and the road was quiet. "
STORY = (
    "Marta Quarrington left Lisbon on a wet morning in March, with two bags and a letter from the Red Cross. The "
    "train to Madrid was late, so she spent an hour reading about the history of Portugal in a small book that her "
    "father had given her. When she finally arrived, nobody was waiting at the station. She walked to the hotel, "
    "ordered a bowl of soup, and wrote to her brother Daniel in London to say that the journey had been pleasant."
)


def test_real_entities_are_whole_words_found_once_however_late(real):
    model, sentence = real("dslim/bert-base-NER"), "🙂  Dr. Ọlátúndé Quarrington flew to Saint-Malo. "
    for before in (0, 35, 50):  # 10 tokens each: across the border of two windows, and across the edge at 512
        text = FILLER * before + sentence + FILLER * (before and 70 - before)
        found = model.entities(text)
        assert [each[:2] for each in found] == [("Ọlátúndé Quarrington", "PER"), ("Saint-Malo", "LOC")]
        assert all(text[each.start : each.end] == each.text for each in found)


def test_real_entities_are_the_same_in_a_sentence_and_in_a_document(real):
    model = real("dslim/bert-base-NER")
    for sentence, expected in {
        "3. Jeremie Collomb-Patton (France)": [("Jeremie Collomb-Patton", "PER"), ("France", "LOC")],
        "J. K. Rowling left the U.N. for St. Louis.": [("J. K. Rowling", "PER"), ("U.N.", "ORG"), ("St. Louis", "LOC")],
    }.items():
        for text in (sentence, FILLER * 45 + sentence):
            assert [each[:2] for each in model.entities(text)] == expected


def test_int8_finds_the_entities_of_float32(real):
    exact = real("dslim/bert-base-NER")
    rounded = mirada.load(exact.name, precision="int8")
    assert [each[:4] for each in rounded.entities(STORY)] == [each[:4] for each in exact.entities(STORY)] != []
    divergence, agreement = drift(exact, rounded, STORY)
    assert 0 < divergence < 0.005 and agreement > 0.98


def test_int8_predicts_the_tokens_of_float32(real):
    exact = real("openai-community/gpt2")
    divergence, agreement = drift(exact, mirada.load(exact.name, precision="int8"), STORY)
    assert 0 < divergence < 0.01 and agreement > 0.9


def drift(exact, rounded, text):
    """The mean KL divergence in nats, and how often the best output is the same."""
    p, q = (torch.from_numpy(each.logits(each.tokenizer.encode(text))).log_softmax(-1) for each in (exact, rounded))
    return (p.exp() * (p - q)).sum(-1).mean().item(), (p.argmax(-1) == q.argmax(-1)).float().mean().item()


def test_a_real_squad_2_model_may_give_no_answer(real):
    model, fact = real("deepset/tinyroberta-squad2"), "The bridge was built by Marta Quarrington in 1921. "
    assert model.answer("Who built the bridge?", [FILLER, FILLER * 45]) == [[], []]
    assert model.answer("Who painted the church?", fact) == []
    assert model.answer("Who built the bridge?", FILLER * 45 + fact)[0].text == "Marta Quarrington"


def test_a_real_answer_is_found_past_token_512(real):
    model = real("distilbert/distilbert-base-cased-distilled-squad")
    text = FILLER * 60 + "The bridge was built by Marta Quarrington in 1921. " + FILLER * 5
    (best,) = model.answer("Who built the bridge?", text)
    assert best[:3] == ("Marta Quarrington", text.index("Marta"), text.index(" in 1921"))


def test_real_sentiment_with_only_a_vocabulary_file(real):
    found = real("distilbert/distilbert-base-uncased-finetuned-sst-2-english").classify([ENGLISH, "It is awful."])
    assert [labels[0].label for labels in found] == ["POSITIVE", "NEGATIVE"]


def test_real_roberta_fills_each_mask_and_stops_at_512(real):
    model = real("FacebookAI/roberta-base")
    first, second = model.fill_mask("The <mask> sat on the <mask>.")
    assert all(label.isalpha() and label.isascii() for label, _ in first + second) and "floor" in dict(second)
    with pytest.raises(InputError, match=r"513 tokens.* 512"):
        model.logits([5] * 513)


def test_real_bert_with_gamma_and_beta_has_both_heads(real):
    model = real("google-bert/bert-base-uncased")
    assert model.fill_mask("The capital of France is [MASK].")[0][0].label == "paris"
    likely, unlikely = model.next_sentence("I went to the shop.", ["I bought milk there.", "Penguins are birds."])
    assert likely > 0.9 and unlikely < 0.1


def test_real_minilm_reads_256_tokens_at_once_and_normalises(real):
    model = real("sentence-transformers/all-MiniLM-L6-v2")
    mean = model.logits(FILLER * 20).mean(0)
    assert_close(model.embed(FILLER * 20), mean / np.linalg.norm(mean))
    assert_close(model.embed(FILLER * 40, truncate=True), model.embed(FILLER * 25 + "The weather stayed mild"))


def test_real_bart_leaves_one_line_alone_and_has_no_row_for_its_mask(real):
    model = real("facebook/bart-large-cnn")
    assert model.summarize(ENGLISH).text == ENGLISH
    assert model.generate(ENGLISH, max_new_tokens=3, num_beams=1).token_ids[0] == 0
    with pytest.raises(InputError, match="<mask>"):
        model.generate("A <mask>.")


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_real_t5_translates_every_sentence(real, name):
    lines = real(name).translate("The house is small. The book is old.\n\nThank you.", target="de").text.split("\n")
    assert len(lines) == 3 and "Haus" in lines[0] and "Buch" in lines[0] and "dank" in lines[2].lower()


@pytest.mark.parametrize("name", ["facebook/esm2_t6_8M_UR50D", "facebook/dinov2-small"])
def test_real_esm_and_dinov2_match_transformers(real, name):
    model = real(name)
    if "esm" in name:
        inputs, kind = torch.tensor([model.tokenizer.encode("MKTAYIAK<mask>RQISFVK" * 9)]), hf.AutoModelForMaskedLM
    else:
        inputs, kind = torch.linspace(-2, 2, 3 * 224 * 224).reshape(1, 3, 224, 224), hf.AutoModel
    with torch.no_grad():
        expected = kind.from_pretrained(model._loaded.checkpoint.folder)(inputs)[0][0].numpy()
    assert_close(model.logits(inputs), expected, atol=1e-3)


def test_real_detr_finds_a_clock(real):
    face = Image.new("RGB", (640, 400), "tan")
    pen = ImageDraw.Draw(face)
    pen.ellipse((200, 80, 440, 320), "white", "black", 8)
    for hour in range(1, 13):
        place = 320 + 92 * np.sin(hour * np.pi / 6), 200 - 92 * np.cos(hour * np.pi / 6)
        pen.text(place, str(hour), "black", ImageFont.load_default(26), "mm")
    pen.line([(275, 165), (320, 200), (385, 160)], "black", 6)
    (box,) = real("facebook/detr-resnet-50").detect(face)
    assert box.label == "clock"
    assert_close(box.box, np.array([200, 80, 440, 320]), atol=12)


def test_a_chat_model_is_asked_to_answer_summarise_and_translate(real):
    model = real("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert "Marta" in model.answer("Who built the bridge?", "The bridge was built by Marta in 1921.")[0].text
    assert "kettle" in model.summarize((ENGLISH + " ") * 4, max_new_tokens=30).text
    assert model.translate("Good morning.", "en", "es", max_new_tokens=12).text not in ("", "Good morning.")
