"""The trace of a recurrent encoder-decoder: its one attention, from the decoder to the source."""

from contextlib import ExitStack
from typing import Any

import numpy as np
from torch import Tensor

from mirada.efficient_attention import AttentionConfig, Mask
from mirada.engine.recurrent import RecurrentRunner
from mirada.errors import CheckpointError, InputError
from mirada.interpret.lens import Lens
from mirada.interpret.trace import Trace
from mirada.interpret.trace_arrays import States
from mirada.interpret.trace_input import trace_input
from mirada.machine import require_memory
from mirada.nn.recurrent import AdditiveAttention
from mirada.tasks.loaded import LoadedModel
from mirada.views.attention_maps import Layer, Maps


def trace(model: LoadedModel, inputs: Any, target: Any, off: Any) -> Trace:
    network, runner, attention = model.network, model.runner, model.network.decoder.attention
    assert isinstance(runner, RecurrentRunner)
    if attention is None:
        raise InputError(f"{model.name} has no attention to show: its decoder sees the source as one fixed vector")
    if off is not None and (not np.iterable(off) or list(off)):
        raise InputError(f"{model.name} is recurrent, so it has no heads to switch off")
    about, additive = trace_input(model, inputs, target), isinstance(attention, AdditiveAttention)
    read, written = about.sides.values()
    needed = 4 * len(read.ids) * len(written.ids) * (3 + network.width * additive)
    require_memory(needed, f"A trace of {len(read.ids):,} tokens", "use a shorter text")

    queries: list[np.ndarray] = []
    with runner.running(), ExitStack() as hooks:
        hooks.enter_context(attention.query.register_forward_hook(lambda _, __, q: queries.append(_array(q))))
        source, ids = runner.tensor([read.ids]), runner.tensor([written.ids])
        memory = network.encode(source)
        outputs = {"encoder": (source, memory.states), "decoder": (ids, network.hidden(ids, memory))}
        states = {
            side: States(_array(model.embedding(tokens))[0], {0: _array(x)[0]}, _array(x)[0], 1)
            for side, (tokens, x) in outputs.items()
        }
        vector = _array(attention.v.weight)[0] if additive else None
    if not np.isfinite(states["decoder"].last).all():
        raise CheckpointError("The hidden states are not finite: the weights are damaged, or 16 bits overflowed")
    q, k, v = np.concatenate(queries, 1), _array(memory.keys), _array(memory.states)  # the one row is the one head
    layer = Layer(0, AttentionConfig(1, 1, network.width, 1.0, Mask()), q, k, v, additive=vector)
    maps = Maps("cross", written.tokens, read.tokens, [layer], read.special, written.written, sinks=False)
    return Trace(model.name, about, [maps], states, Lens(model), None).view("alignment")


def _array(x: Tensor) -> np.ndarray:
    return x.float().cpu().numpy().copy()
