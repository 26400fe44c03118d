"""Time Mirada and its peers in interleaved rounds, and print a Markdown table."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import psutil
from llvmlite.binding import get_host_cpu_name

from benchmarks.contenders import CONTENDERS
from benchmarks.contest import Contest
from benchmarks.hardware import Hardware
from benchmarks.inputs import Inputs
from benchmarks.remote import Unavailable
from benchmarks.report import report
from benchmarks.rows import ROWS


def some_of(known: Iterable[str]) -> Callable[[str], list[str]]:
    def names(text: str) -> list[str]:
        asked = list(known) if text == "all" else [name for name in text.split(",") if name]
        if unknown := [name for name in asked if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]} is not one of {', '.join(known)}")
        return asked

    return names


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def parse() -> argparse.Namespace:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = min(psutil.cpu_count(logical=False) or 1, allowed or 1)
    rows = [name for name, row in ROWS.items() if row.default]
    peers = [name for name, contender in CONTENDERS.items() if contender.is_peer]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder of real text and images that the README describes")
    parser.add_argument("--rows", type=some_of(ROWS), default=rows, help=f"all, or some of: {', '.join(ROWS)}")
    parser.add_argument(
        "--peers", type=some_of(CONTENDERS), default=peers, help=f"all, or some of: {', '.join(peers)}, mirada-exact"
    )
    parser.add_argument("--precision", choices=["float32", "int8"], help="default: both")
    parser.add_argument("--threads", type=positive, default=cores)
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--tune", action="store_true", help="first find each peer's fastest settings, and keep them")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every round's figures here")
    asked = parser.parse_args()
    if asked.data and not asked.data.is_dir():
        parser.error(f"{asked.data} is not a folder")
    if not asked.rows:
        parser.error("--rows needs a row")
    return asked


def main() -> None:
    asked = parse()
    names = [name for name in CONTENDERS if name == "mirada" or name in asked.peers]
    contenders = [CONTENDERS[name] for name in names]
    contest = Contest(Inputs(asked.data), Hardware(asked.threads), asked.threads, asked.rounds)
    run = {
        "processor": get_host_cpu_name(),
        "threads": asked.threads,
        "rounds": asked.rounds,
        "engines": names,
        "results": [],
    }
    for row in (ROWS[name] for name in asked.rows):
        for precision in [asked.precision] if asked.precision else ["float32", "int8"]:
            print(f"{row.title}, {precision}", file=sys.stderr)
            for contender in contenders if asked.tune else []:
                contest.tune(row, precision, contender)
            run["results"].append(contest.run(row, precision, contenders))
            if asked.json:  # after every row, so that an interrupted run keeps what it has
                asked.json.write_text(json.dumps(run, indent=1))
    print(report(run))


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except Unavailable as error:
        sys.exit(f"transformers could not make the reference output: {error}")
    except OSError as error:
        sys.exit(str(error))
