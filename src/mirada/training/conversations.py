"""Conversations in a table: a list of messages in each row, or a column of prompts and one of replies."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from mirada.errors import InputError
from mirada.evaluation import Example, Layout
from mirada.inputs.chat_template import content_text
from mirada.inputs.tokenizer import checked_text
from mirada.tables import Column, Row, read_table
from mirada.tables.cells import as_input, as_text, is_blank
from mirada.tables.columns import find_name, fold
from mirada.tables.formats import input_format

MESSAGES = ("messages", "conversations", "conversation", "mensajes", "missatges")
PROMPT = ("prompt", "instruction", "question", "user", "pregunta", "instruccion", "input")
REPLY = ("response", "completion", "output", "answer", "assistant", "reply", "respuesta", "resposta")
SYSTEM = ("system", "system_prompt", "system_message")
BACKGROUND = ("input", "context", "contexto")
ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")

# Fields that other trainers' formats give to a row or a message.
LEARN_SWITCHES = ("weight", "train", "training", "loss")  # of a message: 0 keeps it as context only
ROW_SWITCHES = ("weight", "label", "kto_tag")  # false marks a reply to avoid
UNSUPPORTED = (
    *("image", "images", "audio", "audios", "video", "videos"),
    *("functions", "function_call", "refusal"),
    *("loss_scale", "loss_mask", "mask", "masked", "train_detail", "train_details"),
)


class Conversation(list[dict[str, Any]]):
    """Messages, each with a "weight" of 1 if it is to be learnt, and the chat template's variables for them."""

    variables: dict[str, Any]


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
                    examples.append(Example(f"{path}, line {row.line}", _conversation(row, table.input_columns), None))
                except InputError as error:
                    raise InputError(f"{path}, line {row.line}: {str(error)[0].lower()}{str(error)[1:]}") from None
    if not examples:
        raise InputError(f"{path} holds no conversations")
    return examples


def _conversation(row: Row, columns: list[str]) -> Conversation:
    if row.problem:
        raise InputError(row.problem)
    if empty := [column for column, text in zip(columns, row.inputs, strict=True) if not text]:
        raise InputError(f"the column {empty[0]!r} is empty")
    others = {fold(name): cell for name, cell in row.cells.items() if name not in columns and _is_set(cell)}
    _check_row(others)
    cells = [row.cells[column] for column in columns]
    turns = _history(others.get("history"))
    turns += _listed(cells[0]) if len(cells) == 1 else _exchange(cells[0], cells[1], others)
    messages = Conversation(_message(turn, number) for number, turn in enumerate(turns, 1))
    if len(cells) == 1 and messages[-1]["role"] != "assistant" and (reply := _first(others, REPLY)):
        messages += [_message(turn, len(turns) + 1) for turn in _turns(reply, "assistant")]
    if system := _first(others, SYSTEM):
        opening = _message({"role": "system", "content": system}, 0)
        if messages[0]["role"] != "system":
            messages.insert(0, opening)
        elif messages[0]["content"].strip() != opening["content"].strip():
            raise InputError("it has two different system prompts, one in a column and one among its messages")
    messages[0]["weight"] = 0  # an opening greeting answers nothing
    if not any(message["weight"] for message in messages):
        raise InputError("the conversation has no reply from the assistant to learn")
    messages.variables = _structured(others, "chat_template_kwargs", dict) | {
        name: _structured(others, name, list) for name in ("tools", "documents") if name in others
    }
    return messages


def _check_row(others: dict[str, Any]) -> None:
    _check_supported(others, "it")
    for name in ROW_SWITCHES:
        value = as_text(others.get(name, 1)).strip().lower()
        if value == "false" or (name == "weight" and value not in ("1", "1.0", "true")):
            raise InputError(
                f"its {name!r} is {value[:40]}, but every row is learnt alike; remove the row or the field"
            )


def _check_supported(fields: dict[str, Any], owner: str) -> None:
    if used := [name for name in UNSUPPORTED if _is_set(fields.get(name)) and fields[name] is not False]:
        raise InputError(f"{owner} has the field {used[0]!r}, which Mirada can't train on")


def _exchange(prompt: Any, reply: Any, others: dict[str, Any]) -> list[dict[str, Any]]:
    """Only the reply is learnt, whatever turns the prompt holds."""
    background = {name: as_input(others[name], strip=False) for name in BACKGROUND if name in others}
    if not _holds_messages(prompt):
        asked = "\n\n".join([as_input(_content(prompt), strip=False), *background.values()])
        # After a prompt that is text, a reply that is text stays text, even if it spells a list of messages.
        replies = [{"role": "assistant", "content": reply}] if isinstance(reply, str) else _turns(reply, "assistant")
        return [{"role": "user", "content": asked}, *replies]
    if background:
        raise InputError(f"its prompt is a list of messages, which leaves no place for {next(iter(background))!r}")
    return [*(turn | {"weight": 0} for turn in _listed(prompt)), *_turns(reply, "assistant")]


def _history(cell: Any) -> list[dict[str, Any]]:
    """Alpaca's earlier exchanges, as pairs of a prompt and a reply."""
    if cell is None:
        return []
    pairs = _parsed(cell)
    if isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        return [turn for asked, reply in pairs for turn in _turns(asked, "user") + _turns(reply, "assistant")]
    if _holds_messages(pairs):
        return _listed(pairs)
    raise InputError('its "history" should be a list of pairs, such as [["Hi", "Hello"]]')


def _turns(cell: Any, role: str) -> list[dict[str, Any]]:
    return _listed(cell) if _holds_messages(cell) else [{"role": role, "content": _content(cell)}]


def _content(cell: Any) -> str:
    """A list of parts is their text, and any other value is written as JSON."""
    parts = isinstance(cell, list) and all(isinstance(part, dict) and "type" in part for part in cell)
    return content_text(cell, 1) if parts and any(part["type"] == "text" for part in cell) else as_text(cell)


def _holds_messages(cell: Any) -> bool:
    """A CSV file has them as text, which must then be JSON."""
    if isinstance(cell, str):
        keys = set(re.findall(r"""["'](\w+)["']\s*:""", cell)) if re.match(r"\s*\[\s*\{", cell) else set()
    else:
        first = cell[0] if isinstance(cell, list) and cell else cell
        keys = set(first) if isinstance(first, dict) else set()
    return any(keys >= pair for pair in ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"}))


def _listed(cell: Any) -> list[dict[str, Any]]:
    cell = _parsed(cell)
    cell = [cell] if isinstance(cell, dict) and _holds_messages(cell) else cell
    if not isinstance(cell, list) or not cell or not all(isinstance(message, dict) for message in cell):
        raise InputError('expected a list of messages, such as {"role": "user", "content": "Hi"}')
    return cell


def _message(turn: dict[str, Any], number: int) -> dict[str, Any]:
    fields = {name: value for name, value in turn.items() if _is_set(value)}
    _check_supported(fields, f"message {number}")
    role = str(fields.get("role", fields.get("from"))).strip().lower()
    if (role := ROLES.get(role, role)) not in KNOWN_ROLES:
        raise InputError(f"message {number} has the role {role[:40]!r}, not one of {', '.join(KNOWN_ROLES)}")
    content = content_text(turn.get("content", turn.get("value")), number)
    if not (isinstance(content, str) and content.strip()) and "tool_calls" not in fields:
        raise InputError(f"message {number} has no text as its content")
    if odd := [name for name in LEARN_SWITCHES if fields.get(name, 1) not in (0, 1)]:
        raise InputError(f"message {number} has the {odd[0]} {repr(fields[odd[0]])[:40]}, but it must be 0 or 1")
    if "tool_calls" in fields:
        fields["tool_calls"] = [_tool_call(call) for call in _structured(fields, "tool_calls", list)]
    learnt = role == "assistant" and all(fields.get(name, 1) for name in LEARN_SWITCHES)
    return fields | {"role": role, "content": checked_text(as_input(content, strip=False)), "weight": int(learnt)}


def _tool_call(call: Any) -> Any:
    """OpenAI's format has the arguments as JSON text, which a template would quote a second time."""
    match call:
        case {"function": {"arguments": str(arguments)} as function}:
            return call | {"function": function | {"arguments": _parsed(arguments)}}
    return call


def _structured(fields: dict[str, Any], name: str, kind: type) -> Any:
    if not isinstance(value := _parsed(fields.get(name, kind())), kind):
        raise InputError(f"its {name!r} should be a JSON {'array' if kind is list else 'object'}")
    return value


def _parsed(cell: Any) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(cell) if isinstance(cell, str) else cell
    return cell


def _first(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((fields[name] for name in names if name in fields), None)


def _is_set(value: Any) -> bool:
    return not is_blank(value) and value not in ([], {}, "[]", "{}")
