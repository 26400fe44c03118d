"""The facts about a loaded model that `info` shows."""

from typing import Any

from mirada.tasks.abilities import abilities
from mirada.tasks.loaded import Loaded


def describe(model: Loaded) -> dict[str, Any]:
    stacks = {side: getattr(model.network, side) for side in ("encoder", "decoder") if hasattr(model.network, side)}
    block = next(iter(stacks.values())).blocks[0]
    hidden, width = block.feed_forward.up.weight.shape
    facts = {
        "name": model.name,
        "model_type": model.model_type,
        "kind": "-".join(stacks),
        "tasks": abilities(model),
        "parameters": sum(parameter.numel() for parameter in model.network.parameters()),
        "layers": sum(len(stack.blocks) for stack in stacks.values()),
        "width": width,
        "heads": block.attention.heads.count,
        "key_value_heads": block.attention.heads.kv_count,
        "feed_forward_width": hidden,
    }
    if not model.sees_images:
        facts |= {"context": model.context, "vocabulary": len(model.embedding.tokens.weight)}
    if model.heads.keys() & {"sequence", "tokens", "patches", "objects"}:
        facts["labels"] = model.labels
    return facts | {
        "stored_as": str(model.checkpoint.dtype).removeprefix("torch."),
        "stored_bytes": model.checkpoint.stored_bytes,
        "precision": model.engine.placement.precision,
        "runs_on": model.engine.backend.description,
        "threads": model.engine.placement.threads,
    }
