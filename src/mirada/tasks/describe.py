"""The facts about a loaded model that `info` shows."""

from typing import Any

from mirada.tasks.abilities import abilities
from mirada.tasks.loaded import Loaded


def describe(model: Loaded) -> dict[str, Any]:
    stacks = {side: getattr(model.network, side) for side in ("encoder", "decoder") if hasattr(model.network, side)}
    facts = {
        "name": model.name,
        "model_type": model.model_type,
        "kind": "-".join(stacks),
        "tasks": abilities(model),
        "parameters": sum(parameter.numel() for parameter in model.network.parameters()),
        **(_recurrent(model.network) if model.recurrent else _transformer(list(stacks.values()))),
    }
    if not model.sees_images:
        facts |= {"context": model.context, "vocabulary": len(model.embedding.tokens.weight)}
    if model.heads.keys() & {"sequence", "tokens", "patches", "objects"}:
        facts["labels"] = model.labels
        if problem_type := model.checkpoint.config.get("problem_type"):
            facts["problem_type"] = problem_type
    return facts | {
        "stored_as": str(model.checkpoint.dtype).removeprefix("torch."),
        "stored_bytes": model.checkpoint.stored_bytes,
        "precision": model.engine.placement.precision,
        "runs_on": model.engine.backend.description,
        "threads": model.engine.placement.threads,
    }


def _recurrent(network: Any) -> dict[str, Any]:
    return {"layers": 2 * network.layers, "width": network.width, "cell": network.cell, "attention": network.attention}


def _transformer(stacks: list[Any]) -> dict[str, Any]:
    block = stacks[0].blocks[0]
    heads, (hidden, width) = block.attention.heads, block.feed_forward.up.weight.shape
    pattern = {name: value for name in ("window", "global_tokens", "stride") if (value := getattr(heads.mask, name))}
    return {
        "layers": sum(len(stack.blocks) for stack in stacks),
        "width": width,
        "heads": heads.count,
        "key_value_heads": heads.kv_count,
        "feed_forward_width": hidden,
        "attention": "linear" if heads.linear else "sparse" if pattern else "full",
        **pattern,
    }
