"""The process that holds one engine: it loads once, then does one timed run for each request on its pipe."""

import os
import pickle
import sys
import time
import traceback
from collections.abc import Callable
from importlib import import_module
from typing import Any

from benchmarks.rows import Row


def run(engine: Any, row: Row, inputs: list[Any], seed: int) -> tuple[float, list[Any]]:
    """The seconds taken, and an output for each input."""
    arrivals: list[float] = []
    on_token = (lambda: arrivals.append(time.perf_counter())) if row.decoding_only else None
    arguments = {
        "generate": (row.new_tokens, row.options, seed, on_token),
        "translate": (row.options,),
        "summarize": (row.new_tokens, row.options),
    }.get(row.task, ())
    if row.task == "classify":
        inputs = list(map(import_module("PIL.Image").fromarray, inputs))
    calls = [[each] for each in inputs] if row.one_at_a_time else [inputs]
    method = getattr(engine, row.task)

    start = time.perf_counter()
    results = [method(call, *arguments) for call in calls]
    seconds = time.perf_counter() - (arrivals[0] if arrivals else start)

    outputs = [output for result in results for output in result]
    if row.task == "generate" and [len(ids) for ids in outputs] != [row.new_tokens] * len(inputs):
        raise RuntimeError(f"made {[len(ids) for ids in outputs]} tokens, not {row.new_tokens} for each prompt")
    return seconds, outputs


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # engines print, and that must not reach the pipe

    def reply(work: Callable[..., Any], *arguments: Any) -> None:
        try:
            answer = (None, work(*arguments))
        except Exception as error:
            traceback.print_exc()
            answer = (f"{type(error).__name__}: {error}", None)
        pickle.dump(answer, replies)
        replies.flush()

    def load(module: str, row: Row, threads: int, settings: dict[str, Any]) -> None:
        loaded.append(import_module(f"benchmarks.engines.{module}").Engine(row, threads, **settings))

    loaded: list[Any] = []
    reply(load, *pickle.load(sys.stdin.buffer))
    while loaded and sys.stdin.buffer.peek(1):
        reply(run, loaded[0], *pickle.load(sys.stdin.buffer))


if __name__ == "__main__":
    main()
