"""CTranslate2."""

import os
from collections.abc import Callable
from pathlib import Path

import ctranslate2
import numpy as np

from benchmarks.engines.batching import MAX_TRANSLATION, TO_GERMAN, Batches, encode, mean_pooled, padded, tokenizer
from benchmarks.places import checkpoint, converted
from benchmarks.rows import Row

RUNNERS = {"generate": ctranslate2.Generator, "embed": ctranslate2.Encoder}


def convert(folder: Path, model: str) -> None:
    converter = ctranslate2.converters.TransformersConverter(str(checkpoint(model)))
    converter.convert(str(folder), quantization="float32", force=True)


class Engine:
    def __init__(
        self, row: Row, threads: int, compute: str, gemm: str, streams: int = 1, batch_tokens: int = 1024
    ) -> None:
        os.environ["CT2_USE_MKL"] = str(int(gemm != "onednn"))
        os.environ["CT2_PACKED_GEMM"] = str(int(gemm == "mkl-packed"))
        self.name, self.tokenizer, self.streams = row.model, tokenizer(row.model), streams
        self.batches = Batches(batch_tokens, streams)
        self.runner = RUNNERS.get(row.task, ctranslate2.Translator)(
            str(converted(row.model, "ctranslate2", convert)),
            device="cpu",
            compute_type=compute,
            inter_threads=streams,
            intra_threads=threads // streams,
        )

    def generate(self, prompts: list, new_tokens: int, options: dict, seed: int, on_token: Callable | None) -> list:
        ctranslate2.set_random_seed(seed)
        results = self.runner.generate_batch(
            self._tokens(prompts),
            max_batch_size=-(-len(prompts) // self.streams),
            min_length=new_tokens,
            max_length=new_tokens,
            include_prompt_in_result=False,  # which also reads the prompt in one pass
            sampling_topk=options.get("top_k", 1),
            sampling_temperature=options.get("temperature", 1),
            callback=on_token and (lambda _: bool(on_token())),
            **_search(options),
        )
        return [result.sequences_ids[0] for result in results]

    def translate(self, texts: list[str], options: dict) -> list[str]:
        return self._rewrite(
            [TO_GERMAN + text for text in texts], max_decoding_length=MAX_TRANSLATION, **_search(options)
        )

    def summarize(self, texts: list[str], new_tokens: int, options: dict) -> list[str]:
        # The other engines count BART's forced end token among `new_tokens`.
        length = {"min_decoding_length": new_tokens - 1, "max_decoding_length": new_tokens - 1}
        return self._rewrite(texts, target_prefix=[["<s>"]] * len(texts), **length, **_search(options))

    def embed(self, texts: list[str]) -> list:
        def pooled(batch: list[list[int]]) -> np.ndarray:
            return mean_pooled(np.asarray(self.runner.forward_batch(batch).last_hidden_state), padded(batch)[1])

        return self.batches.run(pooled, encode(self.name, texts))

    def _rewrite(self, texts: list[str], **options: object) -> list[str]:
        sources = self._tokens(encode(self.name, texts))
        results = self.runner.translate_batch(
            sources, max_batch_size=self.batches.tokens, batch_type="tokens", **options
        )
        return self.tokenizer.decode_batch(
            [list(map(self.tokenizer.token_to_id, each.hypotheses[0])) for each in results]
        )

    def _tokens(self, sequences: list[list[int]]) -> list[list[str]]:
        return [list(map(self.tokenizer.id_to_token, ids)) for ids in sequences]


def _search(options: dict) -> dict[str, int]:
    return {"beam_size": options.get("num_beams", 1), "no_repeat_ngram_size": options.get("no_repeat_ngram_size", 0)}
