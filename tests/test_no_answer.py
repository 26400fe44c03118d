"""Questions that their text doesn't answer, as in SQuAD 2.0."""

import json
import random
from types import SimpleNamespace

import lessons
import pytest
from lessons import SMALL, written

import mirada
from mirada.evaluation import evaluate, metrics, read_examples
from mirada.tasks.failures import all_or_raise


def test_the_scores_are_squad_2s():
    gold, predicted = [[], [], [], ["red wine"], ["Vic"], ["the"]], ["", "The.", "Vic", "wine", "", ""]
    expected = {"exact_match": 50, "f1": 1100 / 18, "has_answer_f1": 500 / 9, "no_answer_f1": 200 / 3}
    assert metrics.squad(gold, predicted) == pytest.approx(expected)


@pytest.mark.parametrize("answers", [[], "[]", {"text": [], "answer_start": []}])
def test_a_table_says_that_there_is_none_with_an_empty_list(tmp_path, answers):
    data = written(tmp_path / "a.jsonl", [json.dumps({"context": "c", "question": "q", "answers": answers})])
    assert read_examples("answer", data)[0].gold == []


@pytest.mark.parametrize(
    ("answers", "message"), [("", r"is empty; write \[\]"), ({"value": "c"}, "expected an answer")]
)
def test_a_missing_answer_is_not_taken_for_none(tmp_path, answers, message):
    data = written(tmp_path / "a.jsonl", [json.dumps({"context": "c", "question": "q", "answers": answers})])
    with pytest.raises(mirada.InputError, match=message):
        read_examples("answer", data)


def test_a_model_learns_to_give_no_answer(tmp_path):
    data, draw = lessons.questions(tmp_path, 100), random.Random(0)
    document, asked = json.loads(data.read_text()), {"question": "where", "answers": [], "is_impossible": True}
    contexts = (" ".join(lessons.words(draw, 2, 7)) for _ in range(100))
    document["data"].append({"paragraphs": [{"context": context, "qas": [asked]} for context in contexts]})
    data.write_text(json.dumps(document))
    options = {"steps": 80, "batch_size": 16, "context": 16, "validate_every": 80, **SMALL}
    model = mirada.load(mirada.train("answer", data, tmp_path / "out", **options), threads=1)
    assert model.answer("where", ["sun sea", "sun sea " * 30], top=3) == [[], []]
    assert model.answer("where", "sun sea " * 30 + "Girona" + " cat" * 30)[0].text == "Girona"
    scores = evaluate(model, "answer", data)
    assert scores["examples"] == 200 and min(scores["has_answer_f1"], scores["no_answer_f1"]) > 95


def test_an_input_that_fails_by_itself_is_counted(tmp_path):
    def answer(questions, contexts):
        return all_or_raise(
            [mirada.InputError("no") if each == "x" else [mirada.Answer(each, 0, 1, 1)] for each in contexts]
        )

    data = written(tmp_path / "a.csv", ["context,question,answer", "x,q,x", "y,q,y"])
    scores = evaluate(SimpleNamespace(info=lambda: {"name": "fake"}, answer=answer), "answer", data)
    assert (scores["f1"], scores["failed"]) == (50, 1)
