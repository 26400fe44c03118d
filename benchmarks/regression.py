"""This checkout against another, such as the last release: every row and the start-up time, interleaved.

git worktree add ../release RELEASE && python -m benchmarks.regression ../release --data DATA
"""

import argparse
import sys
from pathlib import Path
from statistics import median

from benchmarks.contenders import CONTENDERS
from benchmarks.contest import WARM_UP_SEED
from benchmarks.inputs import Inputs
from benchmarks.places import REPOSITORY
from benchmarks.process import GENERATE, measure
from benchmarks.remote import Remote
from benchmarks.rows import ROWS, Row
from mirada.machine import usable_cores


def compare_row(row: Row, precision: str, sources: list[str], inputs: Inputs, rounds: int) -> str:
    """Each side gets two processes, since where a process's memory happens to lie moves its speed by a few percent."""
    settings, seconds, same = {"precision": precision}, {source: [] for source in sources}, True
    for order in (sources, sources[::-1]):
        remotes = {}
        try:
            for source in order:
                remotes[source] = Remote(CONTENDERS["mirada"], row, usable_cores(), settings, PYTHONPATH=source)
                remotes[source].wait()
                remotes[source].run(row, inputs.draw(row, WARM_UP_SEED), WARM_UP_SEED)
            for seed in range(rounds):
                outputs = []
                for source in order if seed % 2 else order[::-1]:
                    taken, output = remotes[source].run(row, inputs.draw(row, seed), seed)
                    seconds[source].append(taken)
                    outputs.append([each.tobytes() if hasattr(each, "tobytes") else each for each in output])
                same &= outputs[0] == outputs[1]
        finally:
            for remote in remotes.values():
                remote.close()
    ours, theirs = seconds.values()
    rates = f"{row.units / median(ours):,.1f} | {row.units / median(theirs):,.1f}"
    return f"| {row.title} | {precision} | {rates} | {_ratio(ours, theirs):.3f} | {'yes' if same else 'NO'} |"


def compare_start(sources: list[str], rounds: int) -> str:
    command, runs = [sys.executable, "-m", "mirada", *GENERATE[1:]], {source: [] for source in sources}
    for number in range(rounds + 1):  # the first may compile
        for source in sources if number % 2 else sources[::-1]:
            runs[source].append(measure(command, PYTHONPATH=source).seconds)
    ours, theirs = (each[1:] for each in runs.values())
    return (
        f"| `mirada generate`, seconds | | {median(ours):.2f} | {median(theirs):.2f} | {_ratio(ours, theirs):.3f} | |"
    )


def _ratio(ours: list[float], theirs: list[float]) -> float:
    return median(other / own for own, other in zip(ours, theirs, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path, help="the other checkout")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=[name for name, row in ROWS.items() if row.default])
    parser.add_argument("--rounds", type=int, default=4, help="for each of two pairs of processes")
    asked = parser.parse_args()
    sources, inputs = [str(folder.resolve() / "src") for folder in (REPOSITORY, asked.other)], Inputs(asked.data)
    print("| Work | Precision | This checkout | The other | Speed ratio | Same output |\n|---|---|---|---|---|---|")
    for name in asked.rows:
        for precision in ("float32", "int8"):
            print(compare_row(ROWS[name], precision, sources, inputs, asked.rounds), flush=True)
    print(compare_start(sources, 2 * asked.rounds))


if __name__ == "__main__":
    main()
