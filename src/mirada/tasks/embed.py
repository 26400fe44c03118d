"""A vector for each text or picture, pooled as the checkpoint's sentence-transformers files say."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from safetensors.torch import load as load_tensors

from mirada.checkpoints import Checkpoint
from mirada.checkpoints.config import Config
from mirada.decoding.search import check_finite
from mirada.errors import CheckpointError, first_line
from mirada.tasks import pictures
from mirada.tasks.classify import text_scores
from mirada.tasks.loaded import Loaded
from mirada.tasks.reading import averaged, reading, sigmoid, windowed

Step = Callable[[np.ndarray], np.ndarray]

# [token, width] -> [width], under each one's older and newer name, in the order in which the older flags join them.
POOLINGS: dict[tuple[str, str], Step] = {
    ("cls_token", "cls"): lambda x: x[0],
    ("max_tokens", "max"): lambda x: x.max(0),
    ("mean_tokens", "mean"): lambda x: x.sum(0) / len(x),
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens"): lambda x: x.sum(0) / len(x) ** 0.5,
    ("weightedmean_tokens", "weightedmean"): lambda x: np.average(x, 0, np.arange(1, len(x) + 1, dtype=np.float32)),
    ("lasttoken", "lasttoken"): lambda x: x[-1],
}


@dataclass
class Recipe:
    limit: int
    prompt: str = ""
    lower_case: bool = False
    poolings: list[Step] = field(default_factory=lambda: [POOLINGS["mean_tokens", "mean"]])
    steps: list[Step] = field(default_factory=list)  # [text, width] -> [text, width]

    def pool(self, hidden: np.ndarray) -> np.ndarray:
        return (
            self.poolings[0](hidden) if len(self.poolings) == 1 else np.concatenate([p(hidden) for p in self.poolings])
        )

    def prepare(self, text: Any) -> Any:
        text = (self.prompt + text.strip()) if isinstance(text, str) else text
        return text.lower() if self.lower_case and isinstance(text, str) else text

    def finish(self, rows: np.ndarray) -> np.ndarray:
        for step in self.steps:
            rows = step(rows)
        return rows


_recipes: WeakKeyDictionary[Checkpoint, Recipe] = WeakKeyDictionary()


def embed(model: Loaded, inputs: list[Any], truncate: bool) -> np.ndarray:
    """A picture's vector is its first token's. A long text's is the average of its windows'."""
    if model.sees_images:
        rows = [hidden[0] for hidden in pictures.hidden_states(model, inputs, wanted=[0])]
        return np.array(rows, np.float32).reshape(len(inputs), len(model.embedding.projection.weight))
    if model.checkpoint not in _recipes:
        _recipes[model.checkpoint] = _read_recipe(model)
    recipe = _recipes[model.checkpoint]
    nothing = recipe.finish(recipe.pool(np.ones((1, model.embedding.tokens.weight.shape[1]), np.float32))[None])
    result, done = np.empty((len(inputs), nothing.shape[1]), np.float32), 0
    for groups in windowed(model, map(recipe.prepare, inputs), recipe.limit, truncate):
        readings = (reading(model, each.wrapped.ids, each.wrapped.types) for group in groups for each in group)
        pooled = np.stack([recipe.pool(hidden) for hidden in model.engine.read(readings)])
        result[done : done + len(groups)] = recipe.finish(averaged(pooled, groups))
        done += len(groups)
    return check_finite(result)


def similarity(model: Loaded, pairs: list[tuple[Any, Any]], truncate: bool) -> list[float]:
    """The cosine of the two embeddings, or the score of a model that was trained to compare pairs."""
    if "sequence" in model.heads and len(model.labels) == 1 and not model.sees_images:
        return [float(row[0]) for row in text_scores(model, "sequence", pairs, sigmoid, truncate)]
    unique = {each if isinstance(each, str) else id(each): each for pair in pairs for each in pair}
    vectors = dict(zip(unique, normalised(embed(model, list(unique.values()), truncate)), strict=True))
    sides = ([vectors[each if isinstance(each, str) else id(each)] for each in pair] for pair in pairs)
    return [min(1.0, max(-1.0, float((first * second).sum()))) for first, second in sides]


def normalised(rows: np.ndarray) -> np.ndarray:
    return rows / np.sqrt((rows * rows).sum(-1, keepdims=True)).clip(1e-12)


def _read_recipe(model: Loaded) -> Recipe:
    checkpoint = model.checkpoint
    text, prompts = (checkpoint.settings(f) for f in ("sentence_bert_config.json", "config_sentence_transformers.json"))
    try:
        limit = Config(text).size("max_seq_length", model.tokenizer.max_length or model.context)
        prompt = (prompts.get("prompts") or {}).get(prompts.get("default_prompt_name"), "")
        if not isinstance(prompt, str):
            raise ValueError("its default prompt is not text")
        recipe = Recipe(min(limit, model.context), prompt, bool(text.get("do_lower_case")))
        for module in json.loads(checkpoint.files.get("modules.json", b"[]")):
            kind, settings = module["type"].rpartition(".")[2], checkpoint.settings(f"{module['path']}/config.json")
            if kind == "Pooling":
                flagged = [new for old, new in POOLINGS if settings.get(f"pooling_mode_{old}")]
                by_name = {new: pool for (_, new), pool in POOLINGS.items()}
                recipe.poolings = [by_name[name] for name in np.ravel(settings.get("pooling_mode", flagged)).tolist()]
                if not recipe.poolings or (prompt and not settings.get("include_prompt", True)):
                    raise ValueError("its pooling is not one that Mirada implements")
            elif kind == "Dense":
                recipe.steps.append(_dense(settings, checkpoint.files[f"{module['path']}/model.safetensors"]))
            elif kind == "Normalize":
                recipe.steps.append(normalised)
            elif kind != "Transformer":
                raise ValueError(f"Mirada doesn't implement the module {kind}")
        with np.errstate(all="ignore"):  # shows whether the modules fit together
            if not np.isfinite(recipe.finish(recipe.pool(np.ones((1, model.width), np.float32))[None])).all():
                raise ValueError("its weights are not finite")
    except Exception as error:  # several small files, any of which may be odd
        raise CheckpointError(
            f"Can't use the sentence-transformers files of {model.name}: {first_line(error)}"
        ) from None
    return recipe


def _dense(settings: dict[str, Any], weights: bytes) -> Step:
    tensors = {name: tensor.float().numpy() for name, tensor in load_tensors(weights).items()}
    matrix, bias = tensors["linear.weight"], tensors.get("linear.bias", 0)
    activations: dict[str, Step] = {"Tanh": np.tanh, "Identity": np.asarray}
    activation = activations[settings.get("activation_function", "Tanh").rpartition(".")[2]]
    return lambda rows: activation(np.einsum("ti,oi->to", rows, matrix) + bias)  # BLAS would let neighbours matter
