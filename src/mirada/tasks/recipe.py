"""What a checkpoint's sentence-transformers files say to do before and after its network.

Whatever in them would change a result is either followed or refused by name.
"""

import io
import json
import math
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

from mirada.checkpoints import Checkpoint
from mirada.checkpoints.snapshot import MODULE_WEIGHTS
from mirada.errors import CheckpointError, first_line
from mirada.inputs.tokenizer import Tokenizer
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

_recipes: WeakKeyDictionary[Checkpoint, "Recipe"] = WeakKeyDictionary()


def recipe_of(model: LoadedModel) -> "Recipe":
    if model.checkpoint not in _recipes:
        with _reading(model.name):
            _recipes[model.checkpoint] = Recipe(model)
    return _recipes[model.checkpoint]


def is_cross_encoder(model: LoadedModel) -> bool:
    """Whether it gives one score to a pair of texts."""
    return "sequence" in model.heads and len(model.labels) == 1 and not model.sees_images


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
        self._read_transformer(model, "sequence-classification" if kind == "CrossEncoder" else "feature-extraction")
        self.similarity = SIMILARITIES[_chosen("similarity_fn_name", self._settings, *SIMILARITIES)]
        self.poolings, self.pools_prompt = [POOLINGS["mean_tokens", "mean"]], True
        self.steps: list[Step] = []  # [text, width] -> [text, width]
        if "modules.json" in checkpoint.files:
            self._read_modules(checkpoint, embeds=kind == "SentenceTransformer")
        if kept := _size("truncate_dim", self._settings.get("truncate_dim")):
            self.steps.append(lambda rows: rows[:, :kept])
        with np.errstate(all="ignore"):  # shows whether the modules fit together
            trial = self.finish(self.pool(np.ones((1, model.width), np.float32))[None])
        if not np.isfinite(trial).all():
            raise ValueError("its weights are not finite")
        self.width: int = trial.shape[1]

    def pool(self, hidden: np.ndarray, skipped: int = 0) -> np.ndarray:
        skipped = min(skipped, len(hidden) - 1)
        parts = [pooling(hidden[skipped:], skipped) for pooling in self.poolings]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def finish(self, rows: np.ndarray) -> np.ndarray:
        for step in self.steps:
            rows = step(rows)
        return rows

    @cached_property
    def activation(self) -> Step:
        """What turns a cross-encoder's output into its score. Three versions declare it in three places."""
        with _reading(self._name):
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
        left = dict(_flattened(stored))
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

        output, name = (
            ("last_hidden_state", "token_embeddings") if task == "feature-extraction" else ("logits", "scores")
        )
        usual = {"transformer_task": task, "module_output_name": name, "modality_config.*.method": "forward"}
        usual["modality_config.*.method_output_name"] = output
        read = ("modality_config.message.format", "processing_kwargs.chat_template.*")
        for key in left:
            if key.endswith(TEMPLATE_OPTIONS) or not any(fnmatch(key, pattern) for pattern in (*HARMLESS, *read)):
                _chosen(key, left, *(expected for pattern, expected in usual.items() if fnmatch(key, pattern)))

    def _read_modules(self, checkpoint: Checkpoint, embeds: bool) -> None:
        modules = json.loads(checkpoint.files["modules.json"])
        order = [["Transformer"], ["Pooling"], ["Dense", "Normalize", "LayerNorm", "Dropout"]]
        for place, module in enumerate(modules):
            kind, path = module["type"].rpartition(".")[2], module["path"]
            fits = kind in order[min(place, 2)] and (embeds or place == 0)
            if not module["type"].startswith("sentence_transformers.") or not fits:
                raise ValueError(f"Mirada doesn't implement {module['type']} as module {place}")
            if kind == "Transformer" and path not in ("", "."):
                raise ValueError(f"its network is in the subfolder {path}")
            if kind in ("Pooling", "Dense") and f"{path}/config.json" not in checkpoint.files:
                raise ValueError(f"{path}/config.json is missing")
            settings = checkpoint.settings(f"{path}/config.json")
            for key in ("module_input_name", "module_output_name"):
                _chosen(key, settings, "sentence_embedding")
            if kind == "Pooling":
                self._read_pooling(settings)
            elif kind == "Dense":
                self.steps.append(_dense(settings, _weights(checkpoint, path)))
            elif kind == "LayerNorm":
                self.steps.append(_layer_norm(_weights(checkpoint, path)))
            elif kind == "Normalize":
                self.steps.append(normalised)
        if embeds and len(modules) < 2:
            raise ValueError("it has no Pooling module")

    def _read_pooling(self, settings: dict[str, Any]) -> None:
        flagged = [new for old, new in POOLINGS if settings.get(f"pooling_mode_{old}")]
        by_name = {new: pooling for (_, new), pooling in POOLINGS.items()}
        names = np.ravel(settings.get("pooling_mode") or flagged or "mean").tolist()
        self.poolings = [by_name[_chosen("pooling_mode", {"pooling_mode": name}, *by_name)] for name in names]
        self.pools_prompt = bool(settings.get("include_prompt", True))


@contextmanager
def _reading(name: str) -> Iterator[None]:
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
