"""The files of a model that has yet to be trained: a tokenizer, and a config.json."""

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mirada.checkpoints.families.recurrent import RECURRENT
from mirada.errors import InputError
from mirada.storage import staged
from mirada.training.architecture import attention_config, recurrent_config
from mirada.training.settings import PRESETS, Settings
from mirada.training.vocabulary import Survey, new_tokenizer

# Layers and width. With no size given, a model is the largest of these that its data and its time can repay.
LADDER = [(2, 64), (2, 96), (3, 96), (3, 128), (4, 128), (4, 160), (4, 192), (4, 256), (6, 256), (8, 384)]
RECURRENT_LADDER = [(1, 64), (1, 96), (1, 128), (1, 192), (1, 256), (2, 256), (2, 384), (2, 512)]
PARAMETERS_PER_TOKEN, PARAMETERS_PER_ROOT_SECOND, USUAL_SECONDS = 2.0, 55_000, 900
PICTURE_SIDE, PATCH_SIDE = 64, 8


class Size(NamedTuple):
    layers: int
    width: int
    heads: int
    context: int


def _llama(size: Size) -> dict[str, Any]:
    """Rotary positions, RMS norm and a gated feed-forward network learn fastest."""
    return {
        **_encoder(size, "LlamaForCausalLM"),
        "intermediate_size": 16 * math.ceil(size.width / 6),  # 8/3 as wide, for as many parameters as 4 ungated
        "num_key_value_heads": size.heads,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
    }


def _bert(size: Size) -> dict[str, Any]:
    return {**_encoder(size, "BertForMaskedLM"), "hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.0}


def _vit(size: Size) -> dict[str, Any]:
    return {**_bert(size), "architectures": ["ViTModel"], "image_size": PICTURE_SIDE, "patch_size": PATCH_SIDE}


def _encoder(size: Size, architecture: str) -> dict[str, Any]:
    return {
        "architectures": [architecture],
        "num_hidden_layers": size.layers,
        "hidden_size": size.width,
        "intermediate_size": 4 * size.width,
        "num_attention_heads": size.heads,
        "max_position_embeddings": size.context,
    }


def _t5(size: Size) -> dict[str, Any]:
    return {
        "architectures": ["T5ForConditionalGeneration"],
        "num_layers": size.layers,
        "d_model": size.width,
        "d_ff": 2 * size.width,
        "d_kv": size.width // size.heads,
        "num_heads": size.heads,
        "n_positions": size.context,
        "dropout_rate": 0.0,
    }


def _marian(size: Size) -> dict[str, Any]:
    """The Transformer of 2017: sinusoidal positions, a norm after each sublayer, ReLU, and one table of embeddings."""
    each = {"layers": size.layers, "attention_heads": size.heads, "ffn_dim": 2 * size.width}
    return {
        "architectures": ["MarianMTModel"],
        **{f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in each.items()},
        "d_model": size.width,
        "max_position_embeddings": size.context,
        "activation_function": "relu",
        "scale_embedding": True,
        "dropout": 0.1,
        "forced_eos_token_id": None,
    }


def _bart(size: Size) -> dict[str, Any]:
    return {**_marian(size), "architectures": ["BartForConditionalGeneration"], "scale_embedding": False}


def _recurrent(size: Size) -> dict[str, Any]:
    return {
        "num_hidden_layers": size.layers,
        "hidden_size": size.width,
        "max_position_embeddings": size.context,
        "dropout": 0.1,
    }


# Each family's config, and the parameters of one layer, of both stacks if there are two, in squares of the width.
FAMILIES: dict[str, tuple[Callable[[Size], dict[str, Any]], int]] = {
    "llama": (_llama, 12),
    "bert": (_bert, 12),
    "vit": (_vit, 12),
    "t5": (_t5, 20),
    "marian": (_marian, 20),
    "bart": (_bart, 20),
    RECURRENT: (_recurrent, 20),
}


def write_new_model(
    folder: Path,
    settings: Settings,
    family: str,
    context: int,
    texts: Callable[[], Iterator[str]],
    tokens: int = 0,
    global_tokens: int = 0,
) -> None:
    """A model of pictures has no texts, so it is told how many `tokens` its data has."""
    shape, files, config = settings.shape, dict[str, str](), dict[str, Any]()
    chosen = recurrent_config(shape) if shape.recurrent else attention_config(shape, family, context, global_tokens)
    if family == "vit":
        if shape.tokenizer or shape.vocab_size or shape.kmer:
            raise InputError("A model of pictures has no tokenizer")
        files["preprocessor_config.json"] = json.dumps(
            {"image_processor_type": "ViTImageProcessor", "size": PICTURE_SIDE}
        )
    else:
        survey, k = Survey.of(texts()), shape.kmer or 3
        if not any(not letter.isspace() for letter in survey.alphabet):
            raise InputError(f"{settings.path} holds no text")
        usual = "kmer" if shape.kmer or survey.is_dna else "wordpiece" if family == "bert" else "bpe"
        kind = shape.tokenizer or ("char" if usual != "kmer" and " " not in survey.alphabet else usual)
        tokenizer, roles = new_tokenizer(family, kind, texts, survey, shape.vocab_size, k)
        files["tokenizer.json"] = tokenizer.to_str()
        files["tokenizer_config.json"] = json.dumps({**roles, "model_max_length": context}, indent=2)
        tokens = survey.characters // {"char": 1, "kmer": k}.get(kind, 3)
        names = ("bos_token", "eos_token", "pad_token")
        config = {f"{role}_id": tokenizer.token_to_id(roles[role]) if role in roles else None for role in names}
        if family in ("t5", "marian", "bart"):
            config["decoder_start_token_id"] = config["pad_token_id"]
        if family != "bert":
            search = {"num_beams": 4} if family in ("marian", "bart") else {}
            files["generation_config.json"] = json.dumps({**config, **search, "max_length": context}, indent=2)
        config["vocab_size"] = tokenizer.get_vocab_size()
    family = RECURRENT if shape.recurrent else family  # with the tokenizer and the decoding of the one that it replaces
    describe, squares = FAMILIES[family]
    config |= describe(_size(settings, squares, tokens, context)) | chosen
    with staged(folder) as fresh:
        fresh.mkdir()
        for name, text in {**files, "config.json": json.dumps({"model_type": family, **config})}.items():
            (fresh / name).write_text(text, encoding="utf-8")
        fresh.rename(folder)


def _size(settings: Settings, squares: int, tokens: int, context: int) -> Size:
    """It depends on the time allowed but not on the machine, so the same command gives the same model anywhere."""
    shape, seconds = settings.shape, settings.recipe.max_seconds or USUAL_SECONDS
    most = min(PARAMETERS_PER_TOKEN * tokens, PARAMETERS_PER_ROOT_SECOND * math.sqrt(seconds))
    ladder = RECURRENT_LADDER if shape.recurrent else LADDER
    fitting = [(layers, width) for layers, width in ladder if squares * layers * width**2 <= most] or ladder[:1]
    layers, width = PRESETS[shape.preset] if shape.preset else fitting[-1]
    layers = shape.layers or layers
    width = shape.width or (width if not shape.heads else 2 * shape.heads * math.ceil(width / (2 * shape.heads)))
    if shape.recurrent and width % 2:
        raise InputError(f"A width of {width} can't be split between the encoder's two directions")
    most_heads = max(1, width // (32 if width <= 256 else 64))
    heads = shape.heads or next((count for count in range(most_heads, 0, -1) if width % (2 * count) == 0), 1)
    if width % (2 * heads):
        raise InputError(f"A width of {width} can't be split into {heads} heads of an even size")
    return Size(layers, width, heads, context)
