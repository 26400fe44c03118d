"""Mirada beside transformers on a CUDA GPU: the figures of docs/performance.md.

python -m benchmarks.gpu [ROW ...]

Weights are random, in the shapes of real checkpoints, so nothing is downloaded. Speed doesn't depend on their values.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers as hf

import mirada

ROUNDS, NEW_TOKENS = 5, 128


def llama(layers: int, width: int, hidden: int, heads: int, kv_heads: int, vocabulary: int) -> hf.LlamaConfig:
    return hf.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=hidden,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocabulary,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    )


SHAPES: dict[str, tuple[Any, hf.PretrainedConfig]] = {
    "gpt2": (hf.GPT2LMHeadModel, hf.GPT2Config()),
    "SmolLM2-135M": (hf.LlamaForCausalLM, llama(30, 576, 1536, 9, 3, 49152)),
    "Llama-3.2-1B": (hf.LlamaForCausalLM, llama(16, 2048, 8192, 32, 8, 128256)),
    "t5-small": (hf.T5ForConditionalGeneration, hf.T5Config(decoder_start_token_id=0)),
    "bert-base": (hf.BertModel, hf.BertConfig()),
}


class Row(NamedTuple):
    shape: str
    precision: str = "bfloat16"
    texts: int = 1
    prompt: int = 32
    new_tokens: int = NEW_TOKENS
    beams: int = 1


ROWS = {
    "gpt2-float32": Row("gpt2", "float32"),
    "gpt2": Row("gpt2"),
    "smollm2": Row("SmolLM2-135M"),
    "llama": Row("Llama-3.2-1B"),
    "t5": Row("t5-small"),
    "beams": Row("gpt2", beams=5),
    "batch": Row("SmolLM2-135M", texts=32),
    "prompt": Row("Llama-3.2-1B", prompt=4000, new_tokens=1),
    "bert": Row("bert-base", texts=2000),
}


def writers(row: Row, ours: mirada.Model, theirs: Any, compiled: bool) -> dict[str, Callable[[], object]]:
    prompts = np.random.default_rng(0).integers(5, 30_000, (row.texts, row.prompt))
    options = {"max_new_tokens": row.new_tokens, "min_new_tokens": row.new_tokens, "num_beams": row.beams}

    def peer(**more: Any) -> Callable[[], object]:
        def generate() -> object:
            ids = torch.tensor(prompts, device="cuda")
            return theirs.generate(ids, attention_mask=torch.ones_like(ids), **options, **more).tolist()

        return generate

    found = {"mirada": lambda: ours.generate(prompts.tolist(), **options), "transformers": peer()}
    # With a static cache, transformers compiles its step and replays it as a CUDA graph.
    return found | ({"compiled": peer(cache_implementation="static")} if compiled and row.new_tokens > 1 else {})


def readers(row: Row, ours: mirada.Model, theirs: Any) -> dict[str, Callable[[], object]]:
    """Sentences of 4 to 60 words. The peer sorts them, and takes 256 at a time."""
    draw, tokenizer = np.random.default_rng(0), hf.AutoTokenizer.from_pretrained(theirs.name_or_path)
    texts = [" ".join(f"w{n}" for n in draw.integers(0, 30_000, draw.integers(4, 61))) for _ in range(row.texts)]

    @torch.no_grad()
    def embed() -> object:
        ordered, means = sorted(texts, key=len), []
        for start in range(0, len(texts), 256):
            batch = tokenizer(ordered[start : start + 256], padding=True, return_tensors="pt").to("cuda")
            real = batch.attention_mask[..., None]
            means.append(((theirs(**batch).last_hidden_state * real).sum(1) / real.sum(1)).float().cpu())
        return torch.cat(means)

    return {"mirada": lambda: ours.embed(texts), "transformers": embed}


def measure(row: Row, compiled: bool) -> dict[str, Any]:
    kind, config = SHAPES[row.shape]
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        with torch.device("cuda"):
            kind(config).to(getattr(torch, row.precision)).save_pretrained(folder)
        if kind is hf.BertModel:
            words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{n}" for n in range(30_000))]
            hf.BertTokenizer({word: n for n, word in enumerate(words)}).save_pretrained(folder)
        ours, theirs = mirada.load(folder, precision=row.precision, device="cuda"), kind.from_pretrained(folder).cuda()
        runs = readers(row, ours, theirs) if kind is hf.BertModel else writers(row, ours, theirs, compiled)
        seconds: dict[str, list[float]] = {name: [] for name in runs}
        for _ in range(2 + ROUNDS):
            for name, run in runs.items():  # each ends by copying its result from the GPU, so each waits for it
                started = time.perf_counter()
                run()
                seconds[name].append(time.perf_counter() - started)
    medians = {name: statistics.median(times[2:]) for name, times in seconds.items()}
    return {
        name: {"ms": round(1e3 * median, 1), "first_ms": round(1e3 * seconds[name][0])}
        | {"over_mirada": round(median / medians["mirada"], 2)}
        for name, median in medians.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=", ".join(ROWS))
    parser.add_argument("--compiled", action="store_true", help="Also time transformers compiled: a minute a row.")
    arguments = parser.parse_args()
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    print(torch.cuda.get_device_name(), "torch", torch.__version__, "transformers", hf.__version__)
    for name in arguments.rows:
        print(name, json.dumps(measure(ROWS[name], arguments.compiled)), flush=True)
        torch.compiler.reset()


if __name__ == "__main__":
    main()
