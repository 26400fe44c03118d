"""The measured figures of docs/training.md. Each run prints its own, and times whole processes.

python -m benchmarks.training --data DATA RUN [RUN ...]
"""

import argparse
import json
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import training_peers

SHORT_SECONDS, KILLS = 7, 20
DISTILBERT = "distilbert/distilbert-base-uncased"


def command(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "mirada", "train", "--json", *map(str, arguments)]


def timed(arguments: list[str]) -> dict[str, Any]:
    started = time.perf_counter()
    result = json.loads(subprocess.run(arguments, stdout=subprocess.PIPE, check=True).stdout)
    return {**result, "process_seconds": round(time.perf_counter() - started, 1)}


def shakespeare(data: Path, work: Path) -> tuple[Path, Path]:
    text = (data / "text/shakespeare.txt").read_text()
    cut = int(0.9 * len(text))
    (work / "train.txt").write_text(text[:cut])
    (work / "valid.txt").write_text(text[cut:])
    return work / "train.txt", work / "valid.txt"


def characters(data: Path, work: Path, *more: object) -> list[str]:
    train, valid = shakespeare(data, work)
    return command("lm", train, "--valid", valid, "--tokenizer", "char", "--context", 64, *more)


def classic(data: Path, work: Path) -> dict[str, Any]:
    return timed([sys.executable, "-m", training_peers.__name__, *map(str, shakespeare(data, work))])


def splice(data: Path, work: Path) -> dict[str, Any]:
    """A fifth of the distinct sequences is the test set, which doesn't help to choose the weights."""
    import mirada
    from mirada.evaluation import evaluate

    header, *lines = (data / "bio/splice.tsv").read_text().splitlines()
    distinct = list({line.split("\t")[0]: line for line in lines}.values())
    random.Random(0).shuffle(distinct)
    cut = len(distinct) // 5
    for name, part in (("test.tsv", distinct[:cut]), ("train.tsv", distinct[cut:])):
        (work / name).write_text("\n".join([header, *part]))
    result = timed(command("classify", work / "train.tsv", "--out", work / "out"))
    return result | {"test_accuracy": evaluate(mirada.load(work / "out"), "classify", work / "test.tsv")["accuracy"]}


def step(data: Path, work: Path) -> dict[str, Any]:
    """Whole steps on the same batches of SST-2, taken in turns, with the defaults of each side."""
    from mirada.machine import reusing_memory
    from mirada.training.cluster import Cluster
    from mirada.training.learner import Learner
    from mirada.training.objectives import OBJECTIVES
    from mirada.training.plan import Plan
    from mirada.training.settings import Settings

    settings = Settings({"task": "classify", "data": data / "sst2/train.tsv", "model": DISTILBERT})
    (objective := OBJECTIVES["classify"](settings)).prepare(work)
    plan = Plan(objective)
    learner, their_step = Learner(objective, plan, Cluster(settings.hardware)), training_peers.fine_tuner(DISTILBERT)

    def ours(number: int) -> None:
        learner.gradient(number)
        learner.optimiser.update(number, 0.1, learner.optimiser.gradient_norm())

    def theirs(number: int) -> None:
        samples = [objective.train.draw(index, 0) for index in plan.batch_at(number)[1]]
        their_step([sample.inputs[0] for sample in samples], [int(sample.labels[0]) for sample in samples])

    seconds: dict[str, list[float]] = {"mirada": [], "transformers": []}
    with reusing_memory():  # for both, though only Mirada does this by itself
        for number in range(12):
            for name, take in (("mirada", ours), ("transformers", theirs)):
                started = time.perf_counter()
                take(number)
                seconds[name].append(time.perf_counter() - started)
    means = {name: round(statistics.mean(times[2:]), 3) for name, times in seconds.items()}
    return {"batch": plan.batch, **means, "ratio": round(means["transformers"] / means["mirada"], 2)}


def kills(data: Path, work: Path) -> dict[str, Any]:
    """One run is killed again and again: mostly among its steps and checkpoints, and sometimes as it starts."""
    options = ("--preset", "tiny", "--batch-size", 4, "--steps", 500, "--dropout", 0.1, "--validate-every", 25)
    train, _ = shakespeare(data, work)
    train.write_text(train.read_text()[:30_000])
    arguments = command("lm", train, *options, "--context", 32, "--save-every", 2, "--threads", 1, "--resume", "--out")
    timed([*arguments, str(work / "unbroken")])
    draw, log, landed = random.Random(0), work / "killed/metrics.jsonl", []
    for kill in range(KILLS):
        with subprocess.Popen([*arguments, str(work / "killed")], stderr=subprocess.PIPE, text=True) as process:
            assert process.stderr
            if kill % 5:
                next(line for line in process.stderr if line.startswith("Training"))
            time.sleep(draw.uniform(0, 0.25) if kill % 5 else draw.uniform(1.5, 2.4))
            process.kill()
        assert process.returncode == -signal.SIGKILL, "The run ended before it was killed"
        landed.append(log.read_text().count("\n") if log.exists() else 0)
    timed([*arguments, str(work / "killed")])
    weights = {(work / name / "model.safetensors").read_bytes() for name in ("unbroken", "killed")}
    return {"log_lines_at_each_kill": landed, "same_weights": len(weights) == 1}


def on_files(task: str, train: str, valid: str, *more: object) -> Callable[[Path, Path], dict[str, Any]]:
    return lambda data, work: timed(command(task, data / train, "--valid", data / valid, "--out", work / "out", *more))


RUNS: dict[str, Callable[[Path, Path], dict[str, Any]]] = {
    "classic": classic,
    "short": lambda data, work: timed(characters(data, work, "--max-seconds", SHORT_SECONDS, "--out", work / "out")),
    "long": lambda data, work: timed(characters(data, work, "--max-seconds", 295, "--out", work / "out")),
    "multi30k": on_files("translate", "multi30k/train.en", "multi30k/val.en", "--max-seconds", 1170),
    "sst2": on_files("classify", "sst2/train.tsv", "sst2/dev.tsv"),
    "wnut": on_files("entities", "wnut17/train.conll", "wnut17/dev.conll"),
    "splice": splice,
    "step": step,
    "kills": kills,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("runs", nargs="+", choices=RUNS)
    arguments = parser.parse_args()
    for name in arguments.runs:
        with tempfile.TemporaryDirectory() as work:
            print(name, json.dumps(RUNS[name](arguments.data, Path(work))), flush=True)


if __name__ == "__main__":
    main()
