"""The list of commands."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

import mirada
from mirada.cli import interpret_commands as looking
from mirada.cli import reading_commands as reading
from mirada.cli import writing_commands as writing
from mirada.cli.cache_command import cache
from mirada.cli.chat_command import chat
from mirada.cli.compare_command import compare
from mirada.cli.detect_command import detect
from mirada.cli.embed_command import embed
from mirada.cli.evaluate_command import evaluate
from mirada.cli.flags import expanded
from mirada.cli.help_pages import CommandHelp, OverviewHelp
from mirada.cli.info_command import info
from mirada.cli.rerank_command import rerank
from mirada.cli.search_commands import index, search
from mirada.cli.segment_command import segment
from mirada.cli.serve_command import serve
from mirada.cli.train_command import train

SECTIONS: dict[str, list[Callable[..., Any]]] = {
    "Generate text": [chat, writing.generate, writing.translate, writing.summarize, serve],
    "Analyse text and pictures": [
        reading.classify,
        reading.entities,
        reading.answer,
        reading.fill_mask,
        reading.next_sentence,
        reading.perplexity,
        detect,
        segment,
    ],
    "Search and compare texts": [index, search, rerank, embed, reading.similarity],
    "Look inside a model": [looking.lab, looking.look, looking.attribute, looking.patch, looking.tokenize],
    "Train and measure": [train, evaluate, compare],
    "Inspect models and the cache": [info, cache],
}
COMMANDS = [command for commands in SECTIONS.values() for command in commands]

# Plain help, because importing Rich would triple the time that --help takes.
app = typer.Typer(
    cls=OverviewHelp,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 120},
)
for heading, commands in SECTIONS.items():
    for command in commands:
        app.command(cls=CommandHelp, rich_help_panel=heading)(expanded(command))


def _show_version(asked: bool) -> None:
    if asked:
        print(mirada.__version__)
        raise typer.Exit


@app.callback()
def overview(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Run Hugging Face models fast on an ordinary machine, look inside them, and train them.

    Start with `mirada chat`. `mirada COMMAND --help` gives a command's examples and flags.
    """
