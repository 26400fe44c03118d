"""What a checkpoint's sentence-transformers files say to do before and after its network.

Whatever in them would change a result is either followed or refused by name.
"""

import io
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatch
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from safetensors.torch import load as load_tensors
from tokenizers import normalizers

from mirada import nn
from mirada.checkpoints import Checkpoint
from mirada.checkpoints.families.decoder_heads import is_causal
from mirada.checkpoints.families.spec import class_of
from mirada.checkpoints.snapshot import CONFIGURED_MODULES, MODULE_WEIGHTS
from mirada.errors import CheckpointError, first_line
from mirada.inputs.chat_template import ChatTemplate
from mirada.inputs.control_tokens import new_mark
from mirada.inputs.tokenizer import Tokenizer, checked_text
from mirada.tasks.encoding import sigmoid
from mirada.tasks.loaded import LoadedModel

Step = Callable[[np.ndarray], np.ndarray]

# [token, width] and how many tokens were left out before them -> [width]. Each is under its older and its newer name,
# in the order in which the older flags join them.
POOLINGS: dict[tuple[str, str], Callable[[np.ndarray, int], np.ndarray]] = {
    ("cls_token", "cls"): lambda x, _: x[0],
    ("max_tokens", "max"): lambda x, _: x.max(0),
    ("mean_tokens", "mean"): lambda x, _: x.sum(0) / len(x),
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens"): lambda x, _: x.sum(0) / len(x) ** 0.5,
    ("weightedmean_tokens", "weightedmean"): lambda x, n: np.average(x, 0, np.arange(len(x), dtype=np.float32) + n + 1),
    ("lasttoken", "lasttoken"): lambda x, _: x[-1],
}
ACTIVATIONS: dict[str, Step] = {
    "Identity": np.asarray,
    "Tanh": np.tanh,
    "Sigmoid": sigmoid,
    "ReLU": lambda x: x.clip(0),
    "SiLU": lambda x: x * sigmoid(x),
    "GELU": lambda x: x * (1 + np.vectorize(math.erf, [np.float32])(x / 2**0.5)) / 2,
}
SIMILARITIES: dict[str, Callable[[np.ndarray, np.ndarray], Any]] = {
    "cosine": lambda a, b: min(1.0, max(-1.0, (normalised(a) * normalised(b)).sum())),
    "dot": lambda a, b: (a * b).sum(),
    "euclidean": lambda a, b: -np.sqrt(((a - b) ** 2).sum()),
    "manhattan": lambda a, b: -np.abs(a - b).sum(),
}
# Of the Transformer module's settings, nested ones with dots: these change no result, ...
HARMLESS = (
    *("unpad_inputs", "*.trust_remote_code", "*.padding", "*.padding_side", "*.truncation", "*.use_fast"),
    *("*.attn_implementation", "*.dtype", "*.torch_dtype"),
)
# ... and the first of these that is set is the longest input.
LIMITS = (
    *(f"processing_kwargs.{part}.max_length" for part in ("chat_template", "text", "common")),
    *("tokenizer_args.model_max_length", "processor_kwargs.model_max_length", "max_seq_length"),
)
TEMPLATE_OPTIONS = (".chat_template", ".continue_final_message")  # stored among the template's variables

# The Transformer module's task -> the network's output that it takes, and the name under which it passes that on.
OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
}
# ... and what may come second, and later.
LATER_MODULES: dict[str, list[list[str]]] = {
    "feature-extraction": [["Pooling"], ["Dense", "Normalize", "LayerNorm", "Dropout"]],
    "sequence-classification": [[], []],
    "text-generation": [["LogitScore"], []],
}
PAIR_ROLES = ("query", "document")

_recipes: WeakKeyDictionary[Checkpoint, "Recipe"] = WeakKeyDictionary()


def recipe_of(model: LoadedModel) -> "Recipe":
    if model.checkpoint not in _recipes:
        with reading_files(model.name):
            _recipes[model.checkpoint] = Recipe(model)
    return _recipes[model.checkpoint]


def is_cross_encoder(model: LoadedModel) -> bool:
    """Whether it gives one score to a pair of texts."""
    return model.scores_in_modules or ("sequence" in model.heads and len(model.labels) == 1 and not model.sees_images)


def normalised(rows: np.ndarray) -> np.ndarray:
    return rows / np.sqrt((rows * rows).sum(-1, keepdims=True)).clip(1e-12)


class Recipe:
    """For a checkpoint with no such files: the mean of the tokens, and the cosine."""

    def __init__(self, model: LoadedModel) -> None:
        checkpoint = model.checkpoint
        self._name, self._config = model.name, checkpoint.config.values
        self._settings = checkpoint.settings("config_sentence_transformers.json")
        kind = _chosen("model_type", self._settings, "SentenceTransformer", "CrossEncoder")
        self._read_prompts()
        modules = json.loads(checkpoint.files.get("modules.json", "[]"))
        self._read_transformer(model, task := _task(model, kind, modules))
        self.measure = _chosen("similarity_fn_name", self._settings, *SIMILARITIES)
        self.poolings, self.pools_prompt = [POOLINGS["mean_tokens", "mean"]], True
        self.steps: list[Step] = []  # [text, width] -> [text, width]
        self.scored_tokens: list[int] = []  # a language model's score is the first one's logit, less any second's
        if "modules.json" in checkpoint.files:
            self._read_modules(model, modules, task, "scores" if kind == "CrossEncoder" else "sentence_embedding")
        elif _is_causal_language_model(checkpoint):
            self.poolings = [POOLINGS["lasttoken", "lasttoken"]]
        if kept := _size("truncate_dim", self._settings.get("truncate_dim")):
            self.steps.append(lambda rows: rows[:, :kept])
        with np.errstate(all="ignore"):  # shows whether the modules fit together
            trial = self.finish(self.pool(np.ones((1, model.width), np.float32))[None])
        if not np.isfinite(trial).all():
            raise ValueError("its weights are not finite")
        self.width: int = trial.shape[1]
        if kind == "CrossEncoder" and task == "feature-extraction" and self.width != 1:
            raise ValueError(f"its modules give {self.width} scores for a pair, and Mirada implements one")

    def pool(self, hidden: np.ndarray, skipped: int = 0) -> np.ndarray:
        skipped = min(skipped, len(hidden) - 1)
        parts = [pooling(hidden[skipped:], skipped) for pooling in self.poolings]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def finish(self, rows: np.ndarray) -> np.ndarray:
        for step in self.steps:
            rows = step(rows)
        return rows

    def render(self, messages: list[Any], prompt: str, role: str | None = None) -> str:
        """Through the chat template, with the control tokens in the messages escaped."""
        messages = [{"role": "system", "content": prompt}] * bool(prompt) + messages
        if self.message_format == "structured":
            messages = [{**each, "content": [{"type": "text", "text": each["content"]}]} for each in messages]
        variables = {"add_generation_prompt": False, **({"task": role} if role else {}), **self.template_variables}
        return ChatTemplate(self.tokenizer).render(messages, variables)

    def render_pair(self, pair: tuple[str, str], prompt: str) -> str:
        return self.render(
            [{"role": role, "content": checked_text(text)} for role, text in zip(PAIR_ROLES, pair, strict=True)], prompt
        )

    @cached_property
    def templates_pairs(self) -> bool:
        """Whether a pair goes through the chat template. A folder that doesn't say may have one that is made for it."""
        template = self.tokenizer.chat_template or ""
        made_for_pairs = all(re.search(f"['\"]{role}['\"]", template) for role in PAIR_ROLES)
        if not self.message_format and (self._has_transformer_file or not made_for_pairs):
            return False
        marks = new_mark(), new_mark()
        rendered = self.render_pair(marks, "")
        if not (carries := all(mark in rendered for mark in marks)) and self.message_format:
            raise CheckpointError(f"The chat template of {self._name} leaves out the query or the document of a pair")
        return carries

    @cached_property
    def activation(self) -> Step:
        """What turns a cross-encoder's output into its score. Three versions declare it in three places."""
        with reading_files(self._name):
            declared = (
                self._settings.get("activation_fn")
                or (self._config.get("sentence_transformers") or {}).get("activation_fn")
                or self._config.get("sbert_ce_default_activation_function")
            )
            if declared:
                return _activation(declared)
        return np.asarray if self._config.get("problem_type") == "regression" else sigmoid

    def _read_prompts(self) -> None:
        named = {name: text or "" for name, text in (self._settings.get("prompts") or {}).items()}
        if not all(isinstance(text, str) for text in named.values()):
            raise ValueError("its prompts are not text")
        document = named.get("document") or named.get("passage") or named.get("corpus") or ""
        self.prompts: dict[str, str] = {"query": ""} | named | {"document": document}
        default = self._settings.get("default_prompt_name")
        if default is not None and default not in self.prompts:
            raise ValueError(f"it has no prompt {default!r}, which is its default_prompt_name")
        self.default_prompt: str = named.get(default, "")

    def _read_transformer(self, model: LoadedModel, task: str) -> None:
        """Each setting is taken out as it is read, so that any unknown one is left over."""
        files = [file for file in model.checkpoint.files if fnmatch(file, "sentence_*_config.json")]
        stored = model.checkpoint.settings(min(files, key=lambda file: "_bert_" not in file, default=""))
        left, self._has_transformer_file = dict(_flattened(stored)), bool(files)
        limits = [_size(key, left.pop(key)) for key in LIMITS if key in left]
        limit = limits[0] if limits else model.tokenizer.max_length or model.context
        self.limits: dict[str | None, int] = {None: min(limit, model.context)}
        for role in ("query", "document"):
            self.limits[role] = min(_size(f"{role}_length", left.pop(f"{role}_length", None)) or limit, model.context)

        self.tokenizer = _lower_casing(model) if left.pop("do_lower_case", False) else model.tokenizer
        self.message_format: str | None = None  # set if texts go through the chat template
        if "message" in (stored.get("modality_config") or {}):
            self.message_format = _chosen("modality_config.message.format", left, "flat", "structured")
            if not self.tokenizer.chat_template:
                raise ValueError("its inputs are messages, but it has no chat template")
        self.template_variables = dict((stored.get("processing_kwargs") or {}).get("chat_template") or {})

        output, name = OUTPUTS[task]
        usual = {"transformer_task": task, "module_output_name": name, "modality_config.*.method": "forward"}
        usual["modality_config.*.method_output_name"] = output
        read = ("modality_config.message.format", "processing_kwargs.chat_template.*")
        for key in left:
            if key.endswith(TEMPLATE_OPTIONS) or not any(fnmatch(key, pattern) for pattern in (*HARMLESS, *read)):
                _chosen(key, left, *(expected for pattern, expected in usual.items() if fnmatch(key, pattern)))

    def _read_modules(self, model: LoadedModel, modules: list[Any], task: str, last_output: str) -> None:
        checkpoint = model.checkpoint
        order = [["Transformer"], *LATER_MODULES[task]]
        for place, module in enumerate(modules):
            kind, path = module["type"].rpartition(".")[2], module["path"]
            fits = kind in order[min(place, 2)]
            if not module["type"].startswith("sentence_transformers.") or not fits:
                raise ValueError(f"Mirada doesn't implement {module['type']} as module {place}")
            if kind == "Transformer" and path not in ("", "."):
                raise ValueError(f"its network is in the subfolder {path}")
            if kind in CONFIGURED_MODULES and f"{path}/config.json" not in checkpoint.files:
                raise ValueError(f"{path}/config.json is missing")
            settings = checkpoint.settings(f"{path}/config.json")
            _chosen("module_input_name", settings, "causal_logits" if kind == "LogitScore" else "sentence_embedding")
            _chosen("module_output_name", settings, last_output if module is modules[-1] else "sentence_embedding")
            if kind == "LogitScore":
                tokens = [settings["true_token_id"], settings.get("false_token_id")]
                self.scored_tokens = model.checked_ids(tokens[: 1 + (tokens[1] is not None)]).tolist()
            elif kind == "Pooling":
                self._read_pooling(settings)
            elif kind == "Dense":
                self.steps.append(_dense(settings, _weights(checkpoint, path)))
            elif kind == "LayerNorm":
                self.steps.append(_layer_norm(_weights(checkpoint, path)))
            elif kind == "Normalize":
                self.steps.append(normalised)
        if task == "feature-extraction" and len(modules) < 2:
            raise ValueError("it has no Pooling module")

    def _read_pooling(self, settings: dict[str, Any]) -> None:
        flagged = [new for old, new in POOLINGS if settings.get(f"pooling_mode_{old}")]
        by_name = {new: pooling for (_, new), pooling in POOLINGS.items()}
        names = np.ravel(settings.get("pooling_mode") or flagged or "mean").tolist()
        self.poolings = [by_name[_chosen("pooling_mode", {"pooling_mode": name}, *by_name)] for name in names]
        self.pools_prompt = bool(settings.get("include_prompt", True))


def _task(model: LoadedModel, kind: str, modules: list[Any]) -> str:
    if kind == "SentenceTransformer":
        return "feature-extraction"
    if any(module["type"].endswith("LogitScore") for module in modules):
        if not isinstance(model.network, nn.GPT):
            raise ValueError("LogitScore needs a causal language model with its output head")
        return "text-generation"
    return "sequence-classification" if "sequence" in model.heads else "feature-extraction"


def _is_causal_language_model(checkpoint: Checkpoint) -> bool:
    """sentence-transformers gives such a folder the last token's vector, and any other the mean."""
    return class_of(checkpoint.config).endswith("ForCausalLM") and is_causal(checkpoint.config)


@contextmanager
def reading_files(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # several small files, any of which may be odd
        raise CheckpointError(f"Can't use the sentence-transformers files of {name}: {first_line(error)}") from None


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value


def _chosen(key: str, settings: Mapping[str, Any], *implemented: str) -> str:
    """The first of `implemented` is the default."""
    value = implemented[0] if settings.get(key) is None else settings[key]
    if value not in implemented:
        raise ValueError(f"Mirada doesn't implement {key} = {value!r}")
    return value


def _size(key: str, value: Any) -> int:
    """0 if it isn't set."""
    if value is not None and (type(value) is not int or value < 1):
        raise ValueError(f"{key} must be a whole number, 1 or more, not {value!r}")
    return value or 0


def _lower_casing(model: LoadedModel) -> Tokenizer:
    """Python's `lower` would also change the special tokens, and has another rule for a final sigma."""
    tokenizer = Tokenizer(model.checkpoint.files, model.model_type)
    own = tokenizer.backend.normalizer
    tokenizer.backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *([] if own is None else [own])])
    return tokenizer


def _activation(path: str) -> Step:
    name = path.rpartition(".")[2]
    if not path.startswith("torch.") or name not in ACTIVATIONS:
        raise ValueError(f"Mirada doesn't implement the activation {path}")
    return ACTIVATIONS[name]


def _weights(checkpoint: Checkpoint, path: str) -> dict[str, np.ndarray]:
    safe, pickled = (checkpoint.files.get(f"{path}/{file}") for file in MODULE_WEIGHTS)
    if safe:
        tensors = load_tensors(safe)
    elif pickled:
        tensors = torch.load(io.BytesIO(pickled), map_location="cpu", weights_only=True)
    else:
        raise ValueError(f"the weights of {path} are missing")
    return {name: tensor.detach().float().numpy() for name, tensor in tensors.items()}


def _dense(settings: dict[str, Any], tensors: dict[str, np.ndarray]) -> Step:
    matrix, bias = tensors["linear.weight"], tensors.get("linear.bias", 0)
    activation = _activation(settings.get("activation_function", "torch.nn.Tanh"))

    def times(rows: np.ndarray, weight: np.ndarray) -> np.ndarray:
        return np.einsum("ti,oi->to", rows, weight)  # BLAS would let neighbours matter

    def dense(rows: np.ndarray) -> np.ndarray:
        result = activation(times(rows, matrix) + bias)
        if not settings.get("use_residual"):
            return result
        return result + (rows if rows.shape == result.shape else times(rows, tensors["residual.weight"]))

    return dense


def _layer_norm(tensors: dict[str, np.ndarray]) -> Step:
    def layer_norm(rows: np.ndarray) -> np.ndarray:
        standard = (rows - rows.mean(-1, keepdims=True)) / np.sqrt(rows.var(-1, keepdims=True) + 1e-5)
        return standard * tensors["norm.weight"] + tensors["norm.bias"]

    return layer_norm
