"""Time and peak memory of every command, as a whole process: on a tiny input, on a usual one, and on ten times that.

The tiny input goes to the default model. Most of the others go to the tests' tiny checkpoints, so that they show
the command's own cost for each row, and any growth that is worse than linear. Processor seconds are in brackets.
"""

import argparse
import csv
import itertools
import os
import random
import re
import shlex
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from benchmarks.inputs import BUILT_IN
from benchmarks.places import REPOSITORY, converted
from benchmarks.process import Failed, measure
from benchmarks.report import table
from benchmarks.rows import GPT2, SMOL
from mirada import catalogue
from mirada.disk_cache.digests import SETTLING_SECONDS

sys.path.append(str(REPOSITORY / "tests"))  # for its tiny checkpoints and documents

SENTENCE = "'Ada Lovelace lived in London.'"
RANKER, CLASSIFIER = catalogue.default_model("rerank", "en"), catalogue.default_model("classify", "en")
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
    before: str | None = None  # a command that makes the input, and is not timed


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
    "embed, to Parquet": Command(None, "embed @bert -i rows.csv -o out.parquet", 2000),
    "embed --query": Command(None, f"embed @bert {ROWS} --query sea", 2000),
    "similarity": Command(f"similarity {SENTENCE} Hello", f"similarity @bert {ROWS} --second-column masked", 1000),
    "next-sentence": Command(
        f"next-sentence {SENTENCE} {SENTENCE}", f"next-sentence @bert-next {ROWS} --second-column masked", 1000
    ),
    "perplexity": Command(f"perplexity {SENTENCE}", f"perplexity @llama {TEXT}", 5000, "words"),
    "classify, pictures": Command("classify pictures/0.jpg", "classify @vit-classifier -i pictures", 50, "pictures"),
    "detect": Command("detect pictures/0.jpg", "detect @detr -i pictures --draw out", 20, "pictures"),
    "segment": Command(
        "segment pictures/0.jpg -m out",
        "segment -m out -i pictures -o masks.jsonl",
        5,
        "pictures",
        "train segment scenes -o out --preset tiny --steps 1 --hold-out 0",
    ),
    "rerank": Command(f"rerank Who? {SENTENCE} Hello", f"rerank Who? -m {RANKER} {ROWS} --precision int8", 100),
    "index": Command("index text.txt -o out.index", "index rows.csv -o out.index @bert", 2000),
    "index, PDF": Command(None, "index text.pdf -o out.index @bert", 30, "pages"),
    "index, docx": Command(None, "index text.docx -o out.index @bert", 30, "pages"),
    "index, unchanged": Command(None, "index notes -o out.index", 300, "files", "index notes -o out.index @bert"),
    "search": Command("search out.index Who?", before="index text.txt -o out.index"),
    "search, queries": Command(None, f"search out.index {ROWS}", 500, before="index rows.csv -o out.index @bert"),
    "search --rerank": Command("search out.index Who? --rerank", before="index text.txt -o out.index"),
    "answer --index": Command("answer --index out.index Who?", before="index text.txt -o out.index"),
    "attribute": Command(f"attribute {SENTENCE}", f"attribute -m {CLASSIFIER} -i text.txt", 12, "words"),
    "patch": Command(f"patch 'Ada is in London' 'Ada is in Paris' -m {GPT2}"),
    "look": Command(f"look {SENTENCE}", f"look -m {GPT2} -i text.txt", 50, "words"),
    "tokenize": Command(f"tokenize {SENTENCE}", "tokenize -i text.txt --merges", 1500, "words"),
    "evaluate": Command("evaluate classify rows.csv", "evaluate classify rows.csv @bert-sequence", 2000),
    "train lm": Command(None, f"train lm text.txt {NEW}", 50_000, "words"),
    "train classify": Command("train classify rows.csv -o out --steps 2", f"train classify rows.csv {NEW}", 2000),
    "compare": Command("compare cost --lengths 64,128 --widths 64"),
    "serve, until ready": Command(f"serve -m {SMOL}-Instruct --port 0"),
    "lab, until ready": Command("lab --port 0"),
    "info": Command(f"info {GPT2}"),
    "cache": Command("cache"),
}


TINY = sorted(set(re.findall(r"@(\S+)", " ".join(command.large or "" for command in COMMANDS.values()))))
SIZES = {"tiny": 0, "usual": 1, "large": 10}


def tiny_checkpoint(name: str) -> Path:
    return converted("tests", f"tiny-{len(TINY)}", save_tiny) / name


def save_tiny(folder: Path, _: str) -> None:
    import tiny

    for name in TINY:
        kind, settings = tiny.MODELS[name]
        settings = settings | {key: CONTEXT for key in settings if key == "max_position_embeddings"}
        settings |= tiny.labelled("negative", "positive") if name == "bert-sequence" else {}
        tiny.MODELS[name] = kind, settings
        tiny.save(name, folder / name)


def sentences() -> Iterator[str]:
    chance, words = random.Random(0), BUILT_IN.read_text("utf-8").split()
    while True:
        start = chance.randrange(len(words) - 16)
        yield " ".join(words[start : start + chance.randint(4, 16)])


def running_text(words: int) -> str:
    lines = ([*each.split(), *["\n"] * (at % 5 == 4)] for at, each in enumerate(sentences()))
    return " ".join(itertools.islice(itertools.chain.from_iterable(lines), words))


def write_inputs(size: int, unit: str) -> None:
    import documents

    texts = sentences()
    Path("text.txt").write_text(running_text(size if unit == "words" else 60), "utf-8")
    with Path("rows.csv").open("w", encoding="utf-8", newline="") as file:
        some = itertools.islice(texts, size if unit == "rows" else 8)
        rows = ([text, f"{text} <mask>", ("negative", "positive")[at % 2]] for at, text in enumerate(some))
        csv.writer(file).writerows(itertools.chain([["text", "masked", "label"]], rows))
    Path("pictures").mkdir()
    picture = Image.effect_mandelbrot((1024, 768), (-2, -1, 1, 1), 50).convert("RGB")
    for number in range(size if unit == "pictures" else 1):
        picture.save(f"pictures/{number}.jpg")
    for part, image in (("images", picture), ("masks", picture.convert("L").point(lambda shade: shade > 20))):
        Path("scenes", part).mkdir(parents=True)
        image.resize((64, 48), Image.Resampling.NEAREST).save(f"scenes/{part}/0.png")
    if unit == "pages":
        pages = [[list(itertools.islice(texts, 8)) for _ in range(5)] for _ in range(size)]
        documents.pdf("text.pdf", *pages)
        documents.word("text.docx", *(" ".join(lines) for page in pages for lines in page))
    if unit == "files":
        Path("notes").mkdir()
        for number in range(size):
            Path(f"notes/{number}.txt").write_text(next(texts), "utf-8")
        time.sleep(SETTLING_SECONDS)  # or the index would not trust the files' times


def arguments(line: str, size: int) -> list[str]:
    line = re.sub(r"@(\S+)", lambda name: f"-m {shlex.quote(str(tiny_checkpoint(name[1])))}", line.format(size))
    program = ["-c", UNTIL_READY] if line.startswith(("serve", "lab")) else ["-m", "mirada"]
    return [sys.executable, *program, *shlex.split(line)]


def cell(command: Command, times: int) -> str:
    if not (line := command.large if times else command.tiny):
        return "–"
    with tempfile.TemporaryDirectory() as empty, chdir(empty):
        write_inputs(size := times * command.usual, command.unit if times else "")
        timed = arguments(line, size)
        try:
            if command.before:
                measure(arguments(command.before, size))
            start, finished = _processor_seconds(), measure(timed)
        except Failed as error:
            return f"unavailable ({error})"
    if finished.compiled:
        return cell(command, times)
    return f"{finished.seconds:.1f} s ({_processor_seconds() - start:.1f}), {finished.peak_bytes / 1e6:,.0f} MB"


def _processor_seconds() -> float:
    return os.times().children_user + os.times().children_system


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.commands", description=__doc__)
    parser.add_argument("only", nargs="*", metavar="ROW", help=f"by default all: {'; '.join(COMMANDS)}")
    parser.add_argument("--input", choices=SIZES, action="append", help="may be repeated; by default all three")
    asked = parser.parse_args()
    if unknown := set(asked.only) - set(COMMANDS):
        parser.error(f"there is no row {min(unknown)!r}")
    print(table(["Command", "Usual size", "Tiny input", "Usual input", "Ten times that"], []))
    for name in asked.only or COMMANDS:
        command = COMMANDS[name]
        cells = [cell(command, times) if size in (asked.input or SIZES) else "–" for size, times in SIZES.items()]
        usual = f"{command.usual:,} {command.unit}" if command.large else "–"
        print(f"| {' | '.join([name, usual, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
