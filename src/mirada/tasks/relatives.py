"""Finds, fetches and loads the small relative that drafts for a model."""

import os
import sys
import threading
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mirada import nn
from mirada.backends.cpu import CpuBackend
from mirada.checkpoints import Checkpoint, hub
from mirada.engine.progress import silently
from mirada.engine.runner import ModelRunner
from mirada.errors import InputError, MiradaError
from mirada.inputs.tokenizer import Tokenizer
from mirada.machine import free_memory
from mirada.tasks.loaded import LoadedModel

AUTO, OWN_COPY = "auto", "int4"
LEAST_RATIO = 6  # of the two models' sizes; a larger drafter costs about what it saves
LEAST_SHARED = 0.98  # of their tokens, since fine-tuning renames a few


class Candidate(NamedTuple):
    model_type: str  # how the larger models' starts
    vocabulary: int
    parameters: float
    base: str
    chat: str


CANDIDATES = [
    Candidate("llama", 49_152, 135e6, "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    Candidate("llama", 128_256, 1.24e9, "meta-llama/Llama-3.2-1B", "meta-llama/Llama-3.2-1B-Instruct"),
    Candidate("qwen2", 151_936, 494e6, "Qwen/Qwen2.5-0.5B", "Qwen/Qwen2.5-0.5B-Instruct"),
    Candidate("qwen3", 151_936, 596e6, "Qwen/Qwen3-0.6B-Base", "Qwen/Qwen3-0.6B"),
    Candidate("qwen3_5", 248_320, 0.8e9, "Qwen/Qwen3.5-0.8B-Base", "Qwen/Qwen3.5-0.8B"),
    Candidate("gemma3", 262_144, 268e6, "google/gemma-3-270m", "google/gemma-3-270m-it"),
    Candidate("lfm2", 65_536, 354e6, "LiquidAI/LFM2-350M", "LiquidAI/LFM2-350M"),
    Candidate("granite", 100_352, 352e6, "ibm-granite/granite-4.0-350m-base", "ibm-granite/granite-4.0-350m"),
    Candidate("gpt_neox", 50_304, 70e6, "EleutherAI/pythia-70m", "EleutherAI/pythia-70m"),
    Candidate("gpt2", 50_257, 82e6, "distilbert/distilgpt2", "distilbert/distilgpt2"),
]


def with_draft(model: LoadedModel, draft: Any) -> LoadedModel:
    """A draft that the user names is checked now. A relative's weights load only once a text is under way."""
    if draft == AUTO and isinstance(draft, str):
        name = relative_of(model)
        model.scheduler.batcher.drafters.source = Download(model, name) if name else None
    elif draft == OWN_COPY and isinstance(draft, str):
        _draft_with_own_copy(model)
    elif draft is not None:
        model.scheduler.batcher.drafters.source = Opened(model, _checked(model, draft))
    return model


def check_draft(draft: Any) -> None:
    if not isinstance(draft, str | os.PathLike | None):
        raise InputError(f'draft must be "auto", "int4", None, or a model\'s name or folder, not {repr(draft)[:60]}')


def relative_of(model: LoadedModel) -> str | None:
    if not (isinstance(model.network, nn.GPT) and model.has_tokenizer):
        return None
    for each in CANDIDATES:
        alike = (
            model.model_type.startswith(each.model_type) and abs(model.input_vocabulary / each.vocabulary - 1) < 0.01
        )
        if alike and _parameters_per_token(model.network) >= LEAST_RATIO * each.parameters:
            files = model.checkpoint.files
            chats = "chat_template.jinja" in files or b'"chat_template"' in files.get("tokenizer_config.json", b"")
            return each.chat if chats else each.base
    return None


class Opened:
    """A checkpoint that is at hand."""

    def __init__(self, model: LoadedModel, checkpoint: Checkpoint | None) -> None:
        # int4 drafts faster, but is slower to make, which only someone who chose it for the model will expect.
        precision = "int4" if model.weights.placement.precision == "int4" else "int8"
        self._placement, self._checkpoint = replace(model.weights.placement, precision=precision), checkpoint

    @property
    def pending(self) -> bool:
        return False

    def load(self) -> ModelRunner | None:
        """A model writes the same text without its relative, so no failure here is the user's concern."""
        with suppress(MiradaError), silently():
            if self._checkpoint and self._checkpoint.stored_bytes <= free_memory():
                return LoadedModel(self._checkpoint, self._placement).runner
        return None


class Download(Opened):
    """One that may have to come from the Hub. A thread fetches it, and the model writes without it meanwhile."""

    def __init__(self, model: LoadedModel, name: str) -> None:
        super().__init__(model, None)
        self._name, self._model = name, model
        self._fetched = False
        self._thread = threading.Thread(target=self._fetch, name="mirada-draft", daemon=True)

    @property
    def pending(self) -> bool:
        if self._thread.ident is None:
            self._thread.start()
        return self._thread.is_alive()

    def load(self) -> ModelRunner | None:
        with suppress(MiradaError):
            self._checkpoint = Checkpoint(self._name) if self._fetched else None
        return super().load()

    def _fetch(self) -> None:
        def announce(_: Path) -> None:
            from huggingface_hub.utils import disable_progress_bars

            off = "--draft none, or draft=None in Python, turns that off"
            print(f"\nFetching {self._name}, which makes {self._model.name} write faster; {off}.", file=sys.stderr)
            stack.enter_context(disable_progress_bars())  # they would overwrite the text that is being streamed

        with suppress(MiradaError), ExitStack() as stack:
            if _share_tokens(self._model.tokenizer, Tokenizer(hub.tokenizer_files(self._name))):
                hub.locate(self._name, None, announce)
                self._fetched = True


def _draft_with_own_copy(model: LoadedModel) -> None:
    """It is made now, since fitting a model to 4 bits would hold a text up for a minute."""
    weights = model.weights
    if not (isinstance(weights.backend, CpuBackend) and hasattr(model.network, "decoder")):
        raise InputError(
            f"A copy in int4 drafts only for a model that writes text on the CPU kernels, not {model.name}"
        )
    if weights.placement.precision == OWN_COPY or model.checkpoint.is_quantised:
        raise InputError(f"A copy in int4 can't draft for {model.name}, whose weights are already as small")
    copy = model.with_precision(OWN_COPY).weights.packed()
    matrices = zip(model.network.parameters(), (matrix for _, matrix, _ in copy), strict=True)
    weights.backend.adopt_draft({parameter: matrix for parameter, matrix in matrices if matrix})


def _checked(model: LoadedModel, name: Any) -> Checkpoint:
    checkpoint = Checkpoint(name)
    small = LoadedModel(checkpoint, None)
    if not all(isinstance(each.network, nn.GPT) for each in (model, small)):
        raise InputError(f"{name} can't draft for {model.name}: both must be decoders that generate text")
    if model.has_tokenizer and small.has_tokenizer and not _share_tokens(model.tokenizer, small.tokenizer):
        raise InputError(f"{name} can't draft for {model.name}, as they have different vocabularies")
    return checkpoint


def _share_tokens(one: Tokenizer, other: Tokenizer) -> bool:
    ids = range(0, max(len(one), len(other)), 1 + len(one) // 500)
    return sum(a == b for a, b in zip(one.tokens(ids), other.tokens(ids), strict=True)) >= LEAST_SHARED * len(ids)


def _parameters_per_token(network: Any) -> float:
    """Of the matrices that a step reads."""

    def count(module: Any) -> int:
        return sum(each.weight.numel() for each in module.modules() if isinstance(each, nn.Linear))

    mixtures = (module for module in network.modules() if isinstance(module, nn.Experts))
    return count(network) - sum(count(each) * (1 - each.top_k / len(each)) for each in mixtures)
