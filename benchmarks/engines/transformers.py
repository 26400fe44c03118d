"""transformers on eager PyTorch. In float32 it is also the reference for every engine's output."""

from collections.abc import Callable
from types import SimpleNamespace

import torch
import transformers

from benchmarks.engines.batching import TO_GERMAN, Batches, encode, mean_pooled, padded, pixels, tokenizer
from benchmarks.places import checkpoint
from benchmarks.rows import Row

LOADERS = {
    "generate": transformers.AutoModelForCausalLM,
    "translate": transformers.AutoModelForSeq2SeqLM,
    "summarize": transformers.AutoModelForSeq2SeqLM,
    "embed": transformers.AutoModel,
    "classify": transformers.AutoModelForImageClassification,
}


class Engine:
    def __init__(self, row: Row, threads: int, dtype: str, batch_tokens: int = 1024) -> None:
        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        self.name, self.batches = row.model, Batches(batch_tokens)
        self.model = LOADERS[row.task].from_pretrained(checkpoint(row.model), dtype=getattr(torch, dtype))

    @torch.inference_mode()
    def generate(self, prompts: list, new_tokens: int, options: dict, seed: int, on_token: Callable | None) -> list:
        torch.manual_seed(seed)
        if on_token:  # a streamer is handed the prompt first, as a matrix
            options = options | {"streamer": SimpleNamespace(put=lambda x: x.ndim > 1 or on_token(), end=lambda: None)}
        ids = self._generate(prompts, min_new_tokens=new_tokens, max_new_tokens=new_tokens, pad_token_id=0, **options)
        return [each[len(prompts[0]) :] for each in ids]

    @torch.inference_mode()
    def translate(self, texts: list[str], options: dict) -> list[str]:
        sources = encode(self.name, [TO_GERMAN + text for text in texts])
        ids = self.batches.run(
            lambda batch: self._generate(batch, max_length=300, early_stopping=True, **options), sources
        )
        return tokenizer(self.name).decode_batch(ids)

    @torch.inference_mode()
    def summarize(self, texts: list[str], new_tokens: int, options: dict) -> list[str]:
        ids = self._generate(encode(self.name, texts), min_new_tokens=new_tokens, max_new_tokens=new_tokens, **options)
        return tokenizer(self.name).decode_batch(ids)

    @torch.inference_mode()
    def embed(self, texts: list[str]) -> list:
        def pooled(batch: list[list[int]]) -> object:
            ids, mask = padded(batch)
            hidden = self.model(torch.from_numpy(ids), torch.from_numpy(mask)).last_hidden_state
            return mean_pooled(hidden.float().numpy(), mask)

        return self.batches.run(pooled, encode(self.name, texts))

    @torch.inference_mode()
    def classify(self, images: list) -> list[str]:
        batches = torch.from_numpy(pixels(images)).to(self.model.dtype).split(4)
        best = torch.cat([self.model(batch).logits.argmax(-1) for batch in batches])
        return [self.model.config.id2label[index] for index in best.tolist()]

    def _generate(self, sequences: list[list[int]], **options: object) -> list[list[int]]:
        ids, mask = map(torch.from_numpy, padded(sequences))
        return self.model.generate(ids, attention_mask=mask, **options).tolist()
