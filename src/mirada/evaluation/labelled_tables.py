"""Tables with one or two columns of input and one of right answers."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from mirada.errors import InputError
from mirada.evaluation.examples import Example, Layout
from mirada.inputs.languages import NAMES, OTHER_NAMES
from mirada.tables import Column, Row, Table, read_table
from mirada.tables.cells import as_input, is_blank, is_number
from mirada.tables.columns import find_name
from mirada.tables.formats import input_format
from mirada.tables.rows import tell

TEXT = ("text", "texto", "sentence", "frase", "review", "comment", "comentario", "comentari", "sequence")
FIRST = ("sentence1", "text1", "premise", "question1", "sentence_a")
SECOND = ("sentence2", "text2", "hypothesis", "question2", "sentence_b")
LABEL: tuple[str, ...] = (
    "label",
    "gold_label",
    "etiqueta",
    "class",
    "clase",
    "classe",
    "category",
    "sentiment",
    "target",
)
LABEL += ("labels", "etiquetas", "etiquetes", "categories", "tags", "score", "rating")

# For each task, the role and the usual names of --column, --second-column and --label-column.
Role = tuple[str, tuple[str, ...]]
ROLES: dict[str, tuple[Role, Role | None, Role | None]] = {
    "classify": (("text", FIRST + TEXT), ("second text", SECOND), ("label", LABEL)),
    "similarity": (
        ("first text", (*FIRST, "a")),
        ("second text", (*SECOND, "b")),
        ("score", ("score", "similarity", "similarity_score", "relatedness_score", "label")),
    ),
    "answer": (
        ("context", ("context", "contexto", *TEXT)),
        ("question", ("question", "pregunta")),
        ("answer", ("answers", "answer", "respuesta", "resposta")),
    ),
    "translate": (("source", ("source", "src", *TEXT)), None, ("reference", ("reference", "target", "translation"))),
    "summarize": (
        ("text", ("document", "article", "dialogue", "source", *TEXT)),
        None,
        ("summary", ("summary", "resumen", "resum", "highlights", "abstract", "target", "reference", "title")),
    ),
    "perplexity": (("text", TEXT), None, None),
}
FLAGS = ("--column", "--second-column", "--label-column")


def read_labelled(task: str, path: Path, layout: Layout) -> Iterator[Example]:
    """The gold value is the cell as the file has it."""
    choices: tuple[str | None, ...] = (layout.column, layout.second_column, layout.label_column)
    roles = list(ROLES[task])
    first_row = first_cells(path, layout)
    header = layout.header and not (task in ("classify", "similarity") and _is_data(first_row))
    if task == "translate" and header and not any(choices) and (guess := _parallel_columns(path, layout, first_row)):
        choices, header = guess
    optional_pair = task == "classify" and layout.second_column is None and (header or len(first_row) != 3)
    if optional_pair:
        roles[1] = None
    wanted: list[Column] = []
    for role, chosen, flag in zip(roles, choices, FLAGS, strict=True):
        if role:
            by_position = None if header else str(len(wanted) + 1)
            wanted.append(Column(role[0], chosen or by_position, role[1], flag))
        elif chosen:
            raise InputError(f"{flag} means nothing for {task}")

    with opened(path, layout, wanted, header) as table:
        columns = list(table.input_columns)
        if len(set(columns)) < len(columns):
            raise InputError(f"{path}: one column can't have two roles; set {' and '.join(c.flag for c in wanted)}")
        if optional_pair and find_name(columns[0], FIRST):
            columns[1:1] = [found for name in SECOND if (found := find_name(name, table.columns))][:1]
        note_namesake(path, layout, table)
        empty: list[int] = []  # a command's output keeps the rows that have no text, and gives them no label
        for row in table:
            if not row.problem and all(map(is_blank, row.cells.values())):
                continue
            if not row.problem and task == "classify" and all(is_blank(row.cells.get(name)) for name in columns):
                empty.append(row.line)
            else:
                yield _example(path, row, columns, roles[2] is not None, task in ("classify", "answer"))
        if empty:
            tell(f"{path}: rows with no text and no label are left out ({len(empty):,}; the first is line {empty[0]}).")


def note_namesake(path: Path, layout: Layout, table: Table) -> None:
    """Labelling a labelled file again adds label_2, and the corrections may be in either column."""
    column = table.input_columns[-1]
    if layout.label_column is None and len(table.input_columns) > 1 and f"{column}_2" in table.columns:
        tell(f"{path}: the column {column!r} is read, not {column + '_2'!r}; --label-column chooses.")


def _example(path: Path, row: Row, columns: list[str], has_gold: bool, may_be_none: bool) -> Example:
    place = f"{path}, line {row.line}"
    if row.problem:
        raise InputError(f"{place}: {row.problem}")
    if empty := [column for column in columns if is_blank(row.cells.get(column))]:
        advice = "; write [] if there is no answer or label" * (has_gold and may_be_none and empty[0] == columns[-1])
        raise InputError(f"{place}: the column {empty[0]!r} is empty{advice}")
    texts = tuple(as_input(row.cells[column]) for column in (columns[:-1] if has_gold else columns))
    return Example(place, texts if len(texts) > 1 else texts[0], row.cells[columns[-1]] if has_gold else None)


def opened(path: Path, layout: Layout, wanted: Sequence[Column], header: bool) -> AbstractContextManager[Table]:
    options: dict[str, Any] = {"format": layout.format, "encoding": layout.encoding, "sheet": layout.sheet}
    return read_table(path, wanted=wanted, header=header, **options)


def first_cells(path: Path, layout: Layout) -> list[Any]:
    if input_format(path, layout.format) not in ("csv", "tsv", "xlsx") or not path.is_file():
        return []  # it has no header, or can be read only once
    with opened(path, layout, [], header=False) as table:
        rows = ([cell for cell in row.cells.values() if not is_blank(cell)] for row in table)
        return next(filter(None, rows), [])


def language_columns(path: Path, layout: Layout) -> list[str]:
    """The two columns that are named after languages, in the file's order; none if there aren't two."""
    names = tuple(name.lower() for name in (*NAMES, *NAMES.values(), *OTHER_NAMES))
    if layout.column or layout.label_column or not layout.header or not path.is_file():
        return []
    with suppress(InputError), opened(path, layout, [Column("language", None, names)] * 2, header=True) as table:
        found = [column for column in table.columns if column.strip().lower() in names]
        return found if len(found) == 2 else []
    return []


def _parallel_columns(path: Path, layout: Layout, cells: list[Any]) -> tuple[tuple[str | None, ...], bool] | None:
    """Tables of translations often have languages for a header, or none. Gives the columns, and if there is one."""
    texts = [as_input(cell) for cell in cells]
    if any(find_name(text, role[1]) for text in texts for role in ROLES["translate"] if role):
        return None
    spoken = language_columns(path, layout)
    sentences = any(" " in text or text.endswith((".", "!", "?")) for text in texts[:2])
    if not spoken and len(texts) in (2, 3) and sentences and not is_number(cells[0]):
        tell(f"{path} seems to have no header, so its second column is taken as the translation of its first.")
        return (None, None, None), False
    if len(names := spoken or texts) != 2:
        return None
    tell(f"{path}: the column {names[1]!r} is taken as the translation of {names[0]!r}.")
    return (names[0], None, names[1]), True


def _is_data(cells: list[Any]) -> bool:
    """One or two texts and then a number, as in STS-B, are no header."""
    return len(cells) in (2, 3) and is_number(cells[-1]) and not any(map(is_number, cells[:-1]))
