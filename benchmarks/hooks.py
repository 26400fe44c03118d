"""What one hook costs GPT-2's decoding: the figures of docs/hooks.md. python -m benchmarks.hooks --data DATA"""

import argparse
import time
from contextlib import nullcontext
from pathlib import Path
from statistics import median

import torch

import mirada
from benchmarks.inputs import Inputs
from benchmarks.rows import ROWS

ROW, ROUNDS = ROWS["gpt2"], 9
DIRECTION = 0.1 * torch.randn(768, generator=torch.Generator().manual_seed(0))
HOOKS = {"none": None, "reads": [].append, "adds a vector": lambda x: x + DIRECTION}


def seconds(model: mirada.Model, hook: object, prompt: list[int], **options: object) -> float:
    with model.hook("decoder.blocks.5.feed_forward", hook) if hook else nullcontext():
        start = time.perf_counter()
        model.generate(prompt, min_new_tokens=ROW.new_tokens, max_new_tokens=ROW.new_tokens, **ROW.options, **options)
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    inputs = Inputs(parser.parse_args().data)
    print("| Model | Tokens/s with no hook | A hook that reads | One that adds a vector |\n|---|---|---|---|")
    for precision, speculate in (("float32", True), ("float32", False), ("int8", True)):
        model, times = mirada.load(ROW.model, precision=precision, device="cpu"), {name: [] for name in HOOKS}
        for seed in range(ROUNDS + 1):  # the first compiles
            for name in HOOKS if seed % 2 else reversed(HOOKS):
                prompt = inputs.draw(ROW, seed)[0]
                times[name].append(seconds(model, HOOKS[name], prompt, seed=seed, speculate=speculate))
        plain, *hooked = (each[1:] for each in times.values())
        shares = " | ".join(f"{median(a / b for a, b in zip(plain, each, strict=True)):.0%}" for each in hooked)
        title = precision + ", `speculate=False`" * (not speculate)
        print(f"| {title} | {ROW.new_tokens / median(plain):.0f} | {shares} |")


if __name__ == "__main__":
    main()
