"""Lines of a plain text file that must be translated together: a wrapped sentence, or a block of code.

Each stays a row of its own. It carries the whole passage as its input, and takes its own line of the result.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate, islice, pairwise
from typing import Any

from mirada.errors import MiradaError
from mirada.tables import Row
from mirada.tasks.failures import all_or_raise, results_or_errors

Compute = Callable[[list[tuple[str, ...]]], Any]
AT_ONCE, LOOKING_AHEAD = 16, 64  # lines


def in_passages(rows: Iterator[Row]) -> Iterator[Row]:
    waiting: list[Row] = []
    while more := list(islice(rows, max(AT_ONCE, len(waiting)))):
        waiting += more
        starts = _passage_starts(waiting)
        # Lines to come can tie together those of the last, unfinished sentence.
        settled = max(at for at in starts if at == 0 or _is_settled(waiting, at))
        yield from _with_passages(waiting, [at for at in starts if at <= settled])
        waiting = waiting[settled:]
    yield from _with_passages(waiting, [*_passage_starts(waiting), len(waiting)])


def _is_settled(rows: list[Row], at: int) -> bool:
    last = _line(rows[at - 1])
    return not last or last.endswith((".", "!", "?")) or len(rows) - at >= LOOKING_AHEAD


def _passage_starts(rows: list[Row]) -> list[int]:
    from mirada.inputs import markup, wrapping

    lines = list(map(_line, rows))
    text, ends = "\n".join(lines), list(accumulate(len(line) + 1 for line in lines))
    found, tied = markup.verbatim(text), set[int]()
    for start, end, *_ in (*found, *wrapping.unwrapped(markup.blanked(text, found))):
        tied.update(range(bisect_right(ends, start) + 1, bisect_right(ends, end) + 1))
    return [at for at in range(len(rows)) if at not in tied]


def _with_passages(rows: list[Row], starts: list[int]) -> Iterator[Row]:
    for start, end in pairwise(starts):
        passage = "\n".join(map(_line, rows[start:end]))
        for number, row in enumerate(rows[start:end]):
            yield replace(row, inputs=(passage, str(number))) if _line(row) else row


def _line(row: Row) -> str:
    """With its indentation, which lists and code need."""
    written, text = str(row.cells.get("text") or ""), " ".join(row.inputs[0].splitlines()) if row.inputs else ""
    return text and written[: len(written) - len(written.lstrip(" \t"))] + text


def line_by_line(compute: Compute) -> Compute:
    def each_line(rows: list[tuple[str, ...]]) -> Any:
        if all(len(row) == 1 for row in rows):
            return compute(rows)
        # Only the lines of one passage share a result. Equal lines are as separate as when they are not in a passage.
        firsts = [at for at, row in enumerate(rows) if at == 0 or row[1] == "0" or row[0] != rows[at - 1][0]]
        results = results_or_errors(compute, [rows[at][:1] for at in firsts])
        return all_or_raise([_its_line(results[bisect_right(firsts, at) - 1], int(r[1])) for at, r in enumerate(rows)])

    return each_line


def _its_line(result: Any, number: int) -> Any:
    if isinstance(result, MiradaError):
        return result
    text = result.text.split("\n")[number]
    return replace(result, text=text, full_text=text, alternatives=[_its_line(x, number) for x in result.alternatives])
