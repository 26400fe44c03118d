"""Running one input through a model with hooks on its layers, and gathering what they saw into a `Trace`."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from mirada.compiler.builder import GraphBuilder
from mirada.compiler.graph import map_tensors
from mirada.engine.hooks import hooked
from mirada.engine.weights import unwrapped
from mirada.errors import InputError
from mirada.interpret import recurrent, sites
from mirada.interpret.interventions import changes, heads_off
from mirada.interpret.lens import Lens
from mirada.interpret.recorder import record_activations
from mirada.interpret.sites import Kind
from mirada.interpret.sublayers import Sublayers
from mirada.interpret.trace import Trace
from mirada.interpret.trace_arrays import States
from mirada.interpret.trace_input import TraceInput, trace_input
from mirada.machine import require_memory
from mirada.nn import DisentangledAttention, MultiHeadAttention
from mirada.tasks.loaded import LoadedModel
from mirada.views.attention_maps import Layer, Maps
from mirada.views.attention_view import FEWER_LAYERS


def trace(model: LoadedModel, inputs: Any, target: Any, layers: Any, off: Any, ablation: Any, reference: Any) -> Trace:
    if model.recurrent:
        sites.chosen_layers(layers, {"decoder": 1})
        return recurrent.trace(model, inputs, target, off)
    stacks = sites.stacks(model)
    kinds = sites.attention_kinds(stacks)
    chosen = sites.chosen_layers(layers, {side: len(stack.blocks) for side, stack in stacks.items()})
    silenced, about = sites.chosen_heads(off, kinds), trace_input(model, inputs, target)
    if not any(kind.among(chosen) for kind in kinds.values()):
        raise InputError(f"Choose at least one layer that has attention: {next(iter(kinds.values())).listed()}")
    sublayers = Sublayers(model, kinds, chosen)
    _require_room(kinds, chosen, about, model.width, sublayers)

    last = {side: f"{side}.blocks.{len(stack.blocks) - 1}" for side, stack in stacks.items()}
    points = [f"{kind.paths[n]}:{part}" for kind in kinds.values() for n in kind.among(chosen) for part in range(3)]
    points += [f"{side}.blocks.{number}" for side in stacks for number in ("0:0", *chosen[side])]
    with hooked(model.weights, heads_off(model, off, ablation, reference, about.encoder_input)):
        seen = record_activations(model, about.encoder_input, [*points, *last.values(), *sublayers.points])
        off_now = changes(model)
    sublayers.seen = seen

    def maps(name: str, kind: Kind) -> Maps:
        found = []
        for number in kind.among(chosen):
            config, path = kind.layers[number].config, kind.paths[number]
            q, k, v = (_by_head(seen.pop(f"{path}:{part}"), config.head_size) for part in range(3))
            bias = None if name == "cross" else _score_bias(model, stacks[kind.stack], number)
            found.append(Layer(number, config, q, k, v, bias, tuple(sorted(silenced.get(path, ())))))
        queries, keys = about.sides[kind.stack], about.sides[kind.attends_to]
        return Maps(
            name, queries.tokens, keys.tokens, found, keys.special, queries.written if name == "cross" else None
        )

    def states(side: str) -> States:
        outputs = {number: seen[f"{side}.blocks.{number}"] for number in chosen[side]}
        return States(seen[f"{side}.blocks.0:0"], outputs, seen[last[side]], len(stacks[side].blocks))

    final = list(last.values())[-1]
    intact = record_activations(model, about.encoder_input, [final])[final] if silenced else None
    recorded = [maps(name, kind) for name, kind in kinds.items() if kind.among(chosen)]
    result = Trace(model.name, about, recorded, {side: states(side) for side in stacks}, Lens(model), intact, sublayers)
    result.changes = off_now
    return result


def sublayer_views(model: LoadedModel) -> list[str]:
    """Those that a trace of all layers would have."""
    if model.recurrent:
        return []
    stacks = sites.stacks(model)
    chosen = {side: list(range(len(stack.blocks))) for side, stack in stacks.items()}
    return Sublayers(model, sites.attention_kinds(stacks), chosen).views(Lens(model))


def _by_head(rows: np.ndarray, head_size: int) -> np.ndarray:
    return np.ascontiguousarray(rows.reshape(len(rows), -1, head_size).swapaxes(0, 1))


def _score_bias(model: LoadedModel, stack: Any, number: int) -> Any:
    if not stack.score_bias:
        return None
    backend, attention = model.weights.backend, unwrapped(stack.blocks[number], MultiHeadAttention)
    # The builder only supplies the values of packed weights, as it does when it compiles these same calls.
    with torch.no_grad(), model.weights.in_use(), GraphBuilder(backend.like, backend.constant, cached=False):
        bias = stack.score_bias()
        bias = attention.distance_bias(bias) if isinstance(attention, DisentangledAttention) else bias
    return replace(
        bias,
        **map_tensors(lambda x: x.to("cpu", torch.float32 if x.is_floating_point() else None, copy=True), vars(bias)),
    )


def _require_room(
    kinds: dict[str, Kind], chosen: dict[str, list[int]], about: TraceInput, width: int, sublayers: Sublayers
) -> None:
    """The weights count too: they are computed only when asked for, but they are what a trace is for."""
    kept, working = sum(len(about.sides[side].tokens) * sublayers.numbers_per_token(side) for side in chosen), 0
    for kind in kinds.values():
        queries, keys = (len(about.sides[side].tokens) for side in (kind.stack, kind.attends_to))
        config = next(iter(kind.layers.values())).config
        weights = config.heads * queries * keys
        vectors = config.head_size * (config.heads * queries + 2 * config.kv_heads * keys) + 2 * width * queries
        kept, working = kept + len(kind.among(chosen)) * (weights + vectors), max(working, 3 * weights)
    layers, longest = sum(map(len, chosen.values())), max(len(side.tokens) for side in about.sides.values())
    require_memory(4 * (kept + working), f"A trace of {longest:,} tokens in {layers} layers", FEWER_LAYERS)
