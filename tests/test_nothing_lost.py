"""An output never destroys its input, and the columns that a command doesn't use come through as they were."""

import datetime
import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl.comments import Comment
from openpyxl.styles import Font
from openpyxl.utils.datetime import MAC_EPOCH
from test_cli import assert_refused, cli, on_posix, rows  # noqa: F401
from test_tables import convert, in_scratch_folder, read, save, texts  # noqa: F401

from mirada import InputError
from mirada.cli import run
from mirada.storage import new_file


@pytest.mark.parametrize(
    ("command", "name", "content"),
    [
        ("classify @bert-sequence -i", "in.txt", "Tea\n"),
        ("classify @bert-sequence --format csv -i", "in.dat", "text\nTea\n"),
        ("classify @bert-sequence -i", "in.csv", "Survey of 2024\n\nid,text\n1,Tea\n"),
        ("embed @bert --query Tea --top 1 -i", "in.csv", "text\nTea\nRice\n"),
        ("summarize @bart -i", "in.txt", "Tea\n"),
        ("generate @llama --whole -i", "in.txt", "Tea\n"),
        ("generate @llama Tea --schema", "in.json", '{"type": "boolean"}'),
        ("tokenize @llama -i", "in.txt", "Tea\n"),
        ("evaluate classify @bert-sequence", "in.json", '{"text": "Tea", "label": "sad"}\n'),
    ],
)
def test_an_output_that_would_lose_the_input_is_refused(cli, command, name, content):  # noqa: F811
    path = save(name, content)
    status, _, err = cli(f"{command} {name} --out pictures/../{name} --overwrite")
    assert status == 1 and "is also the input" in err
    assert path.read_text() == content and sorted(os.listdir()) == [name, "pictures"]  # noqa: PTH208


@on_posix
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_the_input_is_known_through_a_link(cli, link):  # noqa: F811
    link(save("in.csv", "text\nTea\n"), "out.txt")
    assert_refused(cli("classify @bert-sequence -i in.csv -o out.txt --overwrite"), "would lose its text")


def test_the_file_behind_standard_input_is_an_input(monkeypatch, capsys):
    with save("in.txt", "Tea\n").open() as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert run(["classify", "-o", "in.txt", "--overwrite"]) == 1
    assert "is also the input" in capsys.readouterr().err


@pytest.mark.parametrize(
    "line",
    [
        "pictures/a.png -o pictures/a.png",
        "pictures/a.png --draw pictures/a.png",
        "-i pictures --draw pictures",
        "pictures/a.png --draw pictures",
    ],
)
def test_a_drawing_never_replaces_a_picture(cli, line):  # noqa: F811
    before = Path("pictures/a.png").read_bytes()
    assert_refused(cli(f"detect @detr {line} --threshold 0 --overwrite"), "input")
    assert Path("pictures/a.png").read_bytes() == before


@on_posix
def test_what_a_killed_process_was_writing_is_cleared_away():
    script = """if True:
        import os, pathlib, mirada.storage
        with mirada.storage.new_file(pathlib.Path("a.html"), False) as path:
            path.touch()
            os._exit(0)"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert len(list(Path().iterdir())) == 1
    with new_file(Path("a.html"), overwrite=True) as outer:
        outer.write_text("alive")
        with new_file(Path("a.html"), overwrite=True) as inner:
            inner.touch()
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("a.html", "alive")]


def test_a_table_gains_columns_in_place(cli):  # noqa: F811
    save("in.csv", "id,text\n007,Tea\n")
    assert cli("classify @bert-sequence -i in.csv -o ./in.csv --overwrite").status == 0
    assert [(row["id"], row["text"], bool(row["label"])) for row in rows("in.csv")] == [("007", "Tea", True)]


def workbook(*values, change=lambda sheet: None):
    """Each is a row's (value, number format)."""
    book = openpyxl.Workbook()
    sheet = book.active
    sheet.title = "Clients"
    sheet.append(["text", "code"])
    for line, (value, code) in enumerate(values, 2):
        sheet.append(["Tea", value])
        sheet.cell(line, 2).number_format = code
    change(sheet)
    book.save("in.xlsx")
    return Path("in.xlsx")


@pytest.mark.parametrize(
    "change",
    [
        lambda sheet: sheet.cell(2, 2, "=1+1"),
        lambda sheet: setattr(sheet["A1"], "font", Font(bold=True)),
        lambda sheet: setattr(sheet["A2"], "comment", Comment("Check", "me")),
        lambda sheet: setattr(sheet["A2"], "hyperlink", "#Clients!A1"),
        lambda sheet: sheet.merge_cells("A2:B2"),
        lambda sheet: sheet.parent.create_sheet("Notes"),
    ],
)
def test_a_workbook_with_more_than_values_is_not_replaced(change):
    path = workbook((1, "General"), change=change)
    before = path.read_bytes()
    with pytest.raises(InputError, match="would lose its"):
        convert(path, path, overwrite=True)
    assert path.read_bytes() == before


def test_a_workbook_of_values_gains_columns_in_place():
    path = workbook((8001, "00000"), ("007", "@"))
    sheet = openpyxl.load_workbook(convert(convert(path, path, overwrite=True), path, overwrite=True))["Clients"]
    assert list(sheet.values)[:2] == [("text", "code", "label", "label_2"), ("Tea", 8001, "ok", "ok")]


SHOWN = [
    (8001, "00000", "08001"),
    (123456, "0000", "123456"),
    (12345678, "000\\-00\\-0000", "012-34-5678"),
    (42, '"ID-"0000', "ID-0042"),
    (2134, "[<=99999]00000;00000\\-0000", "02134"),
    (21340001, "[<=99999]00000;00000\\-0000", "02134-0001"),
    (8001.5, "00000", "8001.5"),
    (0.12345, "0%", "0.12345"),
    (1234, "#,##0.00", "1234"),
    (10**9, "dd/mm/yyyy", "1000000000"),
    (datetime.datetime(2024, 1, 2), "dd/mm/yyyy", "2024-01-02"),
    ("#N/A", "General", "#N/A"),
]


def test_codes_keep_their_zeros_and_amounts_their_digits():
    path, shown = workbook(*(case[:2] for case in SHOWN)), [case[2] for case in SHOWN]
    assert [row["code"] for row in rows(convert(path, "out.csv"))] == shown
    assert texts(path, "code")[:-1] == shown[:-1]
    assert json.loads(convert(path, "out.json").read_bytes())[0]["code"] == "08001"


@pytest.mark.filterwarnings("ignore:Cell B11")
def test_a_workbook_keeps_values_formats_and_what_is_hidden():
    def hide(sheet):
        sheet.row_dimensions[3].hidden = sheet.column_dimensions["B"].hidden = True
        sheet.append(["Tea", "0.30000000000000004"])
        sheet.cell(sheet.max_row, 2).data_type = "n"

    def described(path):
        sheet = openpyxl.load_workbook(path).active
        hidden = [
            name for name, each in [*sheet.row_dimensions.items(), *sheet.column_dimensions.items()] if each.hidden
        ]
        return hidden, [(cell.value, cell.data_type, cell.number_format) for cell in sheet["B"]]

    path = workbook(*(case[:2] for case in SHOWN), change=hide)
    hidden, cells = described(convert(path, "out.xlsx"))
    assert (hidden, cells) == described(path) and hidden == [3, "B"] and cells[-1][0] == 0.1 + 0.2


def test_dates_that_count_from_1904():
    day = datetime.datetime(2024, 1, 2)
    path = workbook((day, "d-mmm"), change=lambda sheet: setattr(sheet.parent, "epoch", MAC_EPOCH))
    assert read(convert(path, "out.xlsx"))[0].cells["code"] == day


@given(st.from_regex(r"-?[1-9][0-9]{0,30}(\.[0-9]{1,30})?([eE][+-]?[0-9]{1,25})?", fullmatch=True))
def test_a_json_number_keeps_its_spelling(tmp_path_factory, number):
    folder = tmp_path_factory.getbasetemp()
    line = f'{{"text": "a", "n": {number}, "deep": [{{"n": [{number}]}}]'
    source = save(folder / "in.jsonl", line + "}")
    assert convert(source, folder / "out.jsonl", overwrite=True).read_text() == line + ', "label": "ok"}\n'
    assert rows(convert(source, folder / "out.csv", overwrite=True))[0]["n"] == number


def test_a_number_that_a_workbook_would_round_becomes_text():
    numbers = ["1.10", "0.1234567890123456789", "1234567890123456789", "1e999"]
    source = save("in.json", "[" + ",".join(f'{{"text": "a", "n": {number}}}' for number in numbers) + "]")
    assert [row.cells["n"] for row in read(convert(source, "out.xlsx"))] == [1.1, *numbers[1:]]


@on_posix
@pytest.mark.parametrize("name", ["out.csv", "out.xlsx", "out.html"])
def test_a_private_file_stays_private_when_replaced(name):
    save(name, "old").chmod(0o640)
    if name == "out.html":
        with new_file(Path(name), overwrite=True) as path:
            path.write_text("new")
    else:
        convert(save("in.txt", "a\n"), name, overwrite=True)
    assert stat.S_IMODE(Path(name).stat().st_mode) == 0o640 and Path(name).read_bytes() != b"old"
