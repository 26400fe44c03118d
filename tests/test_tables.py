import datetime
import io
import json
import os
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from mirada.errors import InputError
from mirada.tables import Column, Row, read_table, write_table

TEXT = Column("text", None, ("text", "texto", "review"))


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, content):
    path = Path(name)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def save_workbook(**sheets):
    book = openpyxl.Workbook(write_only=True)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save("in.xlsx")
    return Path("in.xlsx")


def read(path, column=None, **options):
    with read_table(path, wanted=[Column("text", column, TEXT.usual)], **options) as table:
        return list(table)


def texts(path, column=None, **options):
    return [row.inputs[0] for row in read(path, column, **options)]


def convert(source, target, results=None, **options):
    results = results or {"label": "ok"}
    with (
        read_table(source, wanted=[TEXT]) as table,
        write_table(target and Path(target), like=table, added=list(results), **options) as writer,
    ):
        for row in table:
            writer.write(row, results)
    return target and Path(target)


@pytest.mark.parametrize(
    "content",
    [
        'id,text\n1,"Sí, és clar"\n2,adéu\n',
        '\ufeffid,text\r\n1,"Sí, és clar"\r\n2,adéu',
        "id;TEXTO \r1;Sí, és clar\r;\r  \r2;adéu\r;\r",
        "sep=;\nid;text;\n1;Sí, és clar;\n2;adéu;\n",
        "Encuesta, 2024\n\nid;text\n1;Sí, és clar\n2;adéu\n",
        "Text;\nid;text\n1;Sí, és clar\n2;adéu\n",
        'Exported,today\n\nid,text\n1,"Sí, és clar"\n2,adéu\n',
        'id, text\n1, "Sí,\u00a0és clar"\n2, ade\u0301u \n',
        "text\tid\nSí, és clar\t1\nadéu\n",
        "texto\nSí, és clar\nadéu\n",
        'texto\n"Sí, és clar"\nadéu\n',
    ],
)
def test_csv_as_people_save_it(content):
    assert texts(save("in.CSV", content)) == ["Sí, és clar", "adéu"]


@pytest.mark.parametrize("content", ["Hola, amic\nSí, és clar\nNo, gràcies\n", "uno\nSí, claro\ndos\n"])
def test_one_column_of_prose_is_not_cut_at_its_commas(content):
    assert texts(save("in.csv", content), "1", header=False) == content.splitlines()
    assert texts(save("in.csv", f"Resposta\n{content}")) == content.splitlines()


def test_choosing_columns():
    path = save("in.csv", "id,Opinión,a,a,\n1,bien,x,y,z\n")
    assert read(path, " opinion")[0].cells == {"id": "1", "Opinión": "bien", "a": "x", "a_2": "y", "column_5": "z"}
    assert texts(path, "2") == ["bien"]
    with read_table(path, wanted=[Column("question", "a_2"), Column("context", None, ("opinion",))]) as table:
        assert [row.inputs for row in table] == [("y", "bien")]
    with pytest.raises(InputError, match=r"no obvious text column.*--column.*2 'Opinión'"):
        read(path)
    with pytest.raises(InputError, match="no column '9'"):
        read(path, "9")


def test_a_first_row_of_data_is_never_lost_silently(capsys):
    path = save("in.csv", "good,1\nbad,0\n")
    with pytest.raises(InputError, match="--no-header"):
        read(path, "1")
    assert [row.cells for row in read(path, "1", header=False)] == [{"1": "good", "2": "1"}, {"1": "bad", "2": "0"}]
    assert texts(save("in.csv", "good\nbad\n")) == ["bad"]
    assert "--no-header" in capsys.readouterr().err


def test_a_value_that_is_a_usual_name_is_not_a_header():
    with pytest.raises(InputError, match="no obvious text column"):
        read(save("in.csv", "body,kind\nhello,note\nfine,review\nbye,note\n"))


def test_blank_lines_keep_their_place():
    assert texts(save("in.txt", "a\n\n \r\nb\u2028c\n")) == ["a", "", "", "b\u2028c"]
    assert texts(save("in.csv", "text\na\n\nb\n")) == ["a", "", "b"]
    assert texts(save("in.txt", "a\r\n\r\nb\r\n"), whole=True) == ["a\n\nb\n"]
    assert texts(save("in.txt", "")) == []


def test_stray_quotes_in_tsv_are_text():
    lines = ['"Is it?" "Yes."', '"It opens here', "plain", 'and closes here"', '"Yes, all of it."', '"never closed']
    assert texts(save("in.tsv", "text\tn\n" + "".join(f"{line}\t1\n" for line in lines))) == lines
    assert texts(save("in.tsv", "text\n" + "\n".join(lines))) == lines
    assert texts(save("in.tsv", "".join(f"{line}\t1\n" for line in lines[1:4])), "1", header=False) == lines[1:4]


def test_real_quotes_in_tsv_are_quoting():
    excel = 'text\tn\r\n"say ""hi"""\t1\r\n"two\nlines"\t2\r\n"a, b"\t3\r\n"a\tb"\t4\r\n'
    assert texts(save("in.tsv", excel)) == ['say "hi"', "two\nlines", "a, b", "a\tb"]
    assert texts(save("in.tsv", '"n"\t"text"\n1\t"plain"\n')) == ["plain"]


def test_bad_rows_are_reported_and_kept():
    rows = read(save("in.csv", 'id,text\n1,"a\nb"\n2,c,d\n3,"e" f\n4,g\n'))
    assert [(row.line, bool(row.problem)) for row in rows] == [(2, False), (4, True), (5, True), (6, False)]
    assert rows[1].cells["text"] == "c,d"
    deep = '{"text": ' + "[" * 200 + "]" * 200 + "}"
    rows = read(save("in.jsonl", f'{{"text": "a"}}\n{{oops\n\n7\n{deep}\n{"[" * 10**5}\n{{"text": "\\ud83d"}}\n"b"'))
    assert [row.line for row in rows if row.problem] == [2, 4, 5, 6, 7]
    assert "{oops" in convert(Path("in.jsonl"), "out.csv").read_text("utf-8")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.csv", 'text,n\na,1\n"b,2\nc,3\n', "line 3: a double quote"),
        ("in.csv", 'text,n\na,1\n"b,2\n"c",3\n', "line 3: a double quote"),
        ("in.csv", "text,n\na,1\ncafé,2\n".encode("cp1252"), "line 3: .*--encoding.*cp1252"),
        ("in.tsv", "text\tn\na\t1\ncafé\t2\n".encode("cp1252"), "line 3: .*--encoding"),
        ("in.jsonl", '{"text": "a"}\n{"text": "é"}'.encode("cp1252"), "line 2: .*--encoding"),
        ("in.json", '[\n{"text": "a"},\n{"text": ', "line 3: it is not valid JSON"),
        ("in.txt", "a\n" + "b" * 10_000_001, "line 2: .*limit"),
    ],
    ids=range(7),
)
def test_a_fault_comes_after_the_rows_before_it(name, content, message):
    with read_table(save(name, content), wanted=[TEXT]) as table:
        assert next(iter(table)).inputs == ("a",)
        with pytest.raises(InputError, match=message):
            next(iter(table))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-8"])
def test_encodings(encoding):
    path = save("in.csv", "text;n\r\ncafé;1\r\n".encode(encoding))
    assert texts(path, encoding=encoding) == ["café"]
    if "16" in encoding:
        with pytest.raises(InputError, match="utf-16"):
            read(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.XLS", "x", "save it as .xlsx"),
        ("in.dat", b"PK\x03\x04", "not a text file"),
        ("in.xlsx", "text\n", "not an xlsx workbook"),
        ("in.csv", "", "is empty"),
        ("in.jsonl", "", "is empty"),
        ("in.json", '{\n"text": "a"\n}', "one object a line"),
        ("in.fasta", "MKV\n", "line 1"),
    ],
)
def test_refusals(name, content, message):
    with pytest.raises(InputError, match=message):
        read(save(name, content))


@pytest.mark.parametrize("indent", [None, 2])
def test_json_array_and_keys_that_come_late(indent):
    records = [{"text": "a" * 70_000}, *({"text": str(n), "n": [n]} for n in range(99)), {"late": True}]
    path = save("in.json", json.dumps(records, indent=indent))
    assert [row.cells for row in read(path)] == records
    assert json.loads(convert(path, "out.json").read_bytes()) == [record | {"label": "ok"} for record in records]
    assert read(convert(path, "out.csv"))[-1].cells == {"text": "", "n": "", "late": "true", "label": "ok"}


def test_fasta_and_images():
    rows = read(save("in.faa", ">p1 first\r\nMKV\r\nLA\r\n\r\n>p2\r\n"))
    assert [(row.line, row.cells["id"], *row.inputs) for row in rows] == [(1, "p1 first", "MKVLA"), (5, "p2", "")]
    for name in ["b.JPG", "a.png", "sub/c.png", ".hidden.png", ".git/d.png", "notes.txt"]:
        Path("pics", name).parent.mkdir(parents=True, exist_ok=True)
        Path("pics", name).touch()
    assert list(map(Path, texts(Path("pics")))) == [Path("pics", name) for name in ["a.png", "b.JPG", "sub/c.png"]]
    assert len(read(Path("pics/a.png"))) == 1


def test_workbook_keeps_types_and_finds_its_sheet():
    day = datetime.datetime(2024, 1, 2)
    data = [["Survey"], [], ["Texto", "n", "day"], ["a", 1.5, day], [], [7, True], ["=A1"], ["#N/A"]]
    path = save_workbook(Notes=[["Read me"]], Data=data)
    rows = read(path)
    assert [(row.line, *row.inputs, bool(row.problem)) for row in rows] == [
        (4, "a", False),
        (6, "7", False),
        (7, "", True),
        (8, "", True),
    ]
    assert read(convert(path, "out.xlsx"))[0].cells == {"Texto": "a", "n": 1.5, "day": day, "label": "ok"}
    assert texts(path, sheet="notes", header=False) == ["Read me"]
    with pytest.raises(InputError, match="other sheets"):
        convert(path, path, overwrite=True)


def test_workbook_with_shared_strings_as_excel_saves_it():
    with zipfile.ZipFile(save_workbook(Data=[["x"]])) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    space = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
    strings = "<si><t>text</t></si><si><r><t>in </t></r><r><t>bold_x000D_\nb</t></r></si>"
    rows = "".join(f'<row r="{n + 1}"><c r="A{n + 1}" t="s"><v>{n}</v></c></row>' for n in range(2))
    entry = f'<Override PartName="/xl/sharedStrings.xml" ContentType="{openpyxl.xml.constants.SHARED_STRINGS}"/>'
    parts["[Content_Types].xml"] = parts["[Content_Types].xml"].decode().replace("</Types>", f"{entry}</Types>")
    parts["xl/sharedStrings.xml"] = f"<sst {space}>{strings}</sst>"
    parts["xl/worksheets/sheet1.xml"] = f"<worksheet {space}><sheetData>{rows}</sheetData></worksheet>"
    with zipfile.ZipFile("in.xlsx", "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    assert texts(Path("in.xlsx")) == ["in bold\nb"]


def test_output_keeps_the_dialect_and_never_replaces_a_column():
    out = convert(save("in.csv", "text;label\n-x;-3,5\n"), "out.csv", {"label": "=1+1", "@": -0.5, "all": [{"é": 1}]})
    assert out.read_bytes().decode() == '\ufefftext;label;label_2;\'@;all\n\'-x;-3,5;\'=1+1;-0,5;"[{""é"": 1}]"\n'


def test_workbook_output_has_no_formulas_and_no_silent_cut():
    source = save("in.csv", "text,=h\n=1+1,#N/A\n")
    sheet = openpyxl.load_workbook(convert(source, "out.xlsx")).active
    assert {cell.data_type for row in sheet for cell in row} == {"s"}
    assert sheet["A2"].value == "=1+1"
    with pytest.raises(InputError, match=r"Line 2.*32,767"):
        convert(source, "long.xlsx", {"label": "x" * 32_768})


def test_text_output_has_one_line_a_row(capsys):
    convert(save("in.txt", "a\nb\n"), None, {"out": "- x\ny", "score": np.float32(0.1)})
    assert capsys.readouterr().out == "- x y\t0.1\n" * 2
    with pytest.raises(InputError, match="--out"):
        convert(Path("in.txt"), None, format="npy")


def test_npy_has_a_row_for_each_input():
    with write_table(Path("out.npy"), like=None, added=["vector"]) as writer:
        for vector in [None, np.arange(2, dtype=np.float32), None]:
            writer.write(Row(1, {}, ()), {"vector": vector})
    np.testing.assert_array_equal(np.load("out.npy"), np.float32([[np.nan] * 2, [0, 1], [np.nan] * 2]), strict=True)


def test_overwriting_is_asked_for_and_safe_in_place():
    path = save("in.csv", "text\n" + "hello\n" * 3000)
    with pytest.raises(InputError, match="already exists"):
        convert(path, path)
    assert [row.cells for row in read(convert(path, path, overwrite=True))] == [{"text": "hello", "label": "ok"}] * 3000
    assert list(Path().iterdir()) == [path]


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "jsonl", "json", "npy"])
def test_finished_rows_survive_an_interruption(suffix, capsys):
    target, earlier = save(f"out.{suffix}", "mine"), save(f"out.partial.{suffix}", "mine too")
    with pytest.raises(KeyboardInterrupt), write_table(target, like=None, added=["v"], overwrite=True) as writer:
        writer.write(Row(1, {"text": "a"}, ("a",)), {"v": np.ones(2, np.float32)})
        raise KeyboardInterrupt
    partial = Path(f"out.partial-2.{suffix}")
    assert np.load(partial).shape == (1, 2) if suffix == "npy" else texts(partial) == ["a"]
    assert partial.name in capsys.readouterr().err
    assert (target.read_text(), earlier.read_text(), len(list(Path().iterdir()))) == ("mine", "mine too", 3)


@pytest.mark.parametrize(
    ("format", "sent"), [("text", "a\n"), ("csv", "n;text\n1;a\n"), ("tsv", "text\na\n"), ("jsonl", '{"text":"a"}\n')]
)
def test_standard_input_is_not_waited_for(format, sent, monkeypatch):
    reading, writing = os.pipe()
    os.write(writing, sent.encode())

    class Impatient(io.FileIO):
        def readinto(self, buffer):
            assert not hasattr(self, "was_read"), "this read would wait"
            self.was_read = True
            return super().readinto(buffer)

    with io.TextIOWrapper(io.BufferedReader(Impatient(reading))) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        with read_table(None, wanted=[TEXT], format=format) as table:
            assert (next(iter(table)).inputs, table.progress()) == (("a",), None)
    os.close(writing)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "json", "xlsx"])
def test_memory_does_not_grow_with_the_rows(suffix):
    def peak(count):
        source = convert(save("in.txt", f"{'word ' * 200}\n" * count), f"{count}.{suffix}")
        tracemalloc.start()
        convert(source, f"out{count}.{suffix}")
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(1000) < peak(200) + 300_000


def test_heavy_libraries_wait_until_needed():
    code = "import sys, mirada.tables; assert not {'torch', 'numpy', 'openpyxl'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


AWKWARD = st.lists(st.sampled_from([*"\"',;|\t\r\n =+-@1aé\x07😀", "_x0041_", "text"]), max_size=6).map("".join)


@seed(0)
@settings(max_examples=200, deadline=None, database=None)
@given(
    st.lists(st.tuples(AWKWARD, AWKWARD, AWKWARD).filter(lambda row: "".join(row).strip()), max_size=4),
    st.sampled_from(["csv", "tsv", "jsonl", "json", "xlsx"]),
)
def test_our_own_output_reads_back(rows, suffix):
    path = Path(f"out.{suffix}")
    rows = [("a", "b", "c"), *rows]
    with write_table(path, like=None, added=["result"], overwrite=True) as writer:
        for text, other, result in rows:
            writer.write(Row(1, {"text": text, "=other": other}, ()), {"result": result})
    assert [tuple(cell or "" for cell in row.cells.values()) for row in read(path)] == rows
