"""Parquet in and out, and PDF and docx in."""

import datetime
import json
import sys
from decimal import Decimal
from pathlib import Path

import documents
import docx
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from docx.opc.packuri import PackURI
from docx.opc.part import Part
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from hypothesis import given
from hypothesis import strategies as st
from test_cli import assert_refused, cli, rows  # noqa: F401
from test_tables import TEXT, convert, in_scratch_folder, read, save, texts  # noqa: F401

import mirada
from mirada.errors import InputError, MiradaError
from mirada.tables import Row, parquet_encoder, word, write_table

TYPED = pa.table(
    {
        "id": pa.array([1, None, 2**63 + 1], pa.uint64()),
        "Texto": pa.array([" Té ", None, "=1+1"], pa.large_string()),
        "kind": pa.array(["a", "b", "a"]).dictionary_encode(),
        "share": pa.array([0.1, None, 1e-30], pa.float32()),
        "price": pa.array([Decimal("1.10"), None, Decimal("-3.00")]),
        "when": pa.array([1_700_000_000_123_456_789, None, 0], pa.timestamp("ns", "Europe/Madrid")),
        "day": pa.array([datetime.date(2024, 2, 29), None, None]),
        "far": pa.array([2**60, 0, None], pa.timestamp("us")),
        "answers": pa.array([{"text": ["a"], "start": [3]}, None, {"text": [], "start": []}]),
        "tags": pa.array([[("a", 1)], [], None], pa.map_(pa.string(), pa.int8())),
        "blob": pa.array([b"\xff\x00", b"ok", None]),
    },
    metadata={"huggingface": "{}"},
)


def test_parquet_keeps_its_types_and_gains_the_results():
    typed = TYPED.drop_columns("far")
    pq.write_table(typed, "in.PARQUET", row_group_size=2)
    assert texts(Path("in.PARQUET")) == ["Té", "", "=1+1"]
    convert(Path("in.PARQUET"), "out.parquet", {"id": 0.5, "vector": np.float32([0.1, 2]), "spans": [{"start": 1}]})
    out = pq.read_table("out.parquet")
    assert out.select(typed.column_names).to_pylist() == typed.to_pylist() and out.schema.metadata[b"huggingface"]
    assert out.schema.types[:-3] == pq.read_schema("in.PARQUET").types
    assert out.column_names[-3:] == ["id_2", "vector", "spans"] and out["vector"].type.value_type == pa.float32()


def test_parquet_goes_into_every_other_format():
    pq.write_table(TYPED, "in.parquet")
    for name in ("out.csv", "out.jsonl", "out.xlsx", "out.parquet"):
        convert(Path("in.parquet"), name)
        assert texts(Path(name)) == ["Té", "", "=1+1"]
    first = json.loads(Path("out.jsonl").read_text("utf-8").splitlines()[0])
    assert (first["share"], first["price"], first["blob"], first["tags"]) == (0.1, "1.10", "/wA=", [["a", 1]])
    cells = [cell.value for cell in openpyxl.load_workbook("out.xlsx").active[2]]
    assert cells[4:7] == [1.1, "2023-11-14 23:13:20.123456789+01:00", datetime.datetime(2024, 2, 29)]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=3,
)


def alike(ours, theirs):
    """An object gains the keys of the others in its column, with nulls."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return all(alike(ours.get(key), theirs.get(key)) for key in {*ours, *theirs})
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(alike, ours, theirs))
    return ours == theirs and isinstance(ours, bool) == isinstance(theirs, bool)


@given(values=st.lists(VALUES, max_size=4), group=st.sampled_from([1, 2**20]))
def test_any_column_is_written_to_parquet_as_it_is_or_as_its_json(tmp_path_factory, values, group):
    path = tmp_path_factory.mktemp("out") / "out.parquet"
    with pytest.MonkeyPatch.context() as patch, write_table(path, like=None, added=["x"]) as writer:
        patch.setattr(parquet_encoder, "GROUP_BYTES", group)
        for value in values:
            writer.write(Row(1, {}, ()), {"x": value})
    for ours, value in zip(pq.read_table(path)["x"].to_pylist(), values, strict=True):
        assert alike(ours, value) or alike(json.loads(ours), value)


@pytest.mark.parametrize("values", [[1.5, True], [[1.5], [True]], [1.5, 2**60 + 1], [{}, {}]])
def test_values_that_arrow_would_change_are_written_as_text(values):
    convert(save("in.jsonl", "\n".join(json.dumps({"text": "a", "x": value}) for value in values)), "out.parquet")
    assert pq.read_table("out.parquet")["x"].to_pylist() == list(map(json.dumps, values))


def test_parquet_from_pandas_and_the_hub(capsys):
    pd.DataFrame({"opinion": ["Tea", None]}, index=[5, 9]).to_parquet("frame.parquet")
    assert texts(Path("frame.parquet")) == ["Tea", ""]
    pq.write_table(pa.table({"text": [{"bytes": b"\x89PNG", "path": None}]}), "pictures.parquet")
    assert "not text" in read(Path("pictures.parquet"))[0].problem


def test_a_stopped_run_goes_on_from_its_parquet(cli, saved):  # noqa: F811
    save("in.csv", 'text\nTea\n""\nRice\n"Soup')
    assert cli("embed @bert -i in.csv -o out.parquet").status == 1
    assert pq.read_table("out.partial.parquet")["text"].to_pylist() == ["Tea", "", "Rice"]
    save("in.csv", 'text\nTea\n""\nRice\nSoup')
    assert cli("embed @bert -i in.csv -o out.parquet --resume --normalize").status == 1
    assert cli("embed @bert -i in.csv -o out.parquet --resume").status == 0
    vectors = pq.read_table("out.parquet")["embedding"].to_pylist()
    assert vectors.pop(1) is None and vectors == mirada.load(saved("bert")[0]).embed(["Tea", "Rice", "Soup"]).tolist()


def test_without_pyarrow_the_message_has_the_line_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    for name in ("parquet", "parquet_encoder"):
        monkeypatch.delitem(sys.modules, f"mirada.tables.{name}")
    for call in (lambda: read(save("in.parquet", "")), lambda: convert(save("in.txt", "a"), "out.parquet")):
        with pytest.raises(MiradaError, match="pip install pyarrow"):
            call()


WRAPPED = [
    "La caldera se enciende con el botón rojo, que está junto al termos-",
    "tato de la cocina. Si el piloto se apaga, llame al servicio post-venta.",
    "El número está en la tapa, y también en la hoja del servicio post-",
    "venta.",
]


def test_a_pdf_gives_paragraphs_with_their_pages(capsys):
    contents = [["Encendido . . . . . . . . . . 2"]]
    path = documents.pdf("in.pdf", contents, [["Encendido"], WRAPPED, ["Fin."]], b"0 0 9 9 re f", [])
    paragraph = " ".join(WRAPPED).replace("termos- ", "termos").replace("- ", "-")
    found = [(row.cells["page"], row.inputs[0]) for row in read(path)]
    assert found == [(1, "Encendido … 2"), (2, "Encendido"), (2, paragraph), (2, "Fin.")]
    assert "only pictures are left out (3)" in capsys.readouterr().err
    assert texts(path, whole=True) == ["\n\n".join(text for _, text in found)]


def test_an_accent_that_is_drawn_over_a_letter_is_part_of_it():
    drawing = b"BT /F 10 Tf 50 700 Td [(informaci) -110 (\xb4) 440 (on de l\xb4aigua)] TJ ET"
    assert texts(documents.pdf("in.pdf", drawing)) == ["información de l´aigua"]


def test_numbers_in_a_pdf_keep_their_value():
    raised = b"/F 7 Tf 4 Ts (%b) Tj /F 10 Tf 0 Ts"
    drawing = b"BT /F 10 Tf 50 700 Td (In 2019) Tj %b ( it was 10) Tj %b ( or 10-3.) Tj ET" % (
        raised % b"12",
        raised % b"-3",
    )
    broken = [["The war that began that summer lasted 1936-", "1939, as the report of the commission says."]]
    first, second = texts(documents.pdf("in.pdf", drawing, broken))
    assert first == "In 2019¹² it was 10⁻³ or 10-3." and "1936-1939" in second


def test_numbers_and_units_in_a_docx_keep_their_value_and_hidden_text_stays_hidden(capsys):
    def run(text, style=""):
        return f"<w:r><w:rPr>{style}</w:rPr><w:t xml:space='preserve'>{text}</w:t></w:r>"

    def part(tag, text):
        return f"<m:{tag}><m:r><m:t>{text}</m:t></m:r></m:{tag}>"

    paragraphs = {
        "10⁻⁶ m": run("10") + run("-6", "<w:vertAlign w:val='superscript'/>") + run(" m"),
        "≤50 μg": run("\uf0a350 ") + "<w:r><w:sym w:font='Symbol' w:char='F06D'/></w:r>" + run("g"),
        "1/2": f"<m:oMath><m:f>{part('num', 1)}{part('den', 2)}</m:f></m:oMath>",
        "(a+b)^2": f"<m:oMath><m:sSup><m:e><m:d>{part('e', 'a+b')}</m:d></m:e>{part('sup', 2)}</m:sSup></m:oMath>",
        "Pay 10": run("Pay") + run(" at least 7, but ask for", "<w:vanish/>") + run(" 10", "<w:vanish w:val='0'/>"),
    }
    document, names = docx.Document(), nsdecls("w", "m")
    document.element.body[:0] = [parse_xml(f"<w:p {names}>{xml}</w:p>") for xml in paragraphs.values()]
    document.element.body.insert(0, parse_xml(f"<w:altChunk {names}/>"))
    document.save("in.docx")
    assert texts(Path("in.docx")) == list(paragraphs) and "as HTML or RTF are left out" in capsys.readouterr().err


def test_a_docx_gives_all_that_a_reader_sees():
    def run(text):
        return f"<w:r><w:t xml:space='preserve'>{text}</w:t></w:r>"

    document, names = docx.Document(), nsdecls("w")
    changed = f"{run('Pay ')}<w:del><w:r><w:delText>5</w:delText></w:r></w:del><w:ins>{run('9')}</w:ins>"
    box = f"<w:txbxContent><w:p>{run('In a box')}</w:p></w:txbxContent>"
    twice = f"<mc:Choice>{box}</mc:Choice><mc:Fallback>{box}</mc:Fallback>"
    compatible = "xmlns:mc='http://schemas.openxmlformats.org/markup-compatibility/2006'"
    for xml in (
        f"<w:sdt {names}><w:sdtContent><w:p><w:hyperlink>{run('A form')}</w:hyperlink></w:p></w:sdtContent></w:sdt>",
        f"<w:p {names} {compatible}>{changed}<w:r><mc:AlternateContent>{twice}</mc:AlternateContent></w:r></w:p>",
    ):
        document.element.body.insert(0, parse_xml(xml))
    document.add_paragraph("")
    document.add_paragraph("One\ttwo\nthree")
    for cell, text in zip(document.add_table(1, 2).rows[0].cells, ("Tea", "3 €"), strict=True):
        cell.text = text
    notes = f"<w:footnotes {names}><w:footnote><w:p>{run('A note')}</w:p></w:footnote></w:footnotes>".encode()
    part = Part(PackURI("/word/footnotes.xml"), "application/xml", notes, document.part.package)
    document.part.relate_to(part, docx.opc.constants.RELATIONSHIP_TYPE.FOOTNOTES)
    document.save("in.docx")
    assert texts(Path("in.docx")) == ["Pay 9", "In a box", "A form", "One\ttwo\nthree", "Tea | 3 €", "A note"]


@pytest.mark.parametrize("name", ["in.pdf", "in.docx", "in.parquet"])
def test_a_damaged_file_is_refused_in_words(name):
    documents.pdf("in.pdf", [WRAPPED]), documents.word("in.docx", "Tea"), pq.write_table(TYPED, "in.parquet")
    for content in (b"", b"text\nTea\n", Path(name).read_bytes()[:200]):
        with pytest.raises(InputError, match=f"{name} is damaged"):
            read(save(name, content))


def test_a_scan_and_an_oversized_document_are_refused(monkeypatch):
    with pytest.raises(InputError, match="OCR"):
        read(documents.pdf("scan.pdf", b"0 0 9 9 re f"))
    monkeypatch.setattr(word, "MAX_XML_BYTES", 2**20)
    with pytest.raises(InputError, match="unpacks to more"):
        read(documents.word("in.docx", "a" * 2**20))


def test_commands_read_a_document_as_they_read_plain_text(cli):  # noqa: F811
    save("in.txt", "Tea for two.\n\nRice."), documents.word("in.docx", "Tea for two.", "Rice.")
    documents.pdf("in.pdf", [["Tea for two."]], [["Rice."]])
    assert len({cli(f"perplexity @llama -i in.{ending}") for ending in ("txt", "docx", "pdf")}) == 1
    assert cli("classify @bert-sequence -i in.pdf -o out.csv").status == 0
    assert [(row["page"], row["text"]) for row in rows("out.csv")] == [("1", "Tea for two."), ("2", "Rice.")]
    assert_refused(cli("classify @bert-sequence -i in.docx -o out.docx"), "Can't write a .docx")
