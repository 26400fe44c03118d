"""From the tags of tokens to entities, and what a tagger reads at once."""

import json
import unicodedata

import lessons
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from lessons import SMALL, written

import mirada
from mirada.evaluation import Layout, read_examples
from mirada.inputs.tokenizer import Pieces
from mirada.tasks import entities, words
from mirada.tasks.words import Word


def found(marked, split_words=False):
    """From parts such as "Vic/B-LOC", which a space parts and a bar joins."""
    text, tagged = "", []
    for word in marked.split():
        for part in word.split("|"):
            letters, _, tag = part.rpartition("/")
            tagged.append(entities.Tagged(Word(len(text), len(text + letters), 0, 0), *entities.parse_tag(tag)))
            text += letters
        text += " "
    return [f"{each.text}:{each.label}" for each in entities.spans(text, tagged, split_words)]


@pytest.mark.parametrize(
    ("marked", "expected"),
    [
        ("3/O|./B-PER Jeremie/B-PER Collomb/I-PER|-/O|Patton/B-PER", ["Jeremie Collomb-Patton:PER"]),
        ("O/B-PER|'/O|Brien/B-LOC|'/B-PER|s/B-PER dog/O", ["O'Brien:PER"]),
        ("McDonald/B-ORG|'/I-ORG|s/O", ["McDonald's:ORG"]),
        ("well/O|-/B-LOC|known/I-LOC PRE/O|-/O|SALE/B-PER", []),
        ("J/B-PER|./B-PER K/I-PER|./O Rowling/I-PER|./O", ["J. K. Rowling:PER"]),
        ("U/B-ORG|./O|N/B-LOC|./O", ["U.N.:ORG"]),
        ("Smith/B-PER|,/B-PER Jones/B-PER", ["Smith:PER", "Jones:PER"]),
        ("Paris/I-LOC|./O|London/I-LOC|//O|Bonn/I-LOC", ["Paris:LOC", "London:LOC", "Bonn:LOC"]),
        (
            "ex/O|-/O|Milan/B-ORG d/O|'/O|Espanya/B-LOC al/B-PER|-/O|Amin/B-PER",
            ["Milan:ORG", "Espanya:LOC", "al-Amin:PER"],
        ),
        ("Saint/B-LOC|-/I-LOC|Malo/E-LOC|./B-LOC Vic/I-LOC", ["Saint-Malo:LOC", "Vic:LOC"]),
        ("@/B-PER|ada/I-PER -/B-PER 3/O|北/B-LOC|京/I-LOC|人/O", ["@ada:PER", "北京:LOC"]),
    ],
)
def test_tags_inside_a_word_neither_start_nor_cut_entities(marked, expected):
    assert found(marked) == expected


@given(st.lists(st.sampled_from(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]), min_size=4, max_size=4))
def test_a_compound_goes_by_its_first_tag(tags):
    assert found("Ann/B-PER|-/{}|Marie/{}|’/{}|Neil/{}".format(*tags)) == ["Ann-Marie’Neil:PER"]


@pytest.mark.parametrize("marks", ["\u0301" * 8000, "\u0316\u093e" * 4000], ids=["one", "two"])
def test_each_combining_mark_is_looked_at_a_few_times(marks, monkeypatch):
    text, category, looks = "a" + marks, unicodedata.category, []
    pieces = Pieces([0] * len(text), [(at, at + 1) for at in range(len(text))], [0] * len(text))
    monkeypatch.setattr(words.unicodedata, "category", lambda each: looks.append(each) or category(each))
    assert words.words_of(text, pieces) == [Word(0, len(text), 0, len(text) - 1)]
    assert len(looks) < 3 * len(text)


def test_training_records_the_window_and_entities_inside_words(tmp_path, monkeypatch):
    rows = [f"the {place}-based {word},{place} (LOC)" for place in ("Vic", "Reus") for word in lessons.CATALAN]
    data = written(tmp_path / "a.csv", ["text,entities", *rows])
    model = mirada.load(mirada.train("entities", data, tmp_path / "out", steps=30, **SMALL), threads=1)
    stored = json.loads((tmp_path / "out/config.json").read_text())["mirada_entities"]
    longest = max(len(model.tokenizer.encode(row.split(",")[0])) for row in rows)
    assert stored == {"mirada_format": 1, "window": max(8, longest), "split_words": True}
    limits, read = [], entities.token_logits
    monkeypatch.setattr(entities, "token_logits", lambda *given: limits.append(given[-1]) or read(*given))
    assert [each.text for each in model.entities("the Vic-based cat\n\n" * 30)] == ["Vic"] * 30
    assert set(limits) == {stored["window"]}

    later = tiny.edited(tmp_path / "out", tmp_path / "later", mirada_entities={"mirada_format": 2})
    with pytest.raises(mirada.CheckpointError, match="mirada_format"):
        mirada.load(later).entities("Vic")


def test_words_stay_whole_if_they_are_in_the_training_data(tmp_path, saved):
    data = written(tmp_path / "a.conll", ["Saint-Malo B-LOC", "is O", "near O", ". O"])
    config = lessons.objective("entities", data, tmp_path, model=saved("bert")[0]).model.checkpoint.config
    assert config.get("mirada_entities") == {"mirada_format": 1, "window": 64, "split_words": False}


WORDS, TAGS = ["Ada", "King", "'s", ",", "Vic"], ["B-PER", "I-PER", "O", "O", "B-LOC"]
NUMBERED = json.dumps({"id": "0", "tokens": WORDS, "pos_tags": [9] * 5, "ner_tags": [1, 2, 0, 0, 3]})


@pytest.mark.parametrize(
    ("name", "lines", "names"),
    [
        ("a.jsonl", [json.dumps({"tokens": WORDS, "ner_tags": TAGS}), '{"tokens": [], "ner_tags": []}'], None),
        ("a.json", [json.dumps([{"text": "Ada King's, Vic", "words": WORDS, "labels": TAGS}])], None),
        ("a.jsonl", [NUMBERED], "O,B-PER, I-PER,B-LOC"),
        ("a.csv", ["tokens,ner_tags", """"['Ada' 'King' ""'s"" ',' 'Vic']",[1 2 0 0 3]"""], ["O", *TAGS[:2], "B-LOC"]),
        ("a.tsv", ["tokens\tner_tags", f"{WORDS}\t{TAGS}"], None),
        ("a.tsv", ["text\ttags", f"{' '.join(WORDS)}\t{' '.join(TAGS)}"], None),
    ],
)
def test_lists_of_words_and_tags_are_read(tmp_path, name, lines, names):
    (example,) = read_examples("entities", written(tmp_path / name, lines), Layout(tag_names=names))
    assert (example.input, example.gold) == (WORDS, [(0, 2, "PER"), (4, 5, "LOC")])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (NUMBERED, "line 1: the tag 1 has no name; .* --tag-names"),
        ('{"tokens": ["a", "b"], "ner_tags": ["O"]}', "line 1: it has 2 words, but 1 tags"),
        ('{"tokens": ["a"], "ner_tags": ["NN"]}', "line 1: 'NN' is not a tag"),
    ],
)
def test_tags_that_make_no_sense_are_refused(tmp_path, row, message):
    with pytest.raises(mirada.InputError, match=message):
        read_examples("entities", written(tmp_path / "a.jsonl", [row]))


@pytest.mark.parametrize(
    ("text", "span"),
    [
        ("  Ada rows", {"start": 2, "end": 5}),
        ("Zoe\u0308\r\nAda ", {"start": 6, "end": 10}),
        ("  Ada rows", {"start": 0, "end": 3, "text": "Ada"}),  # as version 0.2 wrote it
    ],
)
def test_offsets_count_in_the_text_as_the_file_has_it(tmp_path, text, span):
    rows = [{"text": text, "labels": [span | {"label": "PER"}]}, {"text": "no one", "labels": []}]
    example, other = read_examples("entities", written(tmp_path / "a.jsonl", map(json.dumps, rows)))
    assert [example.input[start:end] for start, end, _ in example.gold] == [["Ada"]] and other.gold == []


def test_numbered_tags_are_learnt(tmp_path):
    options = {"tag_names": ("O", "B-PER", "I-PER", "B-LOC"), "steps": 20, **SMALL}
    data = written(tmp_path / "a.jsonl", [NUMBERED] * 4)
    assert mirada.train("entities", data, tmp_path / "out", valid=data, **options).scores["f1"] == 100
    assert mirada.train("entities", data, tmp_path / "out", resume=True, **options).steps == 20
