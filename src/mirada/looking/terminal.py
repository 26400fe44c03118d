"""Decoding runs in a terminal. Marks say everything that colours do."""

import itertools

from rich import box
from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from mirada.inputs.pieces import visible
from mirada.looking.runs import Cut, Node, Run, Step
from mirada.tables.controls import harmless

SHOWN_CANDIDATES = 5


def explained(runs: list[Run]) -> Group:
    first = runs[0]
    legend = "▶ written   × removed" + (
        "   the model's probability → the chance of being drawn" * ("seed" in first.options)
    )
    if first.tree:
        legend = "2←1 is beam 2, which continues beam 1 of the step before   ▶ the result   ■ finished, and its score"
    return Group(
        Text(first.name, "bold"),
        Text(legend, "dim"),
        _tree(first.tree) if first.tree else _steps(first.steps),
        _comparison(runs),
        Text("Repeated is the share of runs of four tokens that came earlier in the same text.", "dim"),
    )


def _table(*columns: str, lines: bool = True) -> Table:
    return Table(
        *(Column(name, overflow="fold") for name in columns), box=box.HORIZONTALS, show_lines=lines, pad_edge=False
    )


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.0005 else "<0.1%"


def _steps(steps: list[Step]) -> Table:
    cut = any(step.cuts for step in steps)
    table = _table("step", "written", "candidates", *["removed"] * cut, lines=cut)
    for number, step in enumerate(steps, 1):
        listed = []
        for place, each in enumerate(step.candidates):
            if place < SHOWN_CANDIDATES or each.id == step.id:
                mark, style = ("▶", "bold") if each.id == step.id else ("×", "dim") if each.removed_by else ("", "")
                chance = f"→{_percent(each.final)}" if each.final else ""
                listed.append(Text(f"{mark}{visible(each.token)} {_percent(each.probability)}{chance}", style))
        cuts = [Text("\n".join(_cut(step, each) for each in step.cuts))] * cut
        table.add_row(str(number), Text(visible(step.token), "bold"), Text("\n" if cut else "  ").join(listed), *cuts)
    return table


def _cut(step: Step, cut: Cut) -> str:
    best = " ".join([visible(each.token) for each in step.candidates if each.removed_by == cut.by][:3])
    return f"{cut.by}: {cut.removed:,} with {_percent(cut.share)}, leaving {cut.left:,}\n  × {best}"


def _tree(nodes: list[Node]) -> Table:
    """A row for each step. Each continuation is named by its place among that step's beams, and by its parent's."""
    table, names = _table("step", "kept, with summed log-probability", "pruned"), dict[int, int]()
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
    table = _table("strategy", "text", "repeated")
    for run in runs:
        text = harmless(run.result.text).strip(" ").replace("\n", "↵") + (
            "…" if run.result.finish_reason == "length" else ""
        )
        table.add_row(Text(run.name.replace(", ", "\n")), Text(text), f"{run.repetition:.0%}")
    return table
