"""Embeddings, from queries and their documents. The other documents of a step are a query's wrong answers.

The loss is the cross-entropy of picking the right document by its cosine (Henderson et al. 2017).
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from mirada import catalogue, nn
from mirada.checkpoints import Checkpoint
from mirada.checkpoints.adapter_files import EMBEDDER_FILES
from mirada.checkpoints.families.decoder_heads import is_causal
from mirada.errors import InputError
from mirada.evaluation import Example, read_examples
from mirada.tables.rows import tell
from mirada.tasks.embed import Embedder, search_prompts
from mirada.tasks.encoding import encoder_input
from mirada.tasks.recipe import POOLINGS, reading_files, recipe_of
from mirada.training.cluster import Cluster
from mirada.training.objectives.base import TEXT_ENCODERS, Sample, Samples, with_head
from mirada.training.objectives.examples import OnExamples

TEMPERATURE = 0.05
PAIRS = 32  # in a step, however long they are, since fewer would leave a query too few wrong answers
SETTINGS_FILE = "config_sentence_transformers.json"
# These were trained with prompts, and say so only in their model cards.
E5, E5_PROMPTS = re.compile(r"intfloat/(multilingual-)?e5-(small|base|large)(-v2)?"), ("query: ", "passage: ")
# The other poolings work on tensors as they are written.
ON_TENSORS: dict[Any, Callable[[Tensor, int], Tensor]] = {
    POOLINGS["max_tokens", "max"]: lambda x, _: x.amax(0),
    POOLINGS["weightedmean_tokens", "weightedmean"]: lambda x, skipped: (
        F.normalize(torch.arange(len(x), device=x.device) + skipped + 1.0, p=1, dim=0) @ x
    ),
}


@dataclass
class Text:
    """A long one has several windows, whose vectors are averaged as they are in `embed`."""

    windows: list[Sample]
    shares: list[float]
    skipped: int  # tokens of its prompt that stay out of the pooling


@dataclass
class Pair(Sample):
    number: int = 0  # the same in every process
    texts: list[Text] = field(default_factory=list)  # the query, its document, and any wrong ones


class Embed(OnExamples):
    family, tunable, contrastive = "bert", TEXT_ENCODERS, True
    scored_as, metric = "retrieval", "ndcg_at_10"
    tuning_batches, tuning_steps = (PAIRS, PAIRS), 100

    @property
    def tunes_decoders(self) -> bool:
        return True

    def read(self, path: Path) -> list[Example]:
        return read_examples("retrieval", path, self.settings.layout)

    def texts(self) -> Iterator[str]:
        return (text for example in self.examples for text in (example.input, *example.gold))

    def starting_models(self) -> dict[str | None, str]:
        usual = catalogue.FOR_TEXT["embed"]
        return {"en": usual["en"], catalogue.PROTEIN: catalogue.ESM, None: catalogue.MULTILINGUAL_EMBEDDER}

    def check_tunable(self, name: str, checkpoint: Checkpoint) -> None:
        super().check_tunable(name, checkpoint)
        if checkpoint.settings(SETTINGS_FILE).get("model_type") == "CrossEncoder":
            raise InputError(f"{name} is a reranker; for embed, start from an embedding model or a plain encoder")
        with reading_files(name):
            types = [str(module["type"]) for module in json.loads(checkpoint.files.get("modules.json", "[]"))]
        for each in types:
            if (kind := each.rpartition(".")[2]) in ("Dense", "LayerNorm"):
                raise InputError(f"{name} has a {kind} module after its pooling, which Mirada can't train through")
        self._own_modules = {file: data for file, data in checkpoint.files.items() if EMBEDDER_FILES.search(file)}

    def step_tokens(self, width: int) -> int:
        return PAIRS * self.train.tokens // self.train.count

    def head_settings(self, config: dict[str, Any]) -> dict[str, Any]:
        return with_head(config, "Model")

    def samples(self, cache: Path) -> tuple[Samples, Samples | None]:
        self._check_wrong_answers()
        self._write_modules()
        self._write_prompts()
        if isinstance(self.network, nn.GPT):  # an output layer of its own would get no gradient
            for parameter in set(self.network.head.parameters()) - set(self.network.decoder.parameters()):
                parameter.requires_grad_(False)
        self._recipe = recipe_of(self.model)
        self._embedders = [Embedder.asked(self.model, prompt) for prompt in search_prompts(self.model)]
        for embedder in self._embedders:
            embedder.limit = min(embedder.limit, self.limit)
        self._encoded: dict[tuple[str, bool], Text] = {}
        self._pairs: list[tuple[Example, set[str]]] = []  # by number, each with all that is right for its query
        self._previewed: dict[tuple[int, ...], tuple[Tensor, Tensor]] | None = None
        self._previewing = False
        return super().samples(cache)

    def encoded(self, examples: list[Example]) -> Samples:
        """A text matches itself, and whatever any row pairs it with."""
        self._matches: dict[str, set[str]] = defaultdict(set)
        for example in examples:
            self._matches[example.input] |= {example.input, example.gold[0]}
            self._matches[example.gold[0]].add(example.input)
        return super().encoded(examples)

    def encode(self, example: Example) -> list[Sample]:
        texts = [self._text(example.input, False), *(self._text(document, True) for document in example.gold)]
        self._pairs.append((example, self._matches[example.input]))
        tokens = sum(window.tokens for text in texts for window in text.windows)
        return [Pair((), np.zeros(1), tokens=tokens, number=len(self._pairs) - 1, texts=texts)]

    def preview(self, parts: list[tuple[list[Sample], float]], run: Callable[[int], Tensor], cluster: Cluster) -> None:
        """A split step has the gradient of a whole one (Gao et al. 2021).

        All vectors are first computed without gradients. That gives the loss, and its gradient for each vector,
        which `loss` then sends back through the network a part at a time.
        """
        self._previewed = None
        if len(parts) == 1 and cluster.size == 1:
            return
        self._previewing = True
        with torch.no_grad():
            found = [run(number).cpu() for number in range(len(parts))]
        self._previewing = False
        own = [(_numbers(samples), vectors) for (samples, weight), vectors in zip(parts, found, strict=True) if weight]
        everyone: list[Any] = [own] * cluster.size
        if cluster.size > 1:
            dist.all_gather_object(everyone, own)
        numbers, vectors = zip(*(part for each in everyone for part in each), strict=True)
        with torch.enable_grad():
            leaves = [each.requires_grad_() for each in vectors]
            losses = self._losses([number for part in numbers for number in part], torch.cat(leaves))
            gradients = torch.autograd.grad(losses.sum(), leaves)
        shares = losses.detach().split(list(map(len, numbers)))
        self._previewed = {part: (x.sum(), y) for part, x, y in zip(numbers, shares, gradients, strict=True)}

    def loss(self, samples: Sequence[Sample]) -> Tensor:
        vectors = self._vectors(samples)
        if self._previewing:
            return vectors
        if self._previewed is None:
            return self._losses(_numbers(samples), vectors).sum()[None]
        # A process with too few examples runs another's, at a weight of 0.
        share, gradient = self._previewed.get(_numbers(samples), (torch.zeros(()), torch.zeros(())))
        product = (vectors * gradient.to(vectors.device)).sum()
        return (product - product.detach() + share.to(vectors.device))[None]

    def _vectors(self, samples: Sequence[Any]) -> Tensor:
        """[text, width], of length 1, for each pair's texts in turn."""
        texts: list[Text] = [text for pair in samples for text in pair.texts]
        windows = [window for text in texts for window in text.windows]
        states = iter(self.hidden_states(windows).float().split([window.tokens for window in windows]))

        def pooled(hidden: Tensor, skipped: int) -> Tensor:
            skipped = min(skipped, len(hidden) - 1)
            poolings: list[Any] = [ON_TENSORS.get(each, each) for each in self._recipe.poolings]
            return torch.cat([pooling(hidden[skipped:], skipped) for pooling in poolings])

        vectors: list[Any] = [sum(share * pooled(next(states), x.skipped) for share in x.shares) for x in texts]
        return F.normalize(torch.stack(vectors)[:, : self._recipe.width])

    def _losses(self, numbers: Sequence[int], vectors: Tensor) -> Tensor:
        """For each query of a step. No match of its own counts against it, and a repeated document counts once."""
        pairs = [self._pairs[number] for number in numbers]
        documents = [document for example, _ in pairs for document in example.gold]
        columns = defaultdict(list)
        for column, document in enumerate(documents):
            columns[document].append(column)
        right = np.cumsum([0, *(len(example.gold) for example, _ in pairs[:-1])])
        offsets = np.tile(-np.log([len(columns[document]) for document in documents]), (len(pairs), 1))
        for row, (_, matches) in enumerate(pairs):
            offsets[row, [column for match in columns.keys() & matches for column in columns[match]]] = -np.inf
            offsets[row, right[row]] = 0
        is_query = torch.zeros(len(vectors), dtype=torch.bool)
        is_query[right + np.arange(len(pairs))] = True
        with torch.autocast(vectors.device.type, enabled=False):
            cosines = vectors[is_query] @ vectors[~is_query].T
        logits = cosines / (self.settings.recipe.temperature or TEMPERATURE) + torch.from_numpy(offsets).to(cosines)
        return F.cross_entropy(logits, torch.from_numpy(right).to(logits.device), reduction="none")

    def _text(self, text: str, is_document: bool) -> Text:
        if (text, is_document) not in self._encoded:
            embedder = self._embedders[is_document]
            (windows,) = embedder._windows([text], bool(self.settings.data.truncate))
            inputs = [encoder_input(self.model, each.wrapped.ids, each.wrapped.types)[0] for each in windows]
            shares = [each.weight / sum(window.weight for window in windows) for each in windows]
            samples = [Sample(each, np.zeros(0)) for each in inputs]
            self._encoded[text, is_document] = Text(samples, shares, embedder._unpooled)
        return self._encoded[text, is_document]

    def _check_wrong_answers(self) -> None:
        if len({document for example in self.examples for document in example.gold}) < 2:
            raise InputError(f"{self.settings.path} has only one document to learn from; it takes two")
        if self.settings.recipe.batch_size == 1 and all(len(example.gold) == 1 for example in self.examples):
            raise InputError("With --batch-size 1 a query has no wrong document; raise it, and use --accumulate")
        if self.settings.recipe.label_smoothing:
            raise InputError("--label-smoothing is not for embed; --temperature softens its loss")

    def _write_modules(self) -> None:
        """A model that was no embedder gets the mean of its tokens, or the last one if only that sees them all."""
        checkpoint = self.model.checkpoint
        checkpoint.files |= {} if self.from_scratch else self._own_modules
        if "modules.json" in checkpoint.files:
            return
        is_decoder = isinstance(self.network, nn.GPT) or checkpoint.spec.from_decoder
        last = is_decoder and is_causal(checkpoint.config)
        modules = [
            {"idx": number, "name": str(number), "path": f"{number}_{kind}" if number else ""}
            | {"type": f"sentence_transformers.models.{kind}"}
            for number, kind in enumerate(("Transformer", "Pooling", "Normalize"))
        ]
        checkpoint.files["modules.json"] = json.dumps(modules, indent=2).encode()
        pooling = {"pooling_mode_mean_tokens": not last, "pooling_mode_lasttoken": last}
        self.revise("1_Pooling/config.json", word_embedding_dimension=self.width, **pooling)
        longest = min(self.model.context, self.model.tokenizer.max_length or self.model.context)
        self.revise("sentence_bert_config.json", max_seq_length=longest)
        special = self.model.tokenizer.special
        if not special.get("pad_token"):  # sentence-transformers pads a batch, and masks that by length
            self.revise("tokenizer_config.json", pad_token=special.get("eos_token"))

    def _write_prompts(self) -> None:
        """They are saved with the model, so that searching uses the ones that it was trained with."""
        data, stored = self.settings.data, self.model.checkpoint.settings(SETTINGS_FILE)
        with reading_files(self.model.name):
            prompts = dict(stored.get("prompts") or {})
        if E5.fullmatch(self.model.name) and not any(prompts.values()):
            prompts = dict(zip(("query", "document"), E5_PROMPTS, strict=True))
            if data.query_prompt is None and data.document_prompt is None:
                tell(f"{self.model.name} expects the prompts {E5_PROMPTS[0]!r} and {E5_PROMPTS[1]!r}, so it gets them.")
        if data.query_prompt is not None:
            prompts["query"] = data.query_prompt
        if data.document_prompt is not None:
            prompts = {name: text for name, text in prompts.items() if name not in ("passage", "corpus")}
            prompts["document"] = data.document_prompt
        self.revise(SETTINGS_FILE, prompts=prompts, similarity_fn_name="cosine")


def _numbers(samples: Sequence[Any]) -> tuple[int, ...]:
    return tuple(pair.number for pair in samples)
