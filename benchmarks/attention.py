"""Each kind of attention against PyTorch's, and a long prompt's memory against transformers'.

python -m benchmarks.attention speed      # at 16,384 tokens, against scaled_dot_product_attention
python -m benchmarks.attention growth     # from 4,096 to 32,768 tokens, without and with gradients
python -m benchmarks.attention long       # SmolLM2-135M on 8,000 tokens, each call in a new process; Linux only
"""

import argparse
import ctypes
import gc
import multiprocessing
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
import torch.nn.functional as F

import mirada
from benchmarks.report import table
from benchmarks.rows import SMOL
from mirada import nn
from mirada.comparing.measuring import peak_bytes

HEADS, SIZE = 8, 64
PEER = "scaled_dot_product_attention"
KINDS = {
    "tiled": partial(nn.attention, causal=True),
    "window 256": partial(nn.attention, causal=True, window=256),
    "window 256, 4 global tokens": partial(nn.attention, causal=True, window=256, global_tokens=4),
    "stride 8": partial(nn.attention, causal=True, stride=8),
    "linear": partial(nn.linear_attention, causal=True),
}
COMPARED_EVERY = 50  # positions; their logits are all that a process sends back


def call(attend: Callable, tokens: int, trains: bool = False) -> Callable[[], object]:
    inputs = [torch.randn(1, HEADS, tokens, SIZE, requires_grad=trains) for _ in "qkv"]
    return (lambda: torch.autograd.grad(attend(*inputs).sum(), inputs)) if trains else partial(attend, *inputs)


def interleaved(calls: list[Callable[[], object]], rounds: int) -> np.ndarray:
    """Seconds [call, round]"""
    times = np.zeros((len(calls), rounds))
    for turn in range(rounds):
        for number in range(len(calls))[:: -1 if turn % 2 else 1]:
            start = time.perf_counter()
            calls[number]()
            times[number, turn] = time.perf_counter() - start
    return times


def ratio(first: np.ndarray, second: np.ndarray) -> str:
    each = first / second
    return f"{median(each):.2f}× ({min(each):.2f}–{max(each):.2f})"


def speed(options: argparse.Namespace) -> str:
    kinds = {PEER: partial(F.scaled_dot_product_attention, is_causal=True), **KINDS}
    for attend in kinds.values():
        call(attend, 1024)()
    times = interleaved([call(attend, options.tokens or 16_384) for attend in kinds.values()], options.rounds)
    lines = [[name, f"{1000 * median(own):,.1f}", ratio(times[0], own)] for name, own in zip(kinds, times, strict=True)]
    return table(["Kind", "ms", "Speed over PyTorch's (range)"], lines)


def growth(options: argparse.Namespace) -> str:
    lines, longest = [], options.tokens or 32_768
    for trains in (False, True):
        for name, attend in KINDS.items():
            if name not in (options.kinds or KINDS):
                continue
            call(attend, 1024, trains)()
            calls = [call(attend, tokens, trains) for tokens in (longest // 8, longest)]
            memory = [f"{peak_bytes(each) / 1e6:,.0f}" for each in calls]
            short, long = interleaved(calls, 1 if name in ("tiled", "stride 8") else options.rounds)
            times = [f"{1000 * median(each):,.1f}" for each in (short, long)]
            lines.append([name, "yes" if trains else "no", *times, ratio(long, short), *memory])
    sizes = [f"{longest // 8:,}", f"{longest:,}"]
    return table(["Kind", "Gradients", *(f"ms at {n}" for n in sizes), "Growth", *(f"MB at {n}" for n in sizes)], lines)


def mirada_calls() -> dict[str, Callable]:
    model = mirada.load(SMOL, device="cpu")
    return {
        "next token": lambda ids: [label.score for label in model.next_tokens(ids, top=100)],
        "all logits": lambda ids: model.logits(ids)[::-COMPARED_EVERY].copy(),
        "perplexity": model.perplexity,
        "generate": lambda ids: model.generate(ids, max_new_tokens=8, min_new_tokens=8).token_ids,
    }


def transformers_calls() -> dict[str, Callable]:
    """Each with the settings that take the least memory."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32, attn_implementation="sdpa")

    def run(ids: list[int], **options: object):
        return model(torch.tensor([ids]), use_cache=False, **options)

    def generate(ids: list[int]) -> list[int]:
        return model.generate(torch.tensor([ids]), max_new_tokens=8, min_new_tokens=8)[0, len(ids) :].tolist()

    return {
        "next token": lambda ids: run(ids, logits_to_keep=1).logits[0, 0].softmax(0).topk(100).values.tolist(),
        "all logits": lambda ids: run(ids).logits[0].numpy()[::-COMPARED_EVERY].copy(),
        "perplexity": lambda ids: run(ids, labels=torch.tensor([ids])).loss.exp().item(),
        "generate": generate,
    }


def resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def read_prompt(load: Callable[[], dict[str, Callable]], name: str, ids: list[int]) -> tuple[np.ndarray, int, float]:
    """The result, the peak resident bytes above those of the loaded and warm model, and the seconds."""
    with torch.no_grad():
        work = load()[name]
        work(ids[:16])
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # or what loading left over would be used again unseen
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        before, start = resident("VmRSS"), time.perf_counter()
        result = work(ids)
        return np.array(result), resident("VmHWM") - before, time.perf_counter() - start


def long(options: argparse.Namespace) -> str:
    text = (options.text or Path(__file__).with_name("paragraphs.txt")).read_text(encoding="utf-8")
    ids = np.resize(mirada.load(SMOL).tokenizer.encode(text[:200_000]), options.tokens or 8000).tolist()
    lines = []
    for name in options.calls.split(","):
        found = []
        for load in (mirada_calls, transformers_calls):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                found.append(pool.submit(read_prompt, load, name, ids).result())
        (ours, our_bytes, our_time), (theirs, their_bytes, their_time) = found
        memory = [f"{our_bytes / 1e6:,.0f}", f"{their_bytes / 1e6:,.0f}", f"{our_bytes / their_bytes:.2f}"]
        lines.append([name, *memory, f"{our_time:.1f}", f"{their_time:.1f}", f"{np.abs(ours - theirs).max():.1e}"])
    header = ["Call", "Mirada, MB", "transformers, MB", "Share", "Mirada, s", "transformers, s", "Largest difference"]
    return table(header, lines)


def main() -> None:
    parts = {"speed": speed, "growth": growth, "long": long}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--tokens", type=int, help="the longest length")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, help="for growth")
    parser.add_argument("--text", type=Path, help="for long: a file for the prompt, repeated if it is too short")
    parser.add_argument("--calls", default="next token,all logits,perplexity,generate", help="for long")
    options = parser.parse_args()
    print(parts[options.part](options))


if __name__ == "__main__":
    main()
