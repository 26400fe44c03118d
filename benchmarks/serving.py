"""`mirada serve` against llama-server with many streaming clients, and against the library with one."""

import argparse
import asyncio
import itertools
import json
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.inputs import Inputs
from benchmarks.places import CACHE
from benchmarks.rows import SAMPLED, SMOL, Row
from benchmarks.servers import MIRADA, Server, started
from mirada.machine import usable_cores

# Weights and cache. As in the other benchmarks, int8 meets the peer's best mode of 8 or 16 bits.
MODES = {"float32": [("f32", "f32")], "int8": [("q8_0", "f16"), ("f16", "f16")]}
SWITCHES = [("--flash-attn=on", "--flash-attn=off"), ("--no-kv-unified", "--kv-unified")]

Asking = Callable[[Row], dict[str, Any]]


class Timing(NamedTuple):
    rate: float  # new tokens a second, with the time for the prompts
    first_token: float  # seconds, at the median
    slowest_first_token: float


def for_mirada(row: Row) -> dict[str, Any]:
    return {"min_new_tokens": row.new_tokens}


def for_llama(row: Row) -> dict[str, Any]:
    return {"ignore_eos": True, "samplers": ["top_k", "temperature"]}


async def load(server: Server, asking: Asking, row: Row, prompts: list[list[int]], clients: int) -> Timing:
    """Each client sends its next request when its last has ended."""
    waiting, firsts = iter(enumerate(prompts)), []
    body = {"max_tokens": row.new_tokens, "top_k": SAMPLED["top_k"], "temperature": SAMPLED["temperature"]}
    body |= {"stream": True, "stream_options": {"include_usage": True}, **asking(row)}

    async def client() -> None:
        for seed, prompt in waiting:
            sent = time.perf_counter()
            async with server.posted("/v1/completions", body | {"prompt": prompt, "seed": seed}) as reader:
                await reader.readuntil(b"data: ")
                firsts.append(time.perf_counter() - sent)
                events = await reader.readuntil(b"data: [DONE]")
            assert f'"completion_tokens":{row.new_tokens},'.encode() in events, events[-500:]

    began = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    return Timing(row.units / (time.perf_counter() - began), statistics.median(firsts), max(firsts))


def llama_command(program: Path, row: Row, clients: int, threads: int, settings: list[str]) -> list[Any]:
    weights, cache, *switches = settings
    file = CACHE / row.model.replace("/", "--") / f"gguf-{weights}" / "model.gguf"
    if not file.exists():
        raise SystemExit(f"{file} is missing; `python -m benchmarks --rows smol --peers llama.cpp --tune` makes it")
    context = clients * max(256, row.prompt_tokens + row.new_tokens + 1)
    command = [program, "--model", file, "--host", "127.0.0.1", "--offline", "--load-mode", "none", "--cache-ram", 0]
    command += ["--parallel", clients, "--ctx-size", context, "--threads", threads, "--threads-http", clients + 2]
    return [*command, "-ctk", cache, "-ctv", cache, *(word for each in switches for word in each.split("="))]


def tuned(arguments: argparse.Namespace, row: Row, inputs: Inputs, precision: str) -> list[str]:
    """The fastest of llama-server's settings, kept for later runs. Shorter texts would rank them differently."""
    record = CACHE / f"llama-server.{precision}.{arguments.clients}.{arguments.threads}.json"
    if arguments.tune or not record.exists():
        rates = {}
        for mode, *switches in itertools.product(MODES[precision], *SWITCHES):
            settings = (*mode, *switches)
            command = llama_command(arguments.llama_server, row, arguments.clients, arguments.threads, list(settings))
            with started(command, "llama-server") as server:
                rates[settings] = asyncio.run(load(server, for_llama, row, inputs.draw(row, 0), arguments.clients)).rate
            print(f"  {' '.join(settings)}: {rates[settings]:.0f} tokens/s", flush=True)
        record.write_text(json.dumps(max(rates, key=rates.__getitem__)))
    return json.loads(record.read_text())


def race(runs: dict[str, Callable[[Row, list[Any]], Timing]], row: Row, inputs: Inputs, rounds: int) -> None:
    """The first is ours. All get the same new prompts in each round, in alternating order."""
    timings: dict[str, list[Timing]] = {name: [] for name in runs}
    warming = replace(row, new_tokens=8 if row.count > 2 else 64, prompt_tokens=8)
    for run in runs.values():
        run(warming, inputs.draw(warming, -1))
    drawn = inputs.draw(replace(row, count=row.count * rounds), 1)  # all at once, so that no prompt is cached
    for number in range(rounds):
        for name in list(runs)[:: -1 if number % 2 else 1]:
            timings[name].append(runs[name](row, drawn[number::rounds]))
    ours = next(iter(timings.values()))
    for name, found in timings.items():
        rate, first, slowest = map(statistics.median, zip(*found, strict=True))
        ratios = [mine.rate / theirs.rate for mine, theirs in zip(ours, found, strict=True)]
        against = f"; ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})" * (
            found is not ours
        )
        print(f"  {name}: {rate:.0f} tokens/s, first token {first * 1e3:.0f} ms (slowest {slowest * 1e3:.0f}){against}")


def through(server: Server, asking: Asking, clients: int) -> Callable[[Row, list[Any]], Timing]:
    return lambda row, prompts: asyncio.run(load(server, asking, row, prompts, clients))


def library(precision: str, threads: int) -> Callable[[Row, list[Any]], Timing]:
    import mirada

    model = mirada.load(SMOL, precision=precision, device="cpu", threads=threads)

    def run(row: Row, prompts: list[Any]) -> Timing:
        lengths = {"min_new_tokens": row.new_tokens, "max_new_tokens": row.new_tokens}
        began, firsts = time.perf_counter(), []
        for seed, prompt in enumerate(prompts):
            sent, stream = time.perf_counter(), model.stream(prompt, seed=seed, **SAMPLED, **lengths)
            firsts.append([time.perf_counter() - sent for _ in stream][0])  # noqa: RUF015 (the stream must run out)
        return Timing(row.units / (time.perf_counter() - began), statistics.median(firsts), max(firsts))

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", type=Path, help="the program; without it, Mirada runs alone")
    parser.add_argument("--tune", action="store_true", help="race llama-server's settings again")
    parser.add_argument("--only", choices=["many", "one"])
    parser.add_argument("--precision", choices=list(MODES))
    parser.add_argument("--data", type=Path)
    defaults = {"clients": 16, "requests": 1, "prompt-tokens": 32, "new-tokens": 128, "rounds": 3}
    for name, default in (defaults | {"threads": usable_cores()}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    clients, threads, inputs = arguments.clients, arguments.threads, Inputs(arguments.data)
    row = Row(
        "serving", "", SMOL, "generate", clients * arguments.requests, arguments.prompt_tokens, arguments.new_tokens
    )
    for precision in [arguments.precision] if arguments.precision else MODES:
        settings = arguments.llama_server and tuned(arguments, row, inputs, precision)
        serving = [*MIRADA, "-m", SMOL, "--precision", precision, "--threads", threads]
        if arguments.only != "one":
            print(f"{precision}, {clients} clients", flush=True)
            with started(serving, "mirada-serve") as ours, ExitStack() as stack:
                runs = {"mirada serve": through(ours, for_mirada, clients)}
                if settings:
                    command = llama_command(arguments.llama_server, row, clients, threads, settings)
                    peer = stack.enter_context(started(command, "llama-server"))
                    runs[f"llama-server {' '.join(settings)}"] = through(peer, for_llama, clients)
                race(runs, row, inputs, arguments.rounds)
        if arguments.only != "many":
            print(f"{precision}, one client", flush=True)
            with started(serving, "mirada-serve") as ours:  # a new one, with no prompt cached
                runs = {"mirada serve": through(ours, for_mirada, 1), "the library": library(precision, threads)}
                race(runs, replace(row, count=1), inputs, 3 * arguments.rounds)


if __name__ == "__main__":
    main()
