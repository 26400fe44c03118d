"""Chat models of 1 to 3 billion parameters, against llama.cpp and its fork ik_llama.cpp.

python -m benchmarks.real_size --data DATA [--ik FOLDER] [--rows int4,int8]
"""

import argparse
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import mirada
from benchmarks.__main__ import some_of
from benchmarks.inputs import Inputs
from benchmarks.llama_programs import PROGRAMS, LlamaServer, ask_together, gguf_file
from benchmarks.parity import table
from benchmarks.rows import Row
from benchmarks.sanity import repeated_share
from benchmarks.servers import MIRADA, Server, started
from mirada.machine import usable_cores

SMOL2, SMOL3 = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM3-3B"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
RELATIVES = {SMOL2: "HuggingFaceTB/SmolLM2-135M-Instruct"}
QUESTIONS = Path(__file__).with_name("chat_prompts.txt").read_text("utf-8").splitlines()
SAMPLING = {"temperature": 0.7, "top_k": 40}
NEW_TOKENS, UNDRAFTED_TOKENS = 128, 32  # without drafts, the rate doesn't depend on the text
ONE_LETTER = {"logit_bias": [["a", 1000]]}  # for such a text, since the fork's server fails on half a character
ALOUD = {"template": {"enable_thinking": False}}  # a stream doesn't show when a token of reasoning arrives
QUESTIONS_IN_A_ROUND = 2
PEERS = ["llama.cpp", "ik_llama.cpp", "llama.cpp drafting"]
DRAFTING = [f"--spec-draft-n-max {most} --spec-draft-p-min {least}" for most, least in ((3, 0), (2, 0), (6, 0.6))]

Chat = list[dict[str, str]]
Engine = Callable[[list[Chat], int], float]  # from chats and a seed to tokens a second


@dataclass(frozen=True)
class Work:
    title: str
    model: str
    theirs: str
    ours: str | None  # a precision, or None for their file
    passage: int = 0  # tokens of text before the question
    writes: bool = True  # otherwise the prompt is what is timed
    clients: int = 1
    draft: str = "auto"


WORK = {
    "int4": Work("SmolLM2-1.7B, writing", SMOL2, "Q4_K_M", "int4"),
    "gguf": Work("SmolLM2-1.7B, writing", SMOL2, "Q4_K_M", None),
    "int8": Work("SmolLM2-1.7B, writing", SMOL2, "Q8_0", "int8"),
    "float32": Work("SmolLM2-1.7B, writing", SMOL2, "F16", "float32"),
    "long": Work("SmolLM2-1.7B, after 4,096 tokens", SMOL2, "Q8_0", "int8", 4096),
    "clients": Work("SmolLM2-1.7B, four clients", SMOL2, "Q4_K_M", "int4", clients=4),
    "prompt-int4": Work("SmolLM2-1.7B, a 512-token prompt", SMOL2, "Q4_K_M", "int4", 512, False),
    "prompt-gguf": Work("SmolLM2-1.7B, a 512-token prompt", SMOL2, "Q4_K_M", None, 512, False),
    "prompt-int8": Work("SmolLM2-1.7B, a 512-token prompt", SMOL2, "Q8_0", "int8", 512, False),
    "moe-int4": Work("Granite MoE, writing", GRANITE, "Q4_K_M", "int4"),
    "moe-int8": Work("Granite MoE, writing", GRANITE, "Q8_0", "int8"),
    "moe-prompt": Work("Granite MoE, a 512-token prompt", GRANITE, "Q8_0", "int8", 512, False),
    "smol3": Work("SmolLM3-3B, writing", SMOL3, "Q4_K_M", "int4"),
    "own-copy": Work("SmolLM2-1.7B, drafting with its copy in int4", SMOL2, "Q8_0", "int8", draft="int4"),
}


class Race:
    def __init__(self, work: Work, asked: argparse.Namespace) -> None:
        self.work, self.asked, self.file = work, asked, gguf_file(work.model, work.theirs)
        self.written: list[list[int]] = []
        self.model = mirada.load(
            work.model if work.ours else self.file,
            precision=work.ours or "float32",
            threads=asked.threads,
            draft=work.draft,
        )

    def rates(self) -> dict[str, list[float]]:
        """The first round is for warming up. In each, all get the same chats, in alternating order."""
        with ExitStack() as stack:
            engines = self._ours(stack) | self._peers(stack)
            rates: dict[str, list[float]] = {name: [] for name in engines}
            for number in range(self.asked.rounds + 1):
                for name in list(engines)[:: -1 if number % 2 else 1]:
                    rates[name].append(engines[name](self._chats(number), number))
        return {name: each[1:] for name, each in rates.items()}

    def _chats(self, number: int) -> list[Chat]:
        """A long context stays the same, so that each engine reads it once."""
        work, count = self.work, max(self.work.clients, QUESTIONS_IN_A_ROUND if self.work.writes and number else 1)
        text, row = "", Row("", "", work.model, "summarize", prompt_tokens=work.passage)
        if work.passage:
            text = Inputs(self.asked.data).draw(row, 0 if work.writes else number)[0]
        questions = (QUESTIONS[(number * count + i) % len(QUESTIONS)] for i in range(count))
        return [
            [{"role": "user", "content": f"{text}\n\n{each}".strip() if work.writes else text}] for each in questions
        ]

    def _ours(self, stack: ExitStack) -> dict[str, Engine]:
        work = self.work
        if work.clients > 1:
            command = [*MIRADA, "-m", work.model, "--precision", work.ours, "--threads", self.asked.threads]
            return {"Mirada": partial(self._served, stack.enter_context(started(command, "mirada-serve")))}
        if not work.writes:
            return {"Mirada": self._read}
        return {"Mirada": partial(self._write, True), "No drafting": partial(self._write, False)}

    def _peers(self, stack: ExitStack) -> dict[str, Engine]:
        work, asked = self.work, self.asked
        options = ["--model", self.file, "--threads", asked.threads, "--parallel", work.clients, "--cache-ram", 0]
        options += ["--ctx-size", work.passage + 1024 * work.clients]
        own, flash = [*options, "--offline", "--load-mode", "none"], ["--flash-attn on", "--flash-attn off"]
        peers = {"llama.cpp": (LlamaServer("llama.cpp", asked.llama, own, flash), False)}
        if asked.ik:
            peers["ik_llama.cpp"] = LlamaServer("ik_llama.cpp", asked.ik, options, ["-rtr -fa on", "-fa on"]), False
        if work.writes and work.model in RELATIVES and work.draft == "auto":
            draft = ["--spec-type", "draft-simple", "--model-draft", gguf_file(RELATIVES[work.model], "Q8_0")]
            peers["llama.cpp drafting"] = LlamaServer("llama.cpp drafting", asked.llama, own + draft, DRAFTING), True
        engines = {}
        for name in (name for name in asked.peers if name in peers):
            peer, drafts = peers[name]
            run = self._served if work.clients > 1 else partial(self._by_its_own_clock, drafts)
            trial = [[{"role": "user", "content": " ".join(QUESTIONS[: 1 if work.writes else 8])}]] * work.clients
            kind = f"{work.model} {work.theirs} {work.writes} {work.clients} {asked.threads}"
            server = stack.enter_context(peer.at_its_best(kind, lambda each: run(each, trial, 1)))  # noqa: B023
            engines[name] = partial(run, server)
        return engines

    def _write(self, drafts: bool, chats: list[Chat], seed: int) -> float:
        """From each reply's first token to its last."""
        tokens, seconds, most = 0, 0.0, NEW_TOKENS if drafts else UNDRAFTED_TOKENS
        for chat in chats if drafts else chats[:1]:
            stream = self.model.stream(chat, max_new_tokens=most, seed=seed, speculate=drafts, **SAMPLING, **ALOUD)
            arrivals = [time.perf_counter() for _ in stream]
            tokens, seconds = tokens + len(stream.result.token_ids) - 1, seconds + time.perf_counter() - arrivals[0]
            self.written += [stream.result.token_ids] * drafts
        return tokens / seconds

    def _read(self, chats: list[Chat], seed: int) -> float:
        """Only the passage counts, since the template's opening may be cached."""
        start = time.perf_counter()
        self.model.chat(chats[0], max_new_tokens=1)
        return self.work.passage / (time.perf_counter() - start)

    def _by_its_own_clock(self, drafts: bool, server: Server, chats: list[Chat], seed: int) -> float:
        drafts = drafts and seed > 0  # a peer needs little warming up
        phase, most = ("predicted", NEW_TOKENS if drafts else UNDRAFTED_TOKENS) if self.work.writes else ("prompt", 1)
        bodies = [_body(chat, most, seed) | ({} if drafts else ONE_LETTER) for chat in (chats if drafts else chats[:1])]
        timings = [ask_together(server, [body])[0]["timings"] for body in bodies]
        return 1000 * sum(each[f"{phase}_n"] for each in timings) / sum(each[f"{phase}_ms"] for each in timings)

    def _served(self, server: Server, chats: list[Chat], seed: int) -> float:
        """All clients' new tokens, over the time that they take together with their prompts."""
        start = time.perf_counter()
        replies = ask_together(server, [_body(chat, NEW_TOKENS, seed) for chat in chats])
        return sum(each["usage"]["completion_tokens"] for each in replies) / (time.perf_counter() - start)


def _body(chat: Chat, most: int, seed: int) -> dict[str, Any]:
    return {"messages": chat, "max_tokens": most, "seed": seed, "top_p": 1, "min_p": 0, **SAMPLING}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="the folder of public data")
    parser.add_argument("--llama", type=Path, default=PROGRAMS, help="the folder of llama.cpp's llama-server")
    parser.add_argument("--ik", type=Path, help="the folder of ik_llama.cpp's llama-server")
    parser.add_argument("--rows", type=some_of(WORK), default=list(WORK), help=", ".join(WORK))
    parser.add_argument("--peers", type=some_of(PEERS), default=PEERS, help=", ".join(PEERS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=usable_cores())
    asked = parser.parse_args()
    names = [*PEERS, "No drafting", "Mirada"]
    line = table("Work", "Their format", "Ours", *names, "Ratio (range)", "Repeated 4-grams")
    for work in map(WORK.__getitem__, asked.rows):
        rates = (race := Race(work, asked)).rates()
        fastest = max((rates[name] for name in PEERS if name in rates), key=median)
        ratios = [ours / theirs for ours, theirs in zip(rates["Mirada"], fastest, strict=True)]
        cells = [f"{median(rates[name]):.1f}" if name in rates else "" for name in names]
        ratio = f"{median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f})"
        repeated = f"{repeated_share(race.written):.1%}" if race.written else ""
        line(work.title, work.theirs, work.ours or "the same file", *cells, ratio, repeated)


if __name__ == "__main__":
    main()
