"""Any family with sparse or linear self-attention, which config.json describes under `mirada_attention`.

Other programs would ignore that setting and compute full attention. So on disk, the model_type and the architecture
are Mirada's own, which they refuse; in memory, they are the family's.
"""

from dataclasses import replace
from typing import Any

from mirada import nn
from mirada.checkpoints.config import Config
from mirada.checkpoints.families.spec import ModelSpec
from mirada.errors import CheckpointError

SETTING, FORMAT = "mirada_attention", 1
FAMILIES = ("llama", "bert", "t5", "marian", "bart")
TYPE_PREFIX, CLASS_PREFIX = "mirada_", "Mirada"


def as_stored(values: dict[str, Any]) -> dict[str, Any]:
    if values.get(SETTING) is None:
        return values
    classes = [f"{CLASS_PREFIX}{name}" for name in values.get("architectures") or ()]
    return values | {
        "model_type": TYPE_PREFIX + values["model_type"],
        "architectures": classes,
        "mirada_format": FORMAT,
    }


def as_read(values: dict[str, Any]) -> dict[str, Any]:
    if values.get("model_type") not in [TYPE_PREFIX + family for family in FAMILIES]:
        return values
    config = Config(values)
    config.only(mirada_format=FORMAT)
    if values.get(SETTING) is None:
        raise config.wrong(SETTING, "a JSON object")
    classes = [str(name).removeprefix(CLASS_PREFIX) for name in config.listed("architectures", [])]
    return values | {"model_type": values["model_type"].removeprefix(TYPE_PREFIX), "architectures": classes}


def with_attention(spec: ModelSpec, config: Config) -> ModelSpec:
    if config.get(SETTING) is None:
        return spec
    config.choice("model_type", None, FAMILIES)
    pattern = config.section(SETTING)
    if pattern.choice("kind", None, ("sparse", "linear")) == "sparse":
        _refuse_others(pattern, "window", "global_tokens", "stride", "block")
        nn.use_attention(
            spec.network,
            window=pattern.size("window"),
            global_tokens=pattern.size("global_tokens", 0, least=0),
            stride=None if pattern.get("stride") is None else pattern.size("stride"),
            block=pattern.size("block"),
        )
        return spec
    _refuse_others(pattern)
    for stack in (module for module in spec.network.modules() if isinstance(module, nn.Stack) and module.score_bias):
        # T5 tells positions by a bias on the scores, and linear attention has none.
        context, width = config.size("n_positions", most=2**16), config.width("d_model")
        stack.score_bias, stack.embedding.positions = None, nn.SinusoidalPositions(context, width)
        spec = replace(spec, source_context=context)
    nn.use_attention(spec.network, linear=True)
    return spec


def _refuse_others(pattern: Config, *known: str) -> None:
    if others := pattern.values.keys() - {"kind", *known}:
        raise CheckpointError(f"In config.json, {SETTING} has {min(others)[:60]!r}, which Mirada doesn't implement")
