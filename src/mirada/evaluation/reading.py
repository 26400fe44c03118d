"""Each task's labelled data, checked and read into examples."""

import itertools
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from mirada.errors import InputError
from mirada.evaluation.entity_tables import read_entities
from mirada.evaluation.examples import Example, Layout
from mirada.evaluation.in_memory import Data, blaming_the_rows, is_in_memory, renamed, write_rows
from mirada.evaluation.labelled_tables import read_labelled
from mirada.evaluation.labels import gold_score
from mirada.evaluation.masks import read_masks
from mirada.evaluation.retrieval import read_pairs
from mirada.evaluation.squad import answers_in, read_squad, squad_document
from mirada.storage import as_path
from mirada.tables import Column, read_table
from mirada.tables.cells import as_input
from mirada.tables.formats import input_format


def read_examples(task: str, path: Data, layout: Layout | None = None, limit: int | None = None) -> list[Example]:
    """The first `limit` examples. The first fault among them raises an `InputError` that says where it is."""
    if not is_in_memory(path):
        return _read_file(task, as_path(path), layout or Layout(), limit)
    with tempfile.TemporaryDirectory() as folder, blaming_the_rows(copy := Path(folder, "data.jsonl"), "data"):
        write_rows(path, "data", copy)
        examples = _read_file(task, copy, layout or Layout(), limit)
    return [example._replace(place=renamed(example.place, copy, "data")) for example in examples]


def _read_file(task: str, path: Path, layout: Layout, limit: int | None) -> list[Example]:
    if task not in READERS:
        raise InputError(f"Can't evaluate {task!r}; choose from {', '.join(READERS)}")
    if limit is not None and (not isinstance(limit, int) or limit < 1):
        raise InputError(f"limit must be a whole number, 1 or more, not {limit!r}")
    if layout.reference is not None and task not in ("translate", "summarize"):
        raise InputError(f"--reference is for translate and summarize, not {task}")
    if layout.tag_names is not None and task != "entities":
        raise InputError(f"--tag-names is for entities, not {task}")
    if layout.negative_column is not None and task != "retrieval":
        raise InputError(f"--negative-column is for embed and retrieval, not {task}")
    if not path.exists():
        raise InputError(f"Can't read {path}: there is no such file or folder")
    if path.is_dir() and task not in ("classify", "segment"):
        raise InputError(f"{path} is a folder; for {task}, give a file")
    if task in ("perplexity", "fidelity") and input_format(path, layout.format) == "text":
        text = "\n".join(_lines(path, layout, strip=False)[:limit]).strip("\n")
        examples = [Example(str(path), text, None)] if text.strip() else []
    else:
        examples = list(itertools.islice(READERS[task](path, layout), limit and min(limit, sys.maxsize)))
    if not examples:
        raise InputError(f"{path} holds no examples")
    return examples


def _classes(path: Path, layout: Layout) -> Iterator[Example]:
    if path.is_dir():
        return _pictures(path)
    return (each._replace(gold=as_input(each.gold)) for each in read_labelled("classify", path, layout))


def _pictures(folder: Path) -> Iterator[Example]:
    """A subfolder for each class. The classes take turns, so that a limit leaves none out."""
    from mirada.inputs.images import open_image

    classes: dict[str, list[Example]] = {}
    with read_table(folder, wanted=[Column("image")]) as table:
        for file in (Path(row.inputs[0]) for row in table):
            label, *below = file.relative_to(folder).parts
            if not below:
                raise InputError(f"{file} has no class; put each picture in a subfolder named after its class")
            classes.setdefault(label, []).append(Example(str(file), file, as_input(label)))
    for example in filter(None, itertools.chain(*itertools.zip_longest(*classes.values()))):
        open_image(example.input)  # a damaged picture is found now, not an hour into the run
        yield example


def _scored_pairs(path: Path, layout: Layout) -> Iterator[Example]:
    return (each._replace(gold=gold_score(each)) for each in read_labelled("similarity", path, layout))


def _questions(path: Path, layout: Layout) -> Iterator[Example]:
    may_be_squad = input_format(path, layout.format) in ("jsonl", "text") and path.suffix.lower() != ".jsonl"
    if may_be_squad and (document := squad_document(path, layout.encoding)) is not None:
        yield from read_squad(path, document)
        return
    for example in read_labelled("answer", path, layout):
        if (answers := answers_in(example.gold)) is None:
            raise example.error('expected an answer, a list of them or {"text": [...]}; [] means that there is none')
        yield Example(example.place, example.input[::-1], answers)


def _rewritings(task: str, path: Path, layout: Layout) -> Iterator[Example]:
    if layout.reference is None:
        if input_format(path, layout.format) == "text":
            results = "translations" if task == "translate" else "summaries"
            raise InputError(f"Give the right {results} of {path}, line by line, with --reference")
        yield from (each._replace(gold=as_input(each.gold)) for each in read_labelled(task, path, layout))
        return
    if input_format(path, layout.format) != "text":
        raise InputError(f"--reference goes with plain text; for the table {path}, use --label-column")
    other = as_path(layout.reference)
    sources, references = _lines(path, layout), _lines(other, layout)
    if len(sources) != len(references):
        raise InputError(f"{path} has {len(sources):,} lines, but {other} has {len(references):,}; they must match")
    for number, (source, reference) in enumerate(zip(sources, references, strict=True), 1):
        if bool(source) != bool(reference):
            raise InputError(f"{other if source else path}, line {number}: it is empty, but not in the other file")
        if source:
            yield Example(f"{path}, line {number}", source, reference)


def _lines(path: Path, layout: Layout, strip: bool = True) -> list[str]:
    """Without the blank ones at the end."""
    with read_table(path, wanted=[], format="text", encoding=layout.encoding) as table:
        lines = [as_input(row.cells["text"], strip=strip) for row in table]
    while lines and not lines[-1]:
        lines.pop()
    return lines


READERS: dict[str, Callable[[Path, Layout], Iterator[Example]]] = {
    "classify": _classes,
    "entities": read_entities,
    "answer": _questions,
    "similarity": _scored_pairs,
    "retrieval": read_pairs,
    "translate": partial(_rewritings, "translate"),
    "summarize": partial(_rewritings, "summarize"),
    "segment": lambda path, layout: read_masks(path),
    "perplexity": lambda path, layout: read_labelled("perplexity", path, layout),
    "fidelity": lambda path, layout: read_labelled("perplexity", path, layout),
}
TASKS = tuple(READERS)
