"""From people's files to samples: nothing is lost, and a fault is reported by its line."""

import json
import tracemalloc

import lessons
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lessons import SMALL, written
from PIL import Image

import mirada
from mirada.evaluation import Layout, metrics, read_examples
from mirada.training import corpus
from mirada.training.objectives.text import corrupted
from mirada.training.vocabulary import Survey, new_tokenizer

CHAT = '{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}'


@pytest.mark.parametrize(
    ("task", "name", "lines", "message"),
    [
        ("classify", "a.csv", ["text,label", "fine,a", "also,b", "none,"], "line 4: the column 'label' is empty"),
        ("classify", "a.csv", ["text,label", "fine,a", "also,A"], "it takes two"),
        ("entities", "a.conll", ["Vic B-LOC", "is"], "line 2: expected a word and its tag"),
        ("entities", "a.conll", ["is O"], "has no entities"),
        ("answer", "a.csv", ["context,question,answer", "in Vic,where,Reus"], "line 2: the answer 'Reus' is not in"),
        ("translate", "a.tsv", ["en\tca", "sun\tsol", "a b " * 300 + "\tx"], "line 3: the text has .* add --truncate"),
        ("translate", "a.txt", ["sun"], "with --reference"),
        ("chat", "a.jsonl", [CHAT, CHAT[:-3]], "line 2: it is not valid JSON"),
        ("chat", "a.jsonl", [CHAT, CHAT.replace("assistant", "user")], "line 2: the conversation has no reply"),
        ("chat", "a.jsonl", [CHAT.replace("assistant", "robot")], "line 1: message 2 has the role 'robot'"),
        ("lm", "a.jsonl", ['{"text": "fine"}', '{"text": ""}', '{"other": 1}'], "line 3: the column 'text' is empty"),
        ("mlm", "a.txt", ["", " "], "holds no text"),
    ],
)
def test_bad_data_is_reported_before_training(tmp_path, task, name, lines, message):
    with pytest.raises(mirada.InputError, match=message):
        mirada.train(task, written(tmp_path / name, lines), tmp_path / "out", **SMALL)
    assert not (tmp_path / "out").exists()


def test_a_label_that_only_the_validation_data_has(tmp_path):
    valid = written(tmp_path / "valid.csv", ["text,label", "so so,GLAD", "meh,calm"])
    with pytest.raises(mirada.InputError, match="line 3: the training data has no label 'calm'"):
        mirada.train("classify", lessons.reviews(tmp_path), tmp_path / "out", valid=valid, **SMALL)


def drawn(objective):
    samples = [objective.train.draw(number, 0) for number in range(objective.train.count)]
    return [[np.asarray(part).tolist() for part in (*each.inputs, *each.source, each.labels)] for each in samples]


@pytest.mark.parametrize(
    ("task", "clean", "saved_as"),
    [
        ("lm", ("a.txt", "bon dia\ncafè\n"), ("b.TXT", "\ufeffbon dia\r\ncafe\u0300\r\n")),
        (
            "classify",
            ("a.csv", "text,label\ngood,yes\nbad,no\nfine,yes\nnice,yes\n"),
            ("b.csv", "\ufeffMy reviews;\r\n\r\nText;Label\r\ngood;yes\r\n;\r\nbad;no\r\nfine;YES\r\nnice;yes\r\n"),
        ),
        ("translate", ("a.csv", "source,target\nGo on.,Vés.\n"), ("b.tsv", "Go on.\tVés.\tCC-BY 2.0\r\n")),
        ("translate", ("a.csv", "source,target\nGo on.,Vés.\n"), ("b.csv", "id;English;ca\n1;Go on.;Vés.\n")),
        ("translate", ("a.csv", "source,target\nGo on.,Vés.\n"), ("b.csv", "My list\n\nCatalà;EN\nVés.;Go on.\n")),
        ("chat", ("a.jsonl", CHAT), ("b.csv", "Pregunta;Respuesta\r\na;b\r\n")),
        (
            "chat",
            ("a.jsonl", CHAT),
            ("b.json", '[{"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}]'),
        ),
    ],
)
def test_files_as_people_save_them(tmp_path, task, clean, saved_as):
    found = []
    for name, content in (clean, saved_as):
        (tmp_path / name).write_bytes(content.encode())
        languages = {"source": "en", "target": "ca"} if task == "translate" else {}
        found.append(drawn(lessons.objective(task, tmp_path / name, tmp_path / name[0], **SMALL, **languages)))
    assert found[0] == found[1]


def test_parallel_files_are_found_by_their_endings(tmp_path):
    for name, line in {"train.en": "sun", "train.ca": "sol", "val.en": "sea", "val.ca": "mar"}.items():
        written(tmp_path / name, [line])
    objective = lessons.objective("translate", tmp_path / "train.en", tmp_path / "cache", valid=tmp_path / "val.en")
    assert [each.gold for each in objective.labelled + objective.valid_examples] == ["sol", "mar"]
    assert list(objective.model.checkpoint.config.get("task_specific_params")) == ["translation_en_to_ca"]


def test_duplicates_are_held_out_together(tmp_path):
    objective = lessons.objective("classify", lessons.reviews(tmp_path, 600), tmp_path / "cache", **SMALL)
    kept, held = ({each.input for each in side} for side in (objective.examples, objective.valid_examples))
    assert 30 < len(objective.valid_examples) < 90 and len(held) < len(objective.valid_examples) and not kept & held


@given(st.text("ab \n", min_size=1, max_size=300).filter(str.strip))
def test_a_text_is_the_sum_of_its_pieces(tmp_path_factory, text):
    (file := tmp_path_factory.getbasetemp() / "pieces.txt").write_bytes(text.encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(corpus, "PIECE_CHARACTERS", 8)
        found = list(corpus.pieces([file], Layout()))
    assert "".join(piece.text for piece in found) == text
    assert [piece.last for piece in found] == [False] * (len(found) - 1) + [True]


def test_a_corpus_is_tokenised_once_and_never_held_whole(tmp_path):
    runs = ([number % 70_000] * 2000 for number in range(69_000, 71_000))
    tracemalloc.start()
    first = corpus.mapped(tmp_path / "tokens", runs, 70_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert first.tokens.nbytes == 16_000_000 and peak < 1_000_000
    again = corpus.mapped(tmp_path / "tokens", map(pytest.fail, ["It was read again"]), 70_000)
    assert again.run(999).tolist() == [69_999] * 2000


@pytest.mark.parametrize("epoch", [0, 1, 5])
def test_an_epoch_predicts_every_token(tmp_path, epoch):
    letters = "".join(map(chr, range(0x4E00, 0x4E00 + 53)))
    options = {"tokenizer": "char", "context": 8, **SMALL}
    objective = lessons.objective("lm", written(tmp_path / "a.txt", [letters]), tmp_path / "cache", **options)
    samples = [objective.train.draw(number, epoch) for number in range(objective.train.count)]
    assert all(len(each.labels) == 8 and (each.inputs[0][1:] == each.labels[:-1]).all() for each in samples)
    assert len({token for each in samples for token in each.labels}) == 55


def test_wrapped_lines_are_one_passage():
    start = "It was the first line of a paragraph that an editor had wrapped,"
    found = corpus.passages([corpus.Piece(f"{start}\nand its end.\nA new one\n\n{'A' * 70}\nC\n", True)])
    assert [piece.text for piece in found] == [f"{start} and its end.", "A new one", "A" * 70, "C"]


@given(st.integers(1, 400), st.integers(0, 100))
def test_corrupted_spans_restore_the_text(length, seed):
    ids, sentinels = list(range(length)), list(range(1000, 1015))
    source, target = corrupted(ids, sentinels, np.random.default_rng(seed))
    parts = np.split(target, [at for at, token in enumerate(target) if token in sentinels][1:])
    spans = {part[0]: part[1:].tolist() for part in parts}
    assert [token for each in source for token in spans.get(each, [each])] == ids
    assert all(spans.values()) and len(target) - len(spans) == max(1, round(0.15 * length))


@pytest.fixture(scope="module")
def chat(tmp_path_factory, saved):
    folder = tmp_path_factory.mktemp("chat")
    return lessons.objective("chat", lessons.chats(folder), folder, model=saved("llama")[0], context=24)


@given(st.lists(st.tuples(*[st.text("abc", min_size=1, max_size=60)] * 2), min_size=1, max_size=3))
def test_each_token_of_each_reply_is_learnt_once_and_no_other(chat, tmp_path_factory, turns):
    messages = [each for asked, said in turns for each in (("user", asked), ("assistant", said.upper()))]
    (example,) = chat.read(lessons.conversations(tmp_path_factory.getbasetemp(), [messages]))
    samples = chat.encode(example)
    learnt = chat.model.tokenizer.decode(np.concatenate([each.labels for each in samples]), special_tokens=True)
    assert learnt == "".join(said.upper() + "</s>" for _, said in turns)
    for each in samples:
        assert len(each.inputs[0]) <= 24 and (each.inputs[0][each.output_rows[:-1] + 1] == each.labels[:-1]).all()


def test_a_long_text_is_learnt_whole_unless_truncated(tmp_path, saved, capsys):
    data = written(tmp_path / "a.csv", ["text,label", "a" * 200 + ",x", "b,y"])
    whole = lessons.objective("classify", data, tmp_path, model=saved("bert")[0])
    assert whole.train.tokens - 2 * whole.train.count == 201 and "a.csv, line 2" in capsys.readouterr().err
    assert lessons.objective("classify", data, tmp_path, model=saved("bert")[0], truncate=True).train.count == 2


def test_an_answer_is_learnt_where_the_file_says_it_stands(tmp_path, saved):
    row = {"context": "  Vic, Vic or Vic", "question": "q", "answers": {"text": ["Vic"], "answer_start": [7]}}
    objective = lessons.objective(
        "answer", written(tmp_path / "a.jsonl", [json.dumps(row)]), tmp_path, model=saved("bert")[0]
    )
    sample = objective.train.draw(0, 0)
    start, end = sample.labels
    assert objective.model.tokenizer.decode(sample.inputs[0][start:]) == "Vic or Vic" and end == start + 2


@pytest.mark.parametrize("kind", ["bpe", "wordpiece"])
def test_the_same_text_gives_the_same_tokenizer(kind):
    draw = np.random.default_rng(0)
    texts = ["".join(draw.choice(list("abcdefghiñç  "), 400)) for _ in range(5)]
    made = {new_tokenizer("bert", kind, texts.__iter__, Survey.of(texts), 400, 3)[0].to_str() for _ in range(3)}
    assert len(made) == 1


@pytest.mark.parametrize(
    ("fills", "labels"),
    [([0, 255], ["background", "object"]), ([(255, 0, 0), (0, 0, 0)], ["0", "#ff0000"]), ([7, 255, 2], ["2", "7"])],
)
def test_the_forms_of_masks(tmp_path, fills, labels):
    for part in ("Images", "masks"):
        (tmp_path / part).mkdir()
    for number, fill in enumerate(fills):
        Image.new("RGB", (4, 3)).save(tmp_path / "Images" / f"{number}.jpg")
        Image.new("L" if isinstance(fill, int) else "RGB", (4, 3), fill).save(tmp_path / "masks" / f"{number}_mask.png")
    masks = [example.gold for example in read_examples("segment", tmp_path)]
    assert list(masks[0].classes.values()) == labels
    assert {int(mask.pixels(labels)[0, 0]) for mask in masks} - {-100} == {0, 1}
    Image.new("L", (3, 4)).save(tmp_path / "masks" / "0_mask.png")
    with pytest.raises(mirada.InputError, match="is 3 × 4, but its picture is 4 × 3"):
        read_examples("segment", tmp_path)
    (tmp_path / "masks" / "0_mask.png").unlink()
    with pytest.raises(mirada.InputError, match=r"0\.jpg has no mask"):
        read_examples("segment", tmp_path)


def test_rouge_and_iou():
    scores = metrics.rouge(["El niño come pan hoy"], ["come el niño pan"])
    assert scores == pytest.approx({"rouge1": 800 / 9, "rouge2": 200 / 7, "rougeL": 600 / 9})
    scores = metrics.segmentation(np.array([[3, 1, 0], [0, 4, 0], [0, 0, 0]]))
    assert scores == pytest.approx({"mean_iou": (75 + 80) / 2, "pixel_accuracy": 87.5})
