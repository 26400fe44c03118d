"""The paragraphs of a docx file, as it would read with its tracked changes accepted."""

import re
import string
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import ZipFile

import docx
from docx.oxml import parse_xml
from docx.oxml.ns import qn

from mirada.errors import InputError, first_line
from mirada.tables.documents import SUPERSCRIPTS, Paragraphs, document_table
from mirada.tables.rows import Column, Table, tell
from mirada.tables.source import open_binary

MAX_UNPACKED_BYTES, MAX_XML_BYTES = 2**30, 2**27  # python-docx holds it all in memory

_PARAGRAPH, _ROW, _CELL, _TEXT, _BOX = map(qn, ("w:p", "w:tr", "w:tc", "w:t", "w:txbxContent"))
_RUN, _RUN_STYLE, _HIDDEN, _HEIGHT, _VALUE = map(qn, ("w:r", "w:rPr", "w:vanish", "w:vertAlign", "w:val"))
_FORMULA_TEXT, _BRACKETS, _SYMBOL, _OTHER_FORMAT = map(qn, ("m:t", "m:d", "w:sym", "w:altChunk"))
# The parts of a formula, as they are typed on one line. A part of several terms gets brackets.
_FORMULAS = {qn(tag): form for tag, form in {"m:num": "{}", "m:den": "/{}", "m:sup": "^{}", "m:sub": "_{}"}.items()}
_FORMULAS |= {qn("m:rad"): "√{}", qn("m:deg"): "[{}]"}
_ONE_TERM = re.compile(r"[\w.,]+|\([^()]*\)")
# Word stores a letter of the font Symbol at its place in that font, among Unicode's private characters.
_SYMBOL_FONT = {
    0xF000 + ord(place): letter
    for places, letters in (
        (string.ascii_lowercase, "αβχδεφγηιϕκλμνοπθρστυϖωξψζ"),
        (string.ascii_uppercase, "ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ"),
        ("-+<=>\xa3\xa5\xac\xae\xb0\xb1\xb3\xb4\xb7\xb8\xb9\xbb\xd6", "−+<=>≤∞←→°±≥×•÷≠≈√"),
    )
    for place, letter in zip(places, letters, strict=True)
}
_SIGNS = {qn("w:tab"): "\t", qn("w:ptab"): "\t", qn("w:br"): "\n", qn("w:cr"): "\n", qn("w:noBreakHyphen"): "-"}
_PIECES = (_RUN, _TEXT, _FORMULA_TEXT, _BRACKETS, _SYMBOL, _BOX, *_SIGNS, *_FORMULAS)
# What was deleted or moved away, phonetic guides, and the second copy of a text box, which is for old programs.
_UNSEEN = {*map(qn, ("w:del", "w:moveFrom", "w:rt", "w:pPr"))}
_UNSEEN.add("{http://schemas.openxmlformats.org/markup-compatibility/2006}Fallback")


@contextmanager
def word_table(path: Path, wanted: Sequence[Column], whole: bool) -> Iterator[Table]:
    with open_binary(path) as file:
        try:
            texts = [text for part in _parts(path, file) for text in _paragraphs(part) if text.strip()]
        except InputError:
            raise
        except Exception as error:  # a damaged archive fails in zipfile, zlib or lxml, each in its own way
            reason = f"is damaged, has a password, or is not a docx document ({first_line(error)})"
            raise InputError(f"{path} {reason}") from None
    done = 0

    def numbered() -> Paragraphs:
        nonlocal done
        for text in texts:
            done += 1
            yield done, text

    yield document_table(path, numbered(), "paragraph", lambda: done / max(len(texts), 1), wanted, whole)


def _parts(path: Path, file: BinaryIO) -> list[Any]:
    """The body, then the footnotes and the endnotes."""
    members = ZipFile(file).infolist()
    xml = sum(member.file_size for member in members if member.filename.endswith((".xml", ".rels")))
    if xml > MAX_XML_BYTES or sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
        limit = f"{MAX_UNPACKED_BYTES >> 30} GB, of which {MAX_XML_BYTES >> 20} MB may be text and markup"
        raise InputError(f"{path} unpacks to more than the limit of {limit}")
    document = docx.Document(file)
    if next(document.element.iter(_OTHER_FORMAT), None) is not None:
        tell(f"{path}: parts that it holds as HTML or RTF are left out; to have them read, save it again in Word.")
    links = {link.reltype.rpartition("/")[2]: link for link in document.part.rels.values()}
    notes = (parse_xml(links[kind].target_part.blob) for kind in ("footnotes", "endnotes") if kind in links)
    return [document.element, *notes]


def _paragraphs(element: Any) -> Iterator[str]:
    """A table's row is one paragraph. python-docx's own `paragraphs` would miss insertions, forms and text boxes."""
    for found in _outermost(element, _PARAGRAPH, _ROW):
        if found.tag == _PARAGRAPH:
            yield _text(found)
            for box in _outermost(found, _BOX):
                yield from _paragraphs(box)
        else:
            cells = [" ".join(" ".join(_paragraphs(cell)).split()) for cell in _outermost(found, _CELL)]
            yield " | ".join(cells) if any(cells) else ""


def _text(element: Any) -> str:
    return "".join(map(_piece, _outermost(element, *_PIECES)))


def _piece(element: Any) -> str:
    if element.tag == _RUN:
        return _run_text(element)
    if element.tag == _SYMBOL:
        is_known = element.get(qn("w:font")) == "Symbol"  # the others are pictures, such as Wingdings' bullets
        return _SYMBOL_FONT.get(int(element.get(qn("w:char"), "0"), 16) | 0xF000, "") * is_known
    if element.tag == _BRACKETS:
        signs = {sign.tag: sign.get(qn("m:val"), "") for sign in element.iterfind(f"{qn('m:dPr')}/*")}
        inside = signs.get(qn("m:sepChr"), "|").join(map(_text, element.iterfind(qn("m:e"))))
        return signs.get(qn("m:begChr"), "(") + inside + signs.get(qn("m:endChr"), ")")
    if element.tag in _FORMULAS:
        text = _text(element)
        return text and _FORMULAS[element.tag].format(text if _ONE_TERM.fullmatch(text) else f"({text})")
    return "" if element.tag == _BOX else _SIGNS.get(element.tag) or element.text or ""


def _run_text(run: Any) -> str:
    style = {setting.tag: setting.get(_VALUE, "true") for setting in run.iterfind(f"{_RUN_STYLE}/*")}
    if style.get(_HIDDEN) in ("true", "1", "on"):
        return ""
    text = _text(run).translate(_SYMBOL_FONT)
    return text.translate(SUPERSCRIPTS) if style.get(_HEIGHT) == "superscript" else text


def _outermost(element: Any, *tags: str) -> Iterator[Any]:
    for child in element:
        if child.tag in tags:
            yield child
        elif child.tag not in _UNSEEN:
            yield from _outermost(child, *tags)
