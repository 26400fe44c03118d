"""A long mixed load on a server, with hang-ups and bad bodies among the requests."""

import asyncio
import json
import random
from collections import Counter
from typing import Any

import psutil

from benchmarks.servers import Server

CLIENTS, STAGES, SLACK = 16, 5, 1.03
BAD_BODIES = [
    b"{",
    b"\xff\xfe",
    b"[" * 5000,
    b'{"prompt": "\\ud800"}',
    b'{"model": "./another"}',
    b'{"prompt": [99999999]}',
    b'{"num_beams": 1000}',
    b'{"temperature": NaN}',
    b'{"schema": {"type": "kettle"}}',
    json.dumps({"prompt": "word " * 9000}).encode(),
]


def request(chance: random.Random, sentences: list[str]) -> tuple[str, Any]:
    text = f"{chance.randrange(10**6)} {chance.choice(sentences)[:60]}"
    writing = {"max_tokens": chance.randint(1, 12), "stream": chance.random() < 0.5}
    writing |= chance.choice([{}, {"temperature": 1}, {"n": 2}, {"num_beams": 2}, {"schema": {"type": "object"}}])
    return chance.choice(
        [
            ("completions", {"prompt": text, **writing}),
            ("completions", {"prompt": text, "echo": True, "logprobs": 2, "max_tokens": 0}),
            ("chat/completions", {"messages": [{"role": "user", "content": text}], **writing}),
            ("embeddings", {"model": "minilm", "input": [text] * chance.randint(1, 4)}),
            ("translate", {"model": "t5", "input": text, "source": "en", "target": "de", "max_new_tokens": 6}),
            ("summarize", {"model": "t5", "input": text, "min_length": 1, "max_new_tokens": 6, "num_beams": 1}),
            ("classify", {"model": "sst2", "input": text}),
            ("entities", {"model": "ner", "input": text}),
            ("answer", {"model": "squad", "question": "What?", "context": text}),
            ("fill-mask", {"model": "masks", "input": text + " [MASK]."}),
        ]
    )


async def hang_up(server: Server, chance: random.Random) -> None:
    """On work that would take a minute: at once, a little later, or after the first token."""
    stream = chance.random() < 0.5
    body = {"prompt": str(chance.random()), "min_new_tokens": 4000, "max_tokens": 4000, "stream": stream}
    async with server.posted("/v1/completions", body) as reader:
        await (reader.readuntil(b"data: ") if stream else asyncio.sleep(chance.choice([0, 0.02, 0.2])))


async def stage(server: Server, sentences: list[str], count: int, chance: random.Random) -> Counter[Any]:
    outcomes, waiting = Counter[Any](), iter(range(count))

    async def client() -> None:
        for _ in waiting:
            if (draw := chance.random()) < 0.1:
                await hang_up(server, chance)
                outcomes["hung up"] += 1
                continue
            route, body = ("completions", chance.choice(BAD_BODIES)) if draw < 0.25 else request(chance, sentences)
            status, content = await server.ask(f"/v1/{route}", body)
            assert status // 100 == (4 if draw < 0.25 else 2), (route, body, content)
            assert b'data: {"error"' not in content, content
            outcomes[status] += 1

    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return outcomes


async def steps_after_hang_up(server: Server) -> float:
    """Sixteen streams end at once. The count starts just before, so it is an upper bound."""
    body = {"prompt": "One", "min_new_tokens": 4000, "max_tokens": 4000, "stream": True}
    writing, leave = asyncio.Barrier(CLIENTS + 1), asyncio.Event()

    async def client() -> None:
        async with server.posted("/v1/completions", body) as reader:
            await reader.readuntil(b"data: ")
            await writing.wait()
            await leave.wait()

    clients = asyncio.gather(*(client() for _ in range(CLIENTS)))
    await writing.wait()
    before = server.metric("mirada_steps_total")
    leave.set()
    await clients
    await asyncio.sleep(1)
    return server.metric("mirada_steps_total") - before


def soak(server: Server, sentences: list[str], count: int) -> None:
    chance, outcomes, megabytes = random.Random(0), Counter[Any](), []
    for _ in range(STAGES):
        outcomes += asyncio.run(stage(server, sentences, count // STAGES, chance))
        megabytes.append(round(psutil.Process(server.process.pid).memory_info().rss / 1e6))
        print(f"  {outcomes.total()} requests: {dict(outcomes)}; {megabytes[-1]} MB", flush=True)
    steps, left = asyncio.run(steps_after_hang_up(server)), server.metric("mirada_prompts")
    print(f"  {steps:.0f} steps after {CLIENTS} clients hung up; {left:.0f} prompts left running or waiting")
    assert not left and not server.metric("mirada_requests_total", status="500")
    assert megabytes[-1] <= SLACK * megabytes[1]
