"""PDF and Word documents, read as plain text with a paragraph on each line."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from mirada.errors import InputError
from mirada.tables.cells import as_input
from mirada.tables.columns import choose
from mirada.tables.rows import Column, Row, Table
from mirada.tables.source import MAX_CHARACTERS

Paragraphs = Iterator[tuple[int, str]]  # each with the number of its page, or else its own
Progress = Callable[[], float]
SUPERSCRIPTS = str.maketrans("0123456789+-−", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻")  # or ten to the sixth would be read as 106


def document_table(
    path: Path, paragraphs: Paragraphs, unit: str, progress: Progress, wanted: Sequence[Column], whole: bool
) -> Table:
    """`unit` names what the paragraphs' numbers count."""
    columns = ["text"] if whole else [unit, "text"]
    chosen = choose(wanted, ["text"], str(path), "text")

    def rows() -> Iterator[Row]:
        for number, text in _joined(path, paragraphs) if whole else paragraphs:
            cells = {"text": text} if whole else {unit: number, "text": text}
            if len(text) > MAX_CHARACTERS:
                raise InputError(f"{path}, {unit} {number}: a paragraph may have {MAX_CHARACTERS:,} characters")
            yield Row(number, cells, (as_input(text, strip=not whole),) * len(chosen))

    table = Table("text", columns, chosen, rows(), progress, whole=whole, unit=unit)
    table.left_out = lambda: "its layout"
    return table


def _joined(path: Path, paragraphs: Paragraphs) -> Paragraphs:
    texts, length = [], 0
    for _, text in paragraphs:
        texts.append(text)
        if (length := length + len(text) + 2) > MAX_CHARACTERS:
            raise InputError(f"{path} is longer than the limit of {MAX_CHARACTERS:,} characters for one text")
    yield 1, "\n\n".join(texts)
