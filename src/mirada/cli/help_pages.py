"""The layout of --help: commands and flags under headings, and examples kept as they were typed."""

import inspect
import re
from collections.abc import Iterable
from typing import Any

from typer.core import TyperCommand, TyperGroup

from mirada.cli.flags import flag_headings

EXAMPLES = "\nExamples:\n"  # in a command's docstring, before one indented command line for each example
LONG_TYPE = re.compile(r"<(?:list\[)?(\w+)(?:\]| range)>")  # <list[str]> and <int range>


class CommandHelp(TyperCommand):
    def format_help_text(self, ctx: Any, formatter: Any) -> None:
        formatter.write_paragraph()
        with formatter.indentation():
            formatter.write_text((self.help or "").partition(EXAMPLES)[0])
        if self.examples:
            with formatter.section("Examples"):
                formatter.write("".join(f"  {line}\n" for line in self.examples))

    @property
    def examples(self) -> list[str]:
        return [line.strip() for line in (self.help or "").partition(EXAMPLES)[2].splitlines()]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        assert self.callback
        headings, rows = flag_headings(inspect.unwrap(self.callback)), []
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
                rows.append((headings.get(parameter.name or "", usual), LONG_TYPE.sub(r"<\1>", record[0]), record[1]))
        _write_sections(formatter, rows)


class OverviewHelp(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        commands: dict[str, Any] = dict(self.commands)
        rows = ((each.rich_help_panel, name, _summary(each)) for name, each in commands.items())
        _write_sections(formatter, rows)


def _summary(command: Any) -> str:
    return (command.help or "").partition("\n\n")[0]


def _write_sections(formatter: Any, rows: Iterable[tuple[str, str, str]]) -> None:
    """Each row is a heading, a name and its description."""
    sections: dict[str, list[tuple[str, str]]] = {}
    for heading, name, description in rows:
        sections.setdefault(heading, []).append((name, description))
    for heading, entries in sections.items():
        with formatter.section(heading):
            formatter.write_dl(entries)
