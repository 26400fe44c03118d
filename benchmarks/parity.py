"""Real checkpoints against transformers in float32: the same token ids, outputs and generated tokens.

python -m benchmarks.parity --data DATA [--only gpt2,t5-small]
"""

import argparse
import hashlib
import json
import pickle
import re
import sys
from collections.abc import Callable, Iterable
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from huggingface_hub import hf_hub_download

import mirada
from benchmarks.places import CACHE
from mirada.decoding import Request
from mirada.storage import new_file

DECODERS = ["openai-community/gpt2", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
REWRITERS = ["google-t5/t5-small", "google/flan-t5-small", "facebook/bart-large-cnn"]
ENCODERS = [
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "dslim/bert-base-NER",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "distilbert/distilbert-base-cased-distilled-squad",
    "sentence-transformers/all-MiniLM-L6-v2",
    "facebook/bart-large-mnli",
    "facebook/esm2_t6_8M_UR50D",
]
VISION = ["google/vit-base-patch16-224", "facebook/dinov2-small", "facebook/detr-resnet-50"]
CHECKPOINTS = {name.split("/")[1]: name for name in DECODERS + REWRITERS + ENCODERS + VISION}

UNUSUAL = [
    "Tea 🍵 and 鰻 rice",
    "Dr. Ọlátúndé flew to Saint-Malo; l'àvia va col·leccionar pingüins.",
    "今天天气很好，我们去公园",
    "def mean(values):\n    return",
    "Great job 👍🏽🎉 👨‍👩‍👧",
    "東京は日本の首都であり、",
    "안녕하세요, 오늘은",
    "for (int i = 0; i < 1024; i++) {",
    "SELECT name, COUNT(*) FROM orders WHERE",
    "import numpy as np\n\nclass Grid:\n\t",
    "3.14159 × 2 = 6.28318, and 12345 + 678 =",
    "Wait , is it done ? It is n't .",
    "The",
    "¿",
]
SEARCHES = {"greedy": {"num_beams": 1}, "beams": {"num_beams": 5, "no_repeat_ngram_size": 2}}
DECODING = {"max_new_tokens": 16, "min_length": 0, "do_sample": False}
KEPT_POSITIONS = 32  # of a long text, since each is as wide as the vocabulary on disk


class Oracle:
    """A checkpoint in transformers, loaded only when an answer isn't in the cache. Mirada must have fetched it."""

    def __init__(self, name: str, kind: str | None = None) -> None:
        self.name, self._kind = name, kind

    def cached(self, method: str, *arguments: Any) -> Any:
        key = hashlib.sha256(repr((version("transformers"), arguments)).encode()).hexdigest()[:24]
        path = CACHE / self.name.replace("/", "--") / "oracle" / f"{method}-{key}.pickle"
        if not path.exists():
            with torch.inference_mode(), new_file(path, overwrite=True) as partial:
                partial.write_bytes(pickle.dumps(getattr(self, method)(*arguments)))
        return pickle.loads(path.read_bytes())

    @cached_property
    def _folder(self) -> Path:
        return Path(hf_hub_download(self.name, "config.json", local_files_only=True)).parent

    @cached_property
    def _library(self) -> Any:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        return transformers

    @cached_property
    def tokenizer(self) -> Any:
        # The tokenizer class that SmolLM2 names drops its rule for digits; the generic one follows tokenizer.json.
        kind = self._library.TokenizersBackend if "SmolLM2" in self.name else self._library.AutoTokenizer
        return kind.from_pretrained(self._folder)

    @cached_property
    def processor(self) -> Any:
        family = {"vit": "ViT", "dinov2": "Bit", "detr": "Detr"}[self.model.config.model_type]
        return getattr(self._library, f"{family}ImageProcessorPil").from_pretrained(self._folder)

    @cached_property
    def model(self) -> Any:
        config = json.loads((self._folder / "config.json").read_bytes())
        kind = getattr(self._library, self._kind or config["architectures"][0])
        if config["model_type"] != "detr":
            return kind.from_pretrained(self._folder, dtype=torch.float32).eval()
        from safetensors.torch import load_file

        # The stored backbone is timm's ResNet; transformers' own is the same network under other names.
        resnet = self._library.ResNetConfig(out_features=["stage4"])
        settings = self._library.DetrConfig(backbone_config=resnet, id2label=config["id2label"])
        weights = {_renamed(key): value for key, value in load_file(self._folder / "model.safetensors").items()}
        model, report = kind.from_pretrained(None, config=settings, state_dict=weights, output_loading_info=True)
        assert not report["missing_keys"], report["missing_keys"]
        return model.eval()

    def pixels(self, paths: list[Any]) -> Any:
        from PIL import Image

        return self.processor([Image.open(path).convert("RGB") for path in paths], return_tensors="pt")

    def encode(self, text: str) -> list[int]:
        return self.tokenizer(text).input_ids

    def outputs(self, source: list[int] | Path, target: list[int] | None) -> np.ndarray:
        inputs = self.pixels([source]) if isinstance(source, Path) else {"input_ids": torch.tensor([source])}
        found = self.model(**inputs, **({"decoder_input_ids": torch.tensor([target])} if target else {}))
        rows = torch.stack([found.start_logits, found.end_logits], -1) if "start_logits" in found else found[0]
        return _kept(np.atleast_2d(rows[0].numpy()))

    def generate(self, ids: list[int], options: dict[str, Any]) -> tuple[list[int], list[int]]:
        """What the decoder starts from, and the new tokens."""
        prompt = torch.tensor([ids])
        found = self.model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)[0].tolist()
        start = 1 if self.model.config.is_encoder_decoder else len(ids)
        return found[:start], found[start:]

    def margin(self, ids: list[int], options: dict[str, Any], ours: list[set[tuple[int, ...]]]) -> float:
        """At the first step where the two requests hold different sequences, the spread of those sequences'
        log-probabilities, as a share of the tolerance. `ours` has each step's sequences, and then the result."""
        theirs: list[set[tuple[int, ...]]] = []

        def watch(held: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            theirs.append(set(map(tuple, held.tolist())))
            return scores

        start, new = self.generate(ids, options | {"logits_processor": [watch]})
        theirs.append({(*start, *new)})
        scores = []
        for sequence in next(a ^ b for a, b in zip(ours, theirs, strict=False) if a != b):
            fed, new = torch.tensor([sequence[:-1]]), list(sequence[len(start) :])
            inputs = (torch.tensor([ids]), None, fed) if self.model.config.is_encoder_decoder else (fed,)
            logits = self.model(*inputs).logits[0, -len(new) :]
            scores.append(logits.log_softmax(-1)[range(len(new)), new].sum().item())
        return (max(scores) - min(scores)) / _tolerance(logits.numpy())


def _held(model: Any, ids: list[int], options: dict[str, Any]) -> list[set[tuple[int, ...]]]:
    """The sequences that Mirada's request holds at each step, and then its result."""
    held, feeds = [], Request.feeds

    def watched(request: Request) -> Any:
        held.append({tuple(sequence.ids.tolist()) for sequence in request.live})
        return feeds(request)

    with patch.object(Request, "feeds", watched):
        new = model.generate(ids, speculate=False, **options).token_ids
    return [*held, {(*min(held[0]), *new)}]


def _renamed(key: str) -> str:
    rules = {
        r"model\.(conv|bn)1": r"model.embedder.embedder.\1",
        r"layer(\d)\.(\d+)": lambda found: f"encoder.stages.{int(found[1]) - 1}.layers.{found[2]}",
        r"\.(conv|bn)(\d)": lambda found: f".layer.{int(found[2]) - 1}.{found[1]}",
        r"downsample\.0": "shortcut.conv",
        r"downsample\.1": "shortcut.bn",
        r"\.conv\.": ".convolution.",
        r"\.bn\.": ".normalization.",
    }
    for pattern, replacement in rules.items() if "backbone" in key else ():
        key = re.sub(pattern, replacement, key)  # type: ignore[call-overload]
    return key


def _kept(rows: np.ndarray) -> np.ndarray:
    wide = rows.shape[1] > 4096 and len(rows) > KEPT_POSITIONS
    return rows[np.linspace(0, len(rows) - 1, KEPT_POSITIONS).astype(int)] if wide else rows


def _tolerance(logits: np.ndarray) -> float:
    return 1e-3 + 1e-5 * float(np.abs(logits).max())


def inputs_for(name: str, data: Path) -> list[Any]:
    if name in VISION:
        return sorted((data / "images").iterdir())[: 2 if "detr" in name else None]
    if "esm" in name:
        records = (data / "bio/proteins.fasta").read_text().split("\n>")[:8]
        proteins = ["".join(record.splitlines()[1:])[:600] for record in records]
        return [*proteins, proteins[0][:20] + "<mask>" + proteins[0][21:60]]
    english, spanish = ((data / f"parallel/ntrex.{code}").read_text("utf-8").splitlines() for code in ("en", "es"))
    long = [" ".join(english[100:112]), " ".join(spanish[300:304]), " ".join(english[700:704])]
    if name in DECODERS:
        starts = [" ".join(line.split()[: 2 + n]) for n, line in enumerate(english[::90][:22] + spanish[5::150][:11])]
        return UNUSUAL + starts + long
    texts = [*UNUSUAL[:5], english[20], spanish[40], long[0]]
    return [f"translate English to German: {text}" for text in texts] if "t5" in name else texts


def compare(name: str, data: Path, threads: int | None) -> tuple[list[str], bool]:
    """A row of the table, and whether it passes."""
    model, oracle, inputs = mirada.load(name, threads=threads), Oracle(name), inputs_for(name, data)
    same: dict[str, list[bool]] = {"ids": [], "greedy": [], "beams": []}
    worst, margins = 0.0, []
    for given in inputs:
        source, target = given if name in VISION else model.tokenizer.encode(given), None
        if name not in VISION:
            same["ids"].append(source == oracle.cached("encode", given))
        for request, options in SEARCHES.items() if name in DECODERS + REWRITERS else ():
            start, theirs = oracle.cached("generate", source, DECODING | options)
            ours = model.generate(source, **DECODING, **options).token_ids
            target = start + theirs if name in REWRITERS else None
            same[request].append(ours == theirs)
            if ours != theirs:
                margins.append(
                    oracle.cached("margin", source, DECODING | options, _held(model, source, DECODING | options))
                )
                print(f"{name}, {request}, {given[:40]!r}: {ours}, not {theirs}", file=sys.stderr)
        expected = oracle.cached("outputs", source, target)
        error = np.abs(_kept(model.logits(source, target)) - expected).max()
        worst = float(np.maximum(worst, error / _tolerance(expected)))  # max() would lose a NaN
    counts = [f"{sum(each)}/{len(each)}" if each else "" for each in same.values()]
    notes = ", ".join(f"{'tie' if margin <= 1 else 'NOT A TIE'} ({margin:.1%})" for margin in margins)
    passed = worst <= 1 and all(same["ids"]) and all(margin <= 1 for margin in margins)
    return [str(len(inputs)), f"{worst:.1%}", *counts, notes, "pass" if passed else "FAIL"], passed


def command_line(description: str | None, choices: Iterable[str]) -> argparse.ArgumentParser:
    known = list(choices)

    def chosen(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name not in known]:
            raise argparse.ArgumentTypeError(f"there is no {unknown[0]}; choose from {', '.join(known)}")
        return text.split(",")

    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder of public data")
    parser.add_argument("--only", type=chosen, default=known, help=", ".join(known))
    parser.add_argument("--threads", type=_threads, help="for both sides; on a busy machine 1 is the fastest")
    return parser


def _threads(text: str) -> int:
    torch.set_num_threads(int(text))
    return int(text)


def table(*header: str) -> Callable[..., None]:
    """Prints a Markdown header, and returns what prints each row."""

    def row(*cells: str) -> None:
        print("| " + " | ".join(cells) + " |", flush=True)

    row(*header)
    row(*["---"] * len(header))
    return row


def main() -> int:
    arguments, failed = command_line(__doc__, CHECKPOINTS).parse_args(), False
    row = table("Checkpoint", "Inputs", "Worst error ÷ tolerance", "Same ids", "Greedy", "Beams", "Differences", "")
    for short in arguments.only:
        cells, passed = compare(CHECKPOINTS[short], arguments.data.resolve(), arguments.threads)
        row(short, *cells)
        failed |= not passed
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
