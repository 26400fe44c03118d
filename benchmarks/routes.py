"""Time of every route of `mirada serve`: its first request, a tiny one, a usual one, and ten times that.

The routes that chat or tokenize go to SmolLM2-135M-Instruct in int8. The others, but for rerank, go to the tests'
tiny checkpoints, so that they show the server's own cost for each input. Its processor time is in brackets.
"""

import argparse
import asyncio
import base64
import io
import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import psutil
from PIL import Image

from benchmarks.commands import RANKER, running_text, sentences, tiny_checkpoint
from benchmarks.report import table
from benchmarks.rows import SMOL
from benchmarks.servers import MIRADA, Server, started

HUB_MODELS = {"chat": f"{SMOL}-Instruct", "ranker": RANKER}
TEXTS, SHORT = sentences(), {"max_new_tokens": 8, "temperature": 0}
CHAT = "/v1/chat/completions"


class Route(NamedTuple):
    path: str
    model: str  # one of HUB_MODELS, or a tiny checkpoint
    body: Callable[[int], dict[str, Any]]  # for a size
    usual: int
    unit: str


def texts(count: int) -> list[str]:
    return list(itertools.islice(TEXTS, count))


def turns(count: int) -> list[dict[str, str]]:
    return [{"role": ("assistant", "user")[(count - at) % 2], "content": text} for at, text in enumerate(texts(count))]


def fields(count: int) -> dict[str, Any]:
    return {"type": "object", "properties": {f"field_{n}": {"type": "string"} for n in range(count)}}


def calling(count: int) -> dict[str, Any]:
    tools = [{"name": f"tool_{n}", "description": text, "parameters": fields(2)} for n, text in enumerate(texts(count))]
    return {"messages": turns(1), "tools": tools, "tool_choice": "required", **SHORT}


def writing(count: int) -> dict[str, Any]:
    return {"messages": turns(1), "min_new_tokens": count, "max_new_tokens": count, "temperature": 0, "stream": True}


def pictures(count: int) -> dict[str, Any]:
    Image.effect_mandelbrot((1024, 768), (-2, -1, 1, 1), 50).convert("RGB").save(file := io.BytesIO(), "JPEG")
    return {"input": [{"image": base64.b64encode(file.getvalue()).decode()}] * count}


def inputs(**others: Any) -> Callable[[int], dict[str, Any]]:
    return lambda count: {"input": texts(count), **others}


ROUTES = {
    "chat": Route(CHAT, "chat", lambda n: {"messages": turns(n), **SHORT}, 5, "messages"),
    "chat, streamed": Route(CHAT, "chat", writing, 30, "tokens"),
    "chat, logprobs": Route(CHAT, "chat", lambda n: writing(n) | {"logprobs": True, "top_logprobs": 20}, 30, "tokens"),
    "chat, schema": Route(CHAT, "chat", lambda n: {"messages": turns(1), "schema": fields(n), **SHORT}, 5, "fields"),
    "chat, tools": Route(CHAT, "chat", calling, 3, "tools"),
    "responses": Route("/v1/responses", "chat", lambda n: {"input": turns(n), **SHORT}, 5, "messages"),
    "completions": Route("/v1/completions", "llama", lambda n: {"prompt": texts(n), **SHORT}, 32, "prompts"),
    "completions, echo": Route(
        "/v1/completions", "llama", lambda n: {"prompt": texts(n), "echo": True, "logprobs": 1, **SHORT}, 32, "prompts"
    ),
    "tokenize": Route("/tokenize", "chat", lambda n: {"prompt": running_text(n)}, 10_000, "words"),
    "tokenize, chat": Route("/tokenize", "chat", lambda n: {"messages": turns(n)}, 100, "messages"),
    "detokenize": Route("/detokenize", "chat", lambda n: {"tokens": [50 + at % 999 for at in range(n)]}, 10_000, "ids"),
    "embeddings": Route("/v1/embeddings", "bert", inputs(), 200, "texts"),
    "rerank": Route("/v1/rerank", "ranker", lambda n: {"query": "Who?", "documents": texts(n)}, 30, "documents"),
    "translate": Route("/v1/translate", "marian", inputs(**SHORT), 32, "texts"),
    "summarize": Route("/v1/summarize", "bart", lambda n: {"input": running_text(n), **SHORT}, 1000, "words"),
    "classify": Route("/v1/classify", "bert-sequence", inputs(), 200, "texts"),
    "classify, labels": Route("/v1/classify", "xlm-roberta-sequence", inputs(labels=["a", "b", "c"]), 50, "texts"),
    "entities": Route("/v1/entities", "bert-tokens", inputs(), 100, "texts"),
    "answer": Route(
        "/v1/answer", "bert-span", lambda n: {"question": "Who?", "context": running_text(n)}, 2000, "words"
    ),
    "fill-mask": Route(
        "/v1/fill-mask", "bert-words", lambda n: {"input": [f"{text} <mask>" for text in texts(n)]}, 100, "texts"
    ),
    "detect": Route("/v1/detect", "detr", pictures, 4, "pictures"),
}
PAGES = ("/health", "/v1/models", "/metrics", "/openapi.json", "/docs")


def cell(server: Server, ask: Callable[[], tuple[int, bytes]]) -> str:
    def clocks() -> tuple[float, float]:
        return time.perf_counter(), sum(psutil.Process(server.process.pid).cpu_times()[:2])

    start, (status, content), end = clocks(), ask(), clocks()
    wall, processor = (1000 * (after - before) for before, after in zip(start, end, strict=True))
    return f"{wall:,.0f} ms ({processor:,.0f})" if status == 200 else f"failed ({content.decode()[:200]})"


def post(server: Server, route: Route, size: int) -> str:
    body = route.body(size) | {"model": route.model}
    return cell(server, lambda: asyncio.run(server.ask(route.path, body)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.routes", description=__doc__)
    parser.add_argument("only", nargs="*", metavar="ROW", help=f"by default all: {'; '.join(ROUTES)}")
    only = parser.parse_args().only
    if unknown := set(only) - set(ROUTES):
        parser.error(f"there is no row {min(unknown)!r}")
    flags = ["--precision", "int8"]
    for name in dict.fromkeys(ROUTES[row].model for row in only or ROUTES):
        flags += ["--model", HUB_MODELS.get(name) or str(tiny_checkpoint(name)), "--alias", name]
    print(table(["Route", "Usual size", "First request", "Tiny input", "Usual input", "Ten times that"], []))
    with started([*MIRADA, *flags], "routes") as server:
        for name in only or ROUTES:
            route = ROUTES[name]
            cells = [post(server, route, size) for size in (1, 1, route.usual, 10 * route.usual)]
            print(f"| {' | '.join([name, f'{route.usual:,} {route.unit}', *cells])} |", flush=True)
        for path in () if only else PAGES:
            cells = [cell(server, lambda path=path: (200, server.get(path).encode())) for _ in range(2)]
            print(f"| {' | '.join([path, '–', *cells, '–', '–'])} |")


if __name__ == "__main__":
    main()
