"""Any decoder whose config says `is_causal: false`. Its tokens see both ways, so it is an encoder."""

from dataclasses import replace

from mirada import nn
from mirada.checkpoints.config import Config
from mirada.checkpoints.families.design import Design
from mirada.checkpoints.table import Stored, Table


def with_direction(design: Design, config: Config) -> Design:
    if not isinstance(design.network, nn.LanguageModel):
        if hasattr(design.network, "decoder"):
            config.only(is_causal=True)
        return design
    if config.flag("is_causal", True):
        return design
    stack = design.network.decoder
    for block in stack.blocks:
        heads = block.attention.heads
        window = heads.mask.window and heads.mask.window + 1  # both ways, transformers includes the window's edge
        block.attention.heads = replace(heads, mask=replace(heads.mask, causal=False, window=window))

    def moved(row: str | Stored) -> Stored:
        stored = Stored((row,)) if isinstance(row, str) else row
        return replace(stored, ours=tuple(path.replace("decoder.", "encoder.", 1) for path in stored.ours))

    table: Table = {theirs: moved(ours) for theirs, ours in design.table.items()}
    return replace(design, network=nn.Encoder(stack, {}), table=table, carried=(*design.carried, "lm_head"))
