"""A short text gives good weights, and a run goes on with the defaults that it began with."""

import json
import random
from functools import partial

import lessons
import pytest
from lessons import SMALL, written
from training_processes import interrupted

import mirada
from mirada.training import folder, run
from mirada.training.plan import Plan
from mirada.training.settings import Settings


def prose(characters, seed):
    """Made-up words, some far commoner than others. Their order can only be learnt by heart."""
    draw = random.Random(0)
    words = ["".join(draw.choices("abcdefghijklmnop", k=draw.randint(2, 7))) for _ in range(400)]
    return " ".join(random.Random(seed).choices(words, [1 / n for n in range(1, 401)], k=characters))[:characters]


@pytest.mark.parametrize("characters", [15_000, 2_000])
def test_a_short_text_is_not_learnt_by_heart(tmp_path, characters):
    data = written(tmp_path / "a.txt", [prose(characters, 1)])

    def perplexity(name, **options):
        result = mirada.train("lm", data, tmp_path / name, threads=1, **options)
        return mirada.load(result, threads=1).perplexity(prose(2000, 2))

    assert max(perplexity("default"), perplexity("whole", hold_out=0)) < perplexity("long", hold_out=0, epochs=20) / 2


def test_a_few_conversations_are_not_learnt_by_heart(tmp_path, saved):
    data, options = lessons.chats(tmp_path), {"model": saved("llama")[0], "batch_size": 40}
    plans = (Plan(lessons.objective("chat", data, tmp_path, valid=valid, **options)) for valid in (None, data))
    assert [plan.steps for plan in plans] == [3, 20]


def test_a_text_that_the_model_cannot_spell_is_refused(tmp_path):
    start = mirada.train("lm", lessons.text(tmp_path), tmp_path / "start", tokenizer="char", steps=1, **SMALL)
    with pytest.raises(mirada.InputError, match="can't spell 'niño'"):
        mirada.train("lm", written(tmp_path / "a.txt", ["the niño barks"]), tmp_path / "out", model=start)


def test_a_rare_result_that_the_model_cannot_spell_is_left_out(tmp_path, saved, capsys):
    def prepared(usual):
        data = written(tmp_path / "a.csv", ["text,summary", "the sun,Ω", *["the cat,a cat"] * usual])
        return lessons.objective("summarize", data, tmp_path, model=saved("mt5")[0], hold_out=0)

    assert prepared(60).train.count == 60
    assert "left out (1; the first is" in capsys.readouterr().err
    with pytest.raises(mirada.InputError, match=r"line 2: .* can't spell"):
        prepared(10)


def questions(folder):
    rows = [f"{word} Vic,where,Vic" for word in lessons.CATALAN] + [f"{word},where,[]" for word in lessons.CATALAN]
    return written(folder / "a.csv", ["context,question,answer", *rows])


def spellings(folder):
    return written(folder / "a.csv", ["text,label", "sun,1", "sea,1.0", "cat,0.5", 'dog,"[""a""]"'])


@pytest.mark.parametrize(
    ("task", "make"), [("lm", partial(lessons.text, lines=100)), ("classify", spellings), ("answer", questions)]
)
def test_a_run_of_format_1_goes_on_as_it_began(tmp_path, monkeypatch, task, make):
    data, options = make(tmp_path), {**SMALL, "batch_size": 7}
    with monkeypatch.context() as patch:
        patch.setattr(folder, "FORMAT", 1)
        patch.setattr(run, "Settings", partial(Settings, format=1))
        unbroken = mirada.train(task, data, tmp_path / "unbroken", **options)
        interrupted(data, tmp_path / "out", 5, task, options)
    result = mirada.train(task, data, tmp_path / "out", resume=True)
    assert (result.steps, result.scores) == (20, {})  # 20 epochs of one step, with nothing held out
    assert (result.folder / "model.safetensors").read_bytes() == (unbroken.folder / "model.safetensors").read_bytes()
    assert json.loads((result.folder / "training.json").read_text())["format"] == 1
    if task == "classify":
        assert mirada.load(result).info()["labels"] == ["0.5", "1.0", '["a"]', "1"]
