"""What --arch and --attention make of a new model: a recurrent network, or a Transformer with cheaper attention."""

from typing import Any

from mirada.checkpoints.families import efficient
from mirada.checkpoints.families.recurrent import RECURRENT_FORMAT
from mirada.errors import InputError
from mirada.training.settings import OTHER_NAMES, Shape

BLOCK = 64  # tokens in a block of --stride
WINDOWS_IN_A_CONTEXT, LONGEST_WINDOW = 4, 256


def recurrent_config(shape: Shape) -> dict[str, Any]:
    attention = shape.attention or "additive"
    return {"mirada_format": RECURRENT_FORMAT, "cell": shape.arch, "attention": OTHER_NAMES.get(attention, attention)}


def attention_config(shape: Shape, family: str, context: int, global_tokens: int) -> dict[str, Any]:
    """What changes in a Transformer's config.json. `global_tokens` are those that the task needs, if none are given."""
    if shape.attention != "linear" and not shape.sparse:
        return {}
    if family == "vit":
        raise InputError("Sparse and linear attention are for models of text; a picture has too few patches to gain")
    if not shape.sparse:
        return {efficient.SETTING: {"kind": "linear"}}
    window = shape.window or min(LONGEST_WINDOW, context // WINDOWS_IN_A_CONTEXT)
    global_tokens = global_tokens if shape.global_tokens is None else shape.global_tokens
    if family == "llama" and not global_tokens and not shape.stride:  # that is a Mistral, which other programs know
        return {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": window}
    pattern = {"window": window, "global_tokens": global_tokens, "stride": shape.stride, "block": BLOCK}
    return {efficient.SETTING: {"kind": "sparse", **pattern}}
