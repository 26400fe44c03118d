"""Measure whole processes: peak memory, compilation and the time from command to exit."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks.places import PEER_PYTHON, checkpoint
from benchmarks.report import table
from benchmarks.rows import GPT2, SAMPLED, SMOL

PROMPT = "The lighthouse keeper climbed the stairs and"
MIRADA = Path(sys.executable).with_name("mirada")
GENERATE = [MIRADA, "generate", "-m", GPT2, "--max-new-tokens", "20", PROMPT]
PIPELINE = (
    f"from transformers import pipeline; generator = pipeline('text-generation', {GPT2!r});"
    f"print(generator({PROMPT!r}, max_new_tokens=20, do_sample=False)[0]['generated_text'])"
)
MODES = {
    "float32, speculate on": ("float32", {}),
    "float32, speculate off": ("float32", {"speculate": False}),
    "int8": ("int8", {}),
}


class Failed(Exception):
    pass


@dataclass(frozen=True)
class Finished:
    seconds: float
    peak_bytes: int
    compiled: bool


def measure(command: list, **environment: str) -> Finished:
    with tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=errors,
            env=os.environ | environment | {"HF_HUB_OFFLINE": "1"},  # or the pipeline waits for the Hub
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        errors.seek(0)
        said = errors.read().strip()
    if process.returncode:
        raise Failed(said.splitlines()[-1] if said else f"exit status {process.returncode}")
    return Finished(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), "Compiling" in said)


def memory() -> str:
    lines = []
    for model in (GPT2, SMOL):
        weights = (checkpoint(model) / "model.safetensors").stat().st_size / 1e6
        for mode, (precision, drafting) in MODES.items():
            options = SAMPLED | drafting | {"min_new_tokens": 128, "max_new_tokens": 128, "seed": 0}
            # Twice, since a draft may be built only once the first text is under way.
            script = f"import mirada; model = mirada.load({model!r}, precision={precision!r}, device='cpu')"
            command = [sys.executable, "-c", script + 2 * f"; model.generate({PROMPT!r}, **{options!r})"]
            try:
                run = measure(command)
                peak = (measure(command) if run.compiled else run).peak_bytes / 1e6
                cells = [f"{peak:,.0f}", f"{(peak - 400) / weights:.2f}"]
            except Failed as error:
                cells = [f"unavailable ({error})", "–"]
            lines.append([model, mode, f"{weights:,.0f}", *cells])
    return table(["Model", "Mode", "Checkpoint, MB", "Peak resident, MB", "(Peak − 400 MB) / checkpoint"], lines)


def compilation() -> str:
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        for name in ("first, with an empty cache", "second"):
            before = _kernels(folder)
            run = measure(GENERATE, MIRADA_CACHE=folder)
            lines.append(
                [name, f"{run.seconds:.1f}", str(len(_kernels(folder) - before)), "yes" if run.compiled else "no"]
            )
    return table(["`mirada generate` process", "Seconds", "Kernels written", "Compiler ran"], lines)


def _kernels(folder: str) -> set[tuple[Path, int]]:
    return {(file, file.stat().st_mtime_ns) for file in Path(folder).rglob("*.nbc")}


def start(rounds: int = 3) -> str:
    commands = {"`mirada generate`, gpt2, 20 tokens": GENERATE, "`mirada --help`": [MIRADA, "--help"]}
    peer = "transformers pipeline, the same"
    if PEER_PYTHON.exists():
        commands[peer] = [PEER_PYTHON, "-c", PIPELINE]
    # The first round only fills the caches.
    rounds_seconds = [[measure(command).seconds for command in commands.values()] for _ in range(rounds + 1)][1:]
    lines = [
        [name, f"{median(seconds):.2f} ({min(seconds):.2f}–{max(seconds):.2f})"]
        for name, seconds in zip(commands, zip(*rounds_seconds, strict=True), strict=True)
    ]
    if peer in commands:
        lines.append(
            ["Mirada's time over the pipeline's", f"{median(each[0] / each[-1] for each in rounds_seconds):.2f}×"]
        )
    else:
        lines.append([peer, "not installed; run `make -C benchmarks`"])
    return table(["Command", "Seconds (range)"], lines)


def main() -> None:
    parts = {"memory": memory, "compilation": compilation, "start": start}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.process", description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    checkpoint(GPT2)  # downloads it if need be, since the processes run offline
    for name in [only] if only else parts:
        try:
            print(parts[name](), end="\n\n", flush=True)
        except Failed as error:
            print(f"{name}: unavailable ({error})\n")


if __name__ == "__main__":
    main()
