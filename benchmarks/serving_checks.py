"""`mirada serve` on real checkpoints: OpenAI's client, lm-evaluation-harness, schemathesis, and a long mixed load.

The two tools are those of requirements-serving.txt. Everything runs on loopback, against servers that start here.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import openai
import pydantic

from benchmarks.inputs import BUILT_IN
from benchmarks.places import checkpoint
from benchmarks.rows import SMOL
from benchmarks.servers import MIRADA, Server, started
from benchmarks.soak import soak
from mirada.machine import usable_cores

MODELS = {
    "chat": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "t5": "google-t5/t5-small",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "sst2": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "ner": "dslim/bert-base-NER",
    "squad": "distilbert/distilbert-base-cased-distilled-squad",
    "masks": "distilbert/distilbert-base-uncased",
}
PARAGRAPHS = BUILT_IN.read_text("utf-8").splitlines()
SENTENCES = [sentence for paragraph in PARAGRAPHS for sentence in paragraph.split(". ") if len(sentence.split()) > 8]


class River(pydantic.BaseModel):
    name: str
    countries: list[str] = pydantic.Field(max_length=3)


def client(server: Server) -> None:
    """Every route that the official client knows gives the library's result."""
    import mirada

    api, model = openai.OpenAI(base_url=server.url + "/v1", api_key="none"), mirada.load(MODELS["chat"])
    assert [each.id for each in api.models.list()] == list(MODELS) and api.models.retrieve("t5").id == "t5"
    asked: Any = {"model": "chat", "max_tokens": 40, "temperature": 0.8, "seed": 1}
    options, prompt = {"max_new_tokens": 40, "temperature": 0.8, "seed": 1}, "Tea 🍵 and 鰻 rice"
    with warnings.catch_warnings(action="ignore"):  # the client calls this route deprecated
        whole = api.completions.create(prompt=prompt, **asked).choices[0].text
        pieces = [chunk.choices[0].text for chunk in api.completions.create(prompt=prompt, stream=True, **asked)]
    assert whole == "".join(pieces) == model.generate(prompt, **options).text
    asked["messages"] = [{"role": "user", "content": "Name a river and its countries, in JSON."}]
    pieces = [chunk.choices[0].delta.content or "" for chunk in api.chat.completions.create(stream=True, **asked)]
    whole = api.chat.completions.create(**asked).choices[0].message.content
    assert whole == "".join(pieces) == model.chat(asked["messages"], **options).text
    print("  parsed:", repr(api.chat.completions.parse(response_format=River, **asked).choices[0].message.parsed))
    vectors = [each.embedding for each in api.embeddings.create(model="minilm", input=PARAGRAPHS).data]
    assert np.array_equal(np.float32(vectors), mirada.load(MODELS["minilm"]).embed(PARAGRAPHS))
    print("  models, completions, chat and embeddings equal the library's, streamed or not")


def same(server: Server) -> None:
    """Sixteen clients at once get what each gets alone."""

    async def text(number: int, options: dict[str, Any]) -> str:
        messages = [{"role": "user", "content": f"{SENTENCES[-number if options else number]}. Go on."}]
        body = {"messages": messages, "max_tokens": 24 + number, "seed": number, **options}
        return json.loads((await server.ask("/v1/chat/completions", body))[1])["choices"][0]["message"]["content"]

    async def compare(options: dict[str, Any]) -> int:
        together = await asyncio.gather(*(text(number, options) for number in range(16)))
        return sum([await text(number, options) == each for number, each in enumerate(together)])

    counts = [asyncio.run(compare(options)) for options in ({}, {"temperature": 0.9})]
    print("  the same text for {} of 16 greedy clients, and {} of 16 seeded".format(*counts))
    assert counts == [16, 16]


def fuzz(server: Server, tools: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = [tools / "schemathesis", "run", f"{server.url}/openapi.json", "--seed", "0", "--max-time", "60"]
        command += ["--checks", "not_a_server_error,response_schema_conformance", "--request-timeout", "300"]
        command += ["--phases", "examples,fuzzing", "--suppress-health-check", "all"]
        hooks = {"SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("short_requests.py"))}
        subprocess.run(command, cwd=folder, env=os.environ | hooks, check=True)


def harness(tools: Path, threads: int) -> None:
    """Three made-up tasks, one for each kind of request: choose a sentence's ending, score it, and write it."""
    cut = [(" ".join(each.split()[:6]), " ".join(each.split()[6:])) for each in SENTENCES[:16]]
    rows = [{"start": a, "end": b, "ends": [b, cut[n - 1][1], cut[n - 2][1]]} for n, (a, b) in enumerate(cut)]
    writing = {"until": ["."], "do_sample": False, "max_gen_toks": 12}
    tasks: dict[str, Any] = {
        "multiple_choice": {"doc_to_choice": "ends", "doc_to_target": 0, "metric_list": [{"metric": "acc"}]},
        "loglikelihood": {"doc_to_target": " {{end}}", "metric_list": [{"metric": "perplexity"}]},
        "generate_until": {"doc_to_target": "end", "generation_kwargs": writing, "metric_list": [{"metric": "chrf"}]},
    }
    with (
        tempfile.TemporaryDirectory() as name,
        started([*MIRADA, "-m", SMOL, "--threads", threads], "mirada-serve") as server,
    ):
        folder = Path(name)
        (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        data = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")}
        for kind, task in tasks.items():
            task |= {"task": kind, "output_type": kind, "dataset_path": "json", "dataset_kwargs": data}
            (folder / f"{kind}.yaml").write_text(json.dumps(task | {"test_split": "test", "doc_to_text": "start"}))
        backends = {
            "local-completions": f"model={SMOL},tokenizer={checkpoint(SMOL)},base_url={server.url}/v1/completions",
            "hf": f"pretrained={checkpoint(SMOL)},dtype=float32",
        }
        scores = []
        for backend, settings in backends.items():
            command = [tools / "lm_eval", "--model", backend, "--model_args", settings, "--device", "cpu"]
            command += ["--tasks", ",".join(tasks), "--include_path", folder, "--output_path", folder / backend]
            subprocess.run([*command, "--batch_size", "8"], check=True, stdout=subprocess.DEVNULL)
            results = json.loads(next((folder / backend).rglob("results*.json")).read_text())["results"]
            scores.append([results[kind][task["metric_list"][0]["metric"] + ",none"] for kind, task in tasks.items()])
            print(f"  {backend}: accuracy {{:.4f}}, perplexity {{:.6g}}, chrF {{:.4f}}".format(*scores[-1]), flush=True)
    np.testing.assert_allclose(*scores, rtol=1e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="client,same,fuzz,soak,harness")
    parser.add_argument("--tools", type=Path, default=Path(sys.executable).parent, help="the folder of their commands")
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--requests", type=int, default=2000)
    arguments = parser.parse_args()
    checks = {
        "client": client,
        "same": same,
        "fuzz": lambda server: fuzz(server, arguments.tools),
        "soak": lambda server: soak(server, SENTENCES, arguments.requests),
    }
    if chosen := [name for name in arguments.only.split(",") if name != "harness"]:
        flags = [word for alias, name in MODELS.items() for word in ("-m", name, "--alias", alias)]
        with started(
            [*MIRADA, *flags, "--precision", arguments.precision, "--threads", arguments.threads], "mirada-serve"
        ) as server:
            for name in chosen:
                print(name, flush=True)
                checks[name](server)
    if "harness" in arguments.only:
        print("harness", flush=True)
        harness(arguments.tools, arguments.threads)


if __name__ == "__main__":
    main()
