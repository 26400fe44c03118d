"""Conversations in a table: a list of messages in each row, or a column of prompts and one of replies."""

import json
from pathlib import Path
from typing import Any

from mirada.errors import InputError
from mirada.evaluation import Example, Layout
from mirada.inputs.tokenizer import checked_text
from mirada.tables import Column, Row, read_table
from mirada.tables.cells import as_input, is_blank
from mirada.tables.columns import find_name
from mirada.tables.formats import input_format

MESSAGES = ("messages", "conversations", "conversation", "mensajes", "missatges")
PROMPT = ("prompt", "instruction", "question", "user", "pregunta", "instruccion", "input")
REPLY = ("response", "completion", "output", "answer", "assistant", "reply", "respuesta", "resposta")
BACKGROUND = ("input", "context", "contexto")
ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")


def read_conversations(path: Path, layout: Layout) -> list[Example]:
    if input_format(path, layout.format) in ("text", "images", "fasta"):
        raise InputError(f"For chat, {path} should be JSON Lines with 'messages', or a table of prompts and responses")
    options: dict[str, Any] = {key: getattr(layout, key) for key in ("format", "encoding", "sheet", "header")}
    with read_table(path, wanted=[], **options) as table:
        listed = layout.label_column is None and any(find_name(name, table.columns) for name in MESSAGES)
    first, second = (None, None) if layout.header else ("1", "2")
    wanted = [Column("messages", layout.column, MESSAGES)]
    if not listed:
        wanted = [Column("prompt", layout.column or first, PROMPT)]
        wanted.append(Column("response", layout.label_column or second, REPLY, "--label-column"))
    examples = []
    with read_table(path, wanted=wanted, **options) as table:
        for row in table:
            if row.problem or not all(map(is_blank, row.cells.values())):
                try:
                    examples.append(Example(f"{path}, line {row.line}", _messages(row, table.input_columns), None))
                except InputError as error:
                    raise InputError(f"{path}, line {row.line}: {error}") from None
    if not examples:
        raise InputError(f"{path} holds no conversations")
    return examples


def _messages(row: Row, columns: list[str]) -> list[dict[str, Any]]:
    if row.problem:
        raise InputError(row.problem)
    if empty := [column for column, text in zip(columns, row.inputs, strict=True) if not text]:
        raise InputError(f"the column {empty[0]!r} is empty")
    if len(columns) == 1:
        return _listed(row.cells[columns[0]])
    others = [name for name in row.cells if name not in columns]
    system, *background = (as_input(row.cells.get(find_name(n, others) or "")) for n in ("system", *BACKGROUND))
    turns = {
        "system": system,
        "user": "\n\n".join(filter(None, [row.inputs[0], *background])),
        "assistant": row.inputs[1],
    }
    return [{"role": role, "content": checked_text(text)} for role, text in turns.items() if text]


def _listed(cell: Any) -> list[dict[str, Any]]:
    try:
        cell = json.loads(cell) if isinstance(cell, str) else cell
    except (ValueError, RecursionError):
        cell = None
    if not isinstance(cell, list) or not all(isinstance(message, dict) for message in cell):
        raise InputError('expected a list of messages, such as {"role": "user", "content": "Hi"}')
    messages = []
    for number, message in enumerate(cell, 1):
        role, content = (
            str(message.get("role", message.get("from"))).strip().lower(),
            message.get("content", message.get("value")),
        )
        if (role := ROLES.get(role, role)) not in KNOWN_ROLES:
            raise InputError(f"message {number} has the role {role[:40]!r}, not one of {', '.join(KNOWN_ROLES)}")
        if not (isinstance(content, str) and content.strip()) and not message.get("tool_calls"):
            raise InputError(f"message {number} has no text as its content")
        messages.append({**message, "role": role, "content": checked_text(as_input(content))})
    if "assistant" not in (message["role"] for message in messages[1:]):
        raise InputError("the conversation has no reply from the assistant to learn")
    return messages[next(at for at, message in enumerate(messages) if message["role"] != "assistant") :]
