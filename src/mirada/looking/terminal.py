"""Decoding runs in a terminal. Marks say everything that colours do."""

import itertools

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from mirada.inputs.pieces import visible
from mirada.looking.runs import Node, Run, Step
from mirada.tables.controls import harmless

SHOWN_CANDIDATES = 5


def explained(runs: list[Run]) -> Group:
    first = runs[0]
    parts: list[RenderableType] = [Text(first.name, "bold"), _tree(first.tree) if first.tree else _steps(first.steps)]
    return Group(*parts, _comparison(runs))


def _table(*columns: str, caption: str, lines: bool = False) -> Table:
    table = Table(box=box.HORIZONTALS, caption=Text(caption), caption_justify="left", show_lines=lines, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    return table


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.0005 else "<0.1%"


def _steps(steps: list[Step]) -> Table:
    cut, sampled = any(step.cuts for step in steps), any(step.candidates[0].final is not None for step in steps)
    caption = "▶ written   × removed" + ("   the model's probability → the chance of being drawn" if sampled else "")
    table = _table("step", "written", "candidates", *["removed"] * cut, caption=caption + "\n", lines=sampled or cut)
    for number, step in enumerate(steps, 1):
        listed = []
        for place, each in enumerate(step.candidates):
            if place < SHOWN_CANDIDATES or each.id == step.id:
                mark, style = ("▶", "bold") if each.id == step.id else ("×", "dim") if each.removed_by else ("", "")
                chance = f"→{_percent(each.final)}" if each.final else ""
                # A no-break space keeps a token on the same line as its number.
                listed.append(Text(f"{mark}{visible(each.token)}\u00a0{_percent(each.probability)}{chance}", style))
        cuts = "\n".join(f"{c.by}: {c.removed:,} ({_percent(c.share)}), {c.left:,} left" for c in step.cuts)
        table.add_row(str(number), Text(visible(step.token), "bold"), Text("  ").join(listed), *[cuts] * cut)
    return table


def _tree(nodes: list[Node]) -> Table:
    """A row for each step. Each continuation is named by its place among that step's beams, and by its parent's."""
    caption = "2←1: beam 2 continues beam 1 of the step before   ▶ the result   ■ finished\n"
    table, names = _table("step", "kept, with summed log-probability", "pruned", caption=caption, lines=True), {}
    for step, group in itertools.groupby(enumerate(nodes), lambda pair: pair[1].step):
        kept: list[Text] = []
        pruned: list[Text] = []
        for place, node in group:
            text = (
                "" if node.parent is None else f"←{names[node.parent]}"
            ) + f" {visible(node.token)} {node.score:.2f}"
            if node.state == "pruned":
                pruned.append(Text(f"×{text}", "dim"))
                continue
            names[place], end = len(kept) + 1, "" if node.final is None else f" ■ {node.final:.3f}"
            kept.append(Text(f"{'▶' if node.best else ' '} {names[place]}{text}{end}", "bold" if node.best else ""))
        table.add_row(str(step + 1), Text("\n").join(kept), Text("\n").join(pruned))
    return table


def _comparison(runs: list[Run]) -> Table:
    caption = "Repeated: the share of runs of four tokens that came earlier in the same text."
    table = _table("strategy", "text", "repeated", caption=caption, lines=True)
    for run in runs:
        text = harmless(run.result.text).replace("\n", "↵") + ("…" if run.result.finish_reason == "length" else "")
        table.add_row(Text(run.name.replace(", ", "\n")), Text(text), f"{run.repetition:.0%}")
    return table
