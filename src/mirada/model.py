"""`load`, and the `Model` that it returns."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from mirada.checkpoints import Checkpoint
from mirada.engine.placement import Placement
from mirada.errors import InputError
from mirada.inputs import languages
from mirada.inputs.tokenizer import Tokenizer
from mirada.interpret.methods import Interpretable, intervened
from mirada.storage import as_path
from mirada.tasks import (
    answer,
    chat,
    classify,
    describe,
    embed,
    entities,
    fill_mask,
    generate,
    likelihood,
    logits,
    pictures,
    rerank,
    segment,
    summarize,
    translate,
    turn,
)
from mirada.tasks.generate import Stream
from mirada.tasks.loaded import LoadedModel
from mirada.tasks.prompts import check_kinds, is_batch, one_or_many, paired, unpaired
from mirada.tasks.relatives import check_draft, with_draft
from mirada.tasks.routing import Defaults, Named, Work

ON_TOKEN_IDS = ("generate", "perplexity")


def load(
    name: str | os.PathLike[str] | None = None,
    *,
    task: str | None = None,
    language: str | None = None,
    precision: str = "float32",
    device: str = "auto",
    threads: int | None = None,
    revision: str | None = None,
    draft: str | os.PathLike[str] | None = "auto",
) -> "Model":
    """Load a checkpoint by its Hub name or its folder, or a GGUF file. One that is already cached needs no network.

    Given a `task` instead, the model is the default for `language`, or for the language of each input.
    `draft` is a smaller model that guesses this one's tokens, which changes only the speed.
    """
    check_kinds(language=language, revision=revision)
    check_draft(draft)
    placement = Placement.choose(precision, device, threads)
    if isinstance(name, str | os.PathLike):
        model = with_draft(LoadedModel(Checkpoint(name, revision), placement), draft)
        return Model(Named(model, language and languages.code(language)))
    if name is not None or task is None or revision is not None:
        raise InputError('Give a model\'s name or folder, or only a task, as in load(task="classify")')
    return Model(Defaults(task, language, placement, draft))


class Model(Interpretable):
    """A list of inputs gives a list of results, in order. Threads may share one model."""

    def __init__(self, models: Named | Defaults) -> None:
        self._models = models

    def generate(self, prompt: Any, **options: Any) -> Any:
        """Continue a text or a list of token ids, and return a `Generation`."""
        return self._each("generate", prompt, lambda model, many, _: generate.generate(model, many, options), options)

    def stream(self, prompt: Any, **options: Any) -> Stream:
        """The text of `generate`, or of `chat` if given messages or one of its own keywords, piece by piece."""
        if is_batch(prompt):
            raise InputError("A stream takes one prompt; for a list, use generate")
        if (isinstance(prompt, list) and isinstance(prompt[0], Mapping)) or options.keys() & turn.KEYWORDS:
            asked = turn.Turn.checked(**{name: options.pop(name) for name in turn.KEYWORDS if name in options})
            return self._each(
                "chat", prompt, lambda model, *_: [chat.stream_chat(model, prompt, options, asked)], options
            )
        return self._each("generate", prompt, lambda model, *_: [generate.stream(model, prompt, options)], options)

    def chat(
        self,
        messages: Any,
        *,
        tools: Any = None,
        tool_choice: Any = "auto",
        parallel_tool_calls: bool = True,
        reasoning_effort: str | int | None = None,
        truncate: bool = False,
        template: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        """The assistant's next turn, as a `Reply`: a `Generation` with `reasoning` and `tool_calls`.

        `tools` are functions or their descriptions, and are never run. `truncate` drops the oldest turns of a
        conversation that is too long. `template` holds variables for the chat template.
        """
        asked = turn.Turn.checked(template, tools, tool_choice, parallel_tool_calls, reasoning_effort, truncate)
        return self._each("chat", messages, lambda model, many, _: chat.chat(model, many, options, asked), options)

    def translate(self, text: Any, source: str | None = None, target: str | None = None, **options: Any) -> Any:
        """A `Generation`. The languages can be left out where the model has only one pair."""
        check_kinds(source=source, target=target)

        def work(model: LoadedModel, many: list[Any], language: str | None) -> Any:
            return translate.translate(model, many, language, target or self._models.target, options)

        return one_or_many(text, lambda many: self._models.run("translate", many, work, source, target), ids=False)

    def summarize(self, text: Any, *, truncate: bool = False, **options: Any) -> Any:
        """A `Generation`, with a paragraph for each part of a text that is too long to read at once."""
        check_kinds(truncate=truncate)
        return self._each("summarize", text, lambda model, many, _: summarize.summarize(model, many, truncate, options))

    def classify(
        self,
        text_or_image: Any,
        labels: Any = None,
        *,
        multi_label: bool | None = None,
        hypothesis: str | None = None,
        truncate: bool = False,
    ) -> Any:
        """`Label`s, best first, or none for an empty text.

        With `labels`, an inference model scores those, by how well `hypothesis` follows.
        """
        check_kinds(multi_label=multi_label, hypothesis=hypothesis, truncate=truncate)
        classify.check_hypothesis(hypothesis, labels)

        def work(model: LoadedModel, many: list[Any], language: str | None) -> Any:
            if labels is None:
                return classify.classify(model, many, multi_label, truncate)
            form = classify.hypothesis_for(language, hypothesis)
            return classify.zero_shot(model, many, labels, form, multi_label, truncate)

        return self._each("classify" if labels is None else "zero_shot", text_or_image, work)

    def entities(self, text: Any) -> Any:
        """Each `Entity`, in order."""
        return self._each("entities", text, lambda model, many, _: entities.entities(model, many))

    def answer(self, question: Any, context: Any, top: int = 1, **options: Any) -> Any:
        """The `top` `Answer`s, best first, or none if the model finds that the text has no answer.

        Decoding options are for models that write their answer.
        """
        pairs = paired(question, context)
        return self._each("answer", pairs, lambda model, many, _: answer.answer(model, many, top, options))

    def fill_mask(self, text: Any, top: int = 5) -> Any:
        """A list of `Label`s for each <mask> or [MASK]."""
        return self._each("fill_mask", text, lambda model, many, _: fill_mask.fill_mask(model, many, top))

    def embed(
        self, texts: Any, *, prompt: str | None = None, normalize: bool = False, truncate: bool = False
    ) -> np.ndarray:
        """A row for each text or picture, or one vector for one.

        `prompt` goes before each text. It names one of the checkpoint's, such as "query", or is the prompt itself.
        `normalize` gives each vector the length 1, as some checkpoints do by themselves.
        """
        check_kinds(prompt=prompt, normalize=normalize, truncate=truncate)
        options = truncate, prompt, normalize
        return self._each("embed", unpaired(texts), lambda model, many, _: embed.embed(model, many, *options))

    def similarity(self, a: Any, b: Any, *, prompt: str | None = None, truncate: bool = False) -> Any:
        """How close two texts' or pictures' embeddings are, or a cross-encoder's score.

        `a` is the query and `b` the document, for a model that tells them apart, unless one `prompt` is given for both.
        """
        check_kinds(prompt=prompt, truncate=truncate)
        pairs = paired(unpaired(a), unpaired(b))
        return self._each("similarity", pairs, lambda model, many, _: embed.similarity(model, many, truncate, prompt))

    def rerank(
        self, query: Any, documents: Any, top: int | None = None, *, prompt: str | None = None, truncate: bool = False
    ) -> Any:
        """The `top` documents as `Ranked`, best first, by a cross-encoder's score of how well each answers `query`."""
        check_kinds(prompt=prompt, truncate=truncate)
        asked = rerank.rankings(query, documents)
        return self._each("rerank", asked, lambda model, many, _: rerank.rerank(model, many, top, truncate, prompt))

    def next_sentence(self, a: Any, b: Any, *, truncate: bool = False) -> Any:
        """The probability that b follows a, or None if either is empty."""
        check_kinds(truncate=truncate)
        pairs = paired(a, b)
        return self._each("next_sentence", pairs, lambda model, many, _: classify.next_sentence(model, many, truncate))

    def detect(self, image: Any, threshold: float = 0.9) -> Any:
        """A `Box` for each object whose score is above `threshold`, best first."""
        return self._each("detect", image, lambda model, many, _: pictures.detect(model, many, threshold))

    def segment(self, image: Any) -> Any:
        """A label for each pixel: an array [y, x] of positions in `info()["labels"]`."""
        return self._each("segment", image, lambda model, many, _: segment.segment(model, many))

    def perplexity(self, text: Any) -> Any:
        return self._each("perplexity", text, lambda model, many, _: [likelihood.perplexity(model, t) for t in many])

    def next_tokens(self, prompt: Any, top: int = 10) -> Any:
        """The likeliest next tokens, as `Label`s with their probabilities."""
        return self._each(
            "generate", prompt, lambda model, many, _: [likelihood.next_tokens(model, p, top) for p in many]
        )

    def logits(self, ids: Any, target_ids: Any = None) -> np.ndarray:
        """[position, output] for one sequence. `target_ids` is a decoder's input, from its start token on."""
        return logits.logits(self._loaded, ids, target_ids)

    def info(self) -> dict[str, Any]:
        """What the model is, what it can do, and how it runs here."""
        return describe.describe(self._loaded)

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write an ordinary Hugging Face folder, with any edits made through `network`."""
        check_kinds(overwrite=overwrite)
        self._loaded.save(as_path(folder), overwrite)

    @property
    def name(self) -> str:
        return self._loaded.name

    @property
    def tokenizer(self) -> Tokenizer:
        return self._loaded.tokenizer

    @property
    def network(self) -> torch.nn.Module:
        """The plain module. Edits to it can't be detected, so the model now runs on PyTorch, until `freeze`."""
        self._loaded.weights.thaw()
        return self._loaded.network

    def freeze(self) -> "Model":
        """Pack the network's present weights, and go back to the CPU kernels."""
        self._loaded.weights.freeze()
        return self

    def with_precision(self, precision: str) -> "Model":
        """A second model, on the same device and with any edits made through `network`."""
        return Model(Named(self._loaded.with_precision(precision)))

    def __repr__(self) -> str:
        return f"<mirada.Model {self._models}>"

    def _each(self, task: str, inputs: Any, work: Work, options: dict[str, Any] | None = None) -> Any:
        work = intervened(work, options or {})
        return one_or_many(inputs, lambda many: self._models.run(task, many, work), task in ON_TOKEN_IDS, task)
