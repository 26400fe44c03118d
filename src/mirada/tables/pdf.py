"""The paragraphs of a PDF. The file has only letters and their places; PDFium finds the lines, and we join them."""

import itertools
import re
import statistics
import threading
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import pypdfium2 as pdfium
from pypdfium2 import raw

from mirada.errors import InputError, first_line
from mirada.tables.documents import SUPERSCRIPTS, Paragraphs, document_table
from mirada.tables.rows import Column, Table, tell
from mirada.tables.source import MAX_CHARACTERS, open_binary

WIDER_GAP, OTHER_SIZE = 1.2, 0.15  # than the usual step between lines; a share of the letters' height
RAISED = 0.2  # of the letters' height
_BREAKING_HYPHEN = "\x02"  # PDFium's mark for a hyphen at a line's end, after which it puts no line break
_LINE = re.compile(r"[^\s\x02](?:[^\r\n\x02]*[^\s\x02])?\x02?")
_ENDED = re.compile(r"[.!?…:。！？][\"'”’»)\]]*$")
_ITEM = re.compile(r"[•◦▪‣\uf0b7]|\d{1,2}[.)] [A-ZÀ-Ý¿¡]")
_UNSPACED = re.compile("[\u0e00-\u0eff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]{2}")
_LEADER = re.compile(r"(?:\. ?){6,}")  # the dots that lead to a page's number in a table of contents
_ACCENTS = dict(zip("´`¨˜ˆ¸", "\u0301\u0300\u0308\u0303\u0302\u0327", strict=True))
_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
_lock = threading.RLock()  # PDFium can't be called from two threads at once


class _Line(NamedTuple):
    text: str
    left: float
    right: float
    bottom: float
    height: float


@contextmanager
def pdf_table(path: Path, wanted: Sequence[Column], whole: bool) -> Iterator[Table]:
    with open_binary(path) as file:
        with _calling_pdfium(path):
            document = pdfium.PdfDocument(file)
            pages, done = len(document), 0

        def paragraphs() -> Paragraphs:
            nonlocal done
            scanned, has_text = [], False
            for number in range(1, pages + 1):
                with _calling_pdfium(path), closing(document[number - 1]) as page:
                    lines = _lines(page.get_textpage())
                    if not lines and next(page.get_objects(), None):
                        scanned.append(number)
                done, has_text = number, has_text or bool(lines)
                yield from ((number, text) for text in _joined(lines))
            if scanned and not has_text:
                raise InputError(f"{path} holds pictures of pages, but no text; add that with OCR, as ocrmypdf does")
            if scanned:
                some = ", ".join(map(str, scanned[:10])) + ", …" * (len(scanned) > 10)
                tell(f"{path}: pages with only pictures are left out ({some}).")

        try:
            yield document_table(path, paragraphs(), "page", lambda: done / max(pages, 1), wanted, whole)
        finally:
            with _lock:
                document.close()


@contextmanager
def _calling_pdfium(path: Path) -> Iterator[None]:
    try:
        with _lock:
            yield
    except (pdfium.PdfiumError, OSError) as error:
        if getattr(error, "err_code", None) == raw.FPDF_ERR_PASSWORD:
            raise InputError(f"{path} needs a password; save a copy without one") from None
        raise InputError(f"{path} is damaged, or is not a PDF ({first_line(error)})") from None


def _lines(page: Any) -> list[_Line]:
    """Read a letter at a time, since positions in PDFium's own text are not those of the letters' boxes."""
    if (count := page.count_chars()) > MAX_CHARACTERS:
        raise pdfium.PdfiumError(f"a page has more than {MAX_CHARACTERS:,} characters")
    handle, lines = page.raw, []
    letters = "".join([chr(min(raw.FPDFText_GetUnicode(handle, at), 0x10FFFF)) for at in range(count)])
    for found in _LINE.finditer(letters):
        start, end = found.span()
        boxes = [page.get_charbox(at, loose=True) for at in (start, start + (end - start) // 3, end - 1)]
        bottom = statistics.median(box[1] for box in boxes)  # a footnote's mark is raised and small
        height = statistics.median(box[3] - box[1] for box in boxes)
        if text := _tidied(_with_accents(page, _with_exponents(page, found[0], start), start)):
            lines.append(_Line(text, boxes[0][0], boxes[-1][2], bottom, height))
    return lines


def _with_exponents(page: Any, text: str, start: int) -> str:
    """Small raised digits after a number, which are an exponent or a footnote's mark, must not become part of it."""

    def marked(found: re.Match[str]) -> str:
        _, bottom, _, top = page.get_charbox(start + found.start(), loose=True)

        def is_raised(at: int) -> bool:
            _, low, _, high = page.get_charbox(start + at, loose=True)
            return low > bottom + RAISED * (top - bottom) and high - low < (1 - OTHER_SIZE) * (top - bottom)

        end = next(at for at in reversed(range(*found.span())) if not is_raised(at)) + 1
        return text[found.start() : end] + text[end : found.end()].translate(SUPERSCRIPTS)

    return re.sub(r"\d+[-+−]?\d+", marked, text)


def _with_accents(page: Any, text: str, start: int) -> str:
    """TeX draws ó as an accent and then a letter in the same place. Beside a letter, the same sign is an apostrophe."""

    def composed(found: re.Match[str]) -> str:
        accent, letter = (page.get_charbox(start + at) for at in (found.start(), found.end() - 1))
        is_over = letter[0] < (accent[0] + accent[2]) / 2 < letter[2] or accent[0] < letter[0] < letter[2] < accent[2]
        return found[2].replace("ı", "i") + _ACCENTS[found[1]] if is_over else found[0]

    return re.sub(f"([{''.join(_ACCENTS)}]) ?([A-Za-zı])", composed, text)


def _tidied(text: str) -> str:
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # an emoji may come as two halves
    text = re.sub("\xad$", _BREAKING_HYPHEN, text.translate(_LIGATURES))
    text = _LEADER.sub(" … ", text)
    return " ".join(re.sub("[\0\x01\x03-\x08\x0e-\x1b\xad\ufffe\uffff]", "", text).split())


def _joined(lines: list[_Line]) -> Iterator[str]:
    """The page's paragraphs."""
    steps = [(a.bottom - b.bottom) / a.height for a, b in itertools.pairwise(lines) if a.height and _runs_on(a)]
    usual_step = statistics.median_low([step for step in steps if 0.5 < step < 3] or [1.2])
    compounds = set(re.findall(r"\b(?=(\w+-\w+))", " ".join(line.text for line in lines).lower()))
    pieces: list[str] = []
    for at, line in enumerate(lines):
        pieces.append(line.text)
        if at + 1 < len(lines) and not _ends_paragraph(lines, at, usual_step):
            pieces[-1] = _leading_into(line.text, lines[at + 1].text, compounds)
        else:
            yield unicodedata.normalize("NFC", "".join(pieces).replace(_BREAKING_HYPHEN, "-"))
            pieces = []


def _runs_on(line: _Line) -> bool:
    return len(line.text) > 25 and not _ENDED.search(line.text[-8:])


def _ends_paragraph(lines: list[_Line], at: int, usual_step: float) -> bool:
    line, following = lines[at : at + 2]
    step, has_ended = line.bottom - following.bottom, bool(_ENDED.search(line.text[-8:]))
    if abs(step) < line.height / 2:  # the next cell of a table, or what follows a raised letter
        return False
    if not has_ended and following.text[0].islower():  # a sentence goes on, even in the next column
        return step > 2 * usual_step * line.height
    if step < 0 or step > WIDER_GAP * usual_step * line.height or _ITEM.match(following.text):
        return True
    if abs(line.height - following.height) > OTHER_SIZE * line.height:
        return True
    nearby = [each for each in lines[max(0, at - 3) : at + 4] if each.left < line.right]
    room = max((each.right for each in nearby), default=line.right) - line.right
    next_word = (following.right - following.left) * (len(following.text.split()[0]) + 3) / len(following.text)
    is_indented = following.left - line.left > line.height / 2
    return room > next_word * (1 if has_ended else 2) or (has_ended and is_indented)


def _leading_into(line: str, following: str, compounds: set[str]) -> str:
    """The line with what joins it to the next. A hyphen stays if the page has that compound elsewhere."""
    if not line.endswith(_BREAKING_HYPHEN):
        is_range = re.fullmatch(r"\w[-–]\d", line[-2:] + following[0])  # 1936-1939, or COVID-19
        return line if is_range or _UNSPACED.match(line[-1] + following[0]) else line + " "
    word = re.split(r"\W", line[-40:-1])[-1] + "-" + re.split(r"\W", following[:40])[0]
    return line[:-1] + "-" * (not following[0].islower() or word.lower() in compounds)
