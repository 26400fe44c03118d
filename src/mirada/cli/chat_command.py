"""`mirada chat`: one reply, a conversation, or a reply to each row of a file."""

import sys
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import Annotated, Any, TextIO

from typer import Argument, Exit

from mirada.cli.flags import DecodingFlags, DraftedModelFlags, InputFlags, OutputFlags, flag
from mirada.cli.generations import whole_json
from mirada.cli.intervention_flags import InterventionFlags
from mirada.cli.output import opened, show_json
from mirada.cli.rows import open_input, run_task, text_column, writes_json, writes_table
from mirada.cli.terminal import complain, show, tell
from mirada.cli.writing_commands import writing_task
from mirada.errors import InputError


def chat(
    inputs: InputFlags,
    output: OutputFlags,
    model: DraftedModelFlags,
    decoding: DecodingFlags,
    interventions: InterventionFlags,
    message: Annotated[
        str | None, Argument(help="One message to answer.  [default: start a conversation]", show_default=False)
    ] = None,
    system: Annotated[str | None, flag(help="The system prompt, which comes before the conversation.")] = None,
    reasoning_effort: Annotated[
        str | None,
        flag(
            metavar="EFFORT",
            help="How long a reasoning model may think: none, minimal, low, medium, high, or a number of tokens.",
        ),
    ] = None,
) -> None:
    """Talk with a chat model.

    With no message, this starts a conversation: /reset starts it again, Ctrl-C cuts a reply short, and /exit or
    Ctrl-D ends it. Lines that are piped in are the turns of one conversation. With --input, each row is a
    conversation of its own.

    Examples:
      mirada chat
      mirada chat -m HuggingFaceTB/SmolLM2-1.7B-Instruct --precision int4 "Why is the sky blue?"
    """
    options, start = decoding.options(), [{"role": "system", "content": system}] if system else []
    if reasoning_effort is not None:
        options["reasoning_effort"] = int(reasoning_effort) if reasoning_effort.isdecimal() else reasoning_effort
    options |= interventions.options()
    several = options.get("num_return_sequences", 1) > 1
    if inputs.input or inputs.format or inputs.whole or writes_table(output) or several:

        def call(loaded: Any, texts: list[str], **options: Any) -> Any:
            return loaded.chat([[*start, {"role": "user", "content": text}] for text in texts], **options)

        task = writing_task(inputs, options, "reply", lambda: model.load("chat"), call, whole=False)
        return run_task(task, None if message is None else [message], inputs, output)

    typed, failed = message is None and sys.stdin is not None and sys.stdin.isatty(), False
    with opened(output) as out:
        loaded, messages, dropped = model.load("chat"), list(start), 0
        loaded.chat([], **options)  # a model that can't chat says so before anything is typed
        for turn in [message] if message is not None else _typed_turns() if typed else _piped_turns(inputs):
            if message is None and turn.strip() == "/reset":
                messages, dropped = list(start), 0
                continue
            asked = [*messages, {"role": "user", "content": turn}]
            try:
                stream = loaded.stream(asked, truncate=True, **options)
                if (now := stream.dropped_messages) > dropped:
                    complain(
                        f"The conversation is too long for the model, which no longer sees its first {now} messages"
                    )
                reply, dropped = _reply(stream, out, writes_json(output), typed), now
                whole_json(stream.result, options)
            except InputError as error:
                if not typed and messages == start:
                    raise
                complain(str(error))
                failed = not typed
            else:
                messages = [*asked, {"role": "assistant", "content": reply}]
    if failed:  # only now, so that --out keeps the other replies
        raise Exit(1)


class _Thinking:
    """Reasoning is no part of the result, so it goes to standard error, and only where somebody is watching."""

    def __init__(self) -> None:
        self._begun = False

    def show(self, piece: str) -> None:
        if sys.stderr.isatty():
            show(piece if self._begun else f"Reasoning: {piece}", sys.stderr)
            self._begun = True

    def end(self) -> None:
        if self._begun:
            tell("\n")
        self._begun = False


def _reply(stream: Any, out: TextIO, as_json: bool, typed: bool) -> str:
    pieces, readers, thinking = [], [] if as_json else [out], _Thinking()
    if typed and out is not sys.stdout:  # whoever types must see the reply, wherever it is saved
        readers.append(sys.stdout)
    with suppress(KeyboardInterrupt) if typed else nullcontext():  # at a keyboard, Ctrl-C ends only the reply
        for kind, piece in stream.with_reasoning():
            if kind == "reasoning":
                thinking.show(piece)
                continue
            thinking.end()
            pieces.append(piece)
            for place in readers:
                show(piece, place)
    thinking.end()
    for place in readers:
        show("\n", place)
    if (result := stream.result) and result.reasoning and not result.text and result.finish_reason == "length":
        complain(
            "The model was still reasoning at its length limit; lower --reasoning-effort, or raise --max-new-tokens"
        )
    if as_json:
        show_json(stream.result or {"text": "".join(pieces), "finish_reason": "interrupted"}, out)
    return "".join(pieces)


def _typed_turns() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 (gives input() editing and history)
    tell("Type a message. /reset starts again; /exit or Ctrl-D ends.")
    with suppress(EOFError, KeyboardInterrupt):
        while (turn := input("\n> " if sys.stdout.isatty() else "")).strip() != "/exit":
            if turn.strip():
                yield turn
    tell("")  # so that the shell's prompt starts its own line


def _piped_turns(inputs: InputFlags) -> Iterator[str]:
    with open_input([text_column(inputs)], inputs) as table:
        yield from (row.inputs[0] for row in table if row.inputs[0].strip())
