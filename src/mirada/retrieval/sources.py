"""What there is to index: the files of a folder, the paragraphs of a document, and the rows of a table."""

import itertools
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mirada.errors import InputError
from mirada.inputs import wrapping
from mirada.tables import Column, Row, Table, read_table
from mirada.tables.cells import as_json, plain
from mirada.tables.columns import DOCUMENT_NAMES
from mirada.tables.formats import input_format, named_format
from mirada.tables.plain import files_in
from mirada.tables.rows import tell
from mirada.tables.source import open_binary

MARKUP = (".md", ".markdown", ".rst", ".org", ".adoc", ".tex")
DOCUMENTS = (".pdf", ".docx", ".txt", ".text", *MARKUP)
TABLES = ("csv", "tsv", "xlsx", "jsonl", "json", "parquet")
SHORT = 200  # characters. A heading or an item of a list says too little alone, so it is joined to what follows.
LINES_AT_ONCE, LINES_TO_JUDGE = 1000, 200
EDGE = 2  # paragraphs at each end of a page, which may be running heads
UNNUMBERED_PAGES = 50  # by which a printed number may differ from the page's place in the file
ENDED = re.compile(r"[.!?…。！？][\"'”’»)\]]*$")


@dataclass(frozen=True)
class Layout:
    column: str | None = None
    format: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    header: bool = True
    lines: bool | None = None  # whether each line of plain text stands alone, as a table's row does


class Block(NamedTuple):
    """A row, or a paragraph or a few. It is one passage unless it is too long for the model."""

    text: str
    unit: str
    numbers: list[int]  # the place of each of the text's lines, or one for them all
    cells: str | None = None


def listed_files(source: Path, layout: Layout, index: Path) -> list[str]:
    """From `source`; "" stands for itself. A folder's tables count if a column is named, or it has nothing else."""
    if input_format(source if source.is_file() else None, layout.format) == "images":
        raise InputError(f"Can't index {source} as pictures; an index holds text")
    if not source.is_dir():
        if not source.is_file():
            raise InputError(f"Can't index {source}: it is not a file or a folder")
        return [""]
    found = (Path(file).relative_to(source) for file in files_in(source))
    files = [file for file in found if not file.name.startswith("~$") and (source / file).is_file()]  # Word's locks
    files = [file for file in files if not (file.name == index.name and _is_database(source / file))]
    kept = {file for file in files if layout.format or file.suffix.lower() in DOCUMENTS}
    if layout.column or not kept:
        kept |= {file for file in files if named_format(file) in TABLES}
    others = Counter(file.suffix.lower() or "with no ending" for file in files if file not in kept)
    summary = ", ".join(f"{count:,} {suffix}" for suffix, count in others.most_common(8))
    if not kept:
        only = f", only {summary}" * bool(others)
        raise InputError(f"{source} holds no PDF, docx, text or Markdown files and no tables{only}")
    if others:
        advice = " To read tables too, name their --column." * any(
            named_format(Path(f"a{x}")) in TABLES for x in others
        )
        tell(f"{source}: files that are not documents are left out ({summary}).{advice}")
    return [file.as_posix() for file in files if file in kept]


def _is_database(path: Path) -> bool:
    """The index itself may lie in its source."""
    with open_binary(path) as file:
        return file.read(6) == b"SQLite"


class Reading:
    """One pass over a file's blocks. `report` is told of each row that can't be read."""

    def __init__(self, source: Path, name: str, layout: Layout, report: Callable[[str], None]) -> None:
        self._path, self._in_folder, self._layout, self._report = source / name, bool(name), layout, report
        self.progress: Callable[[], float | None] = lambda: 0.0

    def __iter__(self) -> Iterator[Block]:
        layout, format = self._layout, input_format(self._path, self._layout.format)
        is_table = format in (*TABLES, "fasta")
        wanted = Column("text", layout.column if is_table or not self._in_folder else None, DOCUMENT_NAMES)
        sheet = layout.sheet if format == "xlsx" or not self._in_folder else None
        options: dict[str, Any] = {"encoding": layout.encoding, "header": layout.header, "sheet": sheet}
        with read_table(self._path, wanted=[wanted], format=format, **options) as table:
            self.progress = table.progress
            if is_table:
                yield from self._rows(table, table.rows)
            elif format != "text":
                rows = (row for row in table if row.inputs[0])
                kept = _without_running_heads(rows) if table.unit == "page" else rows
                yield from _joined(_block(table.unit, [row]) for row in kept)
            else:
                head = list(itertools.islice(table, LINES_TO_JUDGE))
                lines = itertools.chain(head, table)
                yield from self._rows(table, lines) if self._is_list(head) else _joined(_paragraphs(lines))

    def _rows(self, table: Table, rows: Iterator[Row]) -> Iterator[Block]:
        for row in rows:
            if row.problem:
                self._report(f"{self._path}, {table.unit} {row.line}: {row.problem}")
            elif row.inputs[0]:
                others = {name: cell for name, cell in row.cells.items() if name != table.input_columns[0]}
                cells = as_json(plain(others)).encode(errors="backslashreplace").decode() if others else None
                yield Block(row.inputs[0], table.unit, [row.line], cells)

    def _is_list(self, head: list[Row]) -> bool:
        """A file that is given by itself, and has neither paragraphs nor wrapped lines, has a text on each line."""
        if self._layout.lines is not None:
            return self._layout.lines
        text = "\n".join(row.inputs[0] for row in head).strip()
        is_document = self._in_folder or self._path.suffix.lower() in MARKUP or "\n\n" in text
        if is_document or _is_wrapped(text, list(wrapping.unwrapped(text))):
            return False
        if "\n" in text:
            tell(f"{self._path}: each line is a passage. To join short lines, pass --paragraphs.")
        return True


def _without_running_heads(paragraphs: Iterator[Row]) -> Iterator[Row]:
    """A title or a page's number at the edge of page after page is kept only the first time, or it would be the best
    hit for its words. Left and right pages may each have their own."""
    recent: deque[set[str]] = deque(maxlen=2)
    for page, group in itertools.groupby(paragraphs, lambda row: row.line):
        rows = list(group)
        at_edges = (at for at in range(len(rows)) if not EDGE <= at < len(rows) - EDGE)
        forms = {at: _recurring_forms(rows[at].inputs[0], page) for at in at_edges}
        yield from (row for at, row in enumerate(rows) if not any(forms.get(at, set()) & each for each in recent))
        recent.append(set().union(*forms.values()))


def _recurring_forms(text: str, page: int) -> set[str]:
    """The text as it is, and with each number that could be the page's in a form that is the same on every page."""
    if len(text) >= SHORT / 2 or ENDED.search(text):
        return set()
    numbers = (found for found in re.finditer(r"\d+", text) if abs(int(found[0]) - page) <= UNNUMBERED_PAGES)
    return {text, *(f"{text[: each.start()]}\0{int(each[0]) - page}{text[each.end() :]}" for each in numbers)}


def _is_wrapped(text: str, spans: list[tuple[int, int]]) -> bool:
    return len(spans) < 0.7 * (text.count("\n") + 1)


def _paragraphs(rows: Iterator[Row]) -> Iterator[Block]:
    """A blank line ends one. So does any line break, where lines are not wrapped."""
    for has_text, run in itertools.groupby(rows, lambda row: bool(row.inputs[0])):
        while has_text and (lines := list(itertools.islice(run, LINES_AT_ONCE))):
            whole, done = _block("line", lines), 0
            if len(lines) == 1 or _is_wrapped(whole.text, spans := list(wrapping.unwrapped(whole.text))):
                yield whole
                continue
            for start, end in itertools.pairwise([0, *(span[0] for span in spans[1:]), len(whole.text)]):
                text = whole.text[start:end]
                yield Block(text.rstrip("\n"), "line", whole.numbers[done : done + text.rstrip("\n").count("\n") + 1])
                done += text.count("\n")


def _block(unit: str, rows: list[Row]) -> Block:
    numbers = [row.line for row in rows for _ in row.inputs[0].split("\n")]
    return Block("\n".join(row.inputs[0] for row in rows), unit, numbers)


def _joined(paragraphs: Iterable[Block]) -> Iterator[Block]:
    """Short paragraphs go on into the next, but not onto another page, or into the heading of a new section."""
    waiting: Block | None = None
    for block in paragraphs:
        if waiting:
            is_heading = (
                len(block.text) < SHORT / 2 and not ENDED.search(block.text) and ENDED.search(waiting.text[-8:])
            )
            turns_page = block.unit == "page" and block.numbers[0] != waiting.numbers[0]
            if len(waiting.text) < SHORT and not is_heading and not turns_page:
                block = Block(f"{waiting.text}\n{block.text}", block.unit, waiting.numbers + block.numbers)
            elif _has_words(waiting):
                yield waiting
        waiting = block
    if waiting and _has_words(waiting):
        yield waiting


def _has_words(block: Block) -> bool:
    """A page's number or a rule of dashes is about as near to one query as to any other."""
    return len(block.text) > 12 or any(map(str.isalpha, block.text))
