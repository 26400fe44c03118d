"""SQuAD's JSON: articles, their paragraphs, and the questions about each."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mirada.errors import InputError, first_line
from mirada.evaluation.examples import Example, Quote
from mirada.tables.cells import as_input
from mirada.tables.source import open_source

DEEPEST_ANSWER = 8  # lists and objects around it


def squad_document(path: Path, encoding: str | None) -> dict[str, Any] | None:
    """None if the file holds rows instead: an array, or an object on each line."""
    with open_source(path, encoding) as source:
        text = "".join(piece for _, piece in source.pieces()).replace("\r\n", "\n").replace("\r", "\n")
    if not text.lstrip().startswith("{"):
        return None
    try:
        document, end = json.JSONDecoder().raw_decode(text, len(text) - len(text.lstrip()))
        if "data" in document and text[end:].strip():
            raise json.JSONDecodeError("Extra data", text, len(text) - len(text[end:].lstrip()))
    except json.JSONDecodeError as error:
        raise source.error(error.lineno, f"it is not valid JSON ({error.msg.removesuffix(' at')})") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({first_line(error)})") from None
    return document if "data" in document or "\n" in text[:end].strip() else None


def read_squad(path: Path, document: dict[str, Any]) -> Iterator[Example]:
    """The file is often one line, so a place in it is given by its keys."""
    for in_article, article in _items(document, "data", f"{path}, "):
        for in_paragraph, paragraph in _items(article, "paragraphs", f"{in_article}."):
            context = _text(paragraph, "context", in_paragraph)
            for place, asked in _items(paragraph, "qas", f"{in_paragraph}."):
                question = _text(asked, "question", place)
                answers = [_quote(_text(each, "text", at), each) for at, each in _items(asked, "answers", f"{place}.")]
                if not answers and not asked.get("is_impossible"):
                    raise InputError(f"{place}: the question has no answers, and isn't marked is_impossible")
                yield Example(place, (question, context), answers)


def answers_in(cell: Any, depth: int = 0) -> list[str] | None:
    """A table's cell holds one answer, a list of them, or {"text": [...]} as the Hub's datasets do. Else it is None."""
    if depth > DEEPEST_ANSWER:
        return None
    if isinstance(cell, str) and cell.lstrip().startswith(('["', '[{"', '{"', "[]")):
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError):
            return [as_input(cell)]
    if isinstance(cell, dict):
        texts = answers_in(cell.get("text"), depth + 1)
        return texts and [_quote(text, cell, number) for number, text in enumerate(texts)]
    if isinstance(cell, list):
        found = [answers_in(each, depth + 1) for each in cell]
        return [answer for each in found for answer in each or ()] or (None if None in found else [])
    return None if cell is None else [text] if (text := as_input(cell)) else []


def _quote(text: str, answer: dict[str, Any], number: int = 0) -> Quote:
    quote, start = Quote(text), answer.get("answer_start")
    start = start[number] if isinstance(start, list) and number < len(start) else start
    quote.start = start if type(start) is int else None
    return quote


def _items(parent: Any, key: str, prefix: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(parent, dict) or not isinstance(parent.get(key), list):
        raise InputError(f"{prefix}{key}: SQuAD's format has a list here")
    return ((f"{prefix}{key}[{index}]", item) for index, item in enumerate(parent[key]))


def _text(parent: Any, key: str, place: str) -> str:
    value = parent.get(key) if isinstance(parent, dict) else None
    if type(value) not in (str, int, float) or not (text := as_input(value)):
        raise InputError(f"{place}: {key!r} is missing, empty or not text")
    return text
