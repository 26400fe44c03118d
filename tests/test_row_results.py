"""What a command puts in a row's cells."""

import json
from pathlib import Path

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from test_cli import cli, rows  # noqa: F401

import mirada
from mirada.tables.cells import as_input, places_in_cell
from mirada.tasks import routing

UNTIDY = "  Zoe\u0308 met\r\nAda in\u00a0Vic,\r\nnear L'Escala. "


def test_offsets_count_in_the_cell_as_the_user_has_it(cli):  # noqa: F811
    Path("in.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in (UNTIDY, as_input(UNTIDY))))
    untidy, tidy = (
        json.loads(line)["entity_spans"] for line in cli("entities @bert-tokens -i in.jsonl").out.splitlines()
    )
    assert [as_input(UNTIDY[each["start"] : each["end"]]) for each in untidy] == [each["text"] for each in tidy] != []
    found = json.loads(cli("answer @bert-span Who? -i in.jsonl").out.splitlines()[0])
    assert UNTIDY[found["answer_start"] : found["answer_end"]] == found["answer"]
    answers = json.loads(cli("answer @bert-span Who? --top 5 --json", UNTIDY).out)
    assert [UNTIDY[each["start"] : each["end"]] for each in answers] == [each["text"] for each in answers] != []


@given(st.text("ae \r\n\u00a0\u0301\u0316\u1100\u1161\u11a8\u0958\u2000😀", max_size=12), st.booleans())
def test_each_character_of_a_cleaned_text_has_its_place(cell, strip):
    text, places = as_input(cell, strip=strip), places_in_cell(cell, strip=strip)
    assert len(places) == len(text) + 1 and list(places) == sorted(places)
    assert all(cell[place] == "😀" for letter, place in zip(text, places, strict=False) if letter == "😀")


def test_a_multi_label_model_gives_every_label_that_applies(cli, saved, tmp_path):  # noqa: F811
    model = mirada.load(
        tiny.edited(saved("bert-sequence")[0], tmp_path / "tags", problem_type="multi_label_classification")
    )
    assert cli("classify -m tags -o out.csv", "Tea\nRice for two\n").status == 0
    for row in rows("out.csv"):
        applying = [each for each in model.classify(row["text"]) if each.score >= 0.5]
        assert json.loads(row["label"]) == [each.label for each in applying]
        assert json.loads(row["score"]) == pytest.approx([each.score for each in applying], abs=1e-5)


def test_a_cause_that_many_rows_share_is_not_repeated_without_end(cli):  # noqa: F811
    status, _, err = cli("fill-mask @bert-words --format jsonl", '{"text": "<mask>"}\n' + "7\n" * 30 + "{\n")
    assert status == 1 and err.count("not a JSON object") == 20 and "Line 32" in err and "31 of the rows" in err


@pytest.mark.parametrize("line", ["classify @bert-sequence ''", "next-sentence @bert-next '' Tea"])
def test_an_empty_text_has_an_empty_result(cli, line):  # noqa: F811
    assert cli(line) == cli(f"{line} --out out.csv") == (0, "", "")
    assert list(rows("out.csv")[0].values())[-1] == ""


def test_a_prompt_goes_before_each_text(cli):  # noqa: F811
    assert cli("embed @bert Tea --prompt 'query: '") == cli("embed @bert 'query: Tea'") != cli("embed @bert Tea")
    assert cli("similarity @bert Tea Rice --prompt 'a ' --json") == cli("similarity @bert 'a Tea' 'a Rice' --json")


def test_a_prompt_in_a_file_keeps_its_space(cli, llama):  # noqa: F811
    prompts = ["    if tea:\n", "Tea "]
    Path("in.jsonl").write_text("\n".join(json.dumps({"prompt": prompt}) for prompt in prompts))
    lines = cli("generate @llama -i in.jsonl --max-new-tokens 6").out.split("\n")[:-1]
    expected, stripped = (llama.generate(each, max_new_tokens=6) for each in (prompts, [*map(str.strip, prompts)]))
    assert [json.loads(line)["generated"] for line in lines] == [e.text for e in expected] != [e.text for e in stripped]


def test_with_no_model_at_all_an_earlier_output_stays(cli, monkeypatch):  # noqa: F811
    def missing(name):
        raise mirada.CheckpointError(f"{name} is not on this machine")

    monkeypatch.setattr(routing, "Checkpoint", missing)
    Path("out.csv").write_text("precious")
    assert cli("classify -o out.csv --overwrite", "The kettle works well.\n").status == 1
    assert [(path.name, path.read_text()) for path in Path().glob("out*")] == [("out.csv", "precious")]
