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
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from benchmarks import training_peers
from benchmarks.process import measure

SHORT_SECONDS, KILLS = 7, 20
DISTILBERT = "distilbert/distilbert-base-uncased"
SMOLLM, SMALL_SMOLLM = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"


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


def learner_for(work: Path, **options: Any) -> tuple[Any, Any, Any]:
    """A run's objective, plan and learner."""
    from mirada.training.cluster import Cluster
    from mirada.training.learner import Learner
    from mirada.training.objectives import OBJECTIVES
    from mirada.training.plan import Plan
    from mirada.training.settings import Settings

    settings = Settings(options)
    (objective := OBJECTIVES[settings.task](settings)).prepare(work)
    return objective, (plan := Plan(objective)), Learner(objective, plan, Cluster(settings.hardware))


def take_step(learner: Any, number: int) -> None:
    learner.gradient(number)
    learner.optimiser.update(number, 0.1, learner.optimiser.gradient_norm())


def in_turns(sides: dict[str, Callable[[int], None]], warm_up: int, steps: int) -> dict[str, float]:
    """The mean seconds of each side's steps."""
    from mirada.machine import reusing_memory

    seconds: dict[str, list[float]] = {name: [] for name in sides}
    with reusing_memory():  # for all, though only Mirada does this by itself
        for number in range(warm_up + steps):
            for name, take in sides.items():
                started = time.perf_counter()
                take(number)
                seconds[name].append(time.perf_counter() - started)
    return {name: round(statistics.mean(times[warm_up:]), 3) for name, times in seconds.items()}


def step(data: Path, work: Path) -> dict[str, Any]:
    """Whole steps on the same batches of SST-2, with the defaults of each side."""
    objective, plan, learner = learner_for(work, task="classify", data=data / "sst2/train.tsv", model=DISTILBERT)
    their_step = training_peers.fine_tuner(DISTILBERT)

    def theirs(number: int) -> None:
        samples = [objective.train.draw(index, 0) for index in plan.batch_at(number)[1]]
        their_step([sample.inputs[0] for sample in samples], [int(sample.labels[0]) for sample in samples])

    means = in_turns({"mirada": partial(take_step, learner), "transformers": theirs}, warm_up=2, steps=10)
    return {"batch": plan.batch, **means, "ratio": round(means["transformers"] / means["mirada"], 2)}


def conversations(data: Path, work: Path) -> tuple[Path, Path]:
    """Runs of NTREX's news lines, to be put into Spanish, that make 506 to 514 tokens in the chat template."""
    from transformers import AutoTokenizer

    tokenizer, found, first, last = AutoTokenizer.from_pretrained(SMOLLM), list[str](), 0, 1
    sides = [(data / f"parallel/ntrex.{code}").read_text("utf-8").splitlines() for code in ("en", "es")]
    while len(found) < 40:
        english, spanish = ("\n".join(side[first:last]) for side in sides)
        turns = [("user", f"Translate into Spanish:\n{english}"), ("assistant", spanish)]
        messages = [{"role": role, "content": content} for role, content in turns]
        if (tokens := len(tokenizer.apply_chat_template(messages)["input_ids"])) < 506:
            last += 1
        elif tokens > 514:
            first, last = first + 1, first + 2
        else:
            found.append(json.dumps({"messages": messages}))
            first, last = last, last + 1
    (work / "train.jsonl").write_text("\n".join(found[:32]))
    (work / "valid.jsonl").write_text("\n".join(found[33::2]))  # from other articles
    return work / "train.jsonl", work / "valid.jsonl"


def lora_step(their_dtype: str, data: Path, work: Path) -> dict[str, Any]:
    """Whole steps of one conversation, on the same layers and at the same rank."""
    options = {"task": "chat", "data": conversations(data, work)[0], "model": SMOLLM, "lora": True, "batch_size": 1}
    sides: dict[str, Callable[[int], None]] = {}
    for precision in ("int8", "int4"):
        objective, plan, learner = learner_for(work, precision=precision, **options)
        sides[precision] = partial(take_step, learner)
    samples = [objective.train.draw(plan.batch_at(number)[1][0], 0) for number in range(4)]
    theirs = training_peers.lora_tuner(SMOLLM, objective.settings.lora_rank, their_dtype)
    sides["peft"] = lambda n: theirs(samples[n].inputs[0], samples[n].output_rows, samples[n].labels)
    means, tokens = in_turns(sides, warm_up=1, steps=3), statistics.mean(each.tokens for each in samples[1:])
    rates = {f"{name}_tokens_per_second": round(tokens / seconds, 1) for name, seconds in means.items()}
    return {"tokens": tokens, "learnt": statistics.mean(len(each.labels) for each in samples[1:]), **means, **rates}


def lora_run(precision: str, data: Path, work: Path) -> dict[str, Any]:
    """The peak is the whole process's resident memory, with its mapped weights."""
    train, valid = conversations(data, work)
    recipe = ("--adapter", "--precision", precision, "--steps", 10, "--batch-size", 1, "--learning-rate", 5e-4)
    places = ("--from", SMOLLM, "--valid", valid, "--out", work / "out")
    peak = measure(command("chat", train, *places, *recipe)).peak_bytes
    best = json.loads((work / "out/training.json").read_text())["best"]
    return {**best, "peak_gb": round(peak / 1e9, 2)}


def lora_start(data: Path, work: Path) -> dict[str, Any]:
    """The validation loss that `lora_run` starts from."""
    train, valid = conversations(data, work)
    learner = learner_for(work, task="chat", data=train, valid=valid, model=SMOLLM, lora=True, precision="int8")[2]
    return {"valid_loss": learner.validation_loss(lambda: None)}


def busy(data: Path, work: Path) -> dict[str, Any]:
    """Steps a second of the README's example, beside programs that each want a whole core."""
    from pydoc_data.topics import topics

    (work / "python.txt").write_text(" ".join(topics.values()), "utf-8")
    options = ("--layers", 2, "--width", 96, "--max-seconds", 6, "--hold-out", 0, "--overwrite")
    rates = {}
    for others in range(3):
        with ExitStack() as stack:
            for _ in range(others):
                other = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
                stack.callback(other.kill)
            result = timed(command("lm", work / "python.txt", "--out", work / "out", *options))
        rates[f"beside_{others}"] = round(result["steps"] / result["seconds"], 1)
    return rates


def kills(data: Path, work: Path) -> dict[str, Any]:
    options = ("--preset", "tiny", "--batch-size", 4, "--steps", 500, "--dropout", 0.1, "--validate-every", 25)
    train, _ = shakespeare(data, work)
    train.write_text(train.read_text()[:30_000])
    return killed(command("lm", train, *options, "--context", 32, "--save-every", 2), work, KILLS, 0.25)


def lora_kills(data: Path, work: Path) -> dict[str, Any]:
    options = ("--from", SMALL_SMOLLM, "--lora", "--precision", "int8", "--steps", 24, "--validate-every", 6)
    train, _ = shakespeare(data, work)
    train.write_text(train.read_text()[:4_000])
    return killed(command("lm", train, *options, "--batch-size", 1, "--context", 32, "--save-every", 2), work, 5, 3)


def killed(arguments: list[str], work: Path, count: int, longest: float) -> dict[str, Any]:
    """One run is killed again and again: mostly among its steps and checkpoints, and sometimes as it starts."""
    arguments = [*arguments, "--threads", "1", "--resume", "--out"]
    timed([*arguments, str(work / "unbroken")])
    draw, log, landed = random.Random(0), work / "killed/metrics.jsonl", []
    for kill in range(count):
        with subprocess.Popen([*arguments, str(work / "killed")], stderr=subprocess.PIPE, text=True) as process:
            assert process.stderr
            if kill % 5:
                next(line for line in process.stderr if line.startswith(("Training", "Fine-tuning")))
            time.sleep(draw.uniform(0, longest) if kill % 5 else draw.uniform(1.5, 2.4))
            process.kill()
        assert process.returncode == -signal.SIGKILL, "The run ended before it was killed"
        landed.append(log.read_text().count("\n") if log.exists() else 0)
    timed([*arguments, str(work / "killed")])
    weights = {next((work / name).glob("*model.safetensors")).read_bytes() for name in ("unbroken", "killed")}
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
    "lora_step": partial(lora_step, "float32"),
    "lora_step_bfloat16": partial(lora_step, "bfloat16"),  # only for a processor that has such arithmetic
    "lora_start": lora_start,
    **{f"lora_{precision}": partial(lora_run, precision) for precision in ("float32", "int8", "int4")},
    "busy": busy,
    "kills": kills,
    "lora_kills": lora_kills,
}


def _run(name: str, data: Path, work: Path) -> dict[str, Any]:
    return RUNS[name](data, work)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("runs", nargs="+", choices=RUNS)
    arguments = parser.parse_args()
    for name in arguments.runs:
        # Each in a process of its own, since a child's peak memory starts from its parent's.
        with tempfile.TemporaryDirectory() as work, ProcessPoolExecutor(1, get_context("spawn")) as pool:
            print(name, json.dumps(pool.submit(_run, name, arguments.data, Path(work)).result()), flush=True)


if __name__ == "__main__":
    main()
