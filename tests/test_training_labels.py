"""Labels that are classes, lists or scores: what is learnt, what is saved, and how it is scored."""

import json
import random
from types import SimpleNamespace

import lessons
import numpy as np
import pytest
import tiny
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from lessons import SMALL, written
from sklearn.metrics import accuracy_score, f1_score

import mirada
from mirada.evaluation import Example, evaluate, metrics
from mirada.evaluation.cells import as_list
from mirada.evaluation.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, gold_labels
from mirada.training.problems import problem_of


def examples(cells):
    return [Example(f"line {number}", "text", str(cell)) for number, cell in enumerate(cells, 1)]


def table(folder, rows):
    return written(folder / "a.jsonl", (json.dumps({"text": text, "labels": cell}) for text, cell in rows))


@pytest.mark.parametrize(
    ("cells", "kind", "labels"),
    [
        (["1", "1.0", "0", "1.00", "-1", "10"], SINGLE_LABEL, ["-1", "0", "1", "10"]),
        (["2.0", "08001", "2.0"], SINGLE_LABEL, ["2", "08001"]),
        ([*range(30)] * 3, SINGLE_LABEL, list(map(str, range(30)))),
        (["tabby, tabby cat", "pug", "Pug", "pug"], SINGLE_LABEL, ["pug", "tabby, tabby cat"]),
        (['["a"]', '["b"]'], SINGLE_LABEL, ["a", "b"]),
        (["[0, 1]", "[1, 0]"], SINGLE_LABEL, ["0", "1"]),
        (['["b", "a"]', '["a", "b"]', "[]", "c"], MULTI_LABEL, ["a", "b", "c"]),
        (["['b' 'a']", "['c, d']"], MULTI_LABEL, ["a", "b", "c, d"]),
        (["joy; anger", "joy", "anger", "fear;joy"], MULTI_LABEL, ["anger", "fear", "joy"]),
        (["3,5,7", "3", "5", "7"], MULTI_LABEL, ["3", "5", "7"]),
        (["[1.0, 0.0, 1.0]", "[0, 0, 0]"], MULTI_LABEL, ["0", "1", "2"]),
        (["0.25", "4", "3.8"], REGRESSION, ["score"]),
        (["0,25", "−4"], REGRESSION, ["score"]),
        (range(1000, 4000, 100), REGRESSION, ["score"]),
    ],
)
def test_what_labels_ask_for(cells, kind, labels):
    assert problem_of(examples(cells), None) == (kind, labels)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["0.5", "1.5", "n/a"], "line 3: 'n/a' stands among scores"),
        (["4", "5", "4,5"], "line 3: 4,5 may be a score or two labels"),
        (["950", "1,200"], "line 2: the comma in 1,200"),
        (["[0.2, 0.8]"], "line 1: a list of scores"),
        ([*range(18, 60)] * 3, "42 whole numbers from 18 to 59; .* --problem-type"),
    ],
)
def test_labels_that_could_mean_two_things_are_refused(cells, message):
    with pytest.raises(mirada.InputError, match=message):
        problem_of(examples(cells), None)


@pytest.mark.parametrize(
    ("asked", "labels"), [("regression", ["score"]), ("multi_label", ["4", "5"]), ("single_label", ["4", "4,5", "5"])]
)
def test_the_user_can_say_what_they_mean(asked, labels):
    assert problem_of(examples(["4", "5", "4,5"]), asked).labels == labels


def test_a_number_is_the_label_of_that_value_before_it_is_a_position():
    assert gold_labels(examples(["1.0", "-1", "+0"]), ["-1", "0", "1"], {}) == [["1"], ["-1"], ["0"]]
    assert gold_labels(examples(["[1, 0, 1]", "[0, 0, 0]"]), ["3", "2", "1"], {}) == [["3", "1"], []]
    with pytest.raises(mirada.InputError, match="no label '2'"):
        gold_labels(examples(["2"]), ["-1", "0", "1"], {})


@given(st.lists(st.text("ab,'\"\\] é", min_size=1).map(str.strip), max_size=5))
def test_a_list_reads_the_same_from_json_python_and_numpy(items):
    assert [as_list(text) for text in (json.dumps(items), str(items), str(np.array(items)))] == [items] * 3


@given(st.lists(st.lists(st.booleans(), min_size=6, max_size=6), max_size=20))
def test_multi_label_scores_are_scikit_learns(rows):
    gold, predicted = np.hsplit(np.array([*rows, [True] * 6]), 2)
    scores = metrics.multi_label(*([np.flatnonzero(row).tolist() for row in side] for side in (gold, predicted)))
    expected = accuracy_score(gold, predicted), *(f1_score(gold, predicted, average=x) for x in ("micro", "macro"))
    assert [scores[name] / 100 for name in ("accuracy", "micro_f1", "macro_f1")] == pytest.approx(expected)


def their_outputs(folder, text, problem_type):
    theirs = hf.AutoModelForSequenceClassification.from_pretrained(folder)
    assert theirs.config.problem_type == problem_type
    with torch.no_grad():
        return theirs(torch.tensor([mirada.load(folder).tokenizer.encode(text)])).logits[0]


def test_lists_train_a_multi_label_model(tmp_path):
    draw = random.Random(0)
    texts = [lessons.words(draw) for _ in range(150)]
    data = table(tmp_path, ((" ".join(text), [each.upper() for each in text if each[0] in "cs"]) for text in texts))
    options = {"steps": 150, "batch_size": 16, "validate_every": 150, "heads": 4, **SMALL}
    result = mirada.train("classify", data, tmp_path / "out", **options)
    model = mirada.load(result, threads=1)
    assert result.scores["micro_f1"] > 95 and evaluate(model, "classify", data)["accuracy"] > 95
    scores = [score for _, score in sorted(model.classify("sun dog cat"))]
    assert np.round(scores).tolist() == [1, 0, 1]  # CAT, SEA, SUN
    tiny.assert_close(scores, their_outputs(result.folder, "sun dog cat", MULTI_LABEL).sigmoid().numpy())
    assert evaluate(model, "classify", table(tmp_path, [("sun cat", "cat|sun"), ("sea red", "SEA")]))["accuracy"] == 100


@pytest.mark.parametrize(("low", "step"), [(0.5, 1.25), (200_000.5, 50_000)])
def test_scores_of_any_size_train_a_regression(tmp_path, low, step):
    draw = random.Random(0)
    levels = draw.choices(list(enumerate(["poor", "fair", "good"])), k=150)
    data = table(tmp_path, ((f"{' '.join(lessons.words(draw))} {word}", low + n * step) for n, word in levels))
    result = mirada.train("classify", data, tmp_path / "out", steps=60, batch_size=16, validate_every=60, **SMALL)
    assert result.scores["pearson"] > 98 and result.scores["rmse"] < 0.2 * step
    ((label, score),) = mirada.load(result, threads=1).classify("sun sea good")
    assert (label, score) == ("score", pytest.approx(low + 2 * step, abs=0.3 * step))
    assert their_outputs(result.folder, "sun sea good", REGRESSION).item() == pytest.approx(score, rel=1e-4)

    options = {"model": result.folder, "steps": 1, "learning_rate": 1e-9, "threads": 1}
    again = mirada.train("classify", table(tmp_path, [("sun", 0.5), ("sea", 7)]), tmp_path / "again", **options)
    assert mirada.load(again).classify("sun sea good")[0].score == pytest.approx(score, rel=1e-4)  # the head is kept


def test_one_value_is_one_class(tmp_path):
    data = table(tmp_path, [("good", 1), ("fine", 1.0), ("bad", "0"), ("poor", 0.0)])
    result = mirada.train("classify", data, tmp_path / "out", valid=data, steps=20, **SMALL)
    assert mirada.load(result).info()["labels"] == ["0", "1"] and result.scores["accuracy"] == 100


@pytest.mark.parametrize("order", [["yes", "maybe", "no"], ["maybe", "no", "yes"]])
def test_classes_that_are_numbered_in_another_order_are_refused(tmp_path, order):
    facts = {"name": "parrot", "labels": ["no", "maybe", "yes"]}
    model = SimpleNamespace(info=lambda: facts, classify=lambda texts: [[mirada.Label(each, 1)] for each in texts])
    data = table(tmp_path, [(label, number) for number, label in enumerate(order)] * 10)
    with pytest.raises(mirada.InputError, match=f"--rename 0={order[0]} --rename 1={order[1]} --rename 2={order[2]}"):
        evaluate(model, "classify", data)
    assert evaluate(model, "classify", data, rename=dict(zip("012", order, strict=True)))["accuracy"] == 100


def test_a_model_of_one_label_is_scored_on_lists_by_its_best(saved, tmp_path):
    model = mirada.load(saved("bert-sequence")[0])
    best, second, _ = (label for label, _ in model.classify("a"))
    scores = evaluate(model, "classify", table(tmp_path, [("a", [best, second]), ("a", [best])]))
    assert (scores["accuracy"], scores["precision"], scores["micro_f1"]) == (50, 100, 80)
