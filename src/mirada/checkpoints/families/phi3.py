"""Phi-3: LLaMA, with the queries, keys and values stored as one matrix, and the gate and the up layer as another."""

from dataclasses import replace

from mirada.checkpoints.config import Config
from mirada.checkpoints.families import llama
from mirada.checkpoints.families.gpt2 import BLOCK, QKV
from mirada.checkpoints.families.rotary import ORIGINAL
from mirada.checkpoints.families.spec import ModelSpec, family
from mirada.checkpoints.table import Stored, Table

FUSED = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
TABLE: Table = {
    **{theirs: ours for theirs, ours in llama.TABLE.items() if not theirs.endswith(FUSED)},
    "model.layers.{}.self_attn.qkv_proj": Stored(QKV),
    "model.layers.{}.mlp.gate_up_proj": Stored((BLOCK + "feed_forward.gate", BLOCK + "feed_forward.up")),
}


@family("phi3")
def read(config: Config) -> ModelSpec:
    config.values.setdefault("rms_norm_eps", 1e-5)
    config.values.setdefault(ORIGINAL, 4096)
    scaling = config.section("rope_scaling")
    for key in ("type", "rope_type"):
        if scaling.get(key) in ("su", "yarn"):  # what the first checkpoints called it
            scaling.values[key] = "longrope"
    window = None if config.get("sliding_window") is None else config.size("sliding_window")
    return replace(
        llama.read_decoder(config, [window] * config.layers("num_hidden_layers"), 4096, bias=False), table=TABLE
    )
