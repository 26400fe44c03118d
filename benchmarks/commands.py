"""Time and peak memory of every command, as a whole process: on a tiny input, on a usual one, and on ten times that.

The tiny input goes to the default model. Most of the others go to the tests' tiny checkpoints, so that they show
the command's own cost for each row, and any growth that is worse than linear.
"""

import argparse
import csv
import itertools
import random
import re
import shlex
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from benchmarks.inputs import BUILT_IN
from benchmarks.places import REPOSITORY, converted
from benchmarks.process import Failed, Finished, measure
from benchmarks.report import table
from benchmarks.rows import GPT2, SMOL

SENTENCE = "'Ada Lovelace lived in London.'"
SHORT = "--max-new-tokens 8"
ROWS, TEXT = "-i rows.csv -o out.csv", "-i text.txt -o out.txt"
NEW = "-o out --preset tiny --steps 10"
UNTIL_READY = "import uvicorn, mirada.cli; uvicorn.Server.run = lambda *_: None; mirada.cli.main()"
CONTEXT = 512  # of the tiny checkpoints, which have a token for each byte


class Command(NamedTuple):
    tiny: str | None
    large: str | None = None  # @name is a tiny checkpoint, and {} the size
    usual: int = 0
    unit: str = "rows"


COMMANDS = {
    "generate": Command(f"generate {SENTENCE} {SHORT}", f"generate @llama {ROWS} {SHORT}", 500),
    "generate --explain": Command(
        f"generate {SENTENCE} -m {GPT2} --explain {SHORT}",
        "generate @llama Once --explain --min-new-tokens {0} --max-new-tokens {0} -o out.html",
        40,
        "steps",
    ),
    "chat": Command(f"chat Hello -m {SMOL}-Instruct {SHORT}", f"chat @llama {ROWS} {SHORT}", 500),
    "translate": Command(f"translate {SENTENCE} --to de", f"translate @marian {ROWS} {SHORT}", 500),
    "summarize": Command("summarize -i text.txt", f"summarize @bart {TEXT} {SHORT}", 3000, "words"),
    "classify": Command(f"classify {SENTENCE}", f"classify @bert-sequence {ROWS}", 5000),
    "classify, to xlsx": Command(None, "classify @bert-sequence -i rows.csv -o out.xlsx", 5000),
    "classify --labels": Command(
        f"classify {SENTENCE} --labels people,food", f"classify @xlm-roberta-sequence {ROWS} --labels a,b,c", 500
    ),
    "entities": Command(f"entities {SENTENCE}", f"entities @bert-tokens {ROWS}", 2000),
    "entities, one text": Command(None, f"entities @bert-tokens {TEXT} --whole", 5000, "words"),
    "answer": Command(f"answer Who? {SENTENCE}", f"answer @bert-span Who? {TEXT}", 5000, "words"),
    "fill-mask": Command("fill-mask 'It is a <mask>.'", f"fill-mask @bert-words {ROWS} --column masked", 1000),
    "embed": Command(f"embed {SENTENCE}", f"embed @bert {ROWS}", 2000),
    "embed --query": Command(None, f"embed @bert {ROWS} --query sea", 2000),
    "similarity": Command(f"similarity {SENTENCE} Hello", f"similarity @bert {ROWS} --second-column masked", 1000),
    "next-sentence": Command(
        f"next-sentence {SENTENCE} {SENTENCE}", f"next-sentence @bert-next {ROWS} --second-column masked", 1000
    ),
    "perplexity": Command(f"perplexity {SENTENCE}", f"perplexity @llama {TEXT}", 5000, "words"),
    "classify, pictures": Command("classify pictures/0.jpg", "classify @vit-classifier -i pictures", 50, "pictures"),
    "detect": Command("detect pictures/0.jpg", "detect @detr -i pictures --draw out", 20, "pictures"),
    "look": Command(f"look {SENTENCE}", f"look -m {GPT2} -i text.txt", 50, "words"),
    "tokenize": Command(f"tokenize {SENTENCE}", "tokenize -i text.txt --merges", 1500, "words"),
    "evaluate": Command("evaluate classify rows.csv", "evaluate classify rows.csv @bert-sequence", 2000),
    "train lm": Command(None, f"train lm text.txt {NEW}", 50_000, "words"),
    "train classify": Command("train classify rows.csv -o out --steps 2", f"train classify rows.csv {NEW}", 2000),
    "compare": Command("compare cost --lengths 64,128 --widths 64"),
    "serve, until ready": Command(f"serve -m {SMOL}-Instruct --port 0"),
    "lab, until ready": Command("lab --port 0"),
    "info": Command(f"info {GPT2}"),
}


def save_tiny(folder: Path, _: str) -> None:
    sys.path.append(str(REPOSITORY / "tests"))
    import tiny

    for name in set(re.findall(r"@(\S+)", " ".join(command.large or "" for command in COMMANDS.values()))):
        kind, settings = tiny.MODELS[name]
        settings = settings | {key: CONTEXT for key in settings if key == "max_position_embeddings"}
        settings |= tiny.labelled("negative", "positive") if name == "bert-sequence" else {}
        tiny.MODELS[name] = kind, settings
        tiny.save(name, folder / name)


def write_inputs(size: int, unit: str) -> None:
    chance, words = random.Random(0), BUILT_IN.read_text("utf-8").split()

    def sentence() -> list[str]:
        start = chance.randrange(len(words) - 16)
        return words[start : start + chance.randint(4, 16)]

    running = itertools.chain.from_iterable([*sentence(), *["\n"] * (chance.random() < 0.2)] for _ in itertools.count())
    Path("text.txt").write_text(" ".join(itertools.islice(running, size if unit == "words" else 60)), "utf-8")
    with Path("rows.csv").open("w", encoding="utf-8", newline="") as file:
        texts = (" ".join(sentence()) for _ in range(size if unit == "rows" else 8))
        rows = ([text, f"{text} <mask>", ("negative", "positive")[at % 2]] for at, text in enumerate(texts))
        csv.writer(file).writerows(itertools.chain([["text", "masked", "label"]], rows))
    Path("pictures").mkdir()
    picture = Image.effect_mandelbrot((1024, 768), (-2, -1, 1, 1), 50).convert("RGB")
    for number in range(size if unit == "pictures" else 1):
        picture.save(f"pictures/{number}.jpg")


def run(line: str, size: int = 0, unit: str = "") -> Finished:
    def folder(name: re.Match[str]) -> str:
        return f"-m {shlex.quote(str(converted('tests', 'tiny', save_tiny) / name[1]))}"

    program = ["-c", UNTIL_READY] if line.startswith(("serve", "lab")) else ["-m", "mirada"]
    command = [sys.executable, *program, *shlex.split(re.sub(r"@(\S+)", folder, line.format(size)))]
    with tempfile.TemporaryDirectory() as empty, chdir(empty):
        write_inputs(size, unit)
        finished = measure(command)
    return run(line, size, unit) if finished.compiled else finished


def cell(line: str | None, size: int = 0, unit: str = "") -> str:
    try:
        finished = run(line, size, unit) if line else None
    except Failed as error:
        return f"unavailable ({error})"
    return f"{finished.seconds:.1f} s, {finished.peak_bytes / 1e6:,.0f} MB" if finished else "–"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.commands", description=__doc__)
    parser.add_argument("only", nargs="*", metavar="ROW", help=f"by default all: {'; '.join(COMMANDS)}")
    parser.add_argument("--input", choices=("tiny", "large"), help="by default both")
    asked = parser.parse_args()
    if unknown := set(asked.only) - set(COMMANDS):
        parser.error(f"there is no row {min(unknown)!r}")
    print(table(["Command", "Tiny input", "Usual size", "Usual input", "Ten times that"], []))
    for name in asked.only or COMMANDS:
        tiny, large, usual, unit = COMMANDS[name]
        cells = [cell(None if asked.input == "large" else tiny), f"{usual:,} {unit}" if large else "–"]
        cells += [cell(None if asked.input == "tiny" else large, times * usual, unit) for times in (1, 10)]
        print(f"| {' | '.join([name, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
