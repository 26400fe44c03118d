"""Running one input through a model with the recorder, and gathering what it kept into a `Trace`."""

from collections import defaultdict
from collections.abc import Iterable
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from mirada.errors import CheckpointError, InputError
from mirada.looking import parts, recurrent
from mirada.looking.lens import Lens
from mirada.looking.subject import Subject, subject
from mirada.looking.trace import States, Trace
from mirada.machine import require_memory
from mirada.runtime.recorder import Recorder
from mirada.tasks.loaded import Loaded
from mirada.views.attention_maps import Layer, Maps
from mirada.views.attention_view import FEWER_LAYERS


class Kind(NamedTuple):
    stack: str
    attends_to: str
    layers: list[Any]  # the attention module of each block


def trace(model: Loaded, inputs: Any, target: Any, layers: Any, off: Any) -> Trace:
    if model.recurrent:
        _chosen(layers, {"decoder": 1})
        return recurrent.trace(model, inputs, target, off)
    stacks = parts.stacks(model)
    kinds, chosen = _kinds(stacks), _chosen(layers, {side: len(stack.blocks) for side, stack in stacks.items()})
    silenced, about = _silenced(off, kinds), subject(model, inputs, target)
    _require_room(kinds, chosen, about)

    watched = {kind.layers[number] for kind in kinds.values() for number in chosen[kind.stack]}
    watched |= {stack.blocks[number] for side, stack in stacks.items() for number in (0, *chosen[side], -1)}
    recorder, last = Recorder(model.engine, watched, silenced), list(stacks.values())[-1].blocks[-1]
    recorder.read(about.reading)
    if not np.isfinite(recorder.states[last][1]).all():
        raise CheckpointError("The hidden states are not finite: the weights are damaged, or 16 bits overflowed")

    def maps(name: str, kind: Kind) -> Maps:
        found = []
        for number in chosen[kind.stack]:
            bias, q, k, v = recorder.attended[layer := kind.layers[number]]
            found.append(Layer(number, layer.heads, q, k, v, bias, tuple(sorted(silenced.get(layer, ())))))
        queries, keys = about.sides[kind.stack], about.sides[kind.attends_to]
        return Maps(
            name, queries.tokens, keys.tokens, found, keys.special, queries.written if name == "cross" else None
        )

    def states(side: str) -> States:
        blocks = stacks[side].blocks
        outputs = {number: recorder.states[blocks[number]][1] for number in chosen[side]}
        return States(recorder.states[blocks[0]][0], outputs, recorder.states[blocks[-1]][1], len(blocks))

    intact = None
    if silenced:
        (again := Recorder(model.engine, {last}, {})).read(about.reading)
        intact = again.states[last][1]
    recorded = [maps(name, kind) for name, kind in kinds.items() if chosen[kind.stack]]
    return Trace(model.name, about, recorded, {side: states(side) for side in stacks}, Lens(model), intact)


def _kinds(stacks: dict[str, Any]) -> dict[str, Kind]:
    kinds = {side: Kind(side, side, [block.attention for block in stack.blocks]) for side, stack in stacks.items()}
    if len(kinds) == 1:
        return {"self": kinds.popitem()[1]}
    return kinds | {"cross": Kind("decoder", "encoder", [block.cross_attention for block in stacks["decoder"].blocks])}


def _chosen(layers: Any, depths: dict[str, int]) -> dict[str, list[int]]:
    """Negative numbers count from the end. Where one stack is shorter, it goes without the layers that it lacks."""
    deepest = max(depths.values())
    wanted = range(deepest) if layers is None else layers if isinstance(layers, Iterable) else [layers]
    numbers = [_index(number, deepest, "layers") for number in wanted]
    if not numbers:
        raise InputError("Choose at least one layer")
    return {side: sorted({n % depth for n in numbers if -depth <= n < depth}) for side, depth in depths.items()}


def _silenced(off: Any, kinds: dict[str, Kind]) -> dict[Any, set[int]]:
    silenced = defaultdict(set)
    form = "(layer, head)" if "self" in kinds else f"(kind, layer, head), where the kind is {' or '.join(kinds)}"
    for entry in [] if off is None else off if isinstance(off, Iterable) else [off]:
        place = ["self", *entry][-3:] if isinstance(entry, tuple | list | np.ndarray) and len(entry) <= 3 else []
        if len(place) != 3 or not isinstance(place[0], str) or place[0] not in kinds:
            raise InputError(f"Each head to switch off must be {form}, not {repr(entry)[:60]}")
        layers = kinds[place[0]].layers
        layer = layers[_index(place[1], len(layers), "layers")]
        silenced[layer].add(_index(place[2], layer.heads.count, "heads") % layer.heads.count)
    return dict(silenced)


def _index(number: Any, count: int, what: str) -> int:
    if not isinstance(number, Integral) or not -count <= int(number) < count:
        raise InputError(f"The model's {what} are numbered from 0 to {count - 1}, so there is no {repr(number)[:60]}")
    return int(number)


def _require_room(kinds: dict[str, Kind], chosen: dict[str, list[int]], about: Subject) -> None:
    """The weights count too: they are computed only when asked for, but they are what a trace is for."""
    kept = working = 0
    for kind in kinds.values():
        queries, keys = (len(about.sides[side].tokens) for side in (kind.stack, kind.attends_to))
        heads, width = kind.layers[0].heads, kind.layers[0].query.weight.shape[1]
        weights = heads.count * queries * keys
        vectors = heads.size * (heads.count * queries + 2 * heads.kv_count * keys) + 2 * width * queries
        kept, working = kept + len(chosen[kind.stack]) * (weights + vectors), max(working, 3 * weights)
    layers, longest = sum(map(len, chosen.values())), max(len(side.tokens) for side in about.sides.values())
    require_memory(4 * (kept + working), f"A trace of {longest:,} tokens in {layers} layers", FEWER_LAYERS)
